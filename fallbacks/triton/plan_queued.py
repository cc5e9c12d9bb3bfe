"""The launches for a batch whose tiles are taken from the queues: any mix, and those that may share prefixes."""

import math

from attn_hal.fallbacks.triton.common.arguments import UNBOUNDED, Schedule, Sizes
from attn_hal.fallbacks.triton.common.prefixes import PREFIX_TABLES
from attn_hal.fallbacks.triton.common.queue import HEADER_FLOATS, TABLES
from attn_hal.fallbacks.triton.config import ceil_div, padded
from attn_hal.fallbacks.triton.plan_line import MAX_SPLITS
from attn_hal.fallbacks.triton.portable.tiles import FEW_ROWS
from attn_hal.fallbacks.triton.run import Step
from attn_hal.fallbacks.triton.variants import Kernels, LoadedKernel, Variant
from attn_hal.hal.ops import Feature, Signature

_L2_BUDGET = 24 << 20
_PARTIALS_BUDGET = 60 << 20
# Up to this many keys, a tile takes less time than it takes to plan and to join splits. Up to the second, so do a few
# rounds of tiles. Both are for head size 128.
_FEW_KEYS, _SOME_KEYS, _FEW_ROUNDS = 384, 1152, 4
# The shortest prefix worth sharing, in keys, and the bytes whose reading takes as long as it does to share any.
_LEAST_PREFIX, _LEAST_SAVING = 512, 128 << 20


class QueuePlanner:
    def __init__(self, signature: Signature, kernels: Kernels) -> None:
        self._signature, self._kernels, self._group = signature, kernels, signature.heads // signature.kv_heads
        self._varlen = Feature.VARLEN_Q in signature.features
        self._never_splits = Feature.BATCH_INVARIANT in signature.features or signature.single_split
        self._shares = Variant.FIND_PREFIXES in kernels.variants
        self._has_short_tiles = Variant.SHORT_TILES in kernels.variants
        slower = max(padded(signature.dim_v) // 128, 1)
        self._few_keys, self._some_keys = _FEW_KEYS // slower, _SOME_KEYS // slower
        self._key_bytes = (signature.dim + signature.dim_v) * signature.kv_dtype.itemsize
        self._row_floats, self._l2_keys = padded(signature.dim_v) + 2, _L2_BUDGET // self._key_bytes

    def may_share(self, sizes: Sizes) -> bool:
        """Whether shared prefixes could save more than it costs to find them, if the table's rows were full."""
        if not self._shares or sizes.k_capacity < _LEAST_PREFIX:
            return False
        saving = (sizes.sequences - 1) * sizes.k_capacity * self._key_bytes * self._signature.kv_heads
        least_rows = self._group * (1 if self._varlen else sizes.q_tokens)
        return bool(saving >= _LEAST_SAVING and 2 * least_rows <= self._kernels[Variant.PREFILL].tile.block_m)

    def beats_the_line(self, sizes: Sizes, keys: int, rows: int) -> bool:
        """With few keys the line gains only by splitting them to fill the device."""
        if not self._has_short_tiles or keys > self._some_keys or rows <= FEW_ROWS:
            return False
        kernel = self._kernels[Variant.SHORT_TILES]
        sms = kernel.capacity // kernel.tile.resident
        if keys <= self._few_keys:
            return bool(2 * sizes.sequences * self._signature.kv_heads * ceil_div(rows, kernel.tile.block_m) >= sms)
        return 4 * self._tickets(sizes, kernel.tile.block_m)[1] >= sms and bool(self._kernel_in_turn(sizes, keys))

    def steps(self, sizes: Sizes, keys: int, short_rows: int) -> list[Step]:
        """Launches for the sequences of more than `short_rows` rows, whose queries should see at most `keys`."""
        shares = self.may_share(sizes)
        if not shares and (kernel := self._kernel_in_turn(sizes, keys)):
            return [self._in_turn(kernel, sizes, short_rows)]
        blocks = ceil_div(keys, self._kernels[Variant.PREFILL].tile.block_n)
        max_splits = 1 if self._never_splits or keys <= self._few_keys else min(max(blocks // 2, 1), MAX_SPLITS)
        return self._planned(sizes, short_rows, max_splits, shares)

    def _kernel_in_turn(self, sizes: Sizes, keys: int) -> LoadedKernel | None:
        """The kernel whose one launch serves, where a plan would not repay its time."""
        if keys > self._some_keys and not self._never_splits:
            return None
        short = keys <= self._some_keys
        rounds = UNBOUNDED if keys <= self._few_keys else _FEW_ROUNDS if short else 1
        kernel = self._kernels[Variant.SHORT_TILES if short and self._has_short_tiles else Variant.PREFILL]
        _, tickets = self._tickets(sizes, kernel.tile.block_m)
        return kernel if tickets <= min(rounds * kernel.capacity, UNBOUNDED // kernel.tile.block_m) else None

    def _in_turn(self, kernel: LoadedKernel, sizes: Sizes, short_rows: int) -> Step:
        row_tiles, tickets = self._tickets(sizes, kernel.tile.block_m)
        programs = min(tickets, kernel.capacity)
        schedule = Schedule(short_rows, row_tiles, tickets=tickets, l2_keys=self._l2_keys)
        return Step(kernel.launch, programs, sizes.scheduled(schedule), kernel.descriptor_floats(programs))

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
