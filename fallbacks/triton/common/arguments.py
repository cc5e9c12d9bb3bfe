"""The three arguments of every attention kernel: pointers `P`, run-time sizes `S` and compile-time config `C`."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import triton.language as tl

from attn_hal.hal.formats import V32

# Anything that device code passes at run time. Triton evaluates annotations, and accepts only its own names.
if TYPE_CHECKING:
    Value = Any
else:
    Value = tl.tensor

LOG2E = tl.constexpr(1.4426950408889634)
LN2 = tl.constexpr(0.6931471805599453)
INF = tl.constexpr(float("inf"))
PACKED_ROPE_OFFSET = tl.constexpr(V32.rope_offset)
PACKED_TOKEN_BYTES = tl.constexpr(V32.token_bytes)
PACKED_SCALE_GROUP = tl.constexpr(V32.group)
# Lengths that the work plan reads at a time.
PLAN_WIDTH = tl.constexpr(256)
# The most programs in a cluster that every Hopper GPU and partition of one can run.
MAX_CLUSTER = tl.constexpr(8)
# Enough for V4's window and its 512 picks. The join pays for every program that a cluster might have.
MAX_V4_CLUSTER = tl.constexpr(5)


class Pointers(NamedTuple):
    """Absent ones are null. FP8 tensors are bytes. For FlashMLA's calls, qv is q again and v is k again."""

    q: Value
    qv: Value
    k: Value
    v: Value
    table: Value  # the page table, or the sparse indices
    seqused_k: Value  # or topk_length
    cu_seqlens_q: Value
    cu_seqlens_k: Value
    seqused_q: Value
    cache_batch_idx: Value
    cache_leftpad: Value
    q_descale: Value
    k_descale: Value
    v_descale: Value
    sinks: Value
    alibi_slopes: Value
    mm_prefix_range: Value
    extra_k: Value
    extra_indices: Value
    extra_topk_length: Value
    out: Value
    lse: Value
    max_logits: Value
    scratch: Value  # float32: partial results of split sequences


class ExtraSizes(NamedTuple):
    """Of sparse decode's second cache, whose keys count on from the first's. `Sizes.k_capacity` covers both."""

    page_stride: Value = 0
    table_batch: Value = 0
    table_token: Value = 0
    page_size: Value = 0
    pages: Value = 0
    topk: Value = 0


class Sizes(NamedTuple):
    """Strides count elements. The outer stride of a cache steps over pages, or over a dense cache's rows."""

    q_batch: Value
    q_token: Value
    q_head: Value
    qv_batch: Value
    qv_token: Value
    qv_head: Value
    k_outer: Value
    k_token: Value
    k_head: Value
    v_outer: Value
    v_token: Value
    v_head: Value
    table_batch: Value
    table_token: Value
    k_tokens: Value  # the length where no tensor gives one
    k_capacity: Value  # the most keys that a row of the cache or table holds
    last_k_capacity: Value  # the same for its last row, which the end of the storage may cut
    cache_rows: Value
    pages: Value
    lse_batch: Value
    lse_token: Value
    lse_head: Value
    descale_strides: Value  # (batch, head) for each of q, k and v
    sequences: Value  # in sparse attention, each query token is one
    q_tokens: Value  # per batch entry, or in all when varlen
    window_left: Value  # UNBOUNDED where there is none
    window_right: Value
    chunk: Value
    scale: Value
    softcap: Value
    alibi_batch: Value
    spans: Value  # how many a sequence has, their (batch, range) strides, and how far back a query sees in one
    extra: Value
    schedule: Value

    def scheduled(self, schedule: "Schedule") -> "Sizes":
        return tuple.__new__(Sizes, (*self[:-1], schedule))  # `_replace` would take ten times as long.


class Schedule(NamedTuple):
    """How the work is shared out. A row is one query token of one head; a KV head's rows run token by token."""

    short_rows: Value = 0  # sequences of at most this many rows belong on the line, the others in the queues
    row_tiles: Value = 0  # programs that share a KV head's rows
    max_splits: Value = 0
    partials_at: Value = 0  # in the scratch memory
    scratch_rows: Value = 0  # partial results that it holds

    # The line.
    first_sequence: Value = 0  # the range of the batch that this launch takes
    end_sequence: Value = 0
    parts: Value = 0  # equal shares of the keys; 0 cuts every sequence into `sequence_slots` even pieces instead
    even_parts: Value = 0  # fewer, which cut a batch of equal lengths at its seams
    min_share: Value = 0  # key blocks; in batch-invariant mode, the least in a split
    overhead: Value = 0  # what starting a sequence costs, in key blocks
    slot_rows: Value = 0  # rows of a KV head that a slot holds; a sequence with more is not split
    sequence_slots: Value = 0  # where each sequence has slots of its own
    slots: Value = 0
    combiners: Value = 0  # programs of the combine kernel for each sequence

    # The queues.
    programs: Value = 0  # that take from them; 0 where there is no plan
    tickets: Value = 0  # where there is no plan
    block_m: Value = 0  # of those programs, for the plan kernel
    block_n: Value = 0
    row_grain: Value = 0
    l2_keys: Value = 0  # keys of one head that stay in the L2 cache together

    # Shared prefixes.
    least_prefix: Value = 0  # keys; 0 where none are looked for
    prefixes_at: Value = 0  # their tables, in the scratch memory
    tokens_at: Value = 0  # the list of the groups' query tokens
    most_tokens: Value = 0  # that it holds
    grouping: Value = 0  # which of its two launches `find_prefixes` is in


UNBOUNDED = 2**30


@dataclass(frozen=True)
class Tile:
    """Launch settings."""

    block_m: int
    block_n: int
    warps: int
    stages: int
    queued: bool = False  # whether work comes from the queues, or from the line
    row_grain: int = 0  # the kernel skips empty rows this many at a time; 0 where it does not
    query_stages: int = 1  # tiles of Q in shared memory
    tma_keys: int = 0  # keys in one TMA copy; 0 where it is not used
    fp8_scores: bool = False  # the MLA kernel multiplies q and k as they are
    registers: int | None = None
    producer_registers: int = 0  # of a Hopper kernel's producer warps, which leave the rest to its consumers
    resident: int = 4  # the most programs worth running on one SM
    columns: int = 0  # of V that are taken at a time; 0 for all
    splits_across_threads: bool = False  # the combine kernel; otherwise each thread takes its columns from every split
    # The portable kernel only. portable/operands.py explains the first two, and `columns`.
    pairs: bool = False
    slices: int = 0
    split_scores: bool = False  # warps share a row's keys, where there are too few rows for each to have its own
    late_sums: bool = False  # a row's weights are summed across its threads only at the end
    fixed_max: bool = False  # the blocks that need no mask do not raise a row's maximum


@dataclass(frozen=True)
class KernelConfig:
    """What a kernel is compiled for. Nothing here depends on a length or the batch size, but for the tile."""

    tile: Tile
    heads: int
    kv_heads: int
    group: int
    dim: int  # of q·k, which comes after `score_offset` columns of V; 0 where the score is qv·v alone
    score_offset: int
    dim_head: int  # q·k runs over two power-of-two spans, so that 192 or 96 wastes nothing
    dim_tail: int
    dim_v: int
    dim_v_padded: int
    page_size: int  # 0 where the keys are not in pages
    q_fp8: str  # the FP8 type, or ""
    kv_fp8: str
    converts_e4m3fn: bool
    packed_tokens: bool  # the 656-byte cache
    v4_tokens: bool
    has_extra_cache: bool
    has_qv: bool
    sparse: bool
    varlen_q: bool
    varlen_k: bool
    has_seqused_q: bool
    has_seqused_k: bool
    has_batch_idx: bool
    has_leftpad: bool
    descaled: bool  # whether descales may be given; a null one is 1
    one_scale: bool  # q·k and qv·v have the same factor
    has_sinks: bool
    has_softcap: bool
    large_softcap: bool
    has_alibi: bool
    has_spans: bool
    positive_scale: bool  # known, so that a row's maximum can be found before scaling
    has_left_edge: bool  # a window or a chunk hides early keys
    chunked: bool
    has_max_logits: bool
    v_in_k: bool  # MLA: V is the first columns of K
    empty_lse_sign: int  # of the infinite LSE of a row with no keys
    sinks_in_lse: bool
    log2_lse: bool
    batch_invariant: bool
    single_split: bool
    shares_prefixes: bool
    ptx: bool
    has_fine_tanh: bool
    dependent_launch: bool

    @property
    def row_step(self) -> int:
        """What a sequence's rows and a tile's are both multiples of."""
        return math.gcd(self.group, self.tile.block_m)

    @property
    def widens_keys(self) -> bool:
        return bool(self.kv_fp8 and not self.q_fp8)

    @property
    def tile_in_one_page(self) -> bool:
        return self.page_size > 0 and self.page_size % self.tile.block_n == 0 and not (self.has_leftpad or self.sparse)

    @property
    def v_span(self) -> int:
        return self.tile.columns or self.dim_v_padded

    @property
    def block_alignment(self) -> int:
        """Blocks of keys start on a multiple of this: no copy crosses a page, and no row's bits depend on its tile."""
        if self.tile_in_one_page or self.single_split:
            return self.tile.block_n
        return (self.page_size and self.tile.tma_keys) or 1
