"""The places where transformers knows attention implementations only by their built-in names."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from transformers import PreTrainedModel, masking_utils
from transformers.generation.continuous_batching import ContinuousBatchingManager, initialization
from transformers.generation.continuous_batching.cache import group_layers_by_attn_type

from attn_hal.engines.transformers.fallback import give_way
from attn_hal.engines.transformers.rules import FACTORIES, labelling

NAME = "attn_hal"
# These leave their mask to the kernel under any name but "sdpa" and "eager".
_MASKED_BY_NAME = ("minimax_m3_vl",)
# These rework the keys and values that the cache returns, so attention can't read the pages itself.
_CHANGE_CACHED_STATES = ("diffllama", "jetmoe")


@functools.cache
def install() -> None:
    """Each hook leaves other implementations as they were."""
    for factory in FACTORIES:
        _wrap(masking_utils, factory, labelling)
    _wrap(PreTrainedModel, "get_correct_attn_implementation", _choose_implementation)
    _wrap(ContinuousBatchingManager, "switch_to_cb_friendly_attn", _keep_implementation)
    _wrap(initialization, "ensure_block_table_is_available", _keep_block_table)


def _wrap(owner: Any, name: str, hook: Callable[..., Any]) -> None:
    """The hook gets the original, then its arguments. An older transformers lacks some, and what they are for."""
    if original := getattr(owner, name, None):

        @functools.wraps(original)
        def hooked(*args: Any, **kwargs: Any) -> Any:
            return hook(original, *args, **kwargs)

        setattr(owner, name, hooked)


def _choose_implementation(original: Callable[..., str], model: Any, *args: Any, **kwargs: Any) -> str:
    """GPT-Neo, SAM and a few more look their attention class up in a table of their own."""
    if (chosen := original(model, *args, **kwargs)) != NAME:
        return chosen
    modules = [sys.modules.get(each.__module__) for each in type(model).__mro__]
    values = [value for module in modules for value in getattr(module, "__dict__", {}).values()]
    tables = [each for each in values if type(each) is dict and isinstance(each.get("eager"), type)]
    if all(NAME in table for table in tables) and not model.config.model_type.startswith(_MASKED_BY_NAME):
        return chosen
    return _built_in(model, "the model knows only transformers' own attention implementations")


def _built_in(model: Any, reason: str) -> str:
    name = "sdpa" if model._supports_sdpa else "eager"
    give_way(reason, f"it runs with {name!r}")
    return name


def _keep_implementation(original: Callable[..., None], manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    if model.config._attn_implementation != NAME:
        original(manager, model, *args, **kwargs)
    elif not model._supports_flash_attn:  # That flag is how a model says that offsets can stand for its mask.
        model.set_attn_implementation(_built_in(model, "the model needs a dense mask for continuous batching"))
        original(manager, model, *args, **kwargs)
        manager._original_attn_impl = NAME  # It is put back when the manager stops.


def _keep_block_table(original: Callable[..., None], config: Any, *args: Any, **kwargs: Any) -> None:
    """With a table, a decode step reads the pages where they lie. Without, each layer gathers them first."""
    paged = config._attn_implementation == NAME and config.model_type not in _CHANGE_CACHED_STATES
    if not paged or set(group_layers_by_attn_type(config)) != {"full_attention"}:
        original(config, *args, **kwargs)
