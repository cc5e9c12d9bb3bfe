"""vLLM's builds of FlashMLA and FlashAttention. The latter has one function, for varlen queries."""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from torch import Tensor

from attn_hal.adapters import operands
from attn_hal.adapters.base import Adapter
from attn_hal.adapters.functions import ask_vendor, entry_point, taking
from attn_hal.adapters.routes import fa2, fa3
from attn_hal.adapters.routes.flash_attention import (
    COMMON_FEATURES,
    FlashAttention,
    score_options,
    split_hint,
    varlen_keys,
)
from attn_hal.adapters.routes.mla import FlashMla
from attn_hal.detect import DeviceInfo
from attn_hal.hal.ops import Feature, Op, Request, Signature
from attn_hal.hal.provider import Kernel
from attn_hal.hal.tensors import table_row_capacity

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

    def varlen(self, request: Request, names: tuple[str, ...], **options: Any) -> Callable[..., Any]:
        """Takes q, k, v, cu_seqlens_q, and then `names`."""
        # Left alone, fa_version is 2, which drops q_v and the descales.
        options |= score_options(request) | {"fa_version": self.generation, "return_softmax_lse": True}
        return taking(self._varlen, ("q", "k", "v", "cu_seqlens_q", *names), **options)


class _Fa3(_FlashAttention):
    label = "FA3"
    families = ("sm90",)
    # This fork starts loading exactly where a window begins.
    features = fa3.FA3_FEATURES | {Feature.WINDOW}
    binaries = ("vllm/vllm_flash_attn/_vllm_fa3_C*.so",)
    wide_offsets = takes_num_splits = True
    generation = 3
    keywords = ("q_v", "window_size", *fa3.DESCALES, "num_splits", "out")

    def kernel_refusals(self, signature: Signature) -> Iterator[str]:
        yield from fa3.fa3_refusals(signature, self.device)
        if varlen_keys(signature) and Feature.WINDOW in signature.features:
            yield "reads on into the next varlen sequence, and so behind its window"

    def attention(self, request: Request) -> Kernel:
        cached, (left, right) = not operands.has_varlen_keys(request), request.window
        # Any window makes it load key by key. And it takes an open left side to end at max_seqlen_k.
        if left < 0 and (right > 0 or (cached and fa3.may_load_whole_tiles(request))):
            left = _ENDLESS
        left = min(left, _ENDLESS)
        varlen = self.varlen(
            request,
            ("q_v", "out", *fa3.DESCALES, *_key_names(cached)),
            max_seqlen_q=operands.longest_query(request),
            # Otherwise this only guides the splits. It drops a window that reaches as far.
            max_seqlen_k=max(_most_keys(request), left + 2),
            window_size=(left, right),
            num_splits=split_hint(request),
        )
        offsets, scales, keys = operands.query_offsets(request), fa3.descales(request), _keys(request)
        batched, wants_lse, takes_out = request.cu_seqlens_q is None, operands.needs_lse(request), request.has_plain_out

        def launch(each: Any) -> tuple[Tensor, Tensor | None]:
            q, qv, out = each.q, each.qv, each.out if takes_out else None
            if batched:
                q = q.flatten(0, 1)
                qv = None if qv is None else qv.flatten(0, 1)
                out = None if out is None else out.flatten(0, 1)
            out, lse = varlen(q, each.k, each.v, offsets(each), qv, out, *scales(each), *keys(each))
            return out, lse if wants_lse else None

        return operands.with_varlen_queries(launch, request, takes_out)


class _Fa2(_FlashAttention):
    label = "FA2"
    families = fa2.NVIDIA_FAMILIES
    features = COMMON_FEATURES
    binaries = ("vllm/vllm_flash_attn/_vllm_fa2_C*.so",)
    generation = 2

    def kernel_refusals(self, signature: Signature) -> Iterator[str]:
        yield from fa2.fa2_refusals(signature)
        if not varlen_keys(signature) and (signature.page_size or 1) % 16:
            yield "takes a cache only in pages of a multiple of 16"
        if signature.single_query and signature.page_size and signature.features & {Feature.VARLEN_Q, Feature.LSE}:
            yield "splits a decode only on terms that cu_seqlens_q or return_softmax_lse may break"

    def attention(self, request: Request) -> Kernel:
        paged, wants_lse = request.page_table is not None, operands.needs_lse(request)
        # A plain decode may fold its heads into rows, which is what lets it split the keys.
        folds = paged and request.cu_seqlens_q is None and not wants_lse
        longest = operands.longest_query(request) if folds else fa2.unfolded_longest_query(request)
        # It cuts its splits by max_seqlen_k, which must hold for every replay.
        varlen = self.varlen(request, _key_names(paged), max_seqlen_q=longest, max_seqlen_k=_most_keys(request))
        offsets, keys = operands.query_offsets(request), _keys(request)

        def launch(each: Request) -> tuple[Tensor, Tensor | None]:
            out, lse = varlen(each.query.flatten(0, -3), each.k, each.v, offsets(each), *keys(each))
            return out.contiguous(), fa2.empty_rows_negative(lse) if wants_lse else None

        return operands.with_varlen_queries(launch, request)


def _key_names(cached: bool) -> tuple[str, ...]:
    return ("block_table", "seqused_k") if cached else ("cu_seqlens_k",)


def _keys(request: Request) -> operands.Getter:
    """The values for `_key_names`."""
    if operands.has_varlen_keys(request):
        return lambda each: (each.cu_seqlens_k,)
    table, lengths = operands.pages(request), operands.key_lengths(request)
    return lambda each: (table(each), lengths(each))


def _most_keys(request: Request) -> int:
    if request.page_table is None:
        return request.cache.shape[-3]
    return min(table_row_capacity(request.page_table) * request.cache.shape[1], _ENDLESS)


class VllmProvider(Adapter):
    name = "vllm"
    routes = (_FlashMla, _Fa3, _Fa2)
