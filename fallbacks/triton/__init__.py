"""Our own GPU kernels. Triton itself is imported only once a device that could use it is asked about."""

import importlib.metadata
import importlib.util

import torch

from attn_hal.fallbacks.reference import gathering
from attn_hal.fallbacks.triton import features
from attn_hal.hal.ops import INDEXER_OPS, Feature, Op, Signature
from attn_hal.hal.provider import Kernel, Planner, Provider
from attn_hal.hal.tensors import FP8_DTYPES

MAX_HEAD_SIZE = 1024
MAX_VALUE_HEAD_SIZE = 512


class TritonProvider(Provider):
    name = "triton"
    ops = frozenset({Op.KVCACHE, Op.VARLEN, Op.MLA, Op.SPARSE_DECODE, Op.SPARSE_PREFILL, Op.MERGE}) | INDEXER_OPS
    features = features.PORTABLE | features.APPEND | gathering.FEATURES

    def version(self) -> str | None:
        # Vendors publish the `triton` package under names of their own.
        for distribution in ("triton", *importlib.metadata.packages_distributions().get("triton", ())):
            try:
                return importlib.metadata.version(distribution)
            except importlib.metadata.PackageNotFoundError:
                continue
        return None

    def only_when_named(self, device: torch.device) -> str | None:
        return "takes CPU tensors, in its slow interpreter, only when named" if device.type == "cpu" else None

    def unavailable(self, device: torch.device) -> str | None:
        if device.type not in ("cpu", "cuda", "xpu"):
            return f"has no backend for {device.type}"
        if importlib.util.find_spec("triton") is None:
            return "Triton is not installed"
        from attn_hal.fallbacks.triton.health import obstacle

        return obstacle(device)

    def refusals(self, signature: Signature) -> list[str]:
        if signature.op is Op.MERGE:
            return []
        if signature.op in INDEXER_OPS:
            from attn_hal.fallbacks.triton import indexer

            return indexer.refusals(signature)
        if signature.features & gathering.FEATURES:
            signature = gathering.on_plain_keys(signature)
        reasons = []
        if signature.q_dtype not in (torch.bfloat16, torch.float16, *FP8_DTYPES):
            reasons.append(f"has no kernel for a {signature.q_dtype} q")
        if signature.dim > MAX_HEAD_SIZE or signature.dim_v > MAX_VALUE_HEAD_SIZE:
            reasons.append(f"takes head sizes up to {MAX_HEAD_SIZE}, and {MAX_VALUE_HEAD_SIZE} for V")
        if Feature.PACKED_FP8_KV in signature.features and not signature.aligned:
            reasons.append("needs q and the 656-byte cache aligned to 16 bytes")
        if reasons:
            return reasons
        from attn_hal.fallbacks.triton.portable.tiles import least_shared_memory
        from attn_hal.fallbacks.triton.target import target_of

        needed, available = least_shared_memory(signature), target_of(signature.device).shared_memory
        return [f"needs {needed} bytes of shared memory, and the device has {available}"] * (needed > available)

    def bind(self, signature: Signature) -> Kernel | Planner:
        from attn_hal.fallbacks.triton import compat, indexer
        from attn_hal.fallbacks.triton.append import AppendPlanner
        from attn_hal.fallbacks.triton.gather import attention_planner
        from attn_hal.fallbacks.triton.merge import MergePlanner
        from attn_hal.fallbacks.triton.target import portable_target, target_of
        from attn_hal.fallbacks.triton.trial import FallingBack

        target = target_of(signature.device)
        if signature.op is Op.MERGE:
            return MergePlanner(target)
        attention = AppendPlanner if Feature.APPEND in signature.features else attention_planner
        planner = indexer.planner if signature.op in INDEXER_OPS else attention
        if target.gluon and not compat.is_known():
            return FallingBack(planner(signature, target), planner(signature, portable_target(signature.device)))
        return planner(signature, target)
