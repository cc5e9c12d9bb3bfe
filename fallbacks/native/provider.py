"""Our C++ kernels as a provider."""

import functools

import torch

from attn_hal.fallbacks.native import library, sparse
from attn_hal.fallbacks.native.attention import AttentionPlanner
from attn_hal.fallbacks.native.merge import MergePlanner
from attn_hal.fallbacks.reference import gathering
from attn_hal.hal.ops import INDEXER_OPS, Feature, Op, Signature
from attn_hal.hal.provider import Kernel, Planner, Provider
from attn_hal.hal.settings import settings


def _load() -> library.Library | str:
    return library.load(library.PATH, settings().cpu_isa)


class NativeProvider(Provider):
    name = "native"
    ops = frozenset({Op.KVCACHE, Op.VARLEN, Op.MLA, Op.SPARSE_DECODE, Op.SPARSE_PREFILL, Op.MERGE}) | INDEXER_OPS
    features = frozenset({
        Feature.VARLEN_Q, Feature.VARLEN_KV, Feature.PAGED, Feature.SEQUSED_Q, Feature.SEQUSED_K, Feature.BATCH_IDX,
        Feature.LEFTPAD, Feature.CAUSAL, Feature.WINDOW, Feature.CHUNK, Feature.SOFTCAP, Feature.SINKS, Feature.QV,
        Feature.ONLY_QV, Feature.APPEND, Feature.VARLEN_APPEND, Feature.ROTARY, Feature.ROTARY_SEQLENS, Feature.FP8_Q,
        Feature.FP8_KV, Feature.PACKED_FP8_KV, Feature.Q_DESCALE, Feature.K_DESCALE, Feature.V_DESCALE,
        Feature.TOPK_LENGTH, Feature.LSE, Feature.LOG2, Feature.BATCH_INVARIANT,
        Feature.ALIBI, Feature.MM_PREFIX, *gathering.FEATURES,
    })  # fmt: skip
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

    def bind(self, signature: Signature) -> Kernel | Planner:
        loaded = _load()
        assert not isinstance(loaded, str)
        if signature.op in INDEXER_OPS:
            return functools.partial(sparse.fill_topk if signature.op is Op.TOPK else sparse.fill_logits, loaded)
        if signature.features & gathering.FEATURES:
            return gathering.GatheringPlanner(signature, lambda _: functools.partial(sparse.gather, loaded), self.bind)
        return MergePlanner(loaded) if signature.op is Op.MERGE else AttentionPlanner(loaded, signature)
