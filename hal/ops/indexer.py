"""The two steps before sparse attention: the indexer's logits for every key, and the choice of the largest."""

from dataclasses import replace
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from attn_hal.hal.formats import BYTE_DTYPES, CacheFormat, index_format
from attn_hal.hal.ops.attention import MAX_LENGTH, Feature, Maybe
from attn_hal.hal.ops.declaration import MAX_COUNT, Array, Check, Flag, Int, Operation, Text
from attn_hal.hal.ops.signature import Op
from attn_hal.hal.tensors import FLOAT_DTYPES, is_aligned

_ROWS, _FLOAT32, _HALVES = [("rows",)], (torch.float32,), (torch.bfloat16, torch.float16)
_FP4_DIM = 128  # An int32 holds a token's scales: four of them, each for 32 columns.


class LogitsRequest(NamedTuple):
    """logits[i, j] = scale[j] × Σ_h weights[i, h] × max(0, q[i, h] · k[j]), for starts[i] <= j < ends[i].

    A provider writes those logits and no others, and returns `(logits,)`. Unless `clean` is set, it may instead return
    a tensor of its own, with the same shape and type and rows that start on multiples of 1,024 bytes.
    """

    q: Annotated[Tensor, Array()]  # (rows, H, D), or (B, n, H, D) with pages
    k: Annotated[Tensor, Array()]  # (N, D), or (pages, P, 1, D + 4) bytes
    weights: Annotated[Tensor, Array([("rows", "heads")], _FLOAT32, _HALVES)]
    ends: Annotated[Tensor, Array(any_strides=True)]  # (rows,), or (B, n) with pages
    logits: Annotated[Tensor, Array([("rows", "width")], FLOAT_DTYPES)]  # The dialect's own, so it overlaps nothing.
    starts: Annotated[Maybe, Array()] = None  # Only without pages, as are the scales.
    k_scales: Annotated[Maybe, Array()] = None
    page_table: Annotated[Maybe, Array()] = None
    q_scales: Annotated[Maybe, Array(feature=Feature.MXFP4)] = None
    op: Annotated[Op, Text()] = Op.LOGITS
    relative: Annotated[bool, Flag()] = False  # Key j goes to column j - starts[i].
    clean: Annotated[bool, Flag()] = False  # `logits` is full of −inf, which must stay outside the ranges.

    @property
    def dim(self) -> int:
        return self.q.shape[-1] * (1 if self.q_scales is None else 2)

    @property
    def cache_format(self) -> CacheFormat:
        return index_format(self.dim, self.q_scales is not None)


class TopkRequest(NamedTuple):
    """The positions of each row's largest scores, in rising order. A provider fills and returns `results`."""

    scores: Annotated[Tensor, Array([("rows", "width")], _FLOAT32, _HALVES)]
    lengths: Annotated[Tensor, Array(_ROWS)]
    out: Annotated[Tensor, Array([("rows", "k")], any_strides=True, result=True)]
    row_starts: Annotated[Maybe, Array(_ROWS)] = None
    page_table: Annotated[Maybe, Array()] = None
    row_to_batch: Annotated[Maybe, Array(_ROWS)] = None
    offsets: Annotated[Maybe, Array(_ROWS)] = None
    page_size: Annotated[int, Int(1, MAX_LENGTH)] = 1
    positions: Annotated[Maybe, Array([("rows", "k")], any_strides=True, result=True)] = None  # `out`, untranslated

    @property
    def results(self) -> tuple[Tensor, ...]:
        return (self.out,) if self.positions is None else (self.out, self.positions)

    @property
    def op(self) -> Op:
        return Op.TOPK


def _query_rules(check: Check, request: LogitsRequest, leading: tuple[str, ...]) -> None:
    if request.q_scales is None:
        check.tensor("q", (*leading, "heads", "dim"), (torch.float8_e4m3fn,))
    else:
        check.tensor("q", (*leading, "heads", _FP4_DIM // 2), BYTE_DTYPES[:2], "with q_sf")
        check.tensor("q_scales", (*leading, "heads"))
    if 0 in request.q.shape[-2:]:
        check.fail("q", f"has shape {tuple(request.q.shape)}, expected at least one head and a head size above 0")
    check.declared("weights")
    check.tensor("ends", leading)


def _packed_rules(check: Check, request: LogitsRequest) -> None:
    _query_rules(check, request, ("rows",))
    fp4 = request.q_scales is not None
    check.tensor("k", ("keys", request.q.shape[-1]), BYTE_DTYPES[:2] if fp4 else (torch.float8_e4m3fn,))
    check.tensor("k_scales", ("keys",), (torch.int32,) if fp4 else _FLOAT32)
    check.tensor("starts", ("rows",))


def _paged_rules(check: Check, request: LogitsRequest) -> None:
    _query_rules(check, request, ("batch", "queries"))
    if request.dim % 4:
        check.fail("q", f"has a head size of {request.dim}, expected a multiple of 4, so that a page's scales align")
    shape = check.tensor("k", ("pages", "page size", 1, request.cache_format.token_bytes), BYTE_DTYPES).shape
    if shape[1] == 0:
        check.fail("k", f"has shape {tuple(shape)}, expected a page size above 0")
    check.tensor("page_table", ("batch", "entries"))
    for field in ("k", "page_table"):
        check.in_place(field)


def _logits_limits(check: Check, request: LogitsRequest) -> None:
    rows, k = request.ends.numel(), request.k
    if len(request.weights) != rows:
        check.fail("weights", f"has {len(request.weights)} rows, expected {rows}, one for each token of q")
    check.at_most("q", rows * request.q.shape[-2], MAX_COUNT, "rows (tokens × heads)")
    check.at_most("k", len(k), MAX_LENGTH, "keys or pages")
    check.at_most("logits", request.logits.shape[1], MAX_LENGTH, "keys")
    if request.op is Op.PAGED_LOGITS:
        check.whole_pages("k")
        if k.numel() and (k.data_ptr() | k.stride(0) * (len(k) > 1)) % 4:
            check.fail("k", f"has pages {k.stride(0)} bytes apart from {k.data_ptr():#x}, expected multiples of 4")


def _logits_facts(request: LogitsRequest) -> dict[str, Any]:
    q, k, paged = request.q, request.k, request.op is Op.PAGED_LOGITS
    facts = {"device": q.device, "q_dtype": q.dtype, "kv_dtype": k.dtype, "heads": q.shape[-2], "kv_heads": 1}
    return facts | {"dim": request.dim, "dim_v": 0, "features": set(), "page_size": k.shape[1] if paged else None}


def _logits_layout(request: LogitsRequest) -> dict[str, Any]:
    # No key holds the address of a matrix, so whoever reads packed keys in 16-byte pieces must look at it.
    k = request.k
    keys_align = k.stride(0) % 16 == 0 and (k.dim() == 2 or k.data_ptr() % 16 == 0)
    return {"aligned": request.dim % 16 == 0 and is_aligned(request.q) and keys_align, "empty": not k.numel()}


def _topk_rules(check: Check, request: TopkRequest) -> None:
    for field in ("scores", "lengths", "out"):
        check.declared(field)
    if request.positions is not None:
        check.declared("positions")
    if request.page_table is None:
        check.absent("row_to_batch", "when there is no page_table")
    else:
        check.tensor("page_table", ("rows" if request.row_to_batch is None else "batch", "entries"))
        check.in_place("page_table")
        check.absent("offsets", "with page_table")


def _topk_limits(check: Check, request: TopkRequest) -> None:
    check.at_most("scores", len(request.scores), MAX_COUNT, "rows")
    for field in ("scores", "out"):
        check.at_most(field, getattr(request, field).shape[1], MAX_LENGTH, "columns")
    for field in ("out", "positions"):
        check.writable(field)


def _topk_facts(request: TopkRequest) -> dict[str, Any]:
    scores = request.scores
    facts = {"device": scores.device, "q_dtype": scores.dtype, "kv_dtype": scores.dtype, "topk": request.out.shape[1]}
    paging = {"page_size": None if request.page_table is None else request.page_size}
    return facts | paging | {"heads": 0, "kv_heads": 0, "dim": 0, "dim_v": 0, "features": set()}


_STEP_AXES = frozenset({"rows", "batch", "queries", "keys", "pages", "entries", "width"})

LOGITS = Operation(
    Op.LOGITS,
    LogitsRequest,
    _STEP_AXES,
    _packed_rules,
    _logits_limits,
    _logits_facts,
    _logits_layout,
    lambda request: {"logits": (request.logits.shape, request.logits.dtype)},
    {"k": "kv[0]", "k_scales": "kv[1]", "starts": "cu_seq_len_k_start", "ends": "cu_seq_len_k_end", "q_scales": "q_sf"},
)
PAGED_LOGITS = replace(
    LOGITS,
    op=Op.PAGED_LOGITS,
    rules=_paged_rules,
    names={"k": "kv_cache", "ends": "context_lens", "page_table": "block_table", "q_scales": "q_sf"},
)
TOPK = Operation(
    Op.TOPK,
    TopkRequest,
    _STEP_AXES,
    _topk_rules,
    _topk_limits,
    _topk_facts,
    lambda request: {},
    lambda request: dict.fromkeys(("out", "positions")[: len(request.results)], (request.out.shape, torch.int32)),
    {},
)
