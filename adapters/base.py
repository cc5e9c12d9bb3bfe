"""What every adapter shares. An adapter is one vendor package, and a route is one family of kernels in it."""

import functools
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, ClassVar

import torch

from attn_hal.adapters import packages
from attn_hal.adapters.binaries import architecture_mismatch
from attn_hal.adapters.operands import with_regular_strides
from attn_hal.adapters.packages import Unusable
from attn_hal.detect import DeviceInfo
from attn_hal.hal.devices import on_own_device
from attn_hal.hal.ops import Feature, Op, Request, Signature
from attn_hal.hal.provider import NEEDS_ORDINARY_INPUTS, Kernel, Planner, Provider, unsupported
from attn_hal.hal.settings import device_info

HALF_DTYPES = (torch.bfloat16, torch.float16)


class Route(Planner):
    """Kernels with one set of rules. `__init__` imports them, and it or `refusals` may raise Unusable."""

    label: ClassVar[str]
    ops: ClassVar[frozenset[Op]]
    features: ClassVar[frozenset[Feature]]
    families: ClassVar[tuple[str, ...]]  # as in DeviceInfo.family
    modules: ClassVar[tuple[str, ...]]  # the first that exists is used
    distributions: ClassVar[tuple[str, ...]]  # whose metadata speaks for them
    binaries: ClassVar[tuple[str, ...]] = ()  # patterns that start beside the top-level package
    takes_num_splits: ClassVar[bool] = False  # whether its kernel is handed num_splits=1

    def __init__(self, device: DeviceInfo) -> None:
        self.device = device
        libraries = [path for root in self.roots() for each in self.binaries for path in packages.files(root, each)]
        if mismatch := architecture_mismatch(libraries, device):
            raise Unusable(mismatch)
        self.module = packages.load(*self.modules, distributions=self.distributions)

    @classmethod
    def roots(cls) -> list[str]:
        return list(dict.fromkeys(name.partition(".")[0] for name in cls.modules))

    @abstractmethod
    def refusals(self, signature: Signature) -> Iterable[str]:
        """Every reason, beyond undeclared features, not to serve such calls."""

    @abstractmethod
    def launcher(self, request: Request) -> Kernel:
        """As `Planner.plan`."""

    def plan(self, request: Request) -> Kernel:
        return on_own_device(with_regular_strides(self.launcher(request), request), request.query.device)


class Adapter(Provider):
    """Serves each call by the first of its routes that has nothing against it."""

    routes: ClassVar[tuple[type[Route], ...]]

    def __init_subclass__(cls) -> None:
        cls.ops = frozenset().union(*(route.ops for route in cls.routes))
        cls.features = frozenset().union(*(route.features for route in cls.routes))

    def __init__(self) -> None:
        self._opened: dict[tuple[type[Route], DeviceInfo], Route | str] = {}

    @functools.cached_property
    def _installed(self) -> bool:
        return any(packages.is_installed(root) for route in self.routes for root in route.roots())

    def version(self) -> str | None:
        names = dict.fromkeys(name for route in self.routes for name in route.distributions)
        found = {name: installed.version for name in names if (installed := packages.distribution(name))}
        if len(found) == 1:
            return next(iter(found.values()))
        return ", ".join(f"{name} {version}" for name, version in found.items()) or None

    def unavailable(self, device: torch.device) -> str | None:
        if not self._installed:
            return "not installed"
        info = device_info(device)
        reasons: dict[str, list[str]] = {}
        for label, route in self._routes(info, self.ops):
            if isinstance(route, Route):
                return None
            reasons[label] = [route]
        return "; ".join(_labelled(reasons)) or f"has no kernel for {info}"

    def refusals(self, signature: Signature) -> list[str]:
        route = self._route(signature)
        return [] if isinstance(route, Route) else route

    def bind(self, signature: Signature) -> Route:
        route = self._route(signature)
        assert isinstance(route, Route)
        return route

    def _routes(self, device: DeviceInfo, ops: Collection[Op]) -> Iterator[tuple[str, Route | str]]:
        """Each route for these ops on this device, or why it is broken. One is imported only when reached."""
        for route in self.routes:
            if device.family in route.families and not route.ops.isdisjoint(ops):
                if (route, device) not in self._opened:
                    self._opened[route, device] = _attempt(route, device)
                yield route.label, self._opened[route, device]

    def _route(self, signature: Signature) -> Route | list[str]:
        device = device_info(signature.device)
        refusals: dict[str, list[str]] = {}
        for label, route in self._routes(device, [signature.op]):
            reasons = route if isinstance(route, str) else _attempt(self._objections, route, signature)
            if isinstance(route, Route) and not reasons:
                return route
            refusals[label] = [reasons] if isinstance(reasons, str) else reasons
        return _labelled(refusals) or [f"has no {signature.op.value} for {device}"]

    def _objections(self, route: Route, signature: Signature) -> list[str]:
        # The resolver names the features that no route has.
        reasons = unsupported((signature.features & self.features) - route.features)
        if signature.single_split and not route.takes_num_splits:
            reasons.append("does not support num_splits=1")
        if signature.empty:
            reasons.append("does not take empty tensors")
        if not signature.plain_scale:
            reasons.append("needs a softmax_scale of at least 2**-10")
        return [*reasons, *route.refusals(signature)]


def _attempt(step: Callable[..., Any], *args: Any) -> Any:
    """The step's result, or why it failed: a broken route must not hide the package's sound ones."""
    try:
        return step(*args)
    except Unusable as error:
        return str(error)
    except (Exception, SystemExit) as error:
        return f"raised {type(error).__name__}: {error}"


def _labelled(reasons: Mapping[str, list[str]]) -> list[str]:
    """One entry for each route, and one in all for routes that agree."""
    labels: dict[str, list[str]] = {}
    for label, each in reasons.items():
        labels.setdefault(", ".join(each), []).append(label)
    return [f"[{', '.join(names)}] {text}" for text, names in labels.items() if text]


def unless_ordinary(signature: Signature, habit: str = "loads slots that no query sees") -> Iterator[str]:
    """For kernels that go wrong on inputs that the contract allows, and that no engine produces."""
    if not signature.ordinary_inputs:
        yield f"{habit}, {NEEDS_ORDINARY_INPUTS}"


def dtype_refusals(signature: Signature, allowed: Collection[torch.dtype] = HALF_DTYPES) -> Iterator[str]:
    """For kernels that want q and the keys in one type."""
    if signature.q_dtype not in allowed:
        yield f"q is {signature.q_dtype}, not {' or '.join(map(str, allowed))}"
    elif signature.kv_dtype != signature.q_dtype:
        yield f"the cache is {signature.kv_dtype} and q is {signature.q_dtype}"
