"""vLLM's builds of FlashMLA and FlashAttention. The latter has one function, for packed queries."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from torch import Tensor

from attn_hal.adapters import operands
from attn_hal.adapters.base import Adapter, ask_vendor, entry_point
from attn_hal.adapters.routes import fa2, fa3
from attn_hal.adapters.routes.flash_attention import (
    COMMON_FEATURES,
    FlashAttention,
    needs_lse,
    packed_keys,
    score_options,
    split_hint,
)
from attn_hal.adapters.routes.mla import FlashMla
from attn_hal.detect import DeviceInfo
from attn_hal.hal.provider import Kernel
from attn_hal.hal.request import Op, Request, table_row_capacity
from attn_hal.hal.signature import Feature, Signature

# Longer than any sequence, and small enough for the kernels' int32 sums.
_ENDLESS = 2**29
_KEYWORDS = (
    "q", "k", "v", "max_seqlen_q", "cu_seqlens_q", "max_seqlen_k", "cu_seqlens_k", "seqused_k", "block_table",
    "softmax_scale", "causal", "softcap", "return_softmax_lse", "fa_version",
)  # fmt: skip


class _FlashMla(FlashMla):
    modules = ("vllm.v1.attention.ops.flashmla", "vllm.attention.ops.flashmla")
    distributions = ("vllm",)
    binaries = ("vllm/_flashmla_C*.so",)

    def refusals(self, signature: Signature) -> Iterator[str]:
        form = "dense" if signature.op is Op.MLA else "sparse"
        ask_vendor(self.module, [f"is_flashmla_{form}_supported", "is_flashmla_supported"])
        return super().refusals(signature)


class _FlashAttention(FlashAttention):
    modules = ("vllm.vllm_flash_attn",)
    distributions = ("vllm",)
    generation: ClassVar[int]
    keywords: ClassVar[tuple[str, ...]] = ()

    def __init__(self, device: DeviceInfo) -> None:
        super().__init__(device)
        ask_vendor(self.module, ["is_fa_version_supported"], self.generation)
        self._varlen = entry_point(self.module, "flash_attn_varlen_func", *_KEYWORDS, *self.keywords)

    def varlen(self, request: Request, **options: Any) -> Callable[..., Any]:
        # Left alone, fa_version is 2, which drops q_v and the descales.
        return functools.partial(
            self._varlen, fa_version=self.generation, return_softmax_lse=True, **score_options(request), **options
        )


class _Fa3(_FlashAttention):
    label = "FA3"
    families = ("sm90",)
    # This fork starts loading exactly where a window begins.
    features = fa3.FA3_FEATURES | {Feature.WINDOW}
    binaries = ("vllm/vllm_flash_attn/_vllm_fa3_C*.so",)
    wide_offsets = True
    generation = 3
    keywords = ("q_v", "window_size", "q_descale", "k_descale", "v_descale", "num_splits", "out")

    def kernel_refusals(self, signature: Signature) -> Iterator[str]:
        yield from fa3.fa3_refusals(signature, self.device)
        if packed_keys(signature) and Feature.WINDOW in signature.features:
            yield "reads on into the next packed sequence, and so behind its window"

    def attention(self, request: Request) -> Kernel:
        cached, (left, right) = not operands.has_packed_keys(request), request.window
        # Any window makes it load key by key. And it takes an open left side to end at max_seqlen_k.
        if left < 0 and (right > 0 or (cached and fa3.may_load_whole_tiles(request))):
            left = _ENDLESS
        left = min(left, _ENDLESS)
        varlen = self.varlen(
            request,
            max_seqlen_q=operands.longest_query(request),
            # Otherwise this only guides the splits. It drops a window that reaches as far.
            max_seqlen_k=max(_most_keys(request), left + 2),
            window_size=(left, right),
            num_splits=split_hint(request),
        )
        offsets, scales = operands.query_offsets(request), fa3.descales(request)
        table, lengths = (operands.pages(request), operands.key_lengths(request)) if cached else (None, None)
        flat, wants_lse = request.cu_seqlens_q is not None, needs_lse(request)

        def launch(each: Request) -> tuple[Tensor, Tensor | None]:
            q, qv, out = each.query, each.qv, None if each.out is None else each.new_out()
            if not flat:
                q, qv, out = (None if tensor is None else tensor.flatten(0, 1) for tensor in (q, qv, out))
            if table is None or lengths is None:
                result = varlen(
                    q=q, k=each.k, v=each.v, q_v=qv, out=out, cu_seqlens_q=offsets(each),
                    cu_seqlens_k=each.cu_seqlens_k, **scales(each),
                )  # fmt: skip
            else:
                result = varlen(
                    q=q, k=each.k, v=each.v, q_v=qv, out=out, cu_seqlens_q=offsets(each), block_table=table(each),
                    seqused_k=lengths(each), **scales(each),
                )  # fmt: skip
            return result[0], result[1] if wants_lse else None

        return operands.with_packed_queries(launch, request)


class _Fa2(_FlashAttention):
    label = "FA2"
    families = fa2.NVIDIA_FAMILIES
    features = COMMON_FEATURES
    binaries = ("vllm/vllm_flash_attn/_vllm_fa2_C*.so",)
    generation = 2

    def kernel_refusals(self, signature: Signature) -> Iterator[str]:
        yield from fa2.fa2_refusals(signature)
        if not packed_keys(signature) and (signature.page_size or 1) % 16:
            yield "takes a cache only in pages of a multiple of 16"
        if signature.single_query and signature.page_size and signature.features & {Feature.PACKED_Q, Feature.LSE}:
            yield "splits a decode only on terms that cu_seqlens_q or return_softmax_lse may break"

    def attention(self, request: Request) -> Kernel:
        paged, wants_lse = request.page_table is not None, needs_lse(request)
        # A plain decode may fold its heads into rows, which is what lets it split the keys.
        folds = paged and request.cu_seqlens_q is None and not wants_lse
        longest = operands.longest_query(request) if folds else fa2.unfolded_longest_query(request)
        varlen = self.varlen(request, max_seqlen_q=longest)
        offsets, lengths = operands.query_offsets(request), operands.key_lengths(request)

        def launch(each: Request) -> tuple[Tensor, Tensor | None]:
            keys = {"cu_seqlens_k": each.cu_seqlens_k}
            if paged:
                keys = {"block_table": each.page_table, "seqused_k": lengths(each)}
            # It cuts its splits by max_seqlen_k, which must hold for every replay.
            out, lse = varlen(
                q=each.query.flatten(0, -3), k=each.k, v=each.v, cu_seqlens_q=offsets(each),
                max_seqlen_k=_most_keys(each), **keys,
            )  # fmt: skip
            return out.contiguous(), fa2.empty_rows_negative(lse) if wants_lse else None

        return operands.with_packed_queries(launch, request)


def _most_keys(request: Request) -> int:
    if request.page_table is None:
        return request.cache.shape[-3]
    return min(table_row_capacity(request.page_table) * request.cache.shape[1], _ENDLESS)


class VllmProvider(Adapter):
    name = "vllm"
    routes = (_FlashMla, _Fa3, _Fa2)
