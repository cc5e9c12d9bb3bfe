"""Our C++ kernels as a provider."""

import torch

from attn_hal.fallbacks.native import library
from attn_hal.fallbacks.native.attention import AttentionPlanner
from attn_hal.fallbacks.native.merge import MergePlanner
from attn_hal.hal.provider import Planner, Provider
from attn_hal.hal.request import Op
from attn_hal.hal.settings import settings
from attn_hal.hal.signature import FA4_FEATURES, Feature, Signature


def _load() -> library.Library | str:
    return library.load(library.PATH, settings().cpu_isa)


class NativeProvider(Provider):
    name = "native"
    ops = frozenset(Op)
    features = frozenset(Feature) - FA4_FEATURES
    checks_indices = True

    def version(self) -> str | None:
        """The instruction set in use."""
        loaded = _load()
        return None if isinstance(loaded, str) else loaded.isa

    def unavailable(self, device: torch.device) -> str | None:
        if device.type != "cpu":
            return "runs only on the CPU"
        loaded = _load()
        return loaded if isinstance(loaded, str) else None

    def refusals(self, signature: Signature) -> list[str]:
        return []

    def bind(self, signature: Signature) -> Planner:
        loaded = _load()
        assert not isinstance(loaded, str)
        return MergePlanner(loaded) if signature.op is Op.MERGE else AttentionPlanner(loaded, signature)
