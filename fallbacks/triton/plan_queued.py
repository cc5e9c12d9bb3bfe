"""The launches for a batch whose tiles are taken from the queues: any mix, and those that may share prefixes."""

import math

from attn_hal.fallbacks.triton.common.arguments import UNBOUNDED, Schedule, Sizes
from attn_hal.fallbacks.triton.common.prefixes import PREFIX_TABLES
from attn_hal.fallbacks.triton.common.queue import HEADER_FLOATS, TABLES
from attn_hal.fallbacks.triton.config import ceil_div, padded
from attn_hal.fallbacks.triton.plan_line import MAX_SPLITS
from attn_hal.fallbacks.triton.run import Step
from attn_hal.fallbacks.triton.variants import Kernels, Variant
from attn_hal.hal.ops import Feature, Signature

_L2_BUDGET = 24 << 20
_PARTIALS_BUDGET = 60 << 20
# Up to this many keys, a tile takes less time than it takes to plan and to join splits. Up to the second, so do a few
# rounds of tiles.
_FEW_KEYS, _SOME_KEYS, _FEW_ROUNDS = 384, 1152, 3
# The shortest prefix worth sharing, in keys, and the bytes whose reading takes as long as it does to share any.
_LEAST_PREFIX, _LEAST_SAVING = 512, 128 << 20


class QueuePlanner:
    def __init__(self, signature: Signature, kernels: Kernels) -> None:
        self._signature, self._kernels, self._group = signature, kernels, signature.heads // signature.kv_heads
        self._varlen = Feature.VARLEN_Q in signature.features
        self._never_splits = Feature.BATCH_INVARIANT in signature.features or signature.single_split
        self._shares = Variant.FIND_PREFIXES in kernels.variants
        self._key_bytes = (signature.dim + signature.dim_v) * signature.kv_dtype.itemsize
        self._row_floats, self._l2_keys = padded(signature.dim_v) + 2, _L2_BUDGET // self._key_bytes

    def may_share(self, sizes: Sizes) -> bool:
        """Whether shared prefixes could save more than it costs to find them, if the table's rows were full."""
        if not self._shares or sizes.k_capacity < _LEAST_PREFIX:
            return False
        saving = (sizes.sequences - 1) * sizes.k_capacity * self._key_bytes * self._signature.kv_heads
        least_rows = self._group * (1 if self._varlen else sizes.q_tokens)
        return bool(saving >= _LEAST_SAVING and 2 * least_rows <= self._kernels[Variant.PREFILL].tile.block_m)

    def has_short_tiles(self, keys: int) -> bool:
        return Variant.SHORT_TILES in self._kernels.variants and keys <= _FEW_KEYS

    def steps(self, sizes: Sizes, keys: int, short_rows: int) -> list[Step]:
        """Launches for the sequences of more than `short_rows` rows, whose queries should see at most `keys`."""
        kernel = self._kernels[Variant.SHORT_TILES if self.has_short_tiles(keys) else Variant.PREFILL]
        shares = self.may_share(sizes)
        if not shares and (keys <= _SOME_KEYS or self._never_splits):
            row_tiles, tickets = self._tickets(sizes, kernel.tile.block_m)
            rounds = UNBOUNDED if keys <= _FEW_KEYS else _FEW_ROUNDS if keys <= _SOME_KEYS else 1
            if tickets <= min(rounds * kernel.capacity, UNBOUNDED // kernel.tile.block_m):
                programs = min(tickets, kernel.capacity)
                schedule = Schedule(short_rows, row_tiles, tickets=tickets, l2_keys=self._l2_keys)
                return [Step(kernel.launch, programs, sizes.scheduled(schedule), kernel.descriptor_floats(programs))]
        max_splits = min(max(ceil_div(keys, kernel.tile.block_n) // 2, 1), MAX_SPLITS)
        return self._planned(sizes, short_rows, 1 if self._never_splits or keys <= _FEW_KEYS else max_splits, shares)

    def _tickets(self, sizes: Sizes, block_m: int) -> tuple[int, int]:
        """The tiles of one sequence and the tickets of all, as `_take_in_turn` counts them."""
        rows, padding = sizes.q_tokens * self._group, block_m - math.gcd(self._group, block_m)
        row_tiles = ceil_div(rows, block_m)
        tiles = (rows + sizes.sequences * padding) // block_m if self._varlen else sizes.sequences * row_tiles
        return row_tiles, tiles * self._signature.kv_heads

    def _planned(self, sizes: Sizes, short_rows: int, max_splits: int, shares: bool) -> list[Step]:
        kernels, heads, sequences = self._kernels, self._signature.heads, sizes.sequences
        kernel, tokens = kernels[Variant.PREFILL], sizes.q_tokens * (1 if self._varlen else sequences)
        tile, rows, parts = kernel.tile, tokens * heads, 1 + shares
        combines = shares or max_splits > 1
        scratch_rows = min(rows * max_splits * parts, _PARTIALS_BUDGET // (4 * self._row_floats)) * combines
        partials_at = max(kernel.descriptor_floats(kernel.capacity), HEADER_FLOATS)
        prefixes_at = partials_at + scratch_rows * self._row_floats + TABLES.value * sequences * parts
        tokens_at = prefixes_at + PREFIX_TABLES.value * sequences * shares
        # A token that shares has two partial results for each head, whatever the plan.
        most_tokens = min(tokens, scratch_rows // (2 * heads)) * shares
        schedule = Schedule(
            short_rows,
            max_splits=max_splits,
            partials_at=partials_at,
            scratch_rows=scratch_rows,
            programs=kernel.capacity,
            block_m=tile.block_m,
            block_n=tile.block_n,
            row_grain=tile.row_grain or tile.block_m,
            l2_keys=self._l2_keys,
            least_prefix=_LEAST_PREFIX * shares,
            prefixes_at=prefixes_at,
            tokens_at=tokens_at,
            most_tokens=most_tokens,
        )
        sizes, steps = sizes.scheduled(schedule), []
        if shares:
            find = kernels[Variant.FIND_PREFIXES].launch
            steps = [
                Step(find, sequences, sizes),
                Step(find, sequences, sizes.scheduled(schedule._replace(grouping=1))),
            ]
        # A size for each token count would leave torch's allocator a block of each.
        floats = padded(tokens_at + 2 * most_tokens)
        steps += [Step(kernels[Variant.PLAN].launch, 1, sizes), Step(kernel.launch, kernel.capacity, sizes, floats)]
        if combines:
            combine = kernels.combiner(rows, max_splits)
            blocks = ceil_div(rows * padded(self._signature.dim_v), combine.tile.block_m * combine.tile.columns)
            steps.append(Step(combine.launch, min(blocks, combine.capacity), sizes))
        return steps
