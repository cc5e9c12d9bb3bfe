"""Intel Extension for PyTorch, on the CPU and on XPU. Its kernels return no LSE, and garbage for an empty row."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from torch import Tensor

from attn_hal.adapters import operands
from attn_hal.adapters.base import HALF_DTYPES, Adapter, Route, dtype_refusals
from attn_hal.adapters.functions import entry_point, parameters
from attn_hal.adapters.packages import Unusable
from attn_hal.adapters.routes.flash_attention import varlen_keys
from attn_hal.adapters.rows import Sequences, without_empty_rows
from attn_hal.detect import DeviceInfo
from attn_hal.hal.ops import FLASH_ATTN_OPS, Feature, Request, Signature
from attn_hal.hal.provider import Kernel

_DECODE_PARTITION = 128
_PREFILL_TILE = 256
_NO_SOFTCAP = -1.0
_ENDLESS = 2**30


class _Ipex(Route):
    ops = FLASH_ATTN_OPS
    # No window: the kernels multiply the values behind it by 0, and take a width of 0 for none.
    features = frozenset({Feature.VARLEN_Q, Feature.VARLEN_KV, Feature.PAGED, Feature.SEQUSED_K, Feature.CAUSAL})
    families: ClassVar[tuple[str, ...]] = ("cpu", "amx")
    modules = ("intel_extension_for_pytorch",)
    distributions = ("intel-extension-for-pytorch",)
    function: ClassVar[str] = "flash_attn_varlen_func"

    def __init__(self, device: DeviceInfo) -> None:
        super().__init__(device)
        if ("xpu" in str(getattr(self.module, "__version__", ""))) != (device.kind == "xpu"):
            raise Unusable(f"this build ({self.module.__version__}) is not for {device.kind}")
        kernels = getattr(getattr(getattr(self.module, "llm", None), "modules", None), "PagedAttention", None)
        self.kernel = entry_point(kernels or SimpleNamespace(__name__="ipex.llm.modules"), self.function)
        # The arguments go by position, since their names have changed from release to release.
        if "softcap" not in parameters(self.kernel):
            raise Unusable(f"PagedAttention.{self.function} has another API: it takes no softcap")

    def refusals(self, signature: Signature) -> Iterator[str]:
        yield from dtype_refusals(signature, HALF_DTYPES + (torch.float32,) * (self.device.kind != "xpu"))
        if signature.dim != signature.dim_v:
            yield f"head sizes {signature.dim}/{signature.dim_v} differ"
        if signature.page_size is not None and not signature.contiguous_kv:
            yield "needs contiguous caches"

    def varlen(self, request: Request, q: Tensor, k: Tensor, v: Tensor, *sequences: Any, table: Tensor) -> Tensor:
        """`sequences` are the offsets of queries and keys, then a bound on each's length."""
        out, softcap = torch.empty_like(q), float(request.softcap) or _NO_SOFTCAP
        self.kernel(out, q, k, v, *sequences, request.scale, request.window[1] == 0, table, None, softcap=softcap)
        return out


class _CpuDecode(_Ipex):
    label = "CPU decode"
    function = "single_query_cached_kv_attention"

    def refusals(self, signature: Signature) -> Iterator[str]:
        yield from super().refusals(signature)
        if not signature.single_query:
            yield "takes one query token for each sequence"
        if signature.page_size is None or _DECODE_PARTITION % signature.page_size:
            yield f"needs pages whose size divides {_DECODE_PARTITION}"

    def launcher(self, request: Request) -> Kernel:
        sequences, heads, kv_heads = Sequences(request), request.query.shape[-2], request.cache.shape[-2]
        kv_head_of = torch.arange(heads, dtype=torch.int32, device="cpu") // (heads // kv_heads)

        def launch(each: Any) -> tuple[Tensor, None]:
            rows, q = sequences.rows(each), each.q.flatten(0, -3).contiguous()
            out = torch.empty_like(q)
            # Any window keeps it from its beam-search kernel, which raises where sequences share a first page.
            self.kernel(
                out, q, each.k.transpose(1, 2), each.v.transpose(1, 2), kv_head_of, each.scale,
                each.page_table[rows.sequence].contiguous(), rows.keys.int(), each.k.shape[1],
                max(int(rows.keys.max()), 1), None, _ENDLESS,
            )  # fmt: skip
            return without_empty_rows(out, rows), None

        return operands.with_varlen_queries(launch, request)


class _CpuPrefill(_Ipex):
    """Through the paged kernel, since IPEX's own varlen ignores the scale and aligns a causal mask top left."""

    label = "CPU prefill"
    features = _Ipex.features | {Feature.SOFTCAP}

    def refusals(self, signature: Signature) -> Iterator[str]:
        yield from super().refusals(signature)
        if not varlen_keys(signature) and (signature.page_size is None or signature.kv_heads > 1):
            yield "wants each head's keys side by side, which takes a copy of a cache with several KV heads"
        elif (signature.page_size or _PREFILL_TILE) < 16:
            yield "multiplies one page at a time, and needs pages of at least 16"

    def launcher(self, request: Request) -> Kernel:
        sequences = Sequences(request)

        def launch(each: Any) -> tuple[Tensor, None]:
            offsets, lengths = sequences.offsets(each), sequences.lengths(each)
            if each.page_table is None:
                k, v = _overlapping_pages(each.k), _overlapping_pages(each.v)
                steps = torch.arange(0, max(int(lengths.max()), 1), _PREFILL_TILE, dtype=torch.int32, device="cpu")
                table = each.cu_seqlens_k[:-1, None] + steps
            else:
                k, v, table = each.k.transpose(1, 2), each.v.transpose(1, 2), each.page_table.contiguous()
            bounds = max(int(offsets.diff().max()), 1), table.shape[1] * k.shape[2]
            q = each.q.flatten(0, -3).clone(memory_format=torch.contiguous_format)
            out = self.varlen(each, q, k, v, offsets, operands.offsets_of(lengths), *bounds, table=table)
            return without_empty_rows(out, sequences.rows(each)), None

        return operands.with_varlen_queries(launch, request)


class _Xpu(_Ipex):
    label = "XPU"
    families = ("xpu",)
    features = _Ipex.features | {Feature.SOFTCAP}

    def refusals(self, signature: Signature) -> Iterator[str]:
        yield from super().refusals(signature)
        if signature.dim not in (64, 128, 256):
            yield f"would pad a copy of the cache for head size {signature.dim}"
        if (signature.page_size or 1) % 64:
            yield "needs pages of a multiple of 64"
        if signature.narrow_table:
            yield "would copy a page_table that is a view of a wider one"
        if signature.wide_offsets:
            yield "is not known to be right on offsets past 2**31"

    def launcher(self, request: Request) -> Kernel:
        sequences, longest = Sequences(request), operands.longest_query(request)

        def launch(each: Any) -> tuple[Tensor, None]:
            q, table = each.q.flatten(0, -3).contiguous(), each.page_table.contiguous()
            offsets = sequences.offsets(each), operands.offsets_of(sequences.lengths(each))
            out = self.varlen(each, q, each.k, each.v, *offsets, longest, table.shape[1] * each.k.shape[1], table=table)
            return without_empty_rows(out, sequences.rows(each)), None

        return operands.with_varlen_queries(launch, request)


def _overlapping_pages(tokens: Tensor) -> Tensor:
    """Varlen (T, Hk, D) keys as (T, Hk, tile, D) pages, of which the n-th starts at token n."""
    count, heads, dim = tokens.shape
    by_head = tokens.new_empty((heads, count + _PREFILL_TILE, dim))
    by_head[:, :count] = tokens.transpose(0, 1)
    return by_head.as_strided((count, heads, _PREFILL_TILE, dim), (dim, by_head.stride(0), dim, 1))


class IpexProvider(Adapter):
    name = "ipex"
    routes = (_CpuDecode, _CpuPrefill, _Xpu)
