"""The launches for sequences that are laid on the line: decode, and the verifying of short drafts."""

import functools
from typing import NamedTuple

from attn_hal.fallbacks.triton.common.arguments import MAX_CLUSTER, MAX_V4_CLUSTER, UNBOUNDED, Schedule, Sizes
from attn_hal.fallbacks.triton.config import ceil_div, padded
from attn_hal.fallbacks.triton.portable.tiles import FEW_ROWS, SOME_ROWS
from attn_hal.fallbacks.triton.program import Launch
from attn_hal.fallbacks.triton.run import Step
from attn_hal.fallbacks.triton.sizes import most_visible_keys
from attn_hal.fallbacks.triton.target import Target
from attn_hal.fallbacks.triton.variants import Kernels, LoadedKernel, Variant
from attn_hal.hal.ops import SPARSE_OPS, Feature, Op, Signature

MAX_SPLITS = 128
_INVARIANT_SCRATCH = 192 << 20
# A program takes this many keys in less time than it takes to share them out.
_SHORT_KEYS = 256
_KEY_GRAIN = 64
# Up to this many of V4's keys, the partial results of an uneven cut cost more than idle SMs do.
_FEW_PICKS = 1280


class _Batch(NamedTuple):
    """All that a plan depends on. Keys are counted coarsely, so that a table that grows by a column has its plan."""

    sequences: int
    rows: int
    short_rows: int
    most_keys: int  # that one query can see
    k_capacity: int
    windowed: bool
    mixed: bool  # its sequences differ in their rows


class _Planned(NamedTuple):
    launch: Launch
    programs: int
    schedule: Schedule
    scratch_floats: int = 0


class LinePlanner:
    def __init__(self, signature: Signature, target: Target, kernels: Kernels) -> None:
        self._signature, self._target, self._kernels = signature, target, kernels
        self._invariant = Feature.BATCH_INVARIANT in signature.features
        self._v4 = Feature.V4_KV in signature.features
        self._row_floats = padded(signature.dim_v) + 2
        self._recall = functools.lru_cache(256)(self._plan)

    def steps(self, sizes: Sizes, rows: int, short_rows: int, mixed: bool) -> list[Step]:
        """Launches for the sequences of at most `short_rows` rows, which are expected to have at most `rows`."""
        most_keys = most_visible_keys(sizes, whatever_the_cache=self._invariant)
        keys = ceil_div(most_keys, _KEY_GRAIN) * _KEY_GRAIN, ceil_div(sizes.k_capacity, _KEY_GRAIN) * _KEY_GRAIN
        plan = self._recall(_Batch(sizes.sequences, rows, short_rows, *keys, sizes.window_left < UNBOUNDED, mixed))
        return [
            Step(launch, programs, sizes.scheduled(schedule), floats) for launch, programs, schedule, floats in plan
        ]

    def _plan(self, batch: _Batch) -> list[_Planned]:
        signature, sequences, rows, short_rows = self._signature, batch.sequences, batch.rows, batch.short_rows
        few = (signature.heads // signature.kv_heads if self._invariant else rows) <= FEW_ROWS
        in_clusters = self._in_v4_clusters(batch) if self._v4 else self._in_clusters(batch) if few else None
        if in_clusters:
            return [in_clusters]
        some = rows <= SOME_ROWS and Variant.SOME_ROWS in self._kernels.variants
        kernel = self._kernels[Variant.FEW_ROWS if few else Variant.SOME_ROWS if some else Variant.MANY_ROWS]
        row_tiles = ceil_div(rows, kernel.tile.block_m)
        side_by_side = row_tiles * signature.kv_heads
        fields = {"short_rows": short_rows, "slot_rows": rows, "row_tiles": row_tiles, "end_sequence": sequences}
        if pieces := self._even_pieces(batch, kernel, side_by_side):
            tail = self._tail(batch, kernel, side_by_side) * (pieces == 1)
            slots = (sequences - tail) * pieces
            programs = ceil_div(slots, ceil_div(slots, max(kernel.capacity // side_by_side, 1))) * side_by_side
            fields |= {"sequence_slots": pieces, "slots": slots}
            if pieces == 1:
                whole = _Planned(kernel.launch, programs, Schedule(**fields), kernel.descriptor_floats(programs))
                rest = fields | {"first_sequence": sequences - tail}
                return [whole, *self._by_length(batch._replace(sequences=tail), rest, kernel, few)] if tail else [whole]
            return self._split_and_combine(fields, kernel, programs)
        if self._invariant:
            return self._invariant_steps(batch, fields, kernel, side_by_side)
        return self._by_length(batch, fields, kernel, few)

    def _by_length(self, batch: _Batch, fields: dict[str, int], kernel: LoadedKernel, few: bool) -> list[_Planned]:
        sequences, side_by_side = batch.sequences, fields["row_tiles"] * self._signature.kv_heads
        parts, even_parts = _parts(sequences, side_by_side, kernel.capacity)
        uneven = batch.mixed or 4 * sequences > parts
        fields |= {
            "parts": parts,
            "even_parts": even_parts,
            "sequence_slots": 1,
            "slots": 2 * parts,
            "min_share": ceil_div(64 if few else 128, kernel.tile.block_n),
            # Starting a sequence stalls a program, which costs more where the SM has no other.
            "overhead": (2 if kernel.capacity == self._target.num_sms else 1) * uneven,
        }
        return self._split_and_combine(fields, kernel, parts * side_by_side)

    def _invariant_steps(
        self, batch: _Batch, fields: dict[str, int], kernel: LoadedKernel, side_by_side: int
    ) -> list[_Planned]:
        """Each sequence is cut by its own length, into slots of its own. A large batch goes in several launches."""
        signature = self._signature
        floats = signature.heads * padded(signature.dim_v)
        # A split's partial results should stay small beside its keys. Several KV heads fill the device by themselves.
        least_keys = min(max(floats // (8 if signature.kv_heads == 1 else 4), 128), 4096)
        min_share, max_splits = ceil_div(least_keys, kernel.tile.block_n), min(max((1 << 19) // floats, 4), MAX_SPLITS)
        slots = min(max_splits, max(ceil_div(batch.k_capacity, min_share * kernel.tile.block_n), 1))
        fields |= {"min_share": min_share, "max_splits": max_splits, "sequence_slots": slots}
        at_once = max(
            1, _INVARIANT_SCRATCH // (4 * slots * signature.kv_heads * fields["slot_rows"] * self._row_floats)
        )
        steps = []
        for first in range(0, batch.sequences, at_once):
            count = min(at_once, batch.sequences - first)
            parts, even_parts = _parts(count, side_by_side, kernel.capacity)
            fields |= {"first_sequence": first, "end_sequence": first + count, "slots": count * slots}
            fields |= {"parts": parts, "even_parts": even_parts}
            steps += self._split_and_combine(fields, kernel, parts * side_by_side)
        return steps

    def _in_clusters(self, batch: _Batch) -> _Planned | None:
        """The one launch that serves where every program has only a few keys."""
        sequences, rows, short_rows, most_keys, *_ = batch
        most_pieces = 1 if self._invariant else MAX_CLUSTER.value
        if Variant.CLUSTER not in self._kernels.variants or most_keys > most_pieces * _SHORT_KEYS:
            return None
        kernel, clusters = self._kernels[Variant.CLUSTER], sequences * self._signature.kv_heads
        wanted = padded(ceil_div(most_keys, kernel.tile.block_n), least=1)
        pieces = min(most_pieces, wanted, padded(kernel.capacity // clusters // 2 + 1, least=1))
        if most_keys > pieces * _SHORT_KEYS:
            return None
        scratch_rows = clusters * pieces * rows * (pieces > 1)
        schedule = Schedule(short_rows, scratch_rows=scratch_rows, slot_rows=rows, sequence_slots=pieces)
        launch = self._kernels.in_clusters(pieces).launch
        return _Planned(launch, clusters * pieces, schedule, scratch_rows * self._row_floats)

    def _in_v4_clusters(self, batch: _Batch) -> _Planned | None:
        """The one launch that serves where every block of keys can have a program, and every program an SM."""
        if Variant.CLUSTER not in self._kernels.variants:
            return None
        tile, rows = self._kernels.preferred_tile(Variant.CLUSTER), batch.rows
        pieces = ceil_div(batch.most_keys, tile.block_n)
        programs = batch.sequences * ceil_div(rows, tile.block_m) * pieces
        # A cluster lies within one group of SMs, so those of more than two leave up to a fifth unused.
        if pieces > MAX_V4_CLUSTER.value or programs > self._target.num_sms * (0.8 if pieces > 2 else 1):
            return None
        scratch_rows = batch.sequences * pieces * rows * (pieces > 1)
        schedule = Schedule(scratch_rows=scratch_rows, slot_rows=rows, sequence_slots=pieces)
        return _Planned(self._kernels.in_clusters(pieces).launch, programs, schedule, scratch_rows * self._row_floats)

    def _even_pieces(self, batch: _Batch, kernel: LoadedKernel, side_by_side: int) -> int:
        """Into how many pieces to cut every sequence alike, or 0 where sharing by the real lengths repays its cost."""
        op, most_keys, whole = self._signature.op, batch.most_keys, batch.sequences * side_by_side
        if op is Op.SPARSE_PREFILL or most_keys <= _SHORT_KEYS:
            return 1
        if self._invariant:
            return 0
        if self._v4 and most_keys <= _FEW_PICKS:
            most = max(kernel.capacity // whole, 1)
            return _v4_pieces(ceil_div(most_keys, kernel.tile.block_n), batch.sequences * batch.rows, most)
        uniform = batch.windowed or op in SPARSE_OPS
        if uniform and whole >= 0.75 * kernel.capacity and most_keys <= 2048:
            return 1
        pieces = min(kernel.capacity // whole, ceil_div(most_keys, kernel.tile.block_n), MAX_SPLITS)
        alone = batch.sequences == 1 and pieces >= min(_parts(1, side_by_side, kernel.capacity)[0], 8)
        fills = op in SPARSE_OPS and pieces * whole >= 0.75 * kernel.capacity
        return pieces if alone or fills or most_keys <= pieces * _SHORT_KEYS else 0

    def _tail(self, batch: _Batch, kernel: LoadedKernel, side_by_side: int) -> int:
        """The last sparse queries, which are split in a launch of their own if whole they would leave most SMs idle."""
        if self._signature.op is not Op.SPARSE_DECODE or self._invariant or batch.most_keys < 2 * _SHORT_KEYS:
            return 0
        at_once = max(kernel.capacity // side_by_side, 1)
        tail = batch.sequences % at_once
        # The more keys they have, the more of them repay the partial results.
        return tail * (tail < batch.sequences and tail <= at_once * min(batch.most_keys / 3200, 0.6))

    def _split_and_combine(self, fields: dict[str, int], kernel: LoadedKernel, programs: int) -> list[_Planned]:
        signature, sequences = self._signature, fields["end_sequence"] - fields.get("first_sequence", 0)
        rows = fields["slot_rows"] * signature.kv_heads
        splits = max(fields.get("parts", 0) // sequences, fields["sequence_slots"])
        combine = self._kernels.combiner(sequences * rows, splits)
        blocks = ceil_div(fields["slot_rows"], combine.tile.block_m) * signature.kv_heads
        blocks *= padded(signature.dim_v) // combine.tile.columns
        combiners, scratch_rows = min(blocks, max(1, 8 * self._target.num_sms // sequences)), fields["slots"] * rows
        partials_at = kernel.descriptor_floats(programs)
        schedule = Schedule(**fields, combiners=combiners, partials_at=partials_at, scratch_rows=scratch_rows)
        floats = partials_at + scratch_rows * self._row_floats + 2 * sequences
        return [
            _Planned(kernel.launch, programs, schedule, floats),
            _Planned(combine.launch, sequences * combiners, schedule),
        ]


def _parts(sequences: int, side_by_side: int, capacity: int) -> tuple[int, int]:
    """As many parts as fill the device, and a number that cuts an even batch at its seams if that costs little."""
    waves = next((n for n in (1, 2, 3) if n * capacity // side_by_side * side_by_side >= 0.85 * n * capacity), 4)
    most = max(1, min(waves * capacity // side_by_side, sequences * MAX_SPLITS))
    seamless = most // sequences * sequences or sequences // ceil_div(sequences, most)
    even = seamless % sequences == 0 or sequences % seamless == 0
    return most, seamless if even and seamless >= 0.93 * most else most


def _v4_pieces(blocks: int, rows: int, most: int) -> int:
    """The even cut that ends soonest. Partial results cost a key block for 2,048 rows, and half of one for 8 splits."""

    def cost(pieces: int) -> float:
        return ceil_div(blocks, pieces) + (pieces * rows / 2048 + ceil_div(pieces, 8) / 2) * (pieces > 1)

    return min(range(1, min(most, blocks) + 1), key=cost)
