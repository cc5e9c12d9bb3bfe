"""Behind an alias, the package that it displaced stands by for the calls that we can't take."""

import functools
import inspect
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_compiling

from attn_hal.adapters import packages
from attn_hal.engines.dropin.vendor_spellings import left_to_the_package, with_own_plan, without_idle_descales
from attn_hal.hal.errors import UnsupportedError
from attn_hal.hal.policy import Policy, current
from attn_hal.hal.resolver import obstacle_of
from attn_hal.hal.settings import settings

_logger = logging.getLogger("attn_hal")
_PROVIDERS = {"sgl_fa3": "sgl_kernel", "flash_attn_interface": "flash_attn", "flash_attn_3": "flash_attn"}
_DECLINING = Policy(declines=True)
_HOSTS = "cpu", "meta"
_SLOWER = "ours could be slower on this device"
_standbys: list["Standby"] = []  # A function that runs while tracing can be given only a number.


class Standby:
    """One function of a displaced package. Nothing of the package is imported until a call needs it."""

    def __init__(self, module: str, name: str, function: Callable[..., Any] | None) -> None:
        self.module, self.name = module, name
        self.package = module.partition(".")[0]
        self.installed = function is not None or packages.is_installed(self.package)
        self.function = function
        self._logged: set[str] = set()

    def is_allowed(self) -> bool:
        """Not where the user has said who serves calls, or how."""
        policy = current.get()
        unused = policy.batch_invariant_override is None and policy.ordinary_inputs_override is None
        return self.installed and unused and not (policy.names or policy.explaining or self._steered)

    @functools.cached_property
    def _steered(self) -> bool:
        chosen, provider = settings(), _PROVIDERS.get(self.package, self.package)
        listed = chosen.providers or provider in chosen.disable or ("mla" in self.name and chosen.mla_providers)
        return bool(listed or chosen.batch_invariant)

    def load(self) -> bool:
        if self.function is None:
            try:
                self.function = with_own_plan(packages.load(self.module), self.name)
            except (packages.Unusable, AttributeError):
                self.installed = False
        return self.installed

    def log(self, reason: str) -> None:
        if reason not in self._logged:
            self._logged.add(reason)
            _logger.warning("attn_hal: the real %s.%s serves this call: %s", self.module, self.name, reason)


@torch.compiler.assume_constant_result
def _takes_over_in_graph(index: int, reason: str) -> bool:
    """Runs once, while the call is traced."""
    standby = _standbys[index]
    if takes_over := standby.is_allowed() and standby.load():
        standby.log(reason)
    return takes_over


@torch.compiler.assume_constant_result
def _takes_over_device(index: int, device: torch.device) -> bool:
    """Where none of our GPU kernels runs, a graph's call could land on `torch`, too late to be passed on."""
    if device.type in _HOSTS or not _standbys[index].installed:
        return False
    obstacle = "it is disabled" if "triton" in settings().disable else obstacle_of("triton", device)
    return obstacle is not None and _takes_over_in_graph(index, f"our triton provider can't run: {obstacle}")


def in_place_of(
    module: str, name: str, ours: Callable[..., Any], theirs: Callable[..., Any] | None = None
) -> Callable[..., Any]:
    """`ours`, meaning what `module.name` means, and handing that what it can't take. `theirs` is it, if at hand."""
    standby, index = Standby(module, name, theirs), len(_standbys)
    parameters = inspect.signature(ours).parameters
    names, descales = frozenset(parameters), "q_descale" in parameters
    if not (standby.installed or descales):
        return ours
    _standbys.append(standby)
    is_left = left_to_the_package(name)
    position = list(parameters).index("q_descale") if descales else 0
    takes_any_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())

    def traced(own: Any, own_keywords: Any, args: Any, kwargs: Any) -> Any:
        """The provider is chosen only when the graph runs, so this sees just what the device and arguments rule out."""
        devices = [each.device for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor)]
        if devices and _takes_over_device(index, devices[0]):
            return standby.function(*args, **kwargs)  # type: ignore[misc]
        if is_left and is_left(args, kwargs) and _takes_over_in_graph(index, _SLOWER):
            return standby.function(*args, **kwargs)  # type: ignore[misc]
        unknown = [keyword for keyword in kwargs if keyword not in names]
        if not (unknown and not takes_any_keyword and _takes_over_in_graph(index, f"it has {', '.join(unknown)}")):
            try:
                return ours(*own, **own_keywords)
            except (UnsupportedError, TypeError) as error:
                if not (_is_refusal(error) and _takes_over_in_graph(index, "it can't be part of our graph")):
                    raise
        return standby.function(*args, **kwargs)  # type: ignore[misc]

    def passed_on(refusal: Exception, own: Any, own_keywords: Any, args: Any, kwargs: Any) -> Any:
        if not standby.load():
            return ours(*own, **own_keywords)
        try:
            result = standby.function(*args, **kwargs)  # type: ignore[misc]
        except Exception as failure:
            try:
                return ours(*own, **own_keywords)  # Plain torch is better than an error.
            except (UnsupportedError, TypeError):
                raise failure from refusal
        standby.log(str(refusal).partition("\n")[0].rstrip(":"))
        return result

    @functools.wraps(ours)
    def call(*args: Any, **kwargs: Any) -> Any:
        own, own_keywords = without_idle_descales(args, kwargs, position) if descales else (args, kwargs)
        if is_compiling():
            return traced(own, own_keywords, args, kwargs)
        if not standby.is_allowed():
            return ours(*own, **own_keywords)
        if is_left and is_left(args, kwargs):
            return passed_on(UnsupportedError(_SLOWER), own, own_keywords, args, kwargs)
        token = current.set(_DECLINING)
        try:
            return ours(*own, **own_keywords)
        except (UnsupportedError, TypeError) as error:
            if not _is_refusal(error):
                raise
            refusal = error.with_traceback(None)  # Its frames would hold the tensors until a collection.
        finally:
            current.reset(token)
        return passed_on(refusal, own, own_keywords, args, kwargs)

    return call


def _is_refusal(error: Exception) -> bool:
    """Arguments that we don't know may be the package's own. Any other TypeError is the caller's mistake."""
    text = error.args[0] if error.args else ""
    return isinstance(error, UnsupportedError) or "unexpected keyword" in text or "positional arguments but" in text
