"""Chooses the launches for one geometry of call. It uses shapes and hints only, so nothing waits for the device."""

from dataclasses import dataclass

from attn_hal.fallbacks.triton.common.arguments import MAX_CLUSTER, UNBOUNDED, Sizes, Tile
from attn_hal.fallbacks.triton.config import padded
from attn_hal.fallbacks.triton.cuda_launch import DESCRIPTORS_AT
from attn_hal.fallbacks.triton.parallel import side_by_side
from attn_hal.fallbacks.triton.portable.tiles import FEW_ROWS
from attn_hal.fallbacks.triton.program import Launch, load_program
from attn_hal.fallbacks.triton.run import Step, launching
from attn_hal.fallbacks.triton.sizes import NO_SCHEDULE, sizes_of
from attn_hal.fallbacks.triton.target import Target
from attn_hal.fallbacks.triton.variants import Variant, program_for, tile_of, variants_of
from attn_hal.hal.provider import Kernel, Planner
from attn_hal.hal.request import SPARSE_OPS, Op, Request
from attn_hal.hal.signature import Feature, Signature

_L2_BUDGET = 16 << 20
_INVARIANT_SCRATCH = 192 << 20
_MAX_SPLITS = 128
# Up to this many query tokens, a sequence is decoding or verifying a draft.
_SHORT_TOKENS = 8
# A program takes this many keys in less time than it takes to share them out.
_SHORT_KEYS = 256


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


@dataclass(frozen=True)
class _Kernel:
    launch: Launch
    tile: Tile
    capacity: int  # programs that the device runs at once
    descriptor_bytes: int


class AttentionPlanner(Planner):
    def __init__(self, signature: Signature, target: Target) -> None:
        self.signature, self.target = signature, target
        self.group = signature.heads // signature.kv_heads
        self.invariant = Feature.BATCH_INVARIANT in signature.features
        self._kernels: dict[tuple[Variant, int], _Kernel] = {}
        self._variants = variants_of(signature, target)

    def plan(self, request: Request) -> Kernel:
        sizes = sizes_of(request)
        steps = self._steps(request, sizes) if request.query.numel() and sizes.sequences else []
        return launching(steps, request, self.target)

    def warm(self, request: Request) -> None:
        side_by_side(self._kernel, self._variants)

    def _kernel(self, variant: Variant, cluster: int = 1) -> _Kernel:
        if (variant, cluster) not in self._kernels:
            program = program_for(variant, self.signature, self.target)
            loaded, tile = load_program(program, self.target, cluster), tile_of(program)
            capacity = self.target.num_sms * min(loaded.resident, tile.resident)
            self._kernels[variant, cluster] = _Kernel(loaded.launch, tile, capacity, loaded.descriptor_bytes)
        return self._kernels[variant, cluster]

    def _steps(self, request: Request, sizes: Sizes) -> list[Step]:
        packed = request.cu_seqlens_q is not None
        if request.op is Op.SPARSE_PREFILL:
            return self._tiled(sizes, 0)
        tokens = 1 if request.op in SPARSE_OPS else sizes.q_tokens
        if packed and request.max_seqlen_q is not None:
            tokens = min(tokens, max(int(request.max_seqlen_q), 1))
        rows = tokens * self.group
        if self.invariant:
            short_rows = max(FEW_ROWS, 4 * self.group)
        else:
            short_rows = max(64, self.group)
            if rows <= max(short_rows, _SHORT_TOKENS * self.group) or self._too_few_tiles(sizes, packed):
                short_rows = rows
        if rows <= short_rows:
            return self._split(sizes, rows, UNBOUNDED)
        lengths_vary = packed or request.seqused_q is not None
        if lengths_vary and (self.invariant or sizes.sequences > 1):
            return self._split(sizes, short_rows, short_rows) + self._tiled(sizes, short_rows)
        return self._tiled(sizes, 0)

    def _most_keys(self, sizes: Sizes) -> int:
        """The most keys that one query can see."""
        capacity = UNBOUNDED if self.invariant else sizes.k_capacity  # The cache's size may change with the batch.
        return int(min(capacity, sizes.window_left + sizes.window_right + 1, sizes.chunk or UNBOUNDED))

    def _too_few_tiles(self, sizes: Sizes, packed: bool) -> bool:
        """Whether a short extend over a long prefix would leave most cores idle unless its keys are split."""
        rows = sizes.q_tokens * (1 if packed else sizes.sequences) * self.signature.heads
        return bool(rows <= 48 * self.target.num_sms and self._most_keys(sizes) > 1024 and sizes.sequences <= 4)

    def _tiled(self, sizes: Sizes, short_rows: int) -> list[Step]:
        kernel, signature = self._kernel(Variant.PREFILL), self.signature
        if Feature.PACKED_Q in signature.features:
            tiles = sizes.q_tokens * self.group // kernel.tile.block_m + sizes.sequences
        else:
            tokens = 1 if signature.op in SPARSE_OPS else sizes.q_tokens
            tiles = sizes.sequences * _ceil_div(tokens * self.group, kernel.tile.block_m)
        l2_keys = _L2_BUDGET // ((signature.dim + signature.dim_v) * signature.kv_dtype.itemsize)
        tiles *= signature.kv_heads
        schedule = NO_SCHEDULE._replace(
            short_rows=short_rows, end_sequence=sizes.sequences, tiles=tiles, l2_keys=l2_keys
        )
        sizes = sizes._replace(schedule=schedule)
        if not kernel.tile.persistent:
            return [Step(kernel.launch, tiles, sizes)]
        programs = min(tiles, kernel.capacity)
        floats = (DESCRIPTORS_AT + programs * kernel.descriptor_bytes) // 4
        return [Step(self._kernel(Variant.RESET).launch, 1, sizes), Step(kernel.launch, programs, sizes, floats)]

    def _split(self, sizes: Sizes, rows: int, short_rows: int) -> list[Step]:
        """Launches for the sequences of at most `short_rows` rows, which are expected to have at most `rows`."""
        few = (self.group if self.invariant else rows) <= FEW_ROWS
        if few and (cluster_decode := self._cluster_decode(sizes, rows, short_rows)):
            return [cluster_decode]
        kernel = self._kernel(Variant.FEW_ROWS if few else Variant.MANY_ROWS)
        row_tiles = _ceil_div(rows, kernel.tile.block_m)
        lanes = row_tiles * self.signature.kv_heads
        schedule = NO_SCHEDULE._replace(
            short_rows=short_rows, slot_rows=rows, row_tiles=row_tiles, end_sequence=sizes.sequences, sequence_slots=1
        )
        if pieces := self._even_pieces(sizes, kernel, lanes):
            sizes = sizes._replace(schedule=schedule._replace(sequence_slots=pieces, slots=sizes.sequences * pieces))
            rounds = _ceil_div(sizes.schedule.slots, max(kernel.capacity // lanes, 1))
            programs = _ceil_div(sizes.schedule.slots, rounds) * lanes
            if pieces == 1:
                return [Step(kernel.launch, programs, sizes)]
            return self._split_and_combine(sizes, kernel, programs)
        if not self.invariant:
            parts, even_parts = _parts(sizes.sequences, lanes, kernel.capacity)
            # Starting a sequence stalls a program, which costs more where the core has no other.
            overhead = (2 if kernel.capacity == self.target.num_sms else 1) * (4 * sizes.sequences > parts)
            min_share = _ceil_div(64 if few else 128, kernel.tile.block_n)
            schedule = schedule._replace(
                parts=parts, even_parts=even_parts, slots=2 * parts, min_share=min_share, overhead=overhead
            )
            return self._split_and_combine(sizes._replace(schedule=schedule), kernel, parts * lanes)
        least_keys, max_splits = self._invariant_splits()
        min_share = _ceil_div(least_keys, kernel.tile.block_n)
        slots = min(max_splits, _ceil_div(sizes.k_capacity, min_share * kernel.tile.block_n) or 1)
        schedule = schedule._replace(min_share=min_share, max_splits=max_splits, sequence_slots=slots)
        at_once = max(1, _INVARIANT_SCRATCH // (4 * slots * self._slot_floats(rows)))
        steps = []
        for first in range(0, sizes.sequences, at_once):
            count = min(at_once, sizes.sequences - first)
            parts, even_parts = _parts(count, lanes, kernel.capacity)
            batch = schedule._replace(
                first_sequence=first,
                end_sequence=first + count,
                parts=parts,
                even_parts=even_parts,
                slots=count * slots,
            )
            steps += self._split_and_combine(sizes._replace(schedule=batch), kernel, batch.parts * lanes)
        return steps

    def _cluster_decode(self, sizes: Sizes, rows: int, short_rows: int) -> Step | None:
        """The one launch that serves where every program has only a few keys."""
        most_keys = self._most_keys(sizes)
        most_pieces = 1 if self.invariant else MAX_CLUSTER.value
        if Variant.CLUSTER not in self._variants or most_keys > most_pieces * _SHORT_KEYS:
            return None
        kernel, clusters = self._kernel(Variant.CLUSTER), sizes.sequences * self.signature.kv_heads
        wanted = padded(_ceil_div(most_keys, kernel.tile.block_n) or 1, least=1)
        pieces = min(most_pieces, wanted, padded(kernel.capacity // clusters // 2 + 1, least=1))
        if most_keys > pieces * _SHORT_KEYS:
            return None
        slots = sizes.sequences * pieces
        schedule = NO_SCHEDULE._replace(short_rows=short_rows, slot_rows=rows, sequence_slots=pieces, slots=slots)
        launch, floats = self._kernel(Variant.CLUSTER, pieces).launch, slots * self._slot_floats(rows) * (pieces > 1)
        return Step(launch, clusters * pieces, sizes._replace(schedule=schedule), floats)

    def _even_pieces(self, sizes: Sizes, kernel: _Kernel, lanes: int) -> int:
        """Into how many pieces to cut every sequence alike, or 0 where sharing by the real lengths repays its cost."""
        most_keys, whole = self._most_keys(sizes), sizes.sequences * lanes
        if self.invariant:
            return int(most_keys <= _SHORT_KEYS)
        uniform = sizes.window_left < UNBOUNDED or self.signature.op in SPARSE_OPS
        if most_keys <= _SHORT_KEYS or (uniform and whole >= 0.75 * kernel.capacity and most_keys <= 2048):
            return 1
        pieces = min(kernel.capacity // whole, _ceil_div(most_keys, kernel.tile.block_n), _MAX_SPLITS)
        alone = sizes.sequences == 1 and pieces >= min(_parts(1, lanes, kernel.capacity)[0], 8)
        fills = self.signature.op in SPARSE_OPS and pieces * whole >= 0.75 * kernel.capacity
        return pieces if alone or fills or most_keys <= pieces * _SHORT_KEYS else 0

    def _invariant_splits(self) -> tuple[int, int]:
        """The fewest keys in a split and the most splits, from the signature alone."""
        floats = self.signature.heads * padded(self.signature.dim_v)
        # A split's partial results should stay small beside its keys. Several KV heads fill the device by themselves.
        least_keys = floats // (8 if self.signature.kv_heads == 1 else 4)
        return min(max(least_keys, 128), 4096), min(max((1 << 19) // floats, 4), _MAX_SPLITS)

    def _slot_floats(self, rows: int) -> int:
        return self.signature.kv_heads * rows * (padded(self.signature.dim_v) + 2)

    def _split_and_combine(self, sizes: Sizes, kernel: _Kernel, programs: int) -> list[Step]:
        schedule, signature = sizes.schedule, self.signature
        sequences = schedule.end_sequence - schedule.first_sequence
        deep_blocks = sequences * schedule.slot_rows * signature.kv_heads * _ceil_div(padded(signature.dim_v), 32)
        splits = max(schedule.parts // sequences, schedule.sequence_slots)
        deep = not self.invariant and splits > 8 and deep_blocks <= 8 * self.target.num_sms
        combine = self._kernel(Variant.COMBINE_DEEP if deep else Variant.COMBINE_WIDE)
        column_blocks = padded(signature.dim_v) // combine.tile.columns
        blocks = _ceil_div(schedule.slot_rows, combine.tile.block_m) * signature.kv_heads * column_blocks
        combiners = min(blocks, max(1, 8 * self.target.num_sms // sequences))
        sizes = sizes._replace(schedule=schedule._replace(combiners=combiners))
        floats = schedule.slots * self._slot_floats(schedule.slot_rows) + 2 * sequences
        return [
            Step(kernel.launch, programs, sizes, floats),
            Step(combine.launch, sequences * combiners, sizes, floats),
        ]


def _parts(sequences: int, lanes: int, capacity: int) -> tuple[int, int]:
    """As many parts as fill the device, and a number that cuts an even batch at its seams if that costs little."""
    waves = next((n for n in (1, 2, 3) if n * capacity // lanes * lanes >= 0.85 * n * capacity), 4)
    most = max(1, min(waves * capacity // lanes, sequences * _MAX_SPLITS))
    seamless = most // sequences * sequences or sequences // _ceil_div(sequences, most)
    even = seamless % sequences == 0 or sequences % seamless == 0
    return most, seamless if even and seamless >= 0.93 * most else most
