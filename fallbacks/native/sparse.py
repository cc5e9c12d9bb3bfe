"""Spells the indexer's requests, and the gathering of tokens, as the structs that the kernels take."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attn_hal.fallbacks.native import abi
from attn_hal.fallbacks.native.attention import OUT_OF_MEMORY, byte_strides
from attn_hal.fallbacks.native.library import Library
from attn_hal.fallbacks.reference.gathering import Gathered
from attn_hal.fallbacks.reference.indexer import write_topk
from attn_hal.hal.ops import LogitsRequest, Request, TopkRequest
from attn_hal.hal.ranges import check_ranges


def fill_logits(library: Library, request: LogitsRequest) -> tuple[Any, ...]:
    check_ranges(request)
    q, k, table, logits = request.q, request.k, request.page_table, request.logits
    one_sequence = (0,) * (table is None)
    call = abi.LogitsCall(
        isa=abi.ISAS.index(library.isa),
        **_addresses(request),
        q_strides=(*one_sequence, *byte_strides(q)[:-1]),
        ends_strides=(*one_sequence, *byte_strides(request.ends), 0),
        k_stride=k.stride(0),
        weights_stride=byte_strides(request.weights)[0],
        table_stride=0 if table is None else byte_strides(table)[0],
        logits_stride=byte_strides(logits)[0],
        logits_format=abi.FORMATS[logits.dtype],
        batch=1 if table is None else len(q),
        queries=q.shape[-3],
        heads=q.shape[-2],
        dim=request.dim,
        keys=len(k) if table is None else logits.shape[1],
        page_size=0 if table is None else k.shape[1],
        relative=request.relative,
    )
    _run(library, library.logits, call)
    return (logits,)


def fill_topk(library: Library, request: TopkRequest) -> tuple[Any, ...]:
    check_ranges(request)
    if request.positions is None:
        _choose(library, request)
    else:
        _choose(library, TopkRequest(request.scores, request.lengths, request.positions, request.row_starts))
        write_topk(request, request.positions)
    return request.results


def _choose(library: Library, request: TopkRequest) -> None:
    out, table = request.out, request.page_table
    call = abi.TopkCall(
        **_addresses(request),
        scores_stride=request.scores.stride(0),
        table_stride=0 if table is None else table.stride(0),
        out_stride=out.stride(0),
        out_step=out.stride(1),
        rows=out.shape[0],
        k=out.shape[1],
        page_size=request.page_size,
    )
    _run(library, library.topk, call)


def gather(library: Library, request: Request, buffer: Gathered) -> None:
    call = abi.GatherCall(
        isa=abi.ISAS.index(library.isa),
        **_addresses(buffer),
        keys_format=abi.FORMATS[buffer.keys.dtype],
        batch=request.batch,
        queries=request.query.shape[1],
        dim=request.dim,
        sources=tuple(map(_source, request.parts)),
    )
    _run(library, library.gather, call)


def _source(request: Request) -> abi.TokenSource:
    cache, indices, lengths, packed = request.cache, request.indices, request.topk_length, request.cache_format
    assert indices is not None
    source = abi.TokenSource(
        cache=cache.data_ptr(),
        indices=indices.data_ptr(),
        lengths=None if lengths is None else lengths.data_ptr(),
        indices_strides=(*byte_strides(indices)[:2], 0),
        topk=indices.shape[-1],
        slots=cache.shape[0] * cache.shape[1],
        page_size=cache.shape[1],
        page_stride=byte_strides(cache)[0],
    )
    if packed is None:
        source.data_step, source.value_format = byte_strides(cache)[1], abi.FORMATS[cache.dtype]
        source.latent = source.group = request.dim
        return source
    source.data_step, source.first_scale, source.scale_step = packed.steps(cache)
    source.latent, source.group, source.scale = packed.latent, packed.group, abi.SCALES[packed.scale_type]
    source.value_format, source.is_e2m1 = abi.FORMATS[torch.float8_e4m3fn], packed.value_type == "e2m1"
    source.rope, source.rope_offset = packed.rope, packed.rope_offset
    source.rope_format = abi.FORMATS[packed.rope_dtype]
    return source


def _addresses(fields: Any) -> dict[str, int]:
    return {name: value.data_ptr() for name, value in fields._asdict().items() if isinstance(value, Tensor)}


def _run(library: Library, function: Callable[[Any], int], call: Any) -> None:
    call.threads, call.pool = torch.get_num_threads(), library.pool
    if function(ctypes.byref(call)):
        raise MemoryError(OUT_OF_MEMORY)
