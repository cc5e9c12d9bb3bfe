"""FlashInfer's kernels that take a page table and need no plan: trtllm-gen on SM100, and XQA on SM90 and SM120.

Its wrappers are left out, MLA's among them, because planning one reads the lengths on the host.
"""

import functools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from attn_hal.adapters import operands, packages
from attn_hal.adapters.base import HALF_DTYPES, Adapter, Route, dtype_refusals
from attn_hal.adapters.functions import entry_point
from attn_hal.adapters.packages import Unusable
from attn_hal.adapters.routes import paged
from attn_hal.adapters.routes.blackwell_mla import LATENT, ROPE, BlackwellMla, Decode
from attn_hal.detect import DeviceInfo
from attn_hal.hal.ops import Feature, Request, Signature

_E4M3 = torch.float8_e4m3fn
_FP8_FEATURES = paged.FP8_CACHE_FEATURES | {Feature.FP8_Q, Feature.Q_DESCALE}
_WORKSPACE_BYTES = 128 << 20
_MOST_DRAFT_TOKENS = 8
_SHARED = ("query", "kv_cache", "workspace_buffer", "block_tables", "seq_lens", "bmm1_scale", "bmm2_scale", "out")
_PAGED = (*_SHARED, "window_left", "sinks", "kv_layout")


class _FlashInfer(Route):
    modules: ClassVar[tuple[str, ...]] = ("flashinfer",)
    distributions: ClassVar[tuple[str, ...]] = ("flashinfer-python",)

    def __init__(self, device: DeviceInfo) -> None:
        super().__init__(device)
        self.workspace = functools.cache(functools.partial(paged.workspace, _WORKSPACE_BYTES))
        # It compiles at the first launch, when it is too late to choose another provider.
        builder = getattr(getattr(self.module, "jit", None), "cpp_ext", None)
        built = packages.is_installed("flashinfer_jit_cache") or packages.files("flashinfer", "flashinfer/data/aot/*")
        if builder and not built and not Path(builder.get_cuda_path(), "bin", "nvcc").exists():
            raise Unusable("has neither nvcc nor flashinfer-jit-cache to get its kernels from")

    def function(self, module: str, name: str, *keywords: str) -> Callable[..., Any]:
        return entry_point(getattr(self.module, module, self.module), name, *keywords)


def _scales(request: Request, latent: bool = False) -> Callable[[Request], dict[str, Any]]:
    """The factors of the scores and of the output. They stay on the device where a descale is part of them."""
    scale, descales = request.scale, paged.descale_values(request)
    if request.q_descale is None and request.k_descale is None and request.v_descale is None:
        return lambda each: {"bmm1_scale": scale, "bmm2_scale": 1.0}

    def on_device(each: Request) -> dict[str, Any]:
        q, k, v = descales(each)
        return {"bmm1_scale": (k if each.q_descale is None else q * k) * scale, "bmm2_scale": k if latent else v}

    return on_device


class _Paged(_FlashInfer, paged.Paged):
    head_sizes = (64, 128, 256)

    def caller(self, request: Request, kernel: Callable[..., Any], more: Callable[..., Any]) -> paged.Attend:
        """`more` gives the kernel's own keywords from the query offsets and the lengths."""
        kernel = functools.partial(kernel, window_left=request.window[0], kv_layout="NHD")
        scales, workspace, dtype = _scales(request), self.workspace(request.query.device), request.out_dtype

        def attend(each: Any, q: Tensor, offsets: Tensor, lengths: Tensor, table: Tensor) -> Tensor:
            out, sinks = torch.empty_like(q, dtype=dtype), None if each.sinks is None else each.sinks.float()
            kernel(
                query=q, kv_cache=(each.k, each.v), workspace_buffer=workspace(), block_tables=table, out=out,
                sinks=sinks, **scales(each), **more(offsets, lengths),
            )  # fmt: skip
            return out

        return attend


class _Xqa(_Paged):
    label = "XQA"
    families = ("sm90", "sm120")
    features = paged.Paged.features | paged.FP8_CACHE_FEATURES
    page_sizes = (16, 32, 64, 128)

    def __init__(self, device: DeviceInfo) -> None:
        super().__init__(device)
        self._decode = self.function("decode", "xqa_batch_decode_with_kv_cache", *_PAGED, "max_seq_len")

    def refusals(self, signature: Signature) -> Iterator[str]:
        yield from super().refusals(signature)
        # On SM90 an FP8 cache goes to another kernel, which rounds q to FP8.
        yield from paged.fp8_cache_refusals(signature, (_E4M3,) * (self.device.family != "sm90"))
        if not signature.single_query:
            yield "takes one query token for each sequence"
        if signature.wide_offsets:
            yield "is not known to be right on offsets past 2**31"

    def attention(self, request: Request, longest_query: int) -> paged.Attend:
        decode = functools.partial(self._decode, max_seq_len=operands.most_keys(request))
        return self.caller(request, decode, lambda _, lengths: {"seq_lens": lengths.view(torch.uint32)})


class _Trtllm(_Paged):
    label = "trtllm-gen"
    families = ("sm100",)
    features = paged.Paged.features | _FP8_FEATURES
    page_sizes = (16, 32, 64)

    def __init__(self, device: DeviceInfo) -> None:
        super().__init__(device)
        self._decode = self.function(
            "decode", "trtllm_batch_decode_with_kv_cache", *_PAGED, "max_seq_len", "q_len_per_req", "max_q_len",
            "cum_seq_lens_q",
        )  # fmt: skip
        self._context = self.function(
            "prefill", "trtllm_batch_context_with_kv_cache", *_PAGED, "max_q_len", "max_kv_len", "batch_size",
            "cum_seq_lens_q", "cum_seq_lens_kv",
        )  # fmt: skip

    def refusals(self, signature: Signature) -> Iterator[str]:
        yield from super().refusals(signature)
        yield from dtype_refusals(signature, (*HALF_DTYPES, _E4M3))

    def attention(self, request: Request, longest_query: int) -> paged.Attend:
        most_keys = operands.most_keys(request)
        decode = functools.partial(self._decode, max_seq_len=most_keys)
        if longest_query == 1:
            return self.caller(request, decode, lambda _, lengths: {"seq_lens": lengths})
        if longest_query <= _MOST_DRAFT_TOKENS:
            verify = functools.partial(decode, q_len_per_req=None, max_q_len=longest_query)
            return self.caller(request, verify, lambda offsets, keys: {"seq_lens": keys, "cum_seq_lens_q": offsets})

        def sequences(offsets: Tensor, lengths: Tensor) -> dict[str, Tensor]:
            return {"seq_lens": lengths, "cum_seq_lens_q": offsets, "cum_seq_lens_kv": operands.offsets_of(lengths)}

        sizes = {"max_q_len": longest_query, "max_kv_len": most_keys, "batch_size": request.batch}
        return self.caller(request, functools.partial(self._context, **sizes), sequences)


class _TrtllmMla(_FlashInfer, BlackwellMla):
    label = "trtllm-gen MLA"
    features = BlackwellMla.features | _FP8_FEATURES - {Feature.V_DESCALE}
    page_sizes = (32, 64)

    def __init__(self, device: DeviceInfo) -> None:
        super().__init__(device)
        self._decode = self.function(
            "mla", "trtllm_batch_decode_with_kv_cache_mla", *_SHARED, "qk_nope_head_dim", "kv_lora_rank",
            "qk_rope_head_dim", "max_seq_len", "backend", "return_lse",
        )  # fmt: skip

    def refusals(self, signature: Signature) -> Iterator[str]:
        yield from super().refusals(signature)
        yield from dtype_refusals(signature, (torch.bfloat16, _E4M3))
        if signature.heads not in (8, 16, 32, 64, 128):
            yield f"has {signature.heads} heads, not a power of two from 8 to 128"
        if not signature.single_query and Feature.CAUSAL not in signature.features:
            yield "is always causal"

    def decode(self, request: Request) -> Decode:
        # Under "auto" later releases may pick a kernel whose LSE has another base.
        kernel = functools.partial(
            self._decode, qk_nope_head_dim=128, kv_lora_rank=LATENT, qk_rope_head_dim=ROPE, backend="trtllm-gen",
            max_seq_len=operands.most_keys(request), return_lse=True,
        )  # fmt: skip
        scales, workspace = _scales(request, latent=True), self.workspace(request.query.device)

        def run(each: Any, table: Tensor) -> tuple[Tensor, Tensor]:
            out, lse = kernel(
                query=each.q.contiguous(), kv_cache=each.k[:, :, 0], workspace_buffer=workspace(), block_tables=table,
                seq_lens=each.seqused_k, **scales(each),
            )  # fmt: skip
            return out, lse.view(out.shape[:3]).mul_(math.log(2))

        return run


class FlashInferProvider(Adapter):
    name = "flashinfer"
    routes = (_Trtllm, _TrtllmMla, _Xqa)
