"""Decodes the tokens that each query names, from one or two caches in any format, into plain rows."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from attn_hal.fallbacks.triton.common.arguments import Value
from attn_hal.fallbacks.triton.common.fp8 import e8m0_to_float, to_float


class SourcePointers(NamedTuple):
    cache: Value
    indices: Value
    lengths: Value


class SourceSizes(NamedTuple):
    page_stride: Value
    data_step: Value  # These three are `CacheFormat.steps`.
    first_scale: Value
    scale_step: Value
    indices_batch: Value
    indices_token: Value
    page_size: Value
    slots: Value
    topk: Value


class GatherSizes(NamedTuple):
    first: Value
    second: Value
    queries: Value


@dataclass(frozen=True)
class Source:
    """A cache's `CacheFormat`. One of plain values has no scale type, and no value type unless it is FP8."""

    has_lengths: bool
    aligned: bool
    latent: int
    latent_padded: int
    value_type: str
    group: int = 0
    scale_type: str = ""
    rope: int = 0
    rope_offset: int = 0
    rope_is_fp8: bool = False


@dataclass(frozen=True)
class GatherConfig:
    first: Source
    second: Source
    has_second: bool
    dim: int
    block: int
    converts_e4m3fn: bool


@triton.jit
def _top_bytes(pointers: Value, wanted: Value, COUNT: tl.constexpr) -> Value:
    """A float32 whose highest bytes are those at each address, which need not be aligned."""
    bits = tl.zeros(pointers.shape, tl.uint32)
    for byte in tl.static_range(COUNT):
        bits |= tl.load(pointers + byte, mask=wanted, other=0).to(tl.uint32) << 8 * (4 - COUNT + byte)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _load_scales(C: tl.constexpr, F: tl.constexpr, scales: Value, named: Value) -> Value:
    groups = tl.arange(0, F.latent_padded // F.group)[None, :]
    wanted = named & (groups < F.latent // F.group)
    if F.scale_type == "float32":
        factors = _top_bytes(scales + 4 * groups, wanted, 4)
    elif F.scale_type == "e4m3":
        factors = to_float(tl.load(scales + groups, mask=wanted, other=0), "e4m3fn", C)
    else:
        factors = e8m0_to_float(tl.load(scales + groups, mask=wanted, other=0))
    return factors


@triton.jit
def _from_e2m1(nibbles: Value) -> Value:
    """Its bits are those of a float16 that is 2**14 times smaller."""
    bits = nibbles.to(tl.uint16)
    return ((bits & 8) << 12 | (bits & 7) << 9).to(tl.float16, bitcast=True).to(tl.float32) * 16384.0


@triton.jit
def _decode(C: tl.constexpr, F: tl.constexpr, data: Value, scales: Value, named: Value, rows: Value) -> None:
    """Each argument is a column, with a row for each token."""
    columns = tl.arange(0, F.latent_padded)[None, :]
    wanted = named & (columns < F.latent)
    if F.value_type == "e2m1":
        pairs = tl.load(data + tl.arange(0, F.latent // 2)[None, :], mask=named, other=0)
        values = tl.interleave(_from_e2m1(pairs), _from_e2m1(pairs >> 4))
    else:
        values = to_float(tl.load(data + columns, mask=wanted, other=0), F.value_type, C)
    if F.scale_type != "":
        grouped = tl.reshape(values, [C.block, F.latent_padded // F.group, F.group])
        values = tl.reshape(grouped * _load_scales(C, F, scales, named)[:, :, None], [C.block, F.latent_padded])
    tl.store(rows + columns, values.to(rows.dtype.element_ty), mask=wanted)
    if F.rope != 0:
        turned, first = tl.arange(0, F.rope)[None, :], data + F.rope_offset
        if F.rope_is_fp8:
            rope = to_float(tl.load(first + turned, mask=named, other=0), "e4m3fn", C)
        elif F.aligned:
            rope = tl.load(first.to(tl.pointer_type(tl.bfloat16)) + turned, mask=named, other=0).to(tl.float32)
        else:
            rope = _top_bytes(first + 2 * turned, named, 2)
        tl.store(rows + F.latent + turned, rope.to(rows.dtype.element_ty), mask=named)


@triton.jit
def _count(P: Value, S: Value, F: tl.constexpr, sequence: Value) -> Value:
    return tl.minimum(tl.maximum(tl.load(P.lengths + sequence), 0), S.topk) if F.has_lengths else S.topk


@triton.jit
def _gather_block(
    P: Value, S: Value, C: tl.constexpr, F: tl.constexpr, out: Value, query: Value, block: Value, first_place: Value
) -> None:
    sequence, token = query
    keys, slots, _ = out
    count = _count(P, S, F, sequence)
    if block * C.block < count:
        steps = block * C.block + tl.arange(0, C.block)[:, None]
        indices = P.indices + sequence * S.indices_batch + token * S.indices_token
        slot, places = tl.load(indices + steps, mask=steps < count, other=-1), first_place + steps
        named = (slot >= 0) & (slot < S.slots)
        tl.store(slots + places, tl.where(named, places, -1).to(tl.int32), mask=steps < count)
        page, offset = P.cache + (slot // S.page_size).to(tl.int64) * S.page_stride, slot % S.page_size
        scales = page + S.first_scale + offset * S.scale_step
        _decode(C, F, page + offset * S.data_step, scales, named, keys + places * C.dim)


@triton.jit
def gather_tokens(first: Value, second: Value, out: Value, S: Value, C: tl.constexpr) -> None:
    """`out` is a `Gathered`. A program has one block of one query token's indices into one cache."""
    first_blocks = tl.maximum(tl.cdiv(S.first.topk, C.block), 1)
    blocks = first_blocks + tl.cdiv(S.second.topk, C.block)
    row, block = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks
    sequence, token = row // S.queries, row % S.queries
    first_place, count = row * (S.first.topk + S.second.topk), _count(first, S.first, C.first, sequence)
    if (block == 0) & (token == 0):
        tl.store(out[2] + sequence, count + _count(second, S.second, C.second, sequence))
    if block < first_blocks:
        _gather_block(first, S.first, C, C.first, out, (sequence, token), block, first_place)
    elif C.has_second:
        _gather_block(second, S.second, C, C.second, out, (sequence, token), block - first_blocks, first_place + count)
