"""Chooses the launches for one geometry of call. It uses shapes and hints only, so nothing waits for the device.

Shapes choose no more than the kernel. How the work is shared out follows from the real lengths, on the device.
"""

import functools

from attn_hal.fallbacks.triton.common.arguments import UNBOUNDED, Sizes, Tile
from attn_hal.fallbacks.triton.config import ceil_div, in_one_split
from attn_hal.fallbacks.triton.plan_line import LinePlanner
from attn_hal.fallbacks.triton.plan_queued import QueuePlanner
from attn_hal.fallbacks.triton.portable.tiles import FEW_ROWS
from attn_hal.fallbacks.triton.run import Step, launching
from attn_hal.fallbacks.triton.sizes import most_visible_keys, sizes_of
from attn_hal.fallbacks.triton.target import Target
from attn_hal.fallbacks.triton.variants import Kernels, Variant
from attn_hal.hal.ops import SPARSE_OPS, Feature, Request, Signature
from attn_hal.hal.provider import Kernel, Planner

# With no more query tokens than this, a sequence's tiles see about as many keys each.
_EVEN_TOKENS = 128


class AttentionPlanner(Planner):
    def __init__(self, signature: Signature, target: Target, appends: bool = False) -> None:
        self.signature, self.target = signature, target
        self._group = signature.heads // signature.kv_heads
        self._invariant = Feature.BATCH_INVARIANT in signature.features
        self._kernels = Kernels(signature, target, appends)
        self._line = LinePlanner(signature, target, self._kernels)
        self._line_rows = self._most_rows_on_line()
        self._queues = QueuePlanner(signature, self._kernels)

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
        if Variant.PREFILL not in self._kernels.variants:
            return UNBOUNDED
        if in_one_split(self.signature):
            return 0
        if self._invariant:
            return max(FEW_ROWS, 4 * self._group)
        return max(64, self._group, self._kernels.preferred_tile(Variant.MANY_ROWS).block_m)

    def _steps(self, request: Request, sizes: Sizes) -> list[Step]:
        varlen = request.cu_seqlens_q is not None
        tokens = 1 if self.signature.op in SPARSE_OPS else sizes.q_tokens
        if varlen and request.max_seqlen_q is not None:
            tokens = min(tokens, max(int(request.max_seqlen_q), 1))
        rows, line_rows = tokens * self._group, self._line_rows
        mixed = request.seqused_q is not None or (varlen and sizes.q_tokens < tokens * sizes.sequences)
        keys = most_visible_keys(sizes)
        if varlen and Feature.VARLEN_KV in self.signature.features and sizes.k_capacity == sizes.q_tokens:
            keys = min(keys, tokens)  # Self-attention, by the look of it.
        if self._queues.beats_the_line(sizes, keys, rows) or self._queues.may_share(sizes):
            return self._queues.steps(sizes, keys, 0)
        if rows <= line_rows or (not mixed and self._side_by_side(tokens)):
            return self._line.steps(sizes, rows, UNBOUNDED, mixed)
        # Short sequences stay on the line if their bits must not change, or if they would waste most of a tile.
        wasteful = sizes.sequences > 1 and self._row_grain > 64
        if line_rows and (varlen or request.seqused_q is not None) and (self._invariant or wasteful):
            return self._line.steps(sizes, line_rows, line_rows, mixed) + self._queues.steps(sizes, keys, line_rows)
        return self._queues.steps(sizes, keys, 0)

    @functools.cached_property
    def _row_grain(self) -> int:
        tile = self._kernels.preferred_tile(Variant.PREFILL)
        return tile.row_grain or tile.block_m

    def _side_by_side(self, tokens: int) -> bool:
        """Whether sequences of this many query tokens have so few tiles that the line can take them, with no plan."""
        if self._invariant or not self._line_rows or tokens > _EVEN_TOKENS:
            return False
        tiles = ceil_div(tokens * self._group, self._kernels[Variant.MANY_ROWS].tile.block_m)
        return 4 * tiles * self.signature.kv_heads <= self.target.num_sms
