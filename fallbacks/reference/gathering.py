"""Sparse decode over any cache format, and over two caches, for a kernel that reads one cache of plain values.

The tokens that the queries name are first decoded into a buffer, and the kernel then attends to that.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_hal.hal.ops import Feature, Request, Signature, signature_of
from attn_hal.hal.provider import Kernel, Planner

FEATURES = frozenset({
    Feature.V4_KV, Feature.V32_NO_ROPE_KV, Feature.V41_KV, Feature.V41_FP4_KV, Feature.LEGACY_V41_KV,
    Feature.LEGACY_V41_FP4_KV, Feature.NVFP4_KV, Feature.EXTRA_CACHE, Feature.EXTRA_TOPK_LENGTH,
})  # fmt: skip
_BY_SEQUENCE = ("q", "indices", "topk_length", "extra_indices", "extra_topk_length")


class Gathered(NamedTuple):
    """Each query token has a place for each of its indices. Those that count come first, the first cache's leading."""

    keys: Tensor  # (B × Sq × places, 1, 1, D), written only where a slot is named
    slots: Tensor  # (B, Sq, places): the place's own row of `keys`, or -1. Written only for places that count.
    lengths: Tensor  # (B,): how many places count


Gather = Callable[[Request, Gathered], object]


class GatheringPlanner(Planner):
    """`plan_gather` gives what fills the buffer for requests of one geometry, and `bind` what attends to it."""

    def __init__(
        self, signature: Signature, plan_gather: Callable[[Request], Gather], bind: Callable[[Signature], Any]
    ) -> None:
        self._plan_gather, self._bind = plan_gather, functools.cache(bind)
        self._invariant = Feature.BATCH_INVARIANT in signature.features
        self._buffer_bytes = 2**24 if signature.device.type == "cpu" else 2**28

    def plan(self, request: Request) -> Kernel:
        per_sequence = request.query.shape[1] * _places(request) * request.dim * request.out_dtype.itemsize
        step = max(self._buffer_bytes // max(per_sequence, 1), 1)
        if request.batch <= step:
            return self._plan_whole(request)
        # A part's kernel is planned for its size and its alignment, which the request's geometry fixes.
        parts = [slice(start, start + step) for start in range(0, request.batch, step)]
        kernels = [self._plan_whole(_sequences(request, part)) for part in parts]

        def in_parts(request: Request) -> tuple[Any, ...]:
            out, lse = request.new_out(), request.new_lse()
            for part, kernel in zip(parts, kernels, strict=True):
                out[part], lse[part] = kernel(_sequences(request, part))
            return out, lse

        return in_parts

    def warm(self, request: Request) -> None:
        plain = _attending_to(request, _new_buffer(request))
        self._planner(plain).warm(plain)
        self._plan_gather(request)

    def _plan_whole(self, request: Request) -> Kernel:
        plain = _attending_to(request, _new_buffer(request))
        gather, attend = self._plan_gather(request), self._planner(plain).plan(plain)

        def kernel(request: Request) -> tuple[Any, ...]:
            gather(request, buffer := _new_buffer(request))
            return attend(_attending_to(request, buffer))

        return kernel

    def _planner(self, plain: Request) -> Planner:
        planner: Planner = self._bind(signature_of(plain, self._invariant))
        return planner


def on_plain_keys(signature: Signature) -> Signature:
    """The types and features of the attention that follows the gathering."""
    dtype = torch.bfloat16 if Feature.FP8_Q in signature.features else signature.q_dtype
    features = signature.features - FEATURES - {Feature.FP8_Q, Feature.FP8_KV, Feature.PACKED_FP8_KV}
    return replace(signature, q_dtype=dtype, kv_dtype=dtype, features=features, cache_format=None, page_size=1)


def _places(request: Request) -> int:
    return sum(each.shape[-1] for each in (request.indices, request.extra_indices) if each is not None)


def _sequences(request: Request, part: slice) -> Request:
    given = {name: tensor[part] for name in _BY_SEQUENCE if (tensor := getattr(request, name)) is not None}
    return request._replace(out=None, **given)


def _new_buffer(request: Request) -> Gathered:
    empty, (batch, queries, _, dim), places = request.query.new_empty, request.query.shape, _places(request)
    keys = empty((batch * queries * places, 1, 1, dim), dtype=request.out_dtype)
    return Gathered(keys, empty((batch, queries, places), dtype=torch.int32), empty(batch, dtype=torch.int32))


def _attending_to(request: Request, buffer: Gathered) -> Request:
    return request._replace(
        q=request.query.to(request.out_dtype), k=buffer.keys, indices=buffer.slots, topk_length=buffer.lengths,
        kv_format=None, use_legacy=False, extra_k=None, extra_indices=None, extra_topk_length=None,
    )  # fmt: skip
