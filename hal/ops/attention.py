"""Attention over runs of keys, in a varlen batch or a dense or paged cache: its fields, rules and results."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from enum import Enum
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from attn_hal.hal.errors import warn_caller
from attn_hal.hal.formats import LEGACY, NVFP4, V4, V32, V32_NO_ROPE, V41, V41_FP4, CacheFormat, format_of
from attn_hal.hal.ops.declaration import (
    MAX_COUNT,
    Array,
    Check,
    DTypes,
    Field,
    Flag,
    Int,
    Number,
    Operation,
    Shape,
    Text,
)
from attn_hal.hal.ops.signature import FEW_QUERIES, FLASH_MLA_OPS, Op
from attn_hal.hal.settings import settings
from attn_hal.hal.tensors import FLOAT_DTYPES, FP8_DTYPES, is_aligned, span, table_row_capacity

MAX_SEQUENCES = 2**24
MAX_LENGTH = 2**30 - 1  # It leaves room to add a window to a position in 32 bits.
# Within these, a scale, a softcap, their ratio and the scores all stay in float32's range.
MAX_SCALE, MIN_SOFTCAP, MAX_SOFTCAP = 1e18, 1e-18, 1e30


class Feature(str, Enum):
    """Something a call uses that a provider must list. The value is how a refusal names it.

    Where a member has two names, the first is kept for plug-ins.
    """

    PACKED_Q = VARLEN_Q = "cu_seqlens_q"
    PACKED_KV = VARLEN_KV = "cu_seqlens_k"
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
    PACKED_APPEND = VARLEN_APPEND = "cu_seqlens_k_new"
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
    CONVENTIONS = "an LSE in other conventions than its function's"
    ALIBI = "alibi_slopes"
    MM_PREFIX = "mm_prefix_range"
    V4_KV = "the V4 cache"
    V32_NO_ROPE_KV = "the V32_NO_ROPE cache"
    V41_KV = "the V41 cache"
    V41_FP4_KV = "the V41_FP4 cache"
    LEGACY_V41_KV = "the V41 cache of use_legacy"
    LEGACY_V41_FP4_KV = "the V41_FP4 cache of use_legacy"
    NVFP4_KV = "the nvfp4_ds_mla cache"
    EXTRA_CACHE = "extra_k_cache"
    EXTRA_TOPK_LENGTH = "extra_topk_length"
    MXFP4 = "q_sf (MXFP4)"


# A provider lists each cache format that it can decode.
FORMAT_FEATURES = {
    V32: Feature.PACKED_FP8_KV,
    V4: Feature.V4_KV,
    V32_NO_ROPE: Feature.V32_NO_ROPE_KV,
    V41: Feature.V41_KV,
    V41_FP4: Feature.V41_FP4_KV,
    LEGACY[V41]: Feature.LEGACY_V41_KV,
    LEGACY[V41_FP4]: Feature.LEGACY_V41_FP4_KV,
    NVFP4: Feature.NVFP4_KV,
}
_EACH, _OFFSETS = [("batch",)], [("batch + 1",)]
_DESCALE = Array([("batch", "kv heads"), (1,)], (torch.float32,), (torch.bfloat16, torch.float16), any_strides=True)
_ROTARY = Array([("positions", "rotary dim / 2")], FLOAT_DTYPES, FP8_DTYPES, feature=Feature.ROTARY)
_SLOPES = Array([("heads",), ("batch", "heads")], (torch.float32,), feature=Feature.ALIBI)
Maybe = Tensor | None


class Request(NamedTuple):
    """One attention call, dense or sparse. New fields go last, since plug-ins may rely on positions.

    A provider sees it validated: every last stride is 1, index tensors are int32, and all are on one device.
    """

    q: Annotated[Maybe, Array()]  # (B, Sq, H, D) or (T, H, D); None under only_qv
    k: Annotated[Maybe, Array()]  # (B, Sk, Hk, D), (Tk, Hk, D) or (pages, P, Hk, D); None under only_qv
    v: Annotated[Maybe, Array()]  # None in MLA, where V is the first `head_dim_v` columns of K
    page_table: Annotated[Maybe, Array(feature=Feature.PAGED)] = None
    # Also `cache_seqlens`. It counts left padding, but not what is appended.
    seqused_k: Annotated[Maybe, Array(_EACH, feature=Feature.SEQUSED_K)] = None
    cu_seqlens_q: Annotated[Maybe, Array(_OFFSETS, feature=Feature.VARLEN_Q)] = None
    cu_seqlens_k: Annotated[Maybe, Array(_OFFSETS, feature=Feature.VARLEN_KV)] = None
    seqused_q: Annotated[Maybe, Array(_EACH, feature=Feature.SEQUSED_Q)] = None
    qv: Annotated[Maybe, Array(feature=Feature.QV)] = None
    q_descale: Annotated[Maybe, replace(_DESCALE, feature=Feature.Q_DESCALE)] = None
    k_descale: Annotated[Maybe, replace(_DESCALE, feature=Feature.K_DESCALE)] = None  # In MLA it scales V too.
    v_descale: Annotated[Maybe, replace(_DESCALE, feature=Feature.V_DESCALE)] = None
    sinks: Annotated[Maybe, Array([("heads",)], FLOAT_DTYPES, feature=Feature.SINKS)] = None
    out: Annotated[Maybe, Array(any_strides=True, result=True)] = None  # If a provider ignores it, it is copied into.
    cache_batch_idx: Annotated[Maybe, Array(_EACH, feature=Feature.BATCH_IDX)] = None  # the cache's or table's rows
    cache_leftpad: Annotated[Maybe, Array(_EACH, feature=Feature.LEFTPAD)] = None
    k_new: Annotated[Maybe, Array(feature=Feature.APPEND)] = None
    v_new: Annotated[Maybe, Array(feature=Feature.APPEND)] = None
    cu_seqlens_k_new: Annotated[Maybe, Array(_OFFSETS, feature=Feature.VARLEN_APPEND)] = None
    rotary_cos: Annotated[Maybe, _ROTARY] = None
    rotary_sin: Annotated[Maybe, _ROTARY] = None
    rotary_seqlens: Annotated[Maybe, Array(_EACH, feature=Feature.ROTARY_SEQLENS)] = None
    indices: Annotated[Maybe, Array()] = None  # (B, Sq, topk) in sparse decode, (T, 1, topk) in sparse prefill
    topk_length: Annotated[Maybe, Array(feature=Feature.TOPK_LENGTH)] = None  # (B,) or (T,)
    op: Annotated[Op, Text()] = Op.KVCACHE
    softmax_scale: Annotated[float | None, Number(-MAX_SCALE, MAX_SCALE)] = None  # Read `scale`.
    causal: Annotated[bool, Flag()] = False  # Read `window`.
    window_left: Annotated[int, Int()] = -1
    window_right: Annotated[int, Int()] = -1
    attention_chunk: Annotated[int, Int(0, MAX_COUNT, feature=Feature.CHUNK)] = 0
    softcap: Annotated[float, Number(0, MAX_SOFTCAP, feature=Feature.SOFTCAP)] = 0.0
    return_lse: Annotated[bool, Flag(feature=Feature.LSE)] = True
    # Three hints: our own kernels are right whatever they say. But see `single_split`.
    max_seqlen_q: Annotated[int | None, Int(0, MAX_COUNT, per_step=True)] = None
    max_seqlen_k: Annotated[int | None, Int(0, MAX_COUNT, per_step=True, unread=True)] = None
    num_splits: Annotated[int, Int()] = 0
    # `cache_seqlens` given as an int.
    uniform_seqlen_k: Annotated[int | None, Int(0, MAX_COUNT, per_step=True, feature=Feature.SEQUSED_K)] = None
    rotary_interleaved: Annotated[bool, Flag()] = True
    head_dim_v: Annotated[int | None, Int()] = None  # MLA only
    log2_lse: Annotated[bool, Flag(feature=Feature.LOG2)] = False  # LSE and max_logits in base 2
    score_mod: Annotated[Callable[..., Any] | None, Field(feature=Feature.SCORE_MOD)] = None
    mask_mod: Annotated[Callable[..., Any] | None, Field(feature=Feature.MASK_MOD)] = None
    aux_tensors: Annotated[tuple[Tensor, ...] | None, Field(feature=Feature.AUX_TENSORS)] = None
    # These defaults are FlashAttention's conventions. FlashMLA's are +inf and False.
    empty_lse: Annotated[float, Number()] = -math.inf  # the LSE of a row that sees no key
    sinks_in_lse: Annotated[bool, Flag()] = True
    batch_invariant: Annotated[bool, Flag(feature=Feature.BATCH_INVARIANT)] = False  # the mode, for this call
    kv_format: Annotated[str | None, Text()] = None  # Read `cache_format`.
    alibi_slopes: Annotated[Maybe, _SLOPES] = None  # After the softcap, a score loses slope × |position - key|.
    # Inclusive (first, last) keys. A query inside such a range sees all of it. Read `span_left` for the flag.
    mm_prefix_range: Annotated[Maybe, Array([("batch", "ranges", 2)], feature=Feature.MM_PREFIX)] = None
    mm_prefix_clamp_sliding_window: Annotated[bool, Flag()] = False
    use_legacy: Annotated[bool, Flag()] = False  # Read `cache_format`.
    # In sparse decode, a second cache under the same softmax, with indices and lengths of its own.
    extra_k: Annotated[Maybe, Array(feature=Feature.EXTRA_CACHE)] = None
    extra_indices: Annotated[Maybe, Array()] = None
    extra_topk_length: Annotated[Maybe, Array(feature=Feature.EXTRA_TOPK_LENGTH)] = None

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
    def cache_format(self) -> CacheFormat | None:
        """How the cache's tokens are packed. None if it holds plain values."""
        return format_of(self.cache, self.query.shape[-1], self.kv_format, self.use_legacy)

    @property
    def parts(self) -> tuple["Request", ...]:
        """A sparse request for each of its caches, with that cache's indices and lengths."""
        if self.extra_k is None:
            return (self,)
        first = self._replace(extra_k=None, extra_indices=None, extra_topk_length=None)
        return first, first._replace(k=self.extra_k, indices=self.extra_indices, topk_length=self.extra_topk_length)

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
    def span_left(self) -> int:
        """How far behind it a query sees within one of `mm_prefix_range`; -1 is unbounded."""
        return self.window[0] if self.mm_prefix_clamp_sliding_window else -1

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
        """(B, H, Sq), or (H, T) for varlen queries, or (T, H) in sparse prefill."""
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


def cache_dtypes(query: Tensor) -> DTypes:
    return FP8_DTYPES if query.dtype in FP8_DTYPES else (query.dtype, *FP8_DTYPES)


def check_queries(check: Check, request: Request, leading: Shape, why: str = "") -> None:
    """The rules for q, `out`, the scores and MLA's V, which sparse attention shares."""
    field = "qv" if request.q is None and request.qv is not None else "q"
    query = check.tensor(field, (*leading, "heads", "dim"), FLOAT_DTYPES + FP8_DTYPES, why)
    if 0 in query.shape[-2:]:
        check.fail(field, f"has shape {tuple(query.shape)}, expected at least one head and a head size above 0")
    if 0 < request.softcap < MIN_SOFTCAP:
        check.fail("softcap", f"is {request.softcap!r}, expected 0 or at least {MIN_SOFTCAP}")
    if request.op in FLASH_MLA_OPS:
        Int(1, request.dim).check(check, "head_dim_v", request.head_dim_v)
        for name in ("q_descale", "k_descale"):
            if (descale := getattr(request, name)) is not None:
                check.tensor(name, (1,) * descale.dim(), FLOAT_DTYPES)


def _rules(check: Check, request: Request) -> None:
    varlen, mla = request.cu_seqlens_q is not None, request.op is Op.MLA
    leading = ("tokens",) if varlen else ("batch", "queries")
    check_queries(check, request, leading, "with cu_seqlens_q" if varlen else "when cu_seqlens_q is None" * (not mla))
    if varlen and not len(check.declared("cu_seqlens_q")):
        check.fail("cu_seqlens_q", "is empty, expected batch + 1 offsets")
    for field in ("topk_length", "extra_k", "extra_indices", "extra_topk_length"):
        check.absent(field, "when there are no indices")
    if request.kv_format is not None:
        check.fail("kv_format", f"is {request.kv_format!r}, which is for sparse decode: expected indices with it")
    _key_rules(check, request)
    _append_rules(check, request)
    if mla:
        check.declared("seqused_k")
    if request.qv is not None:
        check.tensor("qv", (*leading, "heads", "dim_v"), (request.query.dtype,))
    if request.out is not None:
        check.tensor("out", (*leading, "heads", request.dim_v), (request.out_dtype,))
    descales = request.q_descale, request.k_descale, request.v_descale
    if not mla and request.cache.dtype not in FP8_DTYPES and any(each is not None for each in descales):
        _warn_of_descales()


@functools.cache
def _warn_of_descales() -> None:
    warn_caller("attn_hal applies descales to a cache that is not FP8, where FlashAttention 3 ignores them")


def _key_rules(check: Check, request: Request) -> None:
    field, rows = "v" if request.q is None else "k", "batch" if request.cache_batch_idx is None else "rows"
    leading: Shape
    if request.page_table is not None or request.op is Op.MLA:
        check.tensor("page_table", (rows, "entries"))
        check.in_place("page_table")
        leading, why = ("pages", "page size"), f"with {check.operation.name_of('page_table')}"
    elif request.cu_seqlens_k is not None:
        leading, why = ("keys",), "with cu_seqlens_k"
    else:
        leading, why = (rows, "keys"), "when there is no page_table" + " or cu_seqlens_k" * (request.op is Op.VARLEN)
    if request.op is Op.MLA and request.k is not None and request.k.dim() and (packed := request.cache_format):
        check.fail(
            "k", f"holds {packed.token_bytes}-byte tokens, which are for sparse decode: expected indices with it"
        )
    cache = check.tensor(field, (*leading, "kv heads", "dim"), cache_dtypes(request.query), why)
    heads, kv_heads = request.query.shape[-2], cache.shape[-2]
    if kv_heads == 0 or heads % kv_heads:
        check.fail(field, f"has {kv_heads} heads, expected a divisor of the {heads} heads of q")
    if request.page_table is not None and cache.shape[1] == 0:
        check.fail(field, f"has shape {tuple(cache.shape)}, expected a page size above 0")
    if request.op is not Op.MLA and not check.tensor("v", (*leading, "kv heads", "dim_v"), (cache.dtype,)).shape[-1]:
        check.fail("v", "has a head size of 0, expected at least 1")
    if request.op is not Op.VARLEN or request.page_table is not None:
        check.in_place("k")
        check.in_place("v")


def _append_rules(check: Check, request: Request) -> None:
    if request.k_new is None and request.v_new is None:
        for field in ("rotary_cos", "rotary_sin"):
            check.absent(field, "when there is no k to append")
        return
    if request.seqused_k is None and request.uniform_seqlen_k is None:
        check.fail("seqused_k", "is None, expected the lengths at which k and v are appended")
    varlen, stored = request.cu_seqlens_k_new is not None, request.cache.dtype
    leading = ("new tokens",) if varlen else ("batch", "new tokens")
    why = "with cu_seqlens_k_new" if varlen else "when cu_seqlens_k_new is None"
    dtypes = (stored, *FLOAT_DTYPES) if stored in FP8_DTYPES else (stored,)
    if request.k is not None:
        dtypes = (check.tensor("k_new", (*leading, "kv heads", "dim"), dtypes, why).dtype,)
    check.tensor("v_new", (*leading, "kv heads", "dim_v"), dtypes, why)
    if request.rotary_cos is not None or request.rotary_sin is not None:
        cos = check.declared("rotary_cos")
        check.tensor("rotary_sin", _ROTARY.shapes[0], (cos.dtype,))
        if cos.shape[0] == 0 or not 0 < 2 * cos.shape[1] <= request.dim:
            expected = f"at least one row, and 1 to {request.dim // 2} columns (half the head size)"
            check.fail("rotary_cos", f"has shape {tuple(cos.shape)}, expected {expected}")


def _limits(check: Check, request: Request) -> None:
    query, cache, length = request.query.shape, request.cache.shape, request.uniform_seqlen_k
    queries, keys = ("q", "k") if request.q is not None else ("qv", "v")
    if request.op is not Op.SPARSE_PREFILL:
        check.at_most(queries if len(query) == 4 else "cu_seqlens_q", request.batch, MAX_SEQUENCES, "sequences")
    check.at_most(queries, query[-3], MAX_LENGTH, "tokens")
    check.at_most(queries, query.numel() // query[-1], MAX_COUNT, "rows (tokens × heads)")
    check.at_most(keys, cache[0], MAX_COUNT, "tokens" if len(cache) == 3 else "pages or rows")
    if len(cache) == 4:
        check.at_most(keys, cache[1], MAX_LENGTH, "tokens in a row")
    if length is not None:
        new = request.v_new.shape[1] if request.v_new is not None and request.cu_seqlens_k_new is None else 0
        if request.page_table is None and length > cache[1] - new:
            check.fail("uniform_seqlen_k", f"is {length}, expected 0 to {cache[1] - new} (the room in the cache)")
        check.at_most("uniform_seqlen_k", length, MAX_LENGTH, "keys")
    for field in ("out", *_updates(request)):
        check.writable(field)


def _updates(request: Request) -> tuple[str, ...]:
    return () if request.v_new is None else ("k", "v")


def _facts(request: Request) -> dict[str, Any]:
    query, cache, packed, (left, right) = request.query, request.cache, request.cache_format, request.window
    usual = (math.inf, False) if request.op in FLASH_MLA_OPS else (-math.inf, True)
    features = {
        Feature.CAUSAL: right == 0,
        Feature.WINDOW: left >= 0 or right > 0,
        Feature.ONLY_QV: request.q is None,
        Feature.FP8_Q: query.dtype in FP8_DTYPES,
        Feature.FP8_KV: cache.dtype in FP8_DTYPES and not packed,
        **{FORMAT_FEATURES[each]: True for part in request.parts if (each := part.cache_format)},
        Feature.CONVENTIONS: (request.empty_lse, request.sinks_in_lse) != usual,
    }
    return {
        "device": query.device,
        "q_dtype": query.dtype,
        "kv_dtype": cache.dtype,
        "heads": query.shape[-2],
        "kv_heads": cache.shape[-2],
        "dim": request.dim,
        "dim_v": request.dim_v,
        "features": {feature for feature, holds in features.items() if holds},
        "page_size": cache.shape[1] if request.page_table is not None or request.op is Op.SPARSE_DECODE else None,
        "topk": None if request.indices is None else request.indices.shape[-1],
        "extra_topk": None if request.extra_indices is None else request.extra_indices.shape[-1],
        "sinks_dtype": None if request.sinks is None else request.sinks.dtype,
        "uniform_length": request.uniform_seqlen_k is not None,
        "plain_scale": request.scale >= 2**-10,
        "large_softcap": request.softcap > 256,
        "single_split": request.single_split,
        "cache_format": packed,
        "empty_lse": request.empty_lse,
        "sinks_in_lse": request.sinks_in_lse,
    }


def _layout(request: Request) -> dict[str, Any]:
    shape, table, indices, batch = request.query.shape, request.page_table, request.indices, request.batch
    empty = (table is not None and not table.numel()) or (indices is not None and not indices.numel())
    aligned, contiguous, wide_offsets, wide_strides = True, True, False, False
    for tensor, is_cache in ((request.q, False), (request.qv, False), (request.k, True), (request.v, True)):
        if tensor is not None:
            strides, elements = tensor.stride(), span(tensor)
            if (tensor.data_ptr() | math.gcd(*strides[:-1]) * tensor.itemsize) % 16:
                aligned &= is_aligned(tensor)
            contiguous &= not is_cache or tensor.is_contiguous()
            empty |= not elements
            wide_offsets |= elements > 2**31
            wide_strides |= max(strides) >= 2**31
    queries = shape[1] if len(shape) == 4 else request.max_seqlen_q
    descales = request.q_descale, request.k_descale, request.v_descale
    return {
        "single_query": queries is not None and bool(queries <= 1),
        "few_queries": queries is not None and settings().profile is not None and bool(queries <= FEW_QUERIES),
        "aligned": aligned,
        "contiguous_kv": contiguous,
        "narrow_table": table is not None and table_row_capacity(table) > table.shape[1],
        "large_batch": batch > 4096,
        "huge_batch": batch > 65535,
        "wide_offsets": wide_offsets,
        "wide_strides": wide_strides,
        "empty": empty,
        "single_descales": all(each is None or span(each) == 1 for each in descales),
    }


def _results(request: Request) -> dict[str, Any]:
    lse = {"lse": (request.lse_shape, torch.float32)} if request.return_lse else {}
    return {"out": (request.out_shape, request.out_dtype), **lse}


_STEP_AXES = frozenset(
    {"batch", "queries", "tokens", "rows", "keys", "pages", "entries", "new tokens", "positions", "ranges"}
)
_WINDOW = {"window_left": "window_size", "window_right": "window_size"}
_CACHE = {"k": "k_cache", "v": "v_cache", "seqused_k": "cache_seqlens", "uniform_seqlen_k": "cache_seqlens"}
_MLA = {"page_table": "block_table", "q_descale": "descale_q", "k_descale": "descale_k (k_scale)", "sinks": "attn_sink"}
_MLA |= {"extra_k": "extra_k_cache", "extra_indices": "extra_indices_in_kvcache"}

VARLEN = Operation(Op.VARLEN, Request, _STEP_AXES, _rules, _limits, _facts, _layout, _results, _WINDOW)
KVCACHE = replace(VARLEN, op=Op.KVCACHE, names=_WINDOW | _CACHE | {"k_new": "k", "v_new": "v"}, updates=_updates)
MLA = replace(VARLEN, op=Op.MLA, names=_CACHE | _MLA | {"batch_invariant": "enable_batch_invariant"})
