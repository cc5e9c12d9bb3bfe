"""The facts about a call on which a provider decides. They hold no lengths and no tensor values."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING

import torch

from attn_hal.hal.formats import CacheFormat

if TYPE_CHECKING:
    from attn_hal.hal.ops.attention import Feature


class Op(str, Enum):
    """The public function behind a request."""

    KVCACHE = "flash_attn_with_kvcache"
    VARLEN = "flash_attn_varlen_func"
    MLA = "flash_mla_with_kvcache"
    SPARSE_DECODE = "flash_mla_with_kvcache(indices)"
    SPARSE_PREFILL = "flash_mla_sparse_fwd"
    MERGE = "merge_state"
    LOGITS = "fp8_mqa_logits"
    PAGED_LOGITS = "fp8_paged_mqa_logits"
    TOPK = "topk"

    __hash__ = str.__hash__  # Enum's own is written in Python, and every call is hashed.


FEW_QUERIES = 16  # the longest draft that is taken for one
FLASH_ATTN_OPS = frozenset({Op.KVCACHE, Op.VARLEN})
SPARSE_OPS = frozenset({Op.SPARSE_DECODE, Op.SPARSE_PREFILL})
FLASH_MLA_OPS = SPARSE_OPS | {Op.MLA}
INDEXER_OPS = frozenset({Op.LOGITS, Op.PAGED_LOGITS, Op.TOPK})


@dataclass(frozen=True)
class Signature:
    """Calls with equal signatures go to the same provider."""

    op: Op
    device: torch.device
    q_dtype: torch.dtype
    kv_dtype: torch.dtype
    heads: int
    kv_heads: int
    dim: int  # 0 under only_qv and in a merge
    dim_v: int
    features: frozenset["Feature"]
    page_size: int | None = None  # None where the keys are not in pages
    topk: int | None = None  # sparse ops and `topk` only
    sinks_dtype: torch.dtype | None = None
    single_query: bool = False  # the shapes, or max_seqlen_q, say at most one query token per sequence
    aligned: bool = True  # q, K, V and qv start on 16 bytes, and so does every row and head of them
    contiguous_kv: bool = True
    narrow_table: bool = False  # the page table's rows may be longer than its shape says
    huge_batch: bool = False  # more sequences than a CUDA grid's y or z axis holds
    wide_offsets: bool = False  # some element lies 2**31 or more from its tensor's start
    wide_strides: bool = False  # a single step goes that far
    uniform_length: bool = False  # `cache_seqlens` is an int
    plain_scale: bool = True  # at least 2**-10, for kernels that take a row's maximum before scaling
    large_batch: bool = False  # more than 4,096 sequences
    empty: bool = False  # q, K, V, the page table or the indices have no elements
    single_split: bool = False  # num_splits=1 on a cache: a row's bits may depend on nothing but its own keys
    cache_format: CacheFormat | None = None  # None for a cache of plain values
    empty_lse: float = -math.inf  # the LSE of a row that sees no key
    sinks_in_lse: bool = True
    single_descales: bool = True  # each descale is one value, perhaps expanded
    few_queries: bool = False  # as `single_query`, but at most FEW_QUERIES. Only a profile makes it True.
    ordinary_inputs: bool = False  # The caller's promise: see docs/providers.md. The resolver fills it in.
    extra_topk: int | None = None  # None without a second cache
    large_softcap: bool = False  # above 256, for kernels whose tanh is coarse near 0
    # Whether sequences whose tables begin with the same pages read those together. None leaves it to the provider.
    shares_prefixes: bool | None = False

    def __str__(self) -> str:
        return f"{self.op.value} on {self.device} ({self.describe(self.features)})"

    def describe(self, features: Iterable["Feature"]) -> str:
        dtypes = "/".join(dict.fromkeys(str(dtype).removeprefix("torch.") for dtype in (self.q_dtype, self.kv_dtype)))
        parts = [dtypes, f"heads {self.heads}/{self.kv_heads}", f"head size {self.dim}/{self.dim_v}"]
        if self.op is Op.TOPK:
            parts[1:] = [f"k {self.topk}"]
        if self.page_size is not None:
            parts.append(f"page size {self.page_size}")
        parts += sorted(feature.value for feature in features) + ["num_splits=1"] * self.single_split
        return ", ".join(parts)
