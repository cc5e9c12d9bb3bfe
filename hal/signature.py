"""The facts about a call on which a provider decides. They hold no lengths and no tensor values."""

from dataclasses import dataclass
from enum import Enum

import torch
from torch import Tensor

from attn_hal.hal.request import FP8_DTYPES, SPARSE_OPS, MergeRequest, Op, Request, table_row_capacity


class Feature(str, Enum):
    """Something a call uses that a provider must declare. The value is how a refusal names it."""

    PACKED_Q = "cu_seqlens_q"
    PACKED_KV = "cu_seqlens_k"
    PAGED = "page_table"
    SEQUSED_Q = "seqused_q"
    SEQUSED_K = "seqused_k or cache_seqlens"
    BATCH_IDX = "cache_batch_idx"
    LEFTPAD = "cache_leftpad"
    CAUSAL = "causal"
    WINDOW = "window_size"
    CHUNK = "attention_chunk"
    SOFTCAP = "softcap"
    SINKS = "sinks or attn_sink"
    QV = "qv"
    ONLY_QV = "only_qv"
    APPEND = "k and v (append)"
    PACKED_APPEND = "cu_seqlens_k_new"
    ROTARY = "rotary_cos and rotary_sin"
    ROTARY_SEQLENS = "rotary_seqlens"
    FP8_Q = "an FP8 q"
    FP8_KV = "an FP8 cache"
    PACKED_FP8_KV = "the 656-byte cache"
    Q_DESCALE = "q_descale"
    K_DESCALE = "k_descale"
    V_DESCALE = "v_descale"
    TOPK_LENGTH = "topk_length"
    LSE = "return_softmax_lse"
    LOG2 = "base-2 LSE"
    SCORE_MOD = "score_mod"
    MASK_MOD = "mask_mod"
    AUX_TENSORS = "aux_tensors"
    BATCH_INVARIANT = "batch_invariant"


# Callbacks into FlashAttention 4's compiler, which no other kernel can honour.
FA4_FEATURES = frozenset({Feature.SCORE_MOD, Feature.MASK_MOD, Feature.AUX_TENSORS})

_FIELD_FEATURES = {
    "cu_seqlens_q": Feature.PACKED_Q,
    "cu_seqlens_k": Feature.PACKED_KV,
    "page_table": Feature.PAGED,
    "seqused_q": Feature.SEQUSED_Q,
    "seqused_k": Feature.SEQUSED_K,
    "uniform_seqlen_k": Feature.SEQUSED_K,
    "cache_batch_idx": Feature.BATCH_IDX,
    "cache_leftpad": Feature.LEFTPAD,
    "sinks": Feature.SINKS,
    "qv": Feature.QV,
    "k_new": Feature.APPEND,
    "v_new": Feature.APPEND,
    "cu_seqlens_k_new": Feature.PACKED_APPEND,
    "rotary_cos": Feature.ROTARY,
    "rotary_seqlens": Feature.ROTARY_SEQLENS,
    "q_descale": Feature.Q_DESCALE,
    "k_descale": Feature.K_DESCALE,
    "v_descale": Feature.V_DESCALE,
    "topk_length": Feature.TOPK_LENGTH,
    "score_mod": Feature.SCORE_MOD,
    "mask_mod": Feature.MASK_MOD,
    "aux_tensors": Feature.AUX_TENSORS,
}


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
    features: frozenset[Feature]
    page_size: int | None = None  # None where the keys are not in pages
    topk: int | None = None  # sparse ops only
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

    def __str__(self) -> str:
        dtypes = "/".join(dict.fromkeys(str(dtype).removeprefix("torch.") for dtype in (self.q_dtype, self.kv_dtype)))
        parts = [dtypes, f"heads {self.heads}/{self.kv_heads}", f"head size {self.dim}/{self.dim_v}"]
        if self.page_size is not None:
            parts.append(f"page size {self.page_size}")
        parts += sorted(feature.value for feature in self.features) + ["num_splits=1"] * self.single_split
        return f"{self.op.value} on {self.device} ({', '.join(parts)})"


def is_aligned(tensor: Tensor) -> bool:
    """Whether every innermost row starts on 16 bytes. Dimensions of size 1 may carry any stride."""
    steps = (stride for size, stride in zip(tensor.shape[:-1], tensor.stride(), strict=False) if size > 1)
    return tensor.data_ptr() % 16 == 0 and all(stride * tensor.element_size() % 16 == 0 for stride in steps)


def _reach(tensor: Tensor) -> int:
    return sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _features(request: Request) -> set[Feature]:
    left, right = request.window
    packed_fp8 = request.op is Op.SPARSE_DECODE and request.cache.shape[-1] != request.dim
    conditions = {
        Feature.CAUSAL: right == 0,
        Feature.WINDOW: left >= 0 or right > 0,
        Feature.CHUNK: request.attention_chunk > 0,
        Feature.SOFTCAP: request.softcap > 0,
        Feature.ONLY_QV: request.q is None,
        Feature.FP8_Q: request.query.dtype in FP8_DTYPES,
        Feature.FP8_KV: request.cache.dtype in FP8_DTYPES and not packed_fp8,
        Feature.PACKED_FP8_KV: packed_fp8,
        Feature.LSE: request.return_lse,
        Feature.LOG2: request.log2_lse,
    }
    given = {feature for field, feature in _FIELD_FEATURES.items() if getattr(request, field) is not None}
    return given | {feature for feature, holds in conditions.items() if holds}


def signature_of(request: Request | MergeRequest, batch_invariant: bool = False) -> Signature:
    """The signature of a validated request."""
    mode = {Feature.BATCH_INVARIANT} if batch_invariant else set()
    if isinstance(request, MergeRequest):
        v = request.v_a
        features = frozenset(mode | ({Feature.LOG2} if request.base2 else set()))
        return Signature(Op.MERGE, v.device, v.dtype, v.dtype, v.shape[1], v.shape[1], 0, v.shape[2], features)
    query, cache, table = request.query, request.cache, request.page_table
    operands = [tensor for tensor in (request.q, request.k, request.v, request.qv) if tensor is not None]
    max_queries = query.shape[1] if query.dim() == 4 else request.max_seqlen_q
    return Signature(
        op=request.op,
        device=query.device,
        q_dtype=query.dtype,
        kv_dtype=cache.dtype,
        heads=query.shape[-2],
        kv_heads=cache.shape[-2],
        dim=request.dim,
        dim_v=request.dim_v,
        features=frozenset(mode | _features(request)),
        page_size=cache.shape[1] if table is not None or request.op is Op.SPARSE_DECODE else None,
        topk=request.indices.shape[-1] if request.op in SPARSE_OPS and request.indices is not None else None,
        sinks_dtype=None if request.sinks is None else request.sinks.dtype,
        single_query=max_queries is not None and max_queries <= 1,
        aligned=all(is_aligned(tensor) for tensor in operands),
        contiguous_kv=all(tensor.is_contiguous() for tensor in (request.k, request.v) if tensor is not None),
        narrow_table=table is not None and table_row_capacity(table) > table.shape[1],
        huge_batch=request.batch > 65535,
        wide_offsets=any(_reach(tensor) >= 2**31 for tensor in operands),
        wide_strides=any(max(tensor.stride()) >= 2**31 for tensor in operands),
        uniform_length=request.uniform_seqlen_k is not None,
        plain_scale=request.scale >= 2**-10,
        large_batch=request.batch > 4096,
        empty=any(tensor is not None and tensor.numel() == 0 for tensor in (*operands, table, request.indices)),
        single_split=request.single_split,
    )
