"""Sparse MLA, in which each query token attends to the slots that its indices name. Its fields are attention's."""

from dataclasses import replace
from typing import Any

import torch

from attn_hal.hal.errors import UnsupportedError
from attn_hal.hal.formats import BYTE_DTYPES, FORMATS, LATENT_DIM_V, V41, V41_FP4
from attn_hal.hal.ops.attention import MLA, Request, cache_dtypes, check_queries
from attn_hal.hal.ops.declaration import Check, Shape
from attn_hal.hal.ops.signature import Op
from attn_hal.hal.tensors import is_aligned


def _decode_rules(check: Check, request: Request) -> None:
    if request.kv_format not in (None, *FORMATS):
        check.fail("kv_format", f"is {request.kv_format!r}, expected one of: {', '.join(FORMATS)}", UnsupportedError)
    check_queries(check, request, ("batch", "queries"))
    cache = check.tensor("k", ("pages", "page size", 1, "width"), (*cache_dtypes(request.query), *BYTE_DTYPES[:2]))
    packed, width = request.cache_format, cache.shape[-1]
    if request.kv_format is not None and (packed is None or packed.name != request.kv_format):
        named = FORMATS[request.kv_format]
        check.fail("kv_format", f"is {named.name!r}, expected k_cache to hold its tokens of {named.token_bytes} bytes")
    if packed is not None:
        why = f"with a {width}-byte cache"
        check.tensor("q", ("batch", "queries", "heads", packed.dim), (request.query.dtype,), why)
        if request.head_dim_v != LATENT_DIM_V:
            check.fail("head_dim_v", f"is {request.head_dim_v}, expected {LATENT_DIM_V} {why}")
    elif cache.dtype in BYTE_DTYPES and (width != request.dim or not cache.is_floating_point()):
        known = ", ".join(sorted({str(each.token_bytes) for each in FORMATS.values()}))
        check.fail("k", f"holds {width}-byte tokens, and the known formats have {known}", UnsupportedError)
    else:
        check.tensor("k", ("pages", "page size", 1, "dim"), (cache.dtype,))
    _index_rules(check, request, ("batch", "queries"), ("batch", "queries", "topk"))
    _extra_rules(check, request)


def _extra_rules(check: Check, request: Request) -> None:
    if request.extra_k is None:
        for field in ("extra_indices", "extra_topk_length"):
            check.absent(field, "when there is no extra_k_cache")
        return
    packed, width = request.cache_format, request.cache.shape[-1]
    if packed is not None and packed.name == V41.name and request.extra_k.shape[-1:] == (V41_FP4.token_bytes,):
        width = V41_FP4.token_bytes
    dtypes = BYTE_DTYPES if packed else (request.cache.dtype,)
    check.tensor("extra_k", ("extra pages", "extra page size", 1, width), dtypes, "in the format of k_cache")
    check.in_place("extra_k")
    check.tensor("extra_indices", ("batch", "queries", "extra topk"), why="with extra_k_cache")
    if request.extra_topk_length is not None:
        check.tensor("extra_topk_length", ("batch",))


def _decode_limits(check: Check, request: Request) -> None:
    MLA.limits(check, request)
    for field, part in zip(("k", "extra_k"), request.parts, strict=False):
        if (packed := part.cache_format) and packed.page_multiple:
            check.whole_pages(field)


def _decode_layout(request: Request) -> dict[str, Any]:
    layout, packed = MLA.layout(request), request.cache_format
    if request.extra_k is not None and request.extra_indices is not None:
        layout["empty"] |= not (request.extra_k.numel() and request.extra_indices.numel())
    if packed is not None and packed.page_multiple:  # Such a page has no rows. It should be padded as its writers do.
        caches = [part.cache for part in request.parts]
        padded = all(each.data_ptr() % 16 == 0 and each.stride(0) % packed.page_multiple == 0 for each in caches)
        layout["aligned"] = padded and is_aligned(request.query)
    return layout


def _prefill_rules(check: Check, request: Request) -> None:
    check_queries(check, request, ("tokens",))
    check.tensor("k", ("keys", 1, "dim"), cache_dtypes(request.query))
    _index_rules(check, request, ("tokens",), ("tokens", 1, "topk"))


def _index_rules(check: Check, request: Request, leading: Shape, indices: Shape) -> None:
    check.in_place("k")
    check.tensor("indices", indices)
    if request.topk_length is not None:
        check.tensor("topk_length", leading[:1])
    if request.out is not None:
        check.tensor("out", (*leading, "heads", request.dim_v), (request.out_dtype,))


def _prefill_results(request: Request) -> dict[str, Any]:
    statistic = request.lse_shape, torch.float32
    return {"out": (request.out_shape, request.out_dtype), "max_logits": statistic, "lse": statistic}


SPARSE_DECODE = replace(
    MLA,
    op=Op.SPARSE_DECODE,
    rules=_decode_rules,
    limits=_decode_limits,
    layout=_decode_layout,
    step_axes=MLA.step_axes | {"extra pages"},
)
SPARSE_PREFILL = replace(
    MLA,
    op=Op.SPARSE_PREFILL,
    rules=_prefill_rules,
    results=_prefill_results,
    names={"k": "kv", "sinks": "attn_sink", "softmax_scale": "sm_scale", "head_dim_v": "d_v"},
)
