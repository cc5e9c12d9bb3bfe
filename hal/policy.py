"""The overrides in force: who may be asked, and in what mode."""

import functools
import sys
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from attn_hal.hal import registry
from attn_hal.hal.fastpath.table import FastPath
from attn_hal.hal.ops import FLASH_MLA_OPS, Op, Signature
from attn_hal.hal.provider import Kernel, Planner
from attn_hal.hal.settings import require_known, settings, split_names

_SGLANG_POOLS = "sglang.srt.mem_cache.memory_pool"
Choice = tuple[str, Kernel | Planner]  # a provider's name, and what it has bound


class Layer(NamedTuple):
    """Requests that differ only in their lengths: one validation and one choice of provider hold for them all."""

    takes: Callable[[tuple[int, ...]], bool]  # whether a geometry's sizes keep to its shape rules
    layout: dict[str, Any]  # the members of its signature that change with sizes and strides
    plan: Callable[[Any], Kernel]


@dataclass(eq=False)
class Policy:
    """One set of overrides, with the choices made under it."""

    names: tuple[str, ...] = ()
    batch_invariant_override: bool | None = None
    explaining: bool = False
    declines: bool = False  # Another package stands by, so `torch` is no answer on an accelerator.
    ordinary_inputs_override: bool | None = None
    choices: dict[Signature, Choice] = field(default_factory=dict)
    layers: OrderedDict[Hashable, tuple[Layer, ...]] = field(default_factory=OrderedDict)
    fastpath: FastPath = field(default_factory=FastPath)

    @property
    def batch_invariant(self) -> bool:
        override = self.batch_invariant_override
        return settings().batch_invariant if override is None else override

    @property
    def ordinary_inputs(self) -> bool:
        """SGLang zeroes its pools and tables, as its own vendor backends need."""
        said = (self.ordinary_inputs_override, settings().ordinary_inputs, _SGLANG_POOLS in sys.modules)
        return next(each for each in said if each is not None)

    def named(self, op: Op) -> tuple[str, ...]:
        """The order that the user asked for; empty where the default applies."""
        if self.names:
            return self.names
        environment, known = settings(), registry.names()
        require_known("ATTN_HAL_PROVIDERS", environment.providers, known)
        require_known("ATTN_HAL_MLA_PROVIDERS", environment.mla_providers, known)
        require_known("ATTN_HAL_DISABLE", environment.disable, known)
        return (environment.mla_providers if op in FLASH_MLA_OPS else ()) or environment.providers

    @property
    def disabled(self) -> tuple[str, ...]:
        return () if self.names else settings().disable


@functools.cache
def _policy(names: tuple[str, ...], batch_invariant: bool | None, ordinary_inputs: bool | None) -> Policy:
    """Equal overrides share one policy, so entering `use` again finds its choices made."""
    return Policy(names, batch_invariant, ordinary_inputs_override=ordinary_inputs)


current: ContextVar[Policy] = ContextVar("attn_hal_policy", default=_policy((), None, None))  # noqa: B039


@contextmanager
def in_force(policy: Policy) -> Iterator[None]:
    token = current.set(policy)
    try:
        yield
    finally:
        current.reset(token)


@contextmanager
def use(*providers: str, batch_invariant: bool | None = None, ordinary_inputs: bool | None = None) -> Iterator[None]:
    """Allow only these providers, in this order, in this thread or task. What is left out keeps its outer setting."""
    for name in providers:
        if not isinstance(name, str):
            raise TypeError(f"use() got {name!r}, expected provider names, as in use('triton', 'torch')")
    for name, switch in (("batch_invariant", batch_invariant), ("ordinary_inputs", ordinary_inputs)):
        if switch not in (None, False, True):
            raise TypeError(f"{name} is {switch!r}, expected a bool")
    names = split_names(providers)
    if not names and (providers or (batch_invariant is None and ordinary_inputs is None)):
        raise ValueError(f"use() got no provider, expected some of: {', '.join(registry.names())}")
    require_known("use()", names, registry.names())
    outer = current.get()
    mode = outer.batch_invariant_override if batch_invariant is None else batch_invariant
    promise = outer.ordinary_inputs_override if ordinary_inputs is None else ordinary_inputs
    with in_force(_policy(names or outer.names, mode, promise)):
        yield
