"""What a source of kernels must offer to be chosen."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import torch

from attn_hal.hal.ops import Feature, Op, Signature

# Takes a Request and returns (out, lse); lse may be None unless `request.return_lse`. Sparse prefill returns
# (out, max_logits, lse). A merge takes a MergeRequest and returns (v_merged, s_merged).
# The indexer's requests hold their results, which a kernel fills and returns in a tuple.
Kernel = Callable[[Any], tuple[Any, ...]]

# Ends the refusal of a kernel that is right only on such inputs.
NEEDS_ORDINARY_INPUTS = "which needs ATTN_HAL_ORDINARY_INPUTS=1"


def unsupported(features: Iterable[Feature]) -> list[str]:
    """The refusals of a kernel that does not list these."""
    return sorted(f"does not support {feature.value}" for feature in features)


class Planner(ABC):
    """Returned by `bind` in place of a kernel, to do host work once per geometry and not once per call."""

    @abstractmethod
    def plan(self, request: Any) -> Kernel:
        """A kernel for every request that differs from this one only in its tensors' addresses and values.

        It must keep none of the request's tensors.
        """

    def warm(self, request: Any) -> None:
        """Compile all that this request's signature may need, at any length and batch size."""
        self.plan(request)


class Provider(ABC):
    """A named set of kernels. An op or feature that it does not declare is refused on its behalf."""

    name: ClassVar[str]
    ops: ClassVar[frozenset[Op]]
    features: ClassVar[frozenset[Feature]]
    # A plug-in's place in the default order: just ahead of this provider.
    before: ClassVar[str] = "triton"
    # True if the kernels check lengths, offsets and page numbers themselves. Otherwise the resolver does, on the CPU.
    checks_indices: ClassVar[bool] = False
    # The interface that a plug-in was written against. It is given no op or feature of a later one.
    api_version: ClassVar[int] = 1

    def version(self) -> str | None:
        """The version of what it wraps, if that is installed."""
        return None

    def unavailable(self, device: torch.device) -> str | None:
        """Why it can serve nothing on this device. `refusals` and `bind` are called only where this is None."""
        return None

    def only_when_named(self, device: torch.device) -> str | None:
        """Why the default order passes it over on this device, though it works there."""
        return None

    @abstractmethod
    def refusals(self, signature: Signature) -> list[str]:
        """Every reason, beyond undeclared ops and features, not to serve such calls. It runs no kernel."""

    @abstractmethod
    def bind(self, signature: Signature) -> Kernel | Planner:
        """The kernel for a signature that has no refusals."""
