"""What a call asks for, in one spelling, whichever public function it came through."""

from collections.abc import Callable
from enum import Enum
from typing import Any, NamedTuple

import torch
from torch import Tensor

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)

# The sparse FP8 token: 512 e4m3 values, a float32 scale for each 128 of them, then 64 bfloat16 values.
PACKED_LATENT = 512
PACKED_SCALE_GROUP = 128
PACKED_ROPE = 64
PACKED_ROPE_OFFSET = 528
PACKED_TOKEN_BYTES = 656


class Op(str, Enum):
    """The public function behind a request. It fixes the conventions of the result."""

    KVCACHE = "flash_attn_with_kvcache"
    VARLEN = "flash_attn_varlen_func"
    MLA = "flash_mla_with_kvcache"
    SPARSE_DECODE = "flash_mla_with_kvcache(indices)"
    SPARSE_PREFILL = "flash_mla_sparse_fwd"
    MERGE = "merge_state"

    __hash__ = str.__hash__  # Enum's own is written in Python, and every call is hashed.


FLASH_ATTN_OPS = frozenset({Op.KVCACHE, Op.VARLEN})
SPARSE_OPS = frozenset({Op.SPARSE_DECODE, Op.SPARSE_PREFILL})
FLASH_MLA_OPS = SPARSE_OPS | {Op.MLA}


class Request(NamedTuple):
    """One attention call. Tensors come first, so that the resolver can describe them in one pass.

    A provider sees it validated: every last stride is 1, index tensors are int32, and all are on one device.
    Under FlashMLA's ops an empty row's LSE is +inf and `sinks` stay outside the LSE; under FlashAttention's it is
    -inf and they are inside.
    """

    q: Tensor | None  # (B, Sq, H, D) or (T, H, D); None under only_qv
    k: Tensor | None  # (B, Sk, Hk, D), (Tk, Hk, D) or (pages, P, Hk, D); None under only_qv
    v: Tensor | None  # None under FlashMLA's ops, where V is the first `head_dim_v` columns of K
    page_table: Tensor | None = None
    seqused_k: Tensor | None = None  # also `cache_seqlens`: counts left padding, but not what is appended
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    seqused_q: Tensor | None = None
    qv: Tensor | None = None
    q_descale: Tensor | None = None  # each (B, Hk) with any strides, or one element
    k_descale: Tensor | None = None  # scales V as well under FlashMLA's ops
    v_descale: Tensor | None = None
    sinks: Tensor | None = None  # (H,), any float type
    out: Tensor | None = None  # a provider may ignore it: the resolver then copies the result in
    cache_batch_idx: Tensor | None = None  # picks the row of a dense cache, or of the page table
    cache_leftpad: Tensor | None = None
    k_new: Tensor | None = None
    v_new: Tensor | None = None
    cu_seqlens_k_new: Tensor | None = None
    rotary_cos: Tensor | None = None
    rotary_sin: Tensor | None = None
    rotary_seqlens: Tensor | None = None
    indices: Tensor | None = None  # (B, Sq, topk) in sparse decode, (T, 1, topk) in sparse prefill
    topk_length: Tensor | None = None  # (B,) or (T,)

    op: Op = Op.KVCACHE
    softmax_scale: float | None = None  # read `scale`
    causal: bool = False  # read `window`
    window_left: int = -1
    window_right: int = -1
    attention_chunk: int = 0
    softcap: float = 0.0
    return_lse: bool = True
    max_seqlen_q: int | None = None  # a hint: our own kernels are right whatever it says
    max_seqlen_k: int | None = None  # likewise
    num_splits: int = 0  # a hint, but see `single_split`
    uniform_seqlen_k: int | None = None  # `cache_seqlens` given as an int
    rotary_interleaved: bool = True
    head_dim_v: int | None = None  # FlashMLA's ops only
    log2_lse: bool = False  # sparse prefill only: LSE and max_logits in base 2
    score_mod: Callable[..., Any] | None = None
    mask_mod: Callable[..., Any] | None = None
    aux_tensors: tuple[Tensor, ...] | None = None

    @property
    def query(self) -> Tensor:
        """The tensor that gives the call its shape, dtype and device: q, or qv under only_qv."""
        query = self.q if self.q is not None else self.qv
        assert query is not None
        return query

    @property
    def cache(self) -> Tensor:
        """The tensor that gives the keys their layout and dtype: K, or V under only_qv."""
        cache = self.k if self.k is not None else self.v
        assert cache is not None
        return cache

    @property
    def batch(self) -> int:
        """Sequences; in sparse prefill, query tokens."""
        return self.query.shape[0] if self.cu_seqlens_q is None else self.cu_seqlens_q.shape[0] - 1

    @property
    def dim(self) -> int:
        """The width of q·k; 0 under only_qv."""
        return 0 if self.q is None else self.q.shape[-1]

    @property
    def dim_v(self) -> int:
        if self.v is not None:
            return self.v.shape[-1]
        assert self.head_dim_v is not None
        return self.head_dim_v

    @property
    def scale(self) -> float:
        if self.softmax_scale is not None:
            return float(self.softmax_scale)
        return float((self.dim + (0 if self.qv is None else self.dim_v)) ** -0.5)

    @property
    def window(self) -> tuple[int, int]:
        """(left, right) with `causal` folded in; -1 is unbounded. Both fit an int32."""
        left, right = self.window_left, 0 if self.causal else self.window_right
        return int(left) if 0 <= left < 2**30 else -1, int(right) if 0 <= right < 2**30 else -1

    @property
    def single_split(self) -> bool:
        """Whether a row must get the same bits in any batch, be it decoded, extended or prefilled."""
        return self.op is Op.KVCACHE and bool(self.num_splits == 1)

    @property
    def out_dtype(self) -> torch.dtype:
        dtype = self.query.dtype
        return torch.bfloat16 if dtype in FP8_DTYPES else dtype

    @property
    def out_shape(self) -> tuple[int, ...]:
        return (*self.query.shape[:-1], self.dim_v)

    @property
    def lse_shape(self) -> tuple[int, ...]:
        """(B, H, Sq), or (H, T) for packed queries, or (T, H) in sparse prefill."""
        shape = self.query.shape
        if len(shape) == 4:
            return shape[0], shape[2], shape[1]
        return (shape[0], shape[1]) if self.op is Op.SPARSE_PREFILL else (shape[1], shape[0])

    @property
    def has_plain_out(self) -> bool:
        """Whether the caller gave an `out` that is contiguous and starts on 16 bytes."""
        return self.out is not None and self.out.is_contiguous() and self.out.data_ptr() % 16 == 0

    def new_out(self) -> Tensor:
        """A contiguous, 16-byte aligned tensor for the result: the caller's `out` where that is one."""
        if self.out is not None and self.has_plain_out:
            return self.out
        return torch.empty(self.out_shape, dtype=self.out_dtype, device=self.query.device)

    def new_lse(self) -> Tensor:
        return torch.empty(self.lse_shape, dtype=torch.float32, device=self.query.device)


REQUEST_TENSORS = Request._fields.index("op")


class MergeRequest(NamedTuple):
    """Two partial results to combine: v is (T, H, D), s is (T, H). Any strides; outputs may alias inputs.

    A provider sees both outputs allocated, and writes into them.
    """

    v_a: Tensor
    s_a: Tensor
    v_b: Tensor
    s_b: Tensor
    v_merged: Tensor
    s_merged: Tensor
    base2: bool


MERGE_TENSORS = MergeRequest._fields.index("base2")


def table_row_capacity(table: Tensor) -> int:
    """How many entries a page table's row may hold.

    Engines capture a narrow view of a wide table in a graph and replay it with long sequences, so on an accelerator a
    row runs to the next one (a single row, to the end of the storage). For the last row, see `last_row_capacity`.
    """
    if table.device.type == "cpu" or table.shape[1] == 0:  # A tensor with no elements has no address.
        return table.shape[1]
    return table_extent(table) if table.shape[0] == 1 else max(table.shape[1], table.stride(0))


def last_row_capacity(table: Tensor) -> int:
    """`table_row_capacity` for the last row, which the end of the storage may cut."""
    return min(table_row_capacity(table), table_extent(table) - (table.shape[0] - 1) * table.stride(0))


def table_extent(table: Tensor) -> int:
    """Entries from the table's first to the end of its storage."""
    return table.untyped_storage().nbytes() // table.element_size() - int(table.storage_offset())
