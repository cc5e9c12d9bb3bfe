"""FP8 rows for the MLA kernels: plain, V32's 656 bytes, or V4's 584.

Bytes are copied into the operand's own buffer and widened there. Loads to registers would pass through the L1 cache, of
which the buffers leave so little that a block would come in three round trips.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attn_hal.fallbacks.triton.common.arguments import PACKED_ROPE_OFFSET, PACKED_SCALE_GROUP, Value
from attn_hal.fallbacks.triton.common.fp8 import e8m0_to_float, fp8_to_half
from attn_hal.fallbacks.triton.sm90.pipeline import (
    block_keys,
    copy_rows,
    finish_copies,
    group_barrier,
    operand_layout,
    reinterpret,
)
from attn_hal.hal.formats import V4

V4_DATA_BYTES = gl.constexpr(V4.data_bytes)
_V4_LATENT, _V4_SCALE_BYTES = gl.constexpr(V4.latent), gl.constexpr(V4.scale_bytes)
# The columns and bytes of a row that are swizzled together. In V4 they have one scale.
_ATOM, _ATOM_BYTES = gl.constexpr(64), gl.constexpr(128)


@gluon.jit
def look_up_v4(P: Value, S: Value, C: gl.constexpr, work: Value, block: Value) -> Value:
    """`look_up_block` for one or two caches."""
    keys, batch, token = block_keys(P, C, work, block), work.seq.batch.to(gl.int64), work.seq.q_start.to(gl.int64)
    entries = P.table + batch * S.table_batch + token * S.table_token + keys
    if C.has_extra_cache:
        extra = P.extra_indices + batch * S.extra.table_batch + token * S.extra.table_token - work.seq.k_start
        entries = gl.where(keys < work.seq.k_start, entries, extra + keys)
    return gl.load(entries, keys < work.high, other=-1)


@gluon.jit
def locate_v4(P: Value, S: Value, C: gl.constexpr, work: Value, block: Value, slots: Value) -> Value:
    """Where each token's scales and data start, and whether to read it. A page has all its data, then its scales."""
    cache, stride, size, pages = P.k, S.k_outer, gl.to_tensor(C.page_size), S.pages
    if C.has_extra_cache:
        first = block_keys(P, C, work, block) < work.seq.k_start
        cache, stride = gl.where(first, cache, P.extra_k), gl.where(first, stride, S.extra.page_stride)
        size, pages = gl.where(first, size, S.extra.page_size), gl.where(first, pages, S.extra.pages)
    page = (slots.to(gl.uint32) // size.to(gl.uint32)).to(gl.int32)
    start, token = cache + page.to(gl.int64) * stride, (slots - page * size).to(gl.int64)
    scales = start + token * _V4_SCALE_BYTES + size.to(gl.int64) * V4_DATA_BYTES
    # From Triton 3.8, a choice between pointers forgets their alignment.
    return scales, gl.multiple_of(start + token * V4_DATA_BYTES, 16), (slots >= 0) & (page < pages)


@gluon.jit
def _atoms(buffer: Value, DTYPE: gl.constexpr) -> Value:
    """A 16-bit operand as it lies in memory: 128 bytes of every row, and then their next 128."""
    shape: gl.constexpr = [buffer.shape[0], _ATOM_BYTES * 8 // DTYPE.primitive_bitwidth]
    return reinterpret(buffer, DTYPE, [buffer.shape[1] // _ATOM, shape[0], shape[1]], operand_layout(shape, DTYPE))


@gluon.constexpr_function
def widening_layout(rows: Any) -> Any:
    """Neighbouring threads take different rows, whose swizzle keeps loads and stores free of bank conflicts."""
    return gl.BlockedLayout([1, 16], [32, 1], [rows // 32, 2], [0, 1])


@gluon.jit
def _copy_narrow(buffer: Value, rows: Value, wanted: Value, BYTES: gl.constexpr, ATOMS: gl.constexpr) -> None:
    """Bytes go to the last of the ATOMS that they will fill, so that widening never overwrites any that are unread."""
    COUNT: gl.constexpr = (ATOMS + 1) // 2
    for atom in gl.static_range(COUNT):
        copy_rows(_atoms(buffer, gl.uint8).index(ATOMS - COUNT + atom), rows, wanted, atom * _ATOM_BYTES, BYTES)


@gluon.jit
def _copy_rope(buffer: Value, ATOM: gl.constexpr, rows: Value, wanted: Value) -> None:
    copy_rows(_atoms(buffer, gl.uint8).index(ATOM), rows, wanted, 0, _ATOM_BYTES)


@gluon.jit
def _await_copies() -> None:
    finish_copies()
    group_barrier()


@gluon.jit
def _exact_product(values: Value, scale: Value) -> Value:
    """Of float32 numbers whose low halves are zero, which are therefore multiplied as bfloat16, two at a time."""
    halves: gl.constexpr = "prmt.b32 x, $1, $2, 0x7632; prmt.b32 s, $3, $3, 0x7632;"
    code: gl.constexpr = "{ .reg .b32 x, s; " + halves + " mul.rn.bf16x2 $0, x, s; }"
    return gl.inline_asm_elementwise(code, "=r,r,r,r,r", [values, scale], gl.bfloat16, is_pure=True, pack=2)


@gluon.jit
def _widen(C: gl.constexpr, buffer: Value, FORMAT: gl.constexpr, ATOMS: gl.constexpr, scales: Value) -> None:
    """What `_copy_narrow` brought, in place. `scales` has a column for each atom, or is empty."""
    narrow, wide = _atoms(buffer, gl.uint8), _atoms(buffer, buffer.dtype)
    for first in gl.static_range(0, ATOMS, 2):
        source = narrow.index(ATOMS // 2 + first // 2)
        halves: Value = ()
        for half in gl.static_range(min(ATOMS - first, 2)):
            halves += (source.slice(half * _ATOM, _ATOM, 1).load(widening_layout(buffer.shape[0])),)
        group_barrier()
        for half in gl.static_range(len(halves)):
            values = fp8_to_half(halves[half], FORMAT, C)
            if len(scales) > 0 and C.v4_tokens:
                values = _exact_product(values.to(gl.float32), scales[first + half])
            elif len(scales) > 0:
                values = values.to(gl.float32) * scales[first + half]
            elif buffer.dtype != gl.float16:
                values = values.to(gl.float32)
            wide.index(first + half).store(values.to(buffer.dtype))


@gluon.jit
def copy_plain(
    C: gl.constexpr, latent: Value, rope: Value, stage: Value, rows: Value, rope_rows: Value, wanted: Value
) -> None:
    _copy_narrow(latent.index(stage), rows, wanted, C.dim_v, C.dim_v // _ATOM)
    if C.dim > 0:
        _copy_narrow(rope.index(stage), rope_rows, wanted, C.dim, 1)


@gluon.jit
def widen_plain(C: gl.constexpr, latent: Value, rope: Value, stage: Value, FORMAT: gl.constexpr) -> None:
    _await_copies()
    _widen(C, latent.index(stage), FORMAT, C.dim_v // _ATOM, ())
    if C.dim > 0:
        _widen(C, rope.index(stage), FORMAT, 1, ())


@gluon.jit
def copy_v32(C: gl.constexpr, latent: Value, rope: Value, rows: Value, wanted: Value) -> Value:
    """Returns the scales, as `widen_v32` takes them."""
    first = (rows + C.dim_v).to(gl.pointer_type(gl.uint64))
    pairs: Value = ()
    for pair in gl.static_range(C.dim_v // PACKED_SCALE_GROUP // 2):
        pairs += (gl.load(first + pair, wanted, other=0),)
    _copy_narrow(latent, rows, wanted, C.dim_v, C.dim_v // _ATOM)
    _copy_rope(rope, 0, rows + PACKED_ROPE_OFFSET, wanted)
    return pairs


@gluon.jit
def _by_row(values: Value) -> Value:
    return gl.convert_layout(values, gl.SliceLayout(1, widening_layout(values.shape[0])))[:, None]


@gluon.jit
def widen_v32(C: gl.constexpr, latent: Value, rope: Value, pairs: Value) -> None:
    scales: Value = ()
    for pair in gl.static_range(len(pairs)):
        both = _by_row(pairs[pair])
        for atom in gl.static_range(2 * PACKED_SCALE_GROUP // _ATOM):
            scales += ((both >> 32 * (atom * _ATOM // PACKED_SCALE_GROUP)).to(gl.uint32).to(gl.float32, bitcast=True),)
    _await_copies()
    _widen(C, latent, "e4m3fn", len(scales), scales)
    if rope.dtype != gl.bfloat16:
        stored = _atoms(rope, gl.bfloat16).index(0).load(widening_layout(rope.shape[0]))
        rope.store(stored.to(gl.float32).to(rope.dtype))


@gluon.jit
def copy_v4(token: Value, located: Value) -> Value:
    """Returns the scales, as `widen_v4` takes them."""
    scale_rows, rows, wanted = located
    exponents = gl.load(scale_rows.to(gl.pointer_type(gl.uint64)), wanted, other=0)
    _copy_narrow(token, rows, wanted, _V4_LATENT, _V4_LATENT // _ATOM)
    _copy_rope(token, _V4_LATENT // _ATOM, rows + _V4_LATENT, wanted)
    return exponents


@gluon.jit
def widen_v4(C: gl.constexpr, token: Value, exponents: Value) -> None:
    exponents = _by_row(exponents)
    scales: Value = ()
    for atom in gl.static_range(_V4_LATENT // _ATOM):
        scales += (e8m0_to_float((exponents >> 8 * atom) & 255),)
    _await_copies()
    _widen(C, token, "e4m3fn", len(scales), scales)
