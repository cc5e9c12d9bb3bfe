"""vLLM's builds of FlashMLA, CUTLASS's MLA and FlashAttention. The last has one function, for varlen queries."""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from torch import Tensor

from attn_hal.adapters import operands, rows
from attn_hal.adapters.base import Adapter
from attn_hal.adapters.functions import ask_vendor, entry_point, taking
from attn_hal.adapters.routes import fa2, fa3, fa4
from attn_hal.adapters.routes.blackwell_mla import CutlassMla
from attn_hal.adapters.routes.flash_attention import (
    COMMON_FEATURES,
    FlashAttention,
    score_options,
    split_hint,
    varlen_keys,
    window_refusals,
)
from attn_hal.adapters.routes.mla import FlashMla
from attn_hal.adapters.routes.xpu import VllmXpu
from attn_hal.detect import DeviceInfo
from attn_hal.hal.ops import Feature, Op, Request, Signature
from attn_hal.hal.provider import Kernel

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

    def on_varlen_queries(self, request: Request, mend_lse: Callable[[Tensor], Tensor], **options: Any) -> Kernel:
        # It cuts its splits by max_seqlen_k, which must hold for every replay.
        options |= {"max_seqlen_k": operands.most_keys(request), "window_size": request.window}
        sinks = self.own_sinks(request)
        varlen = self.varlen(request, (*_key_names(request.page_table is not None), *sinks), **options)
        offsets, keys, wants_lse = operands.query_offsets(request), _keys(request), operands.needs_lse(request)

        def launch(each: Request) -> tuple[Tensor, Tensor | None]:
            q = each.query.flatten(0, -3)
            out, lse = varlen(q, each.k, each.v, offsets(each), *keys(each), *[each.sinks] * len(sinks))
            return out.contiguous(), mend_lse(lse) if wants_lse else None

        return operands.with_varlen_queries(launch, request)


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
            left = operands.ENDLESS
        left = min(left, operands.ENDLESS)
        varlen = self.varlen(
            request,
            ("q_v", "out", *fa3.DESCALES, *_key_names(cached)),
            max_seqlen_q=operands.longest_query(request),
            # Otherwise this only guides the splits. It drops a window that reaches as far.
            max_seqlen_k=max(operands.most_keys(request), left + 2),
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


class _Fa4(_FlashAttention):
    label = "FA4"
    families = fa4.BLACKWELL
    features = COMMON_FEATURES | {Feature.WINDOW}
    takes_num_splits = True
    generation = 4
    keywords = ("window_size", "num_splits", "s_aux")
    sinks_keyword = "s_aux"

    def kernel_refusals(self, signature: Signature) -> Iterator[str]:
        yield from fa4.fa4_refusals(signature, self.device.family)
        if signature.page_size is None and not varlen_keys(signature):
            yield "takes a cache only with a page_table"

    def attention(self, request: Request) -> Kernel:
        splits, longest = fa4.fa4_splits(request, self.device.family), operands.longest_query(request)
        return self.on_varlen_queries(request, lambda lse: lse, max_seqlen_q=longest, num_splits=splits)


class _Fa2(_FlashAttention):
    label = "FA2"
    families = fa2.NVIDIA_FAMILIES
    features = COMMON_FEATURES | {Feature.WINDOW}
    binaries = ("vllm/vllm_flash_attn/_vllm_fa2_C*.so",)
    generation = 2
    keywords = ("window_size",)

    def kernel_refusals(self, signature: Signature) -> Iterator[str]:
        yield from fa2.fa2_refusals(signature)
        yield from window_refusals(signature)
        if not varlen_keys(signature) and (signature.page_size or 1) % 16:
            yield "takes a cache only in pages of a multiple of 16"
        if signature.single_query and signature.page_size and Feature.LSE in signature.features:
            yield "splits a decode only on terms that return_softmax_lse may break"

    def attention(self, request: Request) -> Kernel:
        # A decode may fold its heads into rows, which is what lets it split the keys.
        folds = request.page_table is not None and not operands.needs_lse(request)
        if folds and request.cu_seqlens_q is not None and rows.has_few_queries(request, 1):
            return self._packed_decode(request)
        batched = folds and request.cu_seqlens_q is None
        longest = operands.longest_query(request) if batched else fa2.unfolded_longest_query(request)
        return self.on_varlen_queries(request, fa2.empty_rows_negative, max_seqlen_q=longest)

    def _packed_decode(self, request: Request) -> Kernel:
        options = {"max_seqlen_q": 1, "max_seqlen_k": operands.most_keys(request), "window_size": request.window}
        varlen = self.varlen(request, ("seqused_k", "block_table"), **options)
        spread, offsets = rows.spreader(request), rows.one_query_each(request)
        return lambda each: (varlen(each.q, each.k, each.v, offsets(each), *spread(each))[0].contiguous(), None)


def _key_names(cached: bool) -> tuple[str, ...]:
    return ("block_table", "seqused_k") if cached else ("cu_seqlens_k",)


def _keys(request: Request) -> operands.Getter:
    """The values for `_key_names`."""
    if operands.has_varlen_keys(request):
        return lambda each: (each.cu_seqlens_k,)
    table, lengths = operands.pages(request), operands.key_lengths(request)
    return lambda each: (table(each), lengths(each))


class VllmProvider(Adapter):
    name = "vllm"
    routes = (_FlashMla, CutlassMla, _Fa3, _Fa4, _Fa2, VllmXpu)
