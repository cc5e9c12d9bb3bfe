"""Checks of a call's types, shapes and options. They read no tensor's values."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import NoReturn

import torch
from torch import Tensor

from attn_hal.hal.errors import UnsupportedError
from attn_hal.hal.request import (
    FLASH_MLA_OPS,
    FLOAT_DTYPES,
    FP8_DTYPES,
    MERGE_TENSORS,
    PACKED_LATENT,
    PACKED_ROPE,
    PACKED_TOKEN_BYTES,
    REQUEST_TENSORS,
    MergeRequest,
    Op,
    Request,
)

_MLA_NAMES = {
    "k": "k_cache",
    "page_table": "block_table",
    "seqused_k": "cache_seqlens",
    "q_descale": "descale_q",
    "k_descale": "descale_k (k_scale)",
    "sinks": "attn_sink",
}
_PUBLIC_NAMES = {
    Op.KVCACHE: {
        "k": "k_cache",
        "v": "v_cache",
        "k_new": "k",
        "v_new": "v",
        "seqused_k": "cache_seqlens",
        "uniform_seqlen_k": "cache_seqlens",
    },
    Op.VARLEN: {},
    Op.MLA: _MLA_NAMES,
    Op.SPARSE_DECODE: _MLA_NAMES,
    Op.SPARSE_PREFILL: {"k": "kv", "sinks": "attn_sink", "softmax_scale": "sm_scale", "head_dim_v": "d_v"},
}
_BYTE_DTYPES = (torch.uint8, torch.int8, torch.float8_e4m3fn)
_INDEX = (torch.int32,)

# Every provider counts these in 32 bits, with room to add a window to a position.
MAX_SEQUENCES = 2**24
MAX_LENGTH = 2**30 - 1
MAX_COUNT = 2**31 - 1

# A size, or a name for one that may be anything.
Shape = Sequence[int | str]


def public_name(op: Op, field: str) -> str:
    """What the caller calls a request's field."""
    if field in ("window_left", "window_right"):
        return "window_size"
    return _PUBLIC_NAMES.get(op, {}).get(field, field)


def refuse_gradient(op: Op, field: str) -> NoReturn:
    advice = "call it under torch.no_grad() or torch.inference_mode()"
    raise UnsupportedError(f"{public_name(op, field)} requires grad, but attn_hal has no backward pass: {advice}")


class _Arguments:
    """Checks fields of one request, naming them as its caller does."""

    def __init__(self, request: Request | MergeRequest, op: Op) -> None:
        self.request, self.op = request, op

    def fail(self, field: str, problem: str, error: type[Exception] = ValueError) -> NoReturn:
        raise error(f"{public_name(self.op, field)} {problem}")

    def tensors(self, count: int) -> None:
        """The first `count` fields are tensors or None, on one device, and need no gradient."""
        first: tuple[str, Tensor] | None = None
        for field, value in zip(self.request._fields[:count], self.request, strict=False):
            if value is None:
                continue
            if not isinstance(value, Tensor):
                self.fail(field, f"is of type {type(value).__name__}, expected a tensor", TypeError)
            if value.layout != torch.strided or value.is_nested:
                self.fail(field, "is sparse or nested, expected a dense tensor", TypeError)
            # Kernels read a tensor's memory as it is: a fake or wrapped one has none, and a lazy sign is not in it.
            if type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__ or value.is_neg():
                kind = "lazily negated" if value.is_neg() else f"a {type(value).__name__}"
                self.fail(field, f"is {kind}, expected a tensor that holds its own values", TypeError)
            first = first or (public_name(self.op, field), value)
            if value.device != first[1].device:
                self.fail(field, f"is on {value.device}, expected {first[1].device} like {first[0]}")
            if value.requires_grad and torch.is_grad_enabled():
                refuse_gradient(self.op, field)

    def required(self, field: str, shape: Shape, dtypes: Sequence[torch.dtype], why: str = "") -> Tensor:
        tensor: Tensor | None = getattr(self.request, field)
        expected = f"({', '.join(map(str, shape))}{',' * (len(shape) == 1)}){why and ' ' + why}"
        if tensor is None:
            self.fail(field, f"is None, expected a tensor of shape {expected}", TypeError)
        if tensor.dtype not in dtypes:
            self.fail(field, f"has dtype {tensor.dtype}, expected {' or '.join(map(str, dtypes))}", TypeError)
        sizes = zip(tensor.shape, shape, strict=False)
        if tensor.dim() != len(shape) or any(not isinstance(want, str) and size != want for size, want in sizes):
            self.fail(field, f"has shape {tuple(tensor.shape)}, expected {expected}")
        return tensor

    def optional(self, field: str, shape: Shape, dtypes: Sequence[torch.dtype], why: str = "") -> None:
        if getattr(self.request, field) is not None:
            self.required(field, shape, dtypes, why)

    def absent(self, field: str, why: str) -> None:
        if getattr(self.request, field) is not None:
            self.fail(field, f"was given, expected None {why}")

    def in_place(self, field: str) -> None:
        """Caches and tables are never copied, so their rows must be usable where they lie."""
        tensor = getattr(self.request, field)
        if tensor is not None and not has_unit_rows(tensor):
            self.fail(field, f"has strides {tensor.stride()}, expected a last stride of 1")

    def writable(self, field: str) -> None:
        tensor = getattr(self.request, field)
        if tensor is None or tensor.numel() == 0:
            return
        if any(size > 1 and stride == 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)):
            self.fail(field, f"has strides {tensor.stride()}, expected no stride of 0 in a tensor that is written")

    def number(self, field: str, kind: type, low: float = -math.inf, high: float = math.inf) -> None:
        value = getattr(self.request, field)
        if value is None and Request._field_defaults[field] is None:
            return
        expected = "an int" if kind is Integral else "a finite number"
        if not isinstance(value, Real) or not isinstance(value, kind):
            self.fail(field, f"is {value!r}, expected {expected}", TypeError)
        if not (math.isfinite(value) and low <= float(value) <= high):
            bounds = f" of at least {low}" * (low > -math.inf) + f" and at most {high}" * (high < math.inf)
            self.fail(field, f"is {value!r}, expected {expected}{bounds}")

    def at_most(self, field: str, count: int, limit: int, what: str) -> None:
        if count > limit:
            self.fail(field, f"has {count:,} {what}, and the limit is {limit:,}", UnsupportedError)

    def flag(self, field: str) -> None:
        value = getattr(self.request, field)
        if isinstance(value, Tensor) or value not in (False, True, None):
            self.fail(field, f"is {value!r}, expected a bool", TypeError)


def has_unit_rows(tensor: Tensor) -> bool:
    return tensor.dim() == 0 or tensor.stride(-1) == 1 or tensor.shape[-1] == 1 or tensor.numel() == 0


def _cache_dtypes(query: Tensor) -> tuple[torch.dtype, ...]:
    return FP8_DTYPES if query.dtype in FP8_DTYPES else (query.dtype, *FP8_DTYPES)


def _check_options(check: _Arguments) -> None:
    check.number("softmax_scale", Real)
    check.number("softcap", Real, 0)
    check.number("window_left", Integral)
    check.number("window_right", Integral)
    check.number("attention_chunk", Integral, 0, 2**31 - 1)
    check.number("num_splits", Integral)
    for field in ("max_seqlen_q", "max_seqlen_k", "uniform_seqlen_k"):
        check.number(field, Integral, 0, 2**31 - 1)
    check.flag("causal")
    check.flag("rotary_interleaved")


def _check_queries(check: _Arguments, request: Request) -> None:
    field = "qv" if request.q is None and request.qv is not None else "q"
    dtypes = FLOAT_DTYPES + FP8_DTYPES
    if request.op is Op.SPARSE_PREFILL:
        query = check.required(field, ("tokens", "heads", "dim"), dtypes)
    elif request.cu_seqlens_q is None:
        why = "" if request.op in FLASH_MLA_OPS else "when cu_seqlens_q is None"
        query = check.required(field, ("batch", "queries", "heads", "dim"), dtypes, why)
    else:
        query = check.required(field, ("tokens", "heads", "dim"), dtypes, "with cu_seqlens_q")
        if check.required("cu_seqlens_q", ("batch + 1",), _INDEX).shape[0] == 0:
            check.fail("cu_seqlens_q", "is empty, expected batch + 1 offsets")
    if 0 in query.shape[-2:]:
        check.fail(field, f"has shape {tuple(query.shape)}, expected at least one head and a head size above 0")
    check.optional("seqused_q", (request.batch,), _INDEX, "for the batch of q")
    check.optional("sinks", (query.shape[-2],), FLOAT_DTYPES, "for the heads of q")


def _check_grouping(check: _Arguments, request: Request, field: str) -> None:
    heads, kv_heads = request.query.shape[-2], request.cache.shape[-2]
    if kv_heads == 0 or heads % kv_heads:
        check.fail(field, f"has {kv_heads} heads, expected a divisor of the {heads} heads of q")


def _check_keys(check: _Arguments, request: Request) -> None:
    batch, field = request.batch, "v" if request.q is None else "k"
    rows: int | str = batch if request.cache_batch_idx is None else "rows"
    leading: Shape
    if request.page_table is not None or request.op is Op.MLA:
        check.required("page_table", (rows, "pages per sequence"), _INDEX, "for the batch of q")
        check.in_place("page_table")
        leading, why = ("pages", "page size"), f"with {public_name(request.op, 'page_table')}"
    elif request.cu_seqlens_k is not None:
        leading, why = ("tokens",), "with cu_seqlens_k"
    else:
        leading, why = (rows, "length"), "when there is no page_table" + " or cu_seqlens_k" * (request.op is Op.VARLEN)
    width = request.dim or request.query.shape[-1]
    if request.op is Op.MLA and request.k is not None and request.k.shape[-1:] == (PACKED_TOKEN_BYTES,) != (width,):
        check.fail("k", "holds 656-byte tokens, which are for sparse decode: expected indices with it")
    why = f"to match {'qv' if request.q is None else 'q'}, {why}"
    cache = check.required(field, (*leading, "kv heads", width), _cache_dtypes(request.query), why)
    _check_grouping(check, request, field)
    if request.page_table is not None and cache.shape[1] == 0:
        check.fail(field, f"has shape {tuple(cache.shape)}, expected a page size above 0")
    if request.op is not Op.MLA:
        why = f"to match {public_name(request.op, field)}"
        if check.required("v", (*cache.shape[:-1], "dim_v"), (cache.dtype,), why).shape[-1] == 0:
            check.fail("v", "has a head size of 0, expected at least 1")
        check.optional(
            "qv", request.out_shape, (request.query.dtype,), f"to match q and {public_name(request.op, 'v')}"
        )
    if request.op is not Op.VARLEN or request.page_table is not None:
        check.in_place("k")
        check.in_place("v")
    check.optional("cu_seqlens_k", (batch + 1,), _INDEX, "for the batch of q")
    for name in ("seqused_k", "cache_batch_idx", "cache_leftpad"):
        check.optional(name, (batch,), _INDEX, "for the batch of q")
    if request.uniform_seqlen_k is not None and request.page_table is None:
        check.number("uniform_seqlen_k", Integral, 0, cache.shape[1])


def _check_append(check: _Arguments, request: Request) -> None:
    if request.k_new is None and request.v_new is None:
        for field in ("rotary_cos", "rotary_sin"):
            check.absent(field, "when there is no k to append")
        return
    batch, cache = request.batch, request.cache
    if request.seqused_k is None and request.uniform_seqlen_k is None:
        check.fail("seqused_k", "is None, expected the lengths at which k and v are appended")
    check.optional("cu_seqlens_k_new", (batch + 1,), _INDEX, "for the batch of q")
    packed = request.cu_seqlens_k_new is not None
    leading: Shape = ("new tokens",) if packed else (batch, "new tokens")
    why = "with cu_seqlens_k_new" if packed else "when cu_seqlens_k_new is None"
    dtypes = (cache.dtype, *FLOAT_DTYPES) if cache.dtype in FP8_DTYPES else (cache.dtype,)
    if request.k is not None:
        k_new = check.required("k_new", (*leading, cache.shape[-2], request.dim), dtypes, why)
        leading, dtypes, why = k_new.shape[:-2], (k_new.dtype,), "to match k"
    v_new = check.required("v_new", (*leading, cache.shape[-2], request.dim_v), dtypes, why)
    check.writable("k")
    check.writable("v")
    if request.uniform_seqlen_k is not None and request.page_table is None and not packed:
        check.number("uniform_seqlen_k", Integral, 0, cache.shape[1] - v_new.shape[1])
    if request.rotary_cos is not None or request.rotary_sin is not None:
        cos = check.required("rotary_cos", ("positions", "rotary dim / 2"), FLOAT_DTYPES)
        check.required("rotary_sin", cos.shape, (cos.dtype,), "to match rotary_cos")
        if cos.shape[0] == 0 or not 0 < 2 * cos.shape[1] <= request.dim:
            expected = f"at least one row, and 1 to {request.dim // 2} columns (half the head size)"
            check.fail("rotary_cos", f"has shape {tuple(cos.shape)}, expected {expected}")
        check.optional("rotary_seqlens", (batch,), _INDEX, "for the batch of q")


def _check_sparse(check: _Arguments, request: Request) -> None:
    query = request.query
    dtypes = _cache_dtypes(query)
    if request.op is Op.SPARSE_PREFILL:
        check.required("k", ("tokens", 1, request.dim), dtypes, "to match q")
        check.required("indices", (query.shape[0], 1, "topk"), _INDEX, "for the tokens of q")
    else:
        cache = check.required("k", ("pages", "page size", 1, "width"), (*dtypes, *_BYTE_DTYPES[:2]))
        if cache.dtype in _BYTE_DTYPES and (cache.shape[-1] != request.dim or cache.dtype not in FP8_DTYPES):
            _check_packed_tokens(check, request)
        else:
            check.required("k", ("pages", "page size", 1, request.dim), dtypes, "to match q")
        check.required("indices", (*query.shape[:2], "topk"), _INDEX, "for the tokens of q")
    check.in_place("k")
    check.optional("topk_length", (query.shape[0],), _INDEX, "to match q")


def _check_packed_tokens(check: _Arguments, request: Request) -> None:
    width = request.cache.shape[-1]
    if width != PACKED_TOKEN_BYTES:
        check.fail("k", f"holds {width}-byte tokens, and only the 656-byte format is supported", UnsupportedError)
    shape = (*request.query.shape[:-1], PACKED_LATENT + PACKED_ROPE)
    check.required("q", shape, FLOAT_DTYPES + FP8_DTYPES, "with a 656-byte cache")
    if request.head_dim_v != PACKED_LATENT:
        check.fail("head_dim_v", f"is {request.head_dim_v}, expected {PACKED_LATENT} with a 656-byte cache")


def _check_limits(check: _Arguments, request: Request) -> None:
    query, cache = request.query, request.cache
    queries, keys = ("q", "k") if request.q is not None else ("qv", "v")
    if request.op is not Op.SPARSE_PREFILL:
        check.at_most(
            queries if request.cu_seqlens_q is None else "cu_seqlens_q", request.batch, MAX_SEQUENCES, "sequences"
        )
    check.at_most(queries, query.shape[-3], MAX_LENGTH, "tokens")
    check.at_most(queries, math.prod(query.shape[:-1]), MAX_COUNT, "rows (tokens × heads)")
    check.at_most(keys, cache.shape[0], MAX_COUNT, "tokens" if cache.dim() == 3 else "pages or rows")
    if cache.dim() == 4:
        check.at_most(keys, cache.shape[1], MAX_LENGTH, "tokens in a row")
    check.at_most("uniform_seqlen_k", request.uniform_seqlen_k or 0, MAX_LENGTH, "keys")


def _check_merge(request: MergeRequest) -> None:
    check = _Arguments(request, Op.MERGE)
    check.tensors(MERGE_TENSORS)
    v = check.required("v_a", ("tokens", "heads", "dim"), FLOAT_DTYPES)
    for field in ("v_b", "v_merged"):
        check.required(field, v.shape, (v.dtype,), "to match v_a")
    for field in ("s_a", "s_b", "s_merged"):
        check.required(field, v.shape[:2], FLOAT_DTYPES, "to match v_a")
    check.at_most("v_a", v.shape[0] * v.shape[1], MAX_COUNT, "rows (tokens × heads)")
    check.writable("v_merged")
    check.writable("s_merged")


def _refuse_tracing() -> None:
    """These tracers record only torch's own ops, so their graph would return uninitialised memory."""
    if torch.jit.is_tracing() or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None:
        raise UnsupportedError("torch.jit.trace and make_fx can't see attn_hal's kernels: use torch.compile or export")


def validate(request: Request | MergeRequest) -> None:
    """Raise ValueError or TypeError, naming the argument, if the request is malformed."""
    _refuse_tracing()
    if isinstance(request, MergeRequest):
        _check_merge(request)
        return
    check = _Arguments(request, request.op)
    check.tensors(REQUEST_TENSORS)
    _check_options(check)
    _check_queries(check, request)
    if request.op in FLASH_MLA_OPS:
        if request.head_dim_v is None:
            check.fail("head_dim_v", "is None, expected an int", TypeError)
        check.number("head_dim_v", Integral, 1, request.dim)
    if request.op in (Op.SPARSE_DECODE, Op.SPARSE_PREFILL):
        _check_sparse(check, request)
    else:
        check.absent("topk_length", "when there are no indices")
        _check_keys(check, request)
        _check_append(check, request)
    if request.op is Op.MLA:
        check.required("seqused_k", (request.batch,), _INDEX, "for the batch of q")
    for field in ("q_descale", "k_descale", "v_descale"):
        descale = getattr(request, field)
        if descale is not None:
            per_head = descale.numel() != 1 and request.op not in FLASH_MLA_OPS
            shape = (request.batch, request.cache.shape[-2]) if per_head else (1,) * descale.dim()
            check.required(field, shape, (torch.float32,))
    check.optional("out", request.out_shape, (request.out_dtype,))
    check.writable("out")
    _check_limits(check, request)
