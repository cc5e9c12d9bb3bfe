"""An exact top-k. A cluster of programs takes a row, and each a piece of it.

Scores become ranks, with the best at 0. Up to three histograms narrow down the range of ranks that holds the kth. Then
each program marks what is better than that range and what is within it, and writes its positions in order.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attn_hal.fallbacks.triton.common.arguments import Value
from attn_hal.fallbacks.triton.common.dependent_launch import wait_for_previous_kernel
from attn_hal.fallbacks.triton.common.sequence import clamp, is_given
from attn_hal.fallbacks.triton.common.topk import load_window, translate
from attn_hal.fallbacks.triton.sm90.counters import (
    add,
    allocate_cells,
    ballot,
    bits_set,
    cluster_arrive,
    cluster_wait,
    count,
    cumsum,
    in_every_warp,
    read,
    read_from,
    read_sum,
    sum_before,
    warp_sum,
    warps_and_lanes,
    write,
)
from attn_hal.fallbacks.triton.sm90.pipeline import group_barrier

_MINUS_INFINITY = gl.constexpr(-(2**23))
# Byte offsets of the cells. Each round has 32 totals, and scans alternate between two sets of 32.
# Histograms take turns, since other programs read them late.
_TOTALS, _OWN, _FOUND, _SCAN, _BINS = (gl.constexpr(at) for at in (0, 384, 400, 512, 768))
# bits ^ (~sign & 0x7FFFFFFF), of which the compiler would make one instruction more.
_RANK = gl.constexpr("""{
.reg .b32 bits, sign;
add.rn.f32 bits, $1, 0f00000000; shr.s32 sign, bits, 31; lop3.b32 $0, bits, sign, 0x7FFFFFFF, 0xD2; }""")
# For each set bit of $1, from the lowest, stores $2 plus its number at $3, which moves on by $4. Gluon has no loop
# that threads leave one by one.
_EMIT = gl.constexpr("""{
.reg .pred p; .reg .b32 word, rest, position; .reg .b64 out;
brev.b32 word, $1; mov.b64 out, $3; setp.eq.u32 p, word, 0; @p bra done;
next: clz.b32 position, word; shr.u32 rest, 0x80000000, position; xor.b32 word, word, rest;
add.s32 position, position, $2; st.global.b32 [out], position; add.s64 out, out, $4;
setp.ne.u32 p, word, 0; @p bra next;
done: mov.u32 $0, 0; }""")


@gluon.jit
def _load_steps(C: gl.constexpr, first: Value, left: Value, MASKED: gl.constexpr) -> Value:
    loaded: Value = ()
    for step in gl.static_range(C.block // (32 * gl.num_warps())):
        if MASKED:
            loaded += (gl.load(first + 32 * step, mask=left > 32 * step, other=_MINUS_INFINITY),)
        else:
            loaded += (gl.load(first + 32 * step),)
    return loaded


@gluon.jit
def _load_scores(C: gl.constexpr, scores: Value, positions: Value, end: Value, whole: Value) -> Value:
    """Each thread's share of a block, 32 apart. Past the row is −inf, which loses every tie by its position."""
    first, left = scores + positions, end - positions
    if whole:  # noqa: SIM108  # Triton's conditional expression can't give a tuple.
        loaded = _load_steps(C, first, left, False)
    else:
        loaded = _load_steps(C, first, left, True)
    return loaded


@gluon.jit
def _rank(bits: Value) -> Value:
    """Adding zero turns −0.0 into 0.0, and every NaN into the one that is above infinity."""
    return gl.inline_asm_elementwise(_RANK, "=r,r", [bits], gl.uint32, is_pure=True, pack=1)


@gluon.jit
def _clear(C: gl.constexpr, bins: Value) -> None:
    warps, lanes = warps_and_lanes()
    for first in gl.static_range(0, 1 << C.bits, 32 * gl.num_warps()):
        write(bins + 4 * (first + 32 * warps + lanes), 0, True)


@gluon.jit
def _meet(pieces: Value) -> None:
    if pieces > 1:
        cluster_arrive()
        cluster_wait()
    else:
        group_barrier()


@gluon.jit
def _histogram(C: gl.constexpr, bins: Value, window: Value, low: Value, shift: Value) -> None:
    """Ranks that have no bin are counted in the cell after the last."""
    scores, begin, end = window
    warps, lanes = warps_and_lanes()
    mine = warps * (C.block // gl.num_warps()) + lanes
    for start in range(begin, end, C.block):
        loaded = _load_scores(C, scores, start + mine, end, start + C.block <= end)
        for step in gl.static_range(len(loaded)):
            digit = (_rank(loaded[step]) - low) >> shift
            count(bins + 4 * gl.minimum(digit, 1 << C.bits))


@gluon.jit
def _find_bin(C: gl.constexpr, cells: Value, totals: Value, bins: Value, pieces: Value, wanted: Value) -> Value:
    """Write to `_FOUND` the bin that holds the row's `wanted`-th rank, and the counts before it and in it.

    Returns each thread's part of those two counts for this piece alone. A warp sums a span of bins, and the pieces
    exchange only those totals and the bins of one span.
    """
    SPAN: gl.constexpr = (1 << C.bits) // gl.num_warps()
    warps, lanes = warps_and_lanes()
    threads = 32 * warps + lanes
    in_span = read(bins + 4 * (warps * SPAN + lanes))
    for first in gl.static_range(32, SPAN, 32):
        in_span += read(bins + 4 * (warps * SPAN + first + lanes))
    total = warp_sum(in_span)
    write(totals + 4 * warps, total, lanes == 0)
    _meet(pieces)
    by_span = read_sum(pieces, totals + 4 * lanes, lanes < gl.num_warps())
    passed = cumsum(by_span, 1) < wanted
    span, before = bits_set(ballot(passed)), warp_sum(gl.where(passed, by_span, 0))
    digits = span * SPAN + threads % SPAN
    own = gl.where(threads < SPAN, read(bins + 4 * digits), 0)
    inside = read_sum(pieces, bins + 4 * digits, threads < SPAN)
    before += sum_before(cells + _SCAN, inside)[0]
    found = (before < wanted) & (wanted <= before + inside)
    write(cells + _FOUND, digits, found)
    write(cells + _FOUND + 4, before, found)
    write(cells + _FOUND + 8, inside, found)
    own_before = gl.where(warps < span, in_span, 0) + gl.where(before + inside < wanted, own, 0)
    return own_before, gl.where(found, own, 0)


@gluon.jit
def _narrow(C: gl.constexpr, cells: Value, window: Value, piece: Value, pieces: Value, k: Value) -> Value:
    """The range of ranks that holds the kth, how many to take from it, and earlier pieces' counts before and in it."""
    BYTES: gl.constexpr = (4 << C.bits) + 128
    _, lanes = warps_and_lanes()
    low, shift, wanted, turn = gl.to_tensor(0).to(gl.uint32), gl.to_tensor(32).to(gl.uint32), k, gl.to_tensor(0)
    inside, better, tied = k + 1, 0 * lanes, 0 * lanes
    while (shift > 0) & (inside > wanted):
        bins, shift = cells + _BINS + (turn & 1) * BYTES, gl.maximum(shift, C.bits) - C.bits
        _histogram(C, bins, window, low, shift)
        group_barrier()
        own_before, tied = _find_bin(C, cells, cells + _TOTALS + 128 * turn, bins, pieces, wanted)
        _clear(C, cells + _BINS + (~turn & 1) * BYTES)
        group_barrier()
        low += read(cells + _FOUND).to(gl.uint32) << shift
        wanted -= read(cells + _FOUND + 4)
        inside, better, turn = read(cells + _FOUND + 8), better + own_before, turn + 1
    earlier_better, earlier_tied = gl.to_tensor(0), gl.to_tensor(0)
    if pieces > 1:
        add(cells + _OWN + 4 * lanes, gl.where(lanes == 0, warp_sum(better), warp_sum(tied)), lanes < 2)
        _meet(pieces)
        others = in_every_warp(32)
        earlier_better = gl.sum(read_from(others, cells + _OWN, others < piece), 0)
        earlier_tied = gl.sum(read_from(others, cells + _OWN + 4, others < piece), 0)
        cluster_arrive()
    return (low, low + ((1 << shift) - 1)), wanted, earlier_better, earlier_tied


@gluon.jit
def _mark(C: gl.constexpr, window: Value, start: Value, words: Value, ranks: Value) -> Value:
    """A warp takes `words` runs of 32 scores, and a lane gets a bit for each score of one: better, and tied."""
    STEPS: gl.constexpr = C.block // (32 * gl.num_warps())
    scores, _, end = window
    warps, lanes = warps_and_lanes()
    mine, better, taken = start + warps * words * 32 + lanes, 0 * lanes, 0 * lanes
    for word in range(0, words, STEPS):
        loaded = _load_scores(C, scores, mine + 32 * word, end, start + words * 32 * gl.num_warps() <= end)
        for step in gl.static_range(STEPS):
            rank = _rank(loaded[step])
            better = gl.where((1 << lanes >> word) & (1 << step) != 0, ballot(rank < ranks[0]), better)
            taken = gl.where((1 << lanes >> word) & (1 << step) != 0, ballot(rank <= ranks[1]), taken)
    return better, taken ^ better


@gluon.jit
def _lowest(words: Value, most: Value) -> Value:
    """The words, less all but their `most` lowest bits that are set."""
    width = 0 * words
    for halving in gl.static_range(5):
        wider = width + (16 >> halving)
        width = gl.where(bits_set(words & ~(-1 << wider)) <= most, wider, width)
    return gl.where(bits_set(words) <= most, words, words & ~(-1 << width))


@gluon.jit
def _choose(S: Value, C: gl.constexpr, cells: Value, window: Value, piece: Value, pieces: Value, out: Value) -> Value:
    """Write this piece's chosen positions, and return the range of places that they took."""
    THREADS: gl.constexpr = 32 * gl.num_warps()
    warps, lanes = warps_and_lanes()
    ranks, wanted, better_so_far, tied_so_far = _narrow(C, cells, window, piece, pieces, S.k)
    first_place, scan = better_so_far + gl.minimum(tied_so_far, wanted), gl.to_tensor(0)
    for start in range(window[1], window[2], 32 * THREADS):
        words = gl.minimum(gl.cdiv(window[2] - start, C.block) * (C.block // THREADS), 32)
        better, tied = _mark(C, window, start, words, ranks)
        counts = bits_set(better) + (bits_set(tied) << 16)
        before, total = sum_before(cells + _SCAN + scan, counts)
        ties = tied_so_far + (before >> 16 & 0xFFFF)
        places = better_so_far + (before & 0xFFFF) + gl.minimum(ties, wanted)
        chosen = _lowest(better | _lowest(tied, wanted - ties), S.k - places)
        operands = [chosen, start + (warps * words + lanes) * 32, out + places * S.out_step, 4 * S.out_step]
        gl.inline_asm_elementwise(_EMIT, "=r,r,r,l,l,~{memory}", operands, gl.int32, is_pure=False, pack=1)
        better_so_far, tied_so_far = better_so_far + (total & 0xFFFF), tied_so_far + (total >> 16 & 0xFFFF)
        scan ^= 128
    return first_place, better_so_far + gl.minimum(tied_so_far, wanted)


@gluon.jit
def hopper_topk(P: Value, S: Value, C: gl.constexpr) -> None:
    THREADS: gl.constexpr = 32 * gl.num_warps()
    warps, lanes = warps_and_lanes()
    threads = 32 * warps + lanes
    cells = allocate_cells(_BINS // 4 + (2 << C.bits) + 64)
    write(cells + _OWN + 4 * threads, 0, threads < 2)
    _clear(C, cells + _BINS)
    group_barrier()
    row, piece = (gl.program_id(0) // S.pieces).to(gl.int64), gl.program_id(0) % S.pieces
    wait_for_previous_kernel(C)
    scores, length = load_window(P, S, row)
    # A short row costs less than the cluster's barriers, and falls to the first program alone.
    pieces = gl.where(length > gl.maximum(S.k, C.block), S.pieces, 1)
    if piece < pieces:
        first, last = gl.to_tensor(0), S.k
        if length > S.k:
            size = gl.cdiv(length, pieces * C.block) * C.block
            window = scores, piece * size, clamp(length, piece * size, (piece + 1) * size)
            first, last = _choose(S, C, cells, window, piece, pieces, P.out + row * S.out_row)
        if (length <= S.k) | (S.page_size != 0) | is_given(P.offsets) | is_given(P.positions):
            group_barrier()  # Other threads now read what was chosen.
            for start in range(first, last, THREADS):
                translate(P, S, row, length, start + threads, start + threads < gl.minimum(last, S.k))
        if pieces > 1:
            cluster_wait()  # The others have read this program's cells.
