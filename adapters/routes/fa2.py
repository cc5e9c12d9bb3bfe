"""FlashAttention 2: its limits, and the two functions of the upstream package, on CUDA, ROCm and DCU."""

import functools
import math
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from attn_hal.adapters import operands
from attn_hal.adapters.base import dtype_refusals
from attn_hal.adapters.functions import entry_point
from attn_hal.adapters.packages import Unusable
from attn_hal.adapters.routes.flash_attention import (
    COMMON_FEATURES,
    FlashAttention,
    half_varlen_refusals,
    score_options,
    split_hint,
    varlen_keys,
)
from attn_hal.detect import DeviceInfo
from attn_hal.hal.ops import Feature, Request, Signature
from attn_hal.hal.provider import Kernel

NVIDIA_FAMILIES = ("sm80", "sm90", "sm100", "sm110", "sm120")
_PAGE_STEPS = {"cuda": 256, "rocm": 128}
_DCU_PAGE = 64
_SHARED = ("softmax_scale", "causal", "softcap")


def fa2_refusals(signature: Signature, size_step: int = 8) -> Iterator[str]:
    yield from dtype_refusals(signature)
    if signature.dim != signature.dim_v or signature.dim > 256 or signature.dim % size_step:
        yield f"head sizes {signature.dim}/{signature.dim_v} are not one multiple of {size_step} up to 256"


def empty_rows_negative(lse: Tensor) -> Tensor:
    """FA2 gives an empty row an LSE of +inf."""
    return lse.nan_to_num_(math.nan, -math.inf, -math.inf)


def unfolded_longest_query(request: Request) -> int:
    """Told of one query token, FA2's varlen folds the heads into rows, on the belief that no sequence has none."""
    return max(operands.longest_query(request), 2)


class Fa2(FlashAttention):
    label = "FA2"
    families = (*NVIDIA_FAMILIES, "rocm", "dcu")
    # No window: it loads the whole tile in which one begins.
    features = COMMON_FEATURES | {Feature.BATCH_IDX}
    takes_num_splits = True

    def __init__(self, device: DeviceInfo) -> None:
        super().__init__(device)
        homes = self.module, getattr(self.module, "flash_attn_interface", None)
        if any(getattr(home, "USE_TRITON_ROCM", False) for home in homes):
            raise Unusable("this is AMD's Triton build, which ignores block_table and lays its LSE out otherwise")
        self._entry_points = functools.cache(self._entry_point)
        self._entry_points(varlen=True)

    def _entry_point(self, varlen: bool) -> Any:
        if varlen:
            keywords = "k", "v", "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k", "return_attn_probs"
            return entry_point(self.module, "flash_attn_varlen_func", "q", *keywords, *_SHARED)
        keywords = (
            "k_cache",
            "v_cache",
            "cache_seqlens",
            "cache_batch_idx",
            "block_table",
            "num_splits",
            "return_softmax_lse",
        )
        return entry_point(self.module, "flash_attn_with_kvcache", "q", *keywords, *_SHARED)

    def kernel_refusals(self, signature: Signature) -> Iterator[str]:
        self._entry_points(varlen=varlen_keys(signature))
        yield from fa2_refusals(signature)
        yield from half_varlen_refusals(signature)
        kind, page_size = self.device.kind, signature.page_size
        if kind != "cuda" and Feature.SOFTCAP in signature.features:
            yield f"ignores softcap on {kind}"
        if Feature.VARLEN_Q in signature.features and not varlen_keys(signature):
            yield "takes no cu_seqlens_q with a cache"
        if page_size is not None and kind == "dcu" and page_size != _DCU_PAGE:
            yield f"page size {page_size} is not {_DCU_PAGE}"
        if page_size is not None and page_size % _PAGE_STEPS.get(kind, 1):
            yield f"page size {page_size} is not a multiple of {_PAGE_STEPS[kind]}"

    def attention(self, request: Request) -> Kernel:
        launch = self._varlen_kernel(request) if operands.has_varlen_keys(request) else self._cached(request)
        wants_lse = operands.needs_lse(request)

        def attend(each: Request) -> tuple[Tensor, Tensor | None]:
            out, lse = launch(each)[:2]
            return out.contiguous(), empty_rows_negative(lse) if wants_lse else None

        return attend

    def _varlen_kernel(self, request: Request) -> Kernel:
        varlen = functools.partial(
            self._entry_points(varlen=True), max_seqlen_q=unfolded_longest_query(request),
            max_seqlen_k=request.cache.shape[0], return_attn_probs=True, **score_options(request),
        )  # fmt: skip
        return lambda each: varlen(
            q=each.q, k=each.k, v=each.v, cu_seqlens_q=each.cu_seqlens_q, cu_seqlens_k=each.cu_seqlens_k
        )

    def _cached(self, request: Request) -> Kernel:
        # It cuts its splits by the table's width, and would stop short of a length that has outgrown it.
        table, lengths = operands.whole_rows(request), operands.key_lengths(request)
        paged = request.page_table is not None
        with_kvcache = functools.partial(
            self._entry_points(varlen=False), num_splits=split_hint(request), return_softmax_lse=True,
            **score_options(request),
        )  # fmt: skip
        return lambda each: with_kvcache(
            q=each.q, k_cache=each.k, v_cache=each.v, cache_seqlens=lengths(each),
            cache_batch_idx=each.cache_batch_idx, block_table=table(each) if paged else None,
        )  # fmt: skip
