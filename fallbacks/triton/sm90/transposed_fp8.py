"""The two transposed products over an FP8 cache.

Shared memory is read as 16-bit pairs, which the matrix loads can transpose. The bytes then land in an order that no
operand layout has, so the other operand is arranged to match, and no byte moves between threads.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from attn_hal.fallbacks.triton.common.arguments import Value
from attn_hal.fallbacks.triton.sm90.fp8_runs import FP8_RUN, start_fp8_run
from attn_hal.fallbacks.triton.sm90.pipeline import as_fp8, mma_layout, operand_layout, reinterpret

_KEY_COLUMNS_AT_ONCE = gl.constexpr(128)


@gluon.constexpr_function
def _widening_code(kind: Any, selector: Any) -> Any:
    """Two float16 pairs from four bytes, put in the selector's order first."""
    pair = "e4m3x2" if kind == "e4m3fn" else "e5m2x2"
    shuffle = f"prmt.b32 bytes, $2, 0, {selector};" if selector else "mov.b32 bytes, $2;"
    widen = f"mov.b32 {{low, high}}, bytes; cvt.rn.f16x2.{pair} $0, low; cvt.rn.f16x2.{pair} $1, high;"
    return f"{{ .reg .b32 bytes; .reg .b16 low, high; {shuffle} {widen} }}"


@gluon.jit
def _widen(C: gl.constexpr, pairs: Value, SELECTOR: gl.constexpr) -> Value:
    code: gl.constexpr = _widening_code(C.kv_fp8, SELECTOR)
    return gl.inline_asm_elementwise(code, "=r,=r,r", [pairs], (gl.float16, gl.float16), is_pure=True, pack=2)


@gluon.jit
def _as_pairs(buffer: Value) -> Value:
    shape: gl.constexpr = [buffer.shape[0], buffer.shape[1] // 2]
    return reinterpret(buffer, gl.int16, shape, operand_layout(shape, gl.int16))


@gluon.jit
def widening_order(queries: Value) -> Value:
    """Order the columns as `fp8_scores` widens the keys': of each 32, the first two of every four, then the others."""
    ROWS: gl.constexpr = queries.shape[0]
    WIDTH: gl.constexpr = queries.shape[1]
    return queries.reshape([ROWS, WIDTH // 32, 8, 2, 2]).permute((0, 1, 3, 2, 4)).reshape([ROWS, WIDTH])


@gluon.jit
def fp8_scores(C: gl.constexpr, keys: Value, queries: Value, scores: Value) -> Value:
    """Start `scores + keys @ queries.T`."""
    COLUMNS: gl.constexpr = keys.shape[1]
    if queries.dtype.primitive_bitwidth == 8 and C.dim + C.dim_v * C.has_qv <= FP8_RUN:
        scores = warpgroup_mma(as_fp8(C, keys), as_fp8(C, queries).permute((1, 0)), scores, is_async=True)
    elif queries.dtype.primitive_bitwidth == 8:
        runs: Value = ()
        for first in gl.static_range(0, COLUMNS, FP8_RUN):
            runs += (start_fp8_run(C, keys, queries, first),)
        runs = warpgroup_mma_wait(0, deps=(scores,) + runs)  # noqa: RUF005
        scores = runs[0]
        for run in gl.static_range(1, len(runs)):
            scores += runs[run]
    else:
        KEYS: gl.constexpr = keys.shape[0]
        WIDTH: gl.constexpr = min(COLUMNS, _KEY_COLUMNS_AT_ONCE)
        OPERAND: gl.constexpr = gl.DotOperandLayout(0, mma_layout(C.tile.block_m), 2)
        in_flight: Value = ()
        for first in gl.static_range(0, COLUMNS, WIDTH):
            low, high = _widen(C, _as_pairs(keys).slice(first // 2, WIDTH // 2, 1).load(OPERAND), "")
            wide = gl.join(low, high).reshape([KEYS, WIDTH // 32, 16, 2]).permute((0, 1, 3, 2)).reshape([KEYS, WIDTH])
            wide = gl.convert_layout(wide, OPERAND, assert_trivial=True)
            if first > 0:
                scores, in_flight = warpgroup_mma_wait(0, deps=[scores, in_flight])
            scores = warpgroup_mma(wide, queries.slice(first, WIDTH, 1).permute((1, 0)), scores, is_async=True)
            in_flight = wide
        scores, in_flight = warpgroup_mma_wait(0, deps=[scores, in_flight])
    return scores


@gluon.jit
def fp8_sums(C: gl.constexpr, values: Value, p: Value, even_sums: Value, odd_sums: Value) -> Value:
    """Add `values.T @ weights.T`: its even rows to one sum, its odd rows to the other."""
    KEYS: gl.constexpr = min(values.shape[0], 8192 // values.shape[1])
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, mma_layout(C.tile.block_m), 2)
    in_flight: Value = ()
    for first in gl.static_range(0, C.tile.block_n, KEYS):
        even, odd = _widen(C, _as_pairs(values).slice(first, KEYS, 0).permute((1, 0)).load(OPERAND), "0x3120")
        if first > 0:
            even_sums, odd_sums, _, _ = warpgroup_mma_wait(0, deps=[even_sums, odd_sums, in_flight[0], in_flight[1]])
        some_p = p.slice(first, KEYS, 1).permute((1, 0))
        even_sums = warpgroup_mma(even, some_p, even_sums, is_async=True)
        odd_sums = warpgroup_mma(odd, some_p, odd_sums, is_async=True)
        in_flight = even, odd
    even_sums, odd_sums, _, _ = warpgroup_mma_wait(0, deps=[even_sums, odd_sums, in_flight[0], in_flight[1]])
    return even_sums, odd_sums


@gluon.jit
def interleave_sums(even: Value, odd: Value) -> Value:
    return gl.join(even, odd).permute((0, 2, 1)).reshape([2 * even.shape[0], even.shape[1]])
