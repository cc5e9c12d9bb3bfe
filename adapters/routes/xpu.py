"""Intel's SYCL attention, as sgl-kernel-xpu and vllm-xpu-kernels build it. Both take a softcap and ignore it."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from attn_hal.adapters import operands
from attn_hal.adapters.functions import ask_vendor, entry_point
from attn_hal.adapters.routes.paged import FP8_CACHE_FEATURES, Attend, Paged, descale_values, fp8_cache_refusals
from attn_hal.detect import DeviceInfo
from attn_hal.hal.ops import Feature, Request, Signature

_SHARED = (
    "q", "cu_seqlens_q", "max_seqlen_q", "max_seqlen_k", "softmax_scale", "causal", "window_size", "k_descale",
    "v_descale",
)  # fmt: skip


class _Xpu(Paged):
    families = ("xpu",)
    features = Paged.features | FP8_CACHE_FEATURES
    head_sizes = (64, 96, 128, 192, 256)
    function: str
    own_names: tuple[str, ...]  # of k, v, the lengths, the table and the sinks

    def __init__(self, device: DeviceInfo) -> None:
        super().__init__(device)
        self._kernel = entry_point(self.module, self.function, *_SHARED, *self.own_names)

    def refusals(self, signature: Signature) -> Iterator[str]:
        yield from super().refusals(signature)
        yield from fp8_cache_refusals(signature, (torch.float8_e4m3fn, torch.float8_e5m2))
        if signature.sinks_dtype not in (None, signature.q_dtype):
            yield "reads sinks in q's type"
        if signature.wide_offsets:
            yield "is not known to be right on offsets past 2**31"

    def attention(self, request: Request, longest_query: int) -> Attend:
        options = {"max_seqlen_q": longest_query, "max_seqlen_k": operands.most_keys(request), "causal": True}
        kernel = functools.partial(self._kernel, softmax_scale=request.scale, **options)
        window = request.window if request.window[0] >= 0 else (-1, -1)  # Any other picks the kernel for windows.
        descales = descale_values(request) if request.cache.itemsize == 1 else lambda each: (None,) * 3

        def attend(each: Any, q: Tensor, offsets: Tensor, lengths: Tensor, table: Tensor) -> Tensor:
            own = dict(zip(self.own_names, (each.k, each.v, lengths, table, each.sinks), strict=True))
            _, k_descale, v_descale = descales(each)
            out: Tensor = kernel(
                q=q, cu_seqlens_q=offsets, k_descale=k_descale, v_descale=v_descale, window_size=window, **own
            )
            return out

        return attend


class SglXpu(_Xpu):
    label = "XPU"
    modules = ("sgl_kernel.flash_attn",)
    distributions = ("sgl-kernel-xpu", "sglang-kernel-xpu", "sgl-kernel")
    page_sizes = (64, 128)
    function, own_names = "flash_attn_with_kvcache", ("k_cache", "v_cache", "cache_seqlens", "page_table", "sinks")

    def __init__(self, device: DeviceInfo) -> None:
        super().__init__(device)
        ask_vendor(self.module, ["is_fa3_supported"])

    def refusals(self, signature: Signature) -> Iterator[str]:
        yield from super().refusals(signature)
        if Feature.SINKS in signature.features and signature.dim != 64:
            yield "takes sinks only with head size 64"


class VllmXpu(_Xpu):
    label = "XPU"
    modules = ("vllm_xpu_kernels.flash_attn_interface",)
    distributions = ("vllm-xpu-kernels",)
    page_sizes = (16, 32, 64, 128, 256)
    few_queries = 16
    function, own_names = "flash_attn_varlen_func", ("k", "v", "seqused_k", "block_table", "s_aux")
