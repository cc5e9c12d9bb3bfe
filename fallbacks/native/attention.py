"""Spells an attention request as the struct that the kernels take."""

import math
import struct
from operator import itemgetter
from typing import Any, NoReturn

import torch
from torch import Tensor

from attn_hal.fallbacks.native import abi
from attn_hal.fallbacks.native.library import Library
from attn_hal.fallbacks.reference.append import apply_append
from attn_hal.hal.fastpath.runner import host_runner
from attn_hal.hal.indices import check_indices
from attn_hal.hal.ops import Feature, Op, Request, Signature
from attn_hal.hal.provider import Kernel, Planner

OUT_OF_MEMORY = "the native kernels could not allocate their scratch memory"
# FlashMLA's V is the start of K.
_MLA_STAND_INS = {"v": "k", "v_descale": "k_descale"}
_encode_addresses = struct.Struct(f"{3 + len(abi.ADDRESSED)}Pq").pack


class AttentionPlanner(Planner):
    def __init__(self, library: Library, signature: Signature) -> None:
        self._library, self._features = library, signature.features
        self._invariant = signature.single_split or Feature.BATCH_INVARIANT in signature.features
        self._shares_prefixes = signature.shares_prefixes is not False

    def plan(self, request: Request) -> Kernel:
        return self._plan_attention(request) if request.v_new is None else self._plan_append()

    def _plan_append(self) -> Kernel:
        attend: Kernel | None = None

        def kernel(request: Request) -> tuple[Any, ...]:
            nonlocal attend
            request = apply_append(request)
            attend = attend or self._plan_attention(request)
            return attend(request)

        return kernel

    def _plan_attention(self, request: Request) -> Kernel:
        stand_ins = _MLA_STAND_INS if request.v is None else {}
        fields = [Request._fields.index(stand_ins.get(name, name)) for name in abi.ADDRESSED]
        tensors_of = itemgetter(*fields)
        call = bytes(self._describe(request, dict(zip(abi.ADDRESSED, tensors_of(request), strict=True))))
        attend, geometry = self._library.attend, call[abi.Call.pool.offset :]
        has_lse, has_logits = request.return_lse, request.op is Op.SPARSE_PREFILL

        def kernel(request: Request) -> tuple[Any, ...]:
            out = request.new_out()
            lse, max_logits = (request.new_lse() if wanted else None for wanted in (has_lse, has_logits))
            addresses = [0 if t is None else t.data_ptr() for t in (out, lse, max_logits, *tensors_of(request))]
            if status := attend(_encode_addresses(*addresses, torch.get_num_threads()) + geometry):
                _fail(request, status)
            return (out, max_logits, lse) if has_logits else (out, lse)

        if self._library.attend_address is None:
            return kernel
        given = request.out is not None and request.has_plain_out
        out = Request._fields.index("out") if given else (request.out_shape, request.out_dtype)
        lse = request.lse_shape, torch.float32
        operands = out, lse if has_lse else None, lse if has_logits else None, *fields
        return host_runner(kernel, self._library.attend_address, operands, (0, 2, 1) if has_logits else (0, 1), call)

    def _describe(self, request: Request, tensors: dict[str, Tensor | None]) -> abi.Call:
        """Everything but the addresses."""
        query, cache, sparse_prefill = request.query, request.cache, request.op is Op.SPARSE_PREFILL
        packed_tokens = Feature.PACKED_FP8_KV in self._features
        call = abi.Call(
            pool=self._library.pool,
            isa=abi.ISAS.index(self._library.isa),
            q_format=abi.FORMATS[query.dtype],
            kv_format=abi.PACKED_TOKEN_FORMAT if packed_tokens else abi.FORMATS[cache.dtype],
            out_format=abi.FORMATS[request.out_dtype],
            sinks_format=0 if request.sinks is None else abi.FORMATS[request.sinks.dtype],
            batch=request.batch,
            heads=query.shape[-2],
            kv_heads=cache.shape[-2],
            dim=request.dim,
            dim_qv=0 if request.qv is None else request.dim_v,
            dim_v=request.dim_v,
            queries=1 if sparse_prefill else query.shape[-3],
            uniform_length=-1 if request.uniform_seqlen_k is None else request.uniform_seqlen_k,
            topk=-1 if request.indices is None else request.indices.shape[-1],
            window_left=request.window[0],
            window_right=request.window[1],
            chunk=request.attention_chunk,
            ranges=0 if request.mm_prefix_range is None else request.mm_prefix_range.shape[1],
            span_left=request.span_left,
            v_in_k=request.v is None,
            sinks_in_lse=request.sinks_in_lse,
            empty_lse=request.empty_lse,
            invariant=self._invariant,
            shares_prefixes=self._shares_prefixes,
            scale=request.scale,
            softcap=request.softcap,
            lse_unit=math.log2(math.e) if request.log2_lse else 1,
            **_cache_extents(request),
        )
        for name, strides in _strides(request, tensors).items():
            setattr(call, f"{name}_strides", strides)
        return call


def _cache_extents(request: Request) -> dict[str, int]:
    shape, table = request.cache.shape, request.page_table
    if request.indices is not None:
        return {"pages": shape[0], "page_size": 1 if request.op is Op.SPARSE_PREFILL else shape[1]}
    if table is None:
        return {"cache_rows": shape[0], "capacity": shape[-3]}
    return {
        "pages": shape[0],
        "page_size": shape[1],
        "cache_rows": table.shape[0],
        "capacity": table.shape[1] * shape[1],
        "table_stride": table.stride(0),
    }


def byte_strides(tensor: Tensor) -> tuple[int, ...]:
    """An axis of size 1 may carry any stride, so it is given 0."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return tuple(stride * tensor.element_size() if size > 1 else 0 for size, stride in steps)


def _strides(request: Request, tensors: dict[str, Tensor | None]) -> dict[str, tuple[int, ...]]:
    """(batch, token, head) in bytes. In sparse prefill each token is a sequence, and each cache slot a page."""
    sparse_prefill = request.op is Op.SPARSE_PREFILL

    def three_axes(steps: tuple[int, ...]) -> tuple[int, ...]:
        if len(steps) == 3:
            return steps
        return (steps[0], 0, steps[1]) if sparse_prefill else (0, *steps)

    strides = {}
    for name in ("q", "k", "v", "qv"):
        if (tensor := tensors[name]) is not None:
            strides[name] = three_axes(byte_strides(tensor)[:-1])
    for name in ("q_descale", "k_descale", "v_descale"):
        if (tensor := tensors[name]) is not None and tensor.numel() > 1:
            per_sequence, per_head = byte_strides(tensor)
            strides[name] = per_sequence, 0, per_head
    if (slopes := request.alibi_slopes) is not None:
        strides["alibi_slopes"] = byte_strides(slopes)[0] * (slopes.dim() == 2), 0, slopes.itemsize
    if request.mm_prefix_range is not None:
        strides["mm_prefix_range"] = (*byte_strides(request.mm_prefix_range)[:2], 0)
    if request.indices is not None:
        strides["indices"] = (*byte_strides(request.indices)[:2], 0)
    shape, item = request.out_shape, request.out_dtype.itemsize
    strides["out"] = three_axes(tuple(math.prod(shape[axis:]) * item for axis in range(1, len(shape))))
    heads, queries = shape[-2], shape[-3]
    strides["lse"] = (4 * heads, 0, 4) if sparse_prefill else (4 * heads * queries * (len(shape) == 4), 4, 4 * queries)
    return strides


def _fail(request: Request, status: int) -> NoReturn:
    if status == abi.Status.OUT_OF_MEMORY:
        raise MemoryError(OUT_OF_MEMORY)
    check_indices(request)  # It finds the same fault, and names the argument.
    raise ValueError("a length, offset or page number was out of range, and was changed during the call")
