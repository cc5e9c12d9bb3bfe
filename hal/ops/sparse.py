"""Sparse MLA, in which each query token attends to the slots that its indices name. Its fields are attention's."""

from dataclasses import replace
from typing import Any

import torch

from attn_hal.hal.errors import UnsupportedError
from attn_hal.hal.formats import BYTE_DTYPES, FORMATS
from attn_hal.hal.ops.attention import MLA, Request, cache_dtypes, check_queries
from attn_hal.hal.ops.declaration import Check, Shape
from attn_hal.hal.ops.signature import Op


def _decode_rules(check: Check, request: Request) -> None:
    if request.kv_format not in (None, *FORMATS):
        check.fail(
            "kv_format", f"is {request.kv_format!r}, and only {', '.join(FORMATS)} is supported", UnsupportedError
        )
    check_queries(check, request, ("batch", "queries"))
    cache = check.tensor("k", ("pages", "page size", 1, "width"), (*cache_dtypes(request.query), *BYTE_DTYPES[:2]))
    packed, width = request.cache_format, cache.shape[-1]
    if request.kv_format is not None and packed is not (named := FORMATS[request.kv_format]):
        check.fail("kv_format", f"is {named.name!r}, expected k_cache to hold its tokens of {named.token_bytes} bytes")
    if packed is not None:
        why = f"with a {width}-byte cache"
        check.tensor("q", ("batch", "queries", "heads", packed.dim), (request.query.dtype,), why)
        if request.head_dim_v != packed.latent:
            check.fail("head_dim_v", f"is {request.head_dim_v}, expected {packed.latent} {why}")
    elif cache.dtype in BYTE_DTYPES and (width != request.dim or not cache.is_floating_point()):
        known = ", ".join(str(each.token_bytes) for each in FORMATS.values())
        check.fail("k", f"holds {width}-byte tokens, and only the {known}-byte format is supported", UnsupportedError)
    else:
        check.tensor("k", ("pages", "page size", 1, "dim"), (cache.dtype,))
    _index_rules(check, request, ("batch", "queries"), ("batch", "queries", "topk"))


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


SPARSE_DECODE = replace(MLA, op=Op.SPARSE_DECODE, rules=_decode_rules)
SPARSE_PREFILL = replace(
    MLA,
    op=Op.SPARSE_PREFILL,
    rules=_prefill_rules,
    results=_prefill_results,
    names={"k": "kv", "sinks": "attn_sink", "softmax_scale": "sm_scale", "head_dim_v": "d_v"},
)
