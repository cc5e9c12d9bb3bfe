"""FlashAttention 2: its limits, and the two functions of the upstream package, on CUDA, ROCm and DCU."""

import functools
import math
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from attn_hal.adapters import operands, rows
from attn_hal.adapters.base import dtype_refusals
from attn_hal.adapters.functions import entry_point, parameters
from attn_hal.adapters.packages import Unusable
from attn_hal.adapters.routes.flash_attention import (
    COMMON_FEATURES,
    FlashAttention,
    half_varlen_refusals,
    score_options,
    split_hint,
    varlen_keys,
    window_refusals,
)
from attn_hal.detect import DeviceInfo
from attn_hal.hal.ops import Feature, Request, Signature
from attn_hal.hal.provider import Kernel

NVIDIA_FAMILIES = ("sm80", "sm90", "sm100", "sm110", "sm120")
_PAGE_STEPS = {"cuda": 256, "rocm": 128}
_DCU_PAGE = _DCU_MOST_SINKS = 64
# Below this, Hygon's paged varlen takes every sequence to have as many queries as the next.
_DCU_LEAST_PREFILL = 16
_SHARED = ("softmax_scale", "causal", "softcap", "window_size")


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
    features = COMMON_FEATURES | {Feature.BATCH_IDX, Feature.WINDOW}
    takes_num_splits = True

    def __init__(self, device: DeviceInfo) -> None:
        super().__init__(device)
        homes = self.module, getattr(self.module, "flash_attn_interface", None)
        if any(getattr(home, "USE_TRITON_ROCM", False) for home in homes):
            raise Unusable("this is AMD's Triton build, which ignores block_table and lays its LSE out otherwise")
        self._entry_points = functools.cache(self._entry_point)
        if "s_aux" in parameters(self._entry_points(varlen=True)) and device.kind == "dcu":
            self.sinks_keyword = "s_aux"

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
        yield from window_refusals(signature)
        if Feature.VARLEN_Q in signature.features and not varlen_keys(signature):
            yield from self._packed_refusals(signature)
        if page_size is not None and kind == "dcu" and page_size != _DCU_PAGE:
            yield f"page size {page_size} is not {_DCU_PAGE}"
        if page_size is not None and page_size % _PAGE_STEPS.get(kind, 1):
            yield f"page size {page_size} is not a multiple of {_PAGE_STEPS[kind]}"

    def _packed_refusals(self, signature: Signature) -> Iterator[str]:
        if signature.page_size is None:
            yield "takes cu_seqlens_q on a cache only with a page_table"
        if signature.single_split:
            yield "takes num_splits=1 only without cu_seqlens_q"
        if signature.single_query:
            return
        takes, dcu = parameters(self._entry_points(varlen=True)), self.device.kind == "dcu"
        if "block_table" not in takes or (dcu and "seqused_k" not in takes):
            yield "this release takes no cu_seqlens_q with a page_table"
        if dcu and Feature.LSE in signature.features:
            yield f"takes no {Feature.LSE.value} in a paged prefill on dcu"
        if dcu and Feature.SINKS in signature.features:
            yield from self.own_sinks_refusals(signature)
        if dcu and signature.dim % 64:
            yield "takes a paged prefill on dcu only with head sizes in multiples of 64"

    def own_sinks_refusals(self, signature: Signature) -> Iterator[str]:
        yield from super().own_sinks_refusals(signature)
        if self.sinks_keyword and (signature.q_dtype != signature.sinks_dtype or signature.heads > _DCU_MOST_SINKS):
            yield f"takes sinks in q's type, for at most {_DCU_MOST_SINKS} heads"

    def own_sinks(self, request: Request) -> tuple[str, ...]:
        packed = request.cu_seqlens_q is not None and request.page_table is not None  # There is no LSE to join them by.
        if self.sinks_keyword and packed and request.sinks is not None:
            return (self.sinks_keyword,)
        return super().own_sinks(request)

    def attention(self, request: Request) -> Kernel:
        if operands.has_varlen_keys(request):
            launch = self._varlen_kernel(request)
        elif request.cu_seqlens_q is None:
            launch = self._cached(request)
        elif rows.has_few_queries(request, _DCU_LEAST_PREFILL - 1 if self.device.kind == "dcu" else 1):
            launch = self._packed_decode(request)
        else:
            launch = self._packed_prefill(request)
        wants_lse = operands.needs_lse(request) and not self.own_sinks(request)

        def attend(each: Request) -> tuple[Tensor, Tensor | None]:
            out, lse = launch(each)[:2]
            return out.contiguous(), empty_rows_negative(lse) if wants_lse else None

        return attend

    def _varlen(self, request: Request) -> Any:
        sizes = {"max_seqlen_q": unfolded_longest_query(request), "max_seqlen_k": operands.most_keys(request)}
        return self._caller(request, self._entry_points(varlen=True), **sizes)

    def _with_kvcache(self, request: Request) -> Any:
        function = self._entry_points(varlen=False)
        return self._caller(request, function, num_splits=split_hint(request), return_softmax_lse=True)

    def _caller(self, request: Request, function: Any, **options: Any) -> Any:
        """It takes a request, for its sinks, ahead of the keywords."""
        function = functools.partial(function, window_size=request.window, **score_options(request), **options)
        sinks = self.own_sinks(request)
        return lambda each, **keywords: function(**keywords, **dict.fromkeys(sinks, each.sinks))

    def _packed_decode(self, request: Request) -> Kernel:
        """Varlen would not split the keys."""
        with_kvcache, spread = self._with_kvcache(request), rows.spreader(request)
        wants_lse = operands.needs_lse(request)

        def launch(each: Any) -> tuple[Tensor, Tensor | None]:
            lengths, table = spread(each)
            out, lse = with_kvcache(
                each, q=each.q.unsqueeze(1), k_cache=each.k, v_cache=each.v, cache_seqlens=lengths, block_table=table
            )
            return out[:, 0], lse[..., 0].T.contiguous() if wants_lse else None

        return launch

    def _packed_prefill(self, request: Request) -> Kernel:
        varlen, table, lengths = self._varlen(request), operands.whole_rows(request), operands.key_lengths(request)
        dcu = self.device.kind == "dcu"

        def launch(each: Request) -> Any:
            tensors = {"q": each.q, "k": each.k, "v": each.v, "cu_seqlens_q": each.cu_seqlens_q}
            if dcu:
                return varlen(each, **tensors, block_table=table(each), seqused_k=lengths(each)), None
            offsets = operands.offsets_of(lengths(each))
            return varlen(each, **tensors, block_table=table(each), cu_seqlens_k=offsets, return_attn_probs=True)

        return launch

    def _varlen_kernel(self, request: Request) -> Kernel:
        varlen = functools.partial(self._varlen(request), return_attn_probs=True)
        return lambda each: varlen(
            each, q=each.q, k=each.k, v=each.v, cu_seqlens_q=each.cu_seqlens_q, cu_seqlens_k=each.cu_seqlens_k
        )

    def _cached(self, request: Request) -> Kernel:
        # It cuts its splits by the table's width, and would stop short of a length that has outgrown it.
        table, lengths = operands.whole_rows(request), operands.key_lengths(request)
        paged, with_kvcache = request.page_table is not None, self._with_kvcache(request)
        return lambda each: with_kvcache(
            each, q=each.q, k_cache=each.k, v_cache=each.v, cache_seqlens=lengths(each),
            cache_batch_idx=each.cache_batch_idx, block_table=table(each) if paged else None,
        )  # fmt: skip
