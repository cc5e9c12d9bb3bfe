"""AMD's aiter: its unified attention for a paged cache, and its FlashAttention for varlen keys."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from attn_hal.adapters import operands
from attn_hal.adapters.base import HALF_DTYPES, Adapter, dtype_refusals, unless_ordinary
from attn_hal.adapters.functions import entry_point
from attn_hal.adapters.routes import paged
from attn_hal.adapters.routes.flash_attention import COMMON_FEATURES, FlashAttention, half_varlen_refusals, varlen_keys
from attn_hal.adapters.rows import Sequences, without_empty_rows
from attn_hal.detect import DeviceInfo
from attn_hal.hal.ops import Feature, Request, Signature
from attn_hal.hal.provider import Kernel

_DISTRIBUTIONS = ("amd-aiter", "aiter")


class _Unified(paged.Paged):
    label = "unified attention"
    families = ("rocm",)
    features = paged.Paged.features | paged.FP8_CACHE_FEATURES | {Feature.FP8_Q, Feature.Q_DESCALE, Feature.SOFTCAP}
    modules = ("aiter.ops.triton.attention.unified_attention", "aiter.ops.triton.unified_attention")
    distributions = _DISTRIBUTIONS
    page_sizes = (16, 32, 64, 128, 256)  # A decode's tile is a page, and a matrix product needs 16 keys.
    head_sizes = (64, 80, 96, 128, 192, 256)

    def __init__(self, device: DeviceInfo) -> None:
        super().__init__(device)
        self._kernel = entry_point(
            self.module, "unified_attention", "q", "k", "v", "out", "cu_seqlens_q", "max_seqlen_q", "seqused_k",
            "max_seqlen_k", "softmax_scale", "causal", "window_size", "block_table", "softcap", "q_descale",
            "k_descale", "v_descale", "sinks",
        )  # fmt: skip

    def refusals(self, signature: Signature) -> Iterator[str]:
        yield from super().refusals(signature)
        # The chip's own e4m3. Releases that don't name it assert on q_descale.
        fp8 = self.device.fp8_dtypes[:1] if hasattr(self.module, "e4m3_dtype") else ()
        if not (signature.kv_dtype in fp8 and signature.q_dtype in HALF_DTYPES):
            yield from dtype_refusals(signature, HALF_DTYPES + fp8)

    def attention(self, request: Request, longest_query: int) -> paged.Attend:
        kernel = functools.partial(
            self._kernel, max_seqlen_q=longest_query, max_seqlen_k=operands.most_keys(request), causal=True,
            softmax_scale=request.scale, window_size=request.window, softcap=float(request.softcap),
        )  # fmt: skip
        # It applies the descales of k and v only if it has both.
        descales = paged.descale_values(request) if request.cache.itemsize == 1 else lambda each: (None,) * 3
        dtype = request.out_dtype

        def attend(each: Any, q: Tensor, offsets: Tensor, lengths: Tensor, table: Tensor) -> Tensor:
            out, (q_descale, k_descale, v_descale) = torch.empty_like(q, dtype=dtype), descales(each)
            kernel(
                q=q, k=each.k, v=each.v, out=out, cu_seqlens_q=offsets, seqused_k=lengths, block_table=table,
                q_descale=q_descale, k_descale=k_descale, v_descale=v_descale, sinks=each.sinks,
            )  # fmt: skip
            return out

        return attend


class _Varlen(FlashAttention):
    label = "varlen"
    families = ("rocm",)
    features = COMMON_FEATURES - {Feature.SOFTCAP}  # Some of the kernels that it picks from drop one.
    modules = ("aiter",)
    distributions = _DISTRIBUTIONS

    def __init__(self, device: DeviceInfo) -> None:
        super().__init__(device)
        self._kernel = entry_point(
            self.module, "flash_attn_varlen_func", "q", "k", "v", "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q",
            "max_seqlen_k", "softmax_scale", "causal", "return_lse",
        )  # fmt: skip

    def kernel_refusals(self, signature: Signature) -> Iterator[str]:
        yield from unless_ordinary(signature, "may load the keys after a sequence's own")
        yield from dtype_refusals(signature)
        yield from half_varlen_refusals(signature)
        if not varlen_keys(signature):
            yield "takes no cache"
        if (signature.dim, signature.dim_v) not in ((64, 64), (128, 128), (192, 128), (256, 256)):
            yield f"head sizes {signature.dim}/{signature.dim_v} are none of 64, 128, 256 and 192/128"

    def attention(self, request: Request) -> Kernel:
        kernel = functools.partial(
            self._kernel, max_seqlen_q=operands.longest_query(request), max_seqlen_k=operands.most_keys(request),
            softmax_scale=request.scale, causal=request.window[1] == 0, return_lse=True,
        )  # fmt: skip
        sequences = Sequences(request)

        def launch(each: Any) -> tuple[Tensor, Tensor]:
            out, lse = kernel(each.q, each.k, each.v, each.cu_seqlens_q, each.cu_seqlens_k)[:2]
            rows = sequences.rows(each)  # Its kernels don't agree on an empty row.
            return without_empty_rows(out.contiguous(), rows), lse.masked_fill(rows.keys == 0, -torch.inf)

        return launch


class AiterProvider(Adapter):
    name = "aiter"
    routes = (_Unified, _Varlen)
