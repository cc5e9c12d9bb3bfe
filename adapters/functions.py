"""Finds a vendor's functions by their signatures, and calls them cheaply."""

import inspect
from collections.abc import Callable, Collection, Iterable, Sequence
from operator import itemgetter
from types import ModuleType
from typing import Any

from attn_hal.adapters.packages import Unusable


def parameters(function: object) -> Collection[str]:
    try:
        return inspect.signature(function).parameters.keys() if callable(function) else ()
    except ValueError:
        return ()


def entry_point(module: Any, name: str, *keywords: str) -> Callable[..., Any]:
    """A vendor's function, which names each of these keywords and requires no other."""
    function: Callable[..., Any] | None = getattr(module, name, None)
    if function is None or not callable(function):
        raise Unusable(f"{module.__name__} has no {name}")
    if str(getattr(function, "__module__", "")).startswith("attn_hal."):
        raise Unusable(f"{module.__name__}.{name} is attn_hal's own function")
    if missing := [keyword for keyword in keywords if keyword not in parameters(function)]:
        raise Unusable(f"{module.__name__}.{name} has another API: it takes no {', '.join(missing)}")
    try:
        if keywords:
            inspect.signature(function).bind(**dict.fromkeys(keywords))
    except TypeError as error:
        raise Unusable(f"{module.__name__}.{name} has another API: {error}") from None
    return function


def ask_vendor(module: ModuleType, names: Iterable[str], *args: Any) -> None:
    """Raise Unusable if the first of these support checks that exists says no.

    Some return (verdict, reason), and a tuple is always true.
    """
    name = next((name for name in names if hasattr(module, name)), None)
    answer = getattr(module, name)(*args) if name else True
    verdict, *reason = answer if isinstance(answer, tuple) else (answer,)
    if not verdict:
        raise Unusable(": ".join([f"{name}({', '.join(map(str, args))}) says no", *map(str, filter(None, reason))]))


def taking(function: Callable[..., Any], names: Sequence[str], **fixed: Any) -> Callable[..., Any]:
    """The function with `fixed` filled in, taking just these parameters in this order.

    It passes all by position where it can: Python spends microseconds matching twenty keywords to forty parameters.
    """
    declared = list(inspect.signature(function, follow_wrapped=False).parameters.values())
    places = {each.name: place for place, each in enumerate(declared) if each.kind is each.POSITIONAL_OR_KEYWORD}
    if not places.keys() >= {*names, *fixed}:
        return lambda *values: function(**dict(zip(names, values, strict=True)), **fixed)
    reached = declared[: max(places[name] for name in (*names, *fixed)) + 1]
    constants = tuple(fixed.get(each.name, each.default) for each in reached)
    arrange = itemgetter(
        *(names.index(each.name) if each.name in names else len(names) + place for place, each in enumerate(reached))
    )
    return lambda *values: function(*arrange(values + constants))
