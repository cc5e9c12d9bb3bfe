"""Chooses the launches for one geometry of call. It uses shapes and hints only, so nothing waits for the device.

Shapes choose no more than the kernel. How the work is shared out follows from the real lengths, on the device.
"""

from attn_hal.fallbacks.triton.common.arguments import UNBOUNDED, Schedule, Sizes, Tile
from attn_hal.fallbacks.triton.common.queue import TABLES
from attn_hal.fallbacks.triton.config import ceil_div, padded
from attn_hal.fallbacks.triton.cuda_launch import DESCRIPTORS_AT
from attn_hal.fallbacks.triton.plan_line import MAX_SPLITS, LinePlanner
from attn_hal.fallbacks.triton.portable.tiles import FEW_ROWS
from attn_hal.fallbacks.triton.run import Step, launching
from attn_hal.fallbacks.triton.sizes import most_visible_keys, sizes_of
from attn_hal.fallbacks.triton.target import Target
from attn_hal.fallbacks.triton.variants import Kernels, Variant
from attn_hal.hal.ops import SPARSE_OPS, Feature, Request, Signature
from attn_hal.hal.provider import Kernel, Planner

_L2_BUDGET = 16 << 20
_PARTIALS_BUDGET = 60 << 20
# A tile takes this many key blocks in less time than it takes to plan and to join splits.
_FEW_BLOCKS = 4


class AttentionPlanner(Planner):
    def __init__(self, signature: Signature, target: Target) -> None:
        self.signature, self.target = signature, target
        self._group = signature.heads // signature.kv_heads
        self._invariant = Feature.BATCH_INVARIANT in signature.features
        self._kernels = Kernels(signature, target)
        self._line = LinePlanner(signature, target, self._kernels)
        self._line_rows = self._most_rows_on_line()
        self._l2_keys = _L2_BUDGET // ((signature.dim + signature.dim_v) * signature.kv_dtype.itemsize)

    def plan(self, request: Request) -> Kernel:
        sizes = sizes_of(request)
        steps = self._steps(request, sizes) if request.query.numel() and sizes.sequences else []
        return launching(steps, request, self.target)

    def warm(self, request: Request) -> None:
        self._kernels.load_all()

    def portable_tiles(self, request: Request) -> dict[str, Tile]:
        """On a new planner, those that this request runs on."""
        self.plan(request)
        return self._kernels.portable_tiles()

    def _most_rows_on_line(self) -> int:
        variants = self._kernels.variants
        if Variant.PREFILL not in variants:
            return UNBOUNDED
        if self._invariant:
            return max(FEW_ROWS, 4 * self._group)
        return max(64, self._group) if Variant.MANY_ROWS in variants else FEW_ROWS * (Variant.FEW_ROWS in variants)

    def _steps(self, request: Request, sizes: Sizes) -> list[Step]:
        varlen = request.cu_seqlens_q is not None
        tokens = 1 if self.signature.op in SPARSE_OPS else sizes.q_tokens
        if varlen and request.max_seqlen_q is not None:
            tokens = min(tokens, max(int(request.max_seqlen_q), 1))
        rows, line_rows = tokens * self._group, self._line_rows
        if rows <= line_rows:
            return self._line.steps(sizes, rows, UNBOUNDED)
        # Short sequences stay on the line if their bits must not change, or if they would waste most of a tile.
        tile = self._kernels[Variant.PREFILL].tile
        wasteful = sizes.sequences > 1 and (tile.row_grain or tile.block_m) > 64
        if line_rows and (varlen or request.seqused_q is not None) and (self._invariant or wasteful):
            return self._line.steps(sizes, line_rows, line_rows) + self._queued(sizes, varlen, line_rows)
        return self._queued(sizes, varlen, 0)

    def _queued(self, sizes: Sizes, varlen: bool, short_rows: int) -> list[Step]:
        kernel, signature = self._kernels[Variant.PREFILL], self.signature
        tile, blocks = kernel.tile, ceil_div(most_visible_keys(sizes), kernel.tile.block_n)
        unsplit = self._invariant or signature.single_split or blocks <= _FEW_BLOCKS
        row_tiles = ceil_div(sizes.q_tokens * self._group, tile.block_m)
        programs = sizes.sequences * row_tiles * signature.kv_heads
        if unsplit and programs <= kernel.capacity:
            schedule = Schedule(short_rows, row_tiles, l2_keys=self._l2_keys)
            floats = (DESCRIPTORS_AT + programs * kernel.descriptor_bytes) // 4
            return [Step(kernel.launch, programs, sizes.scheduled(schedule), floats)]
        programs, max_splits = kernel.capacity, 1 if unsplit else min(blocks // 2, MAX_SPLITS)
        rows = sizes.q_tokens * (1 if varlen else sizes.sequences) * signature.heads
        row_floats = padded(signature.dim_v) + 2
        schedule = Schedule(
            short_rows,
            max_splits=max_splits,
            partials_at=(DESCRIPTORS_AT + programs * kernel.descriptor_bytes) // 4,
            scratch_rows=0 if unsplit else min(rows * max_splits, _PARTIALS_BUDGET // (4 * row_floats)),
            programs=programs,
            block_m=tile.block_m,
            block_n=tile.block_n,
            row_grain=tile.row_grain or tile.block_m,
            l2_keys=self._l2_keys,
        )
        sizes = sizes.scheduled(schedule)
        floats = schedule.partials_at + schedule.scratch_rows * row_floats + TABLES.value * sizes.sequences
        floats = padded(floats)  # A size for each token count would leave torch's allocator a block of each.
        steps = [Step(self._kernels[Variant.PLAN].launch, 1, sizes), Step(kernel.launch, programs, sizes, floats)]
        if not unsplit:
            combine = self._kernels.combiner(rows, max_splits)
            blocks = ceil_div(rows * padded(signature.dim_v), combine.tile.block_m * combine.tile.columns)
            steps.append(Step(combine.launch, min(blocks, combine.capacity), sizes))
        return steps
