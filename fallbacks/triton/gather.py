"""Plans the gathering of tokens that comes before sparse decode, where no attention kernel reads the caches itself."""

import functools
from dataclasses import replace
from typing import Any

import torch

from attn_hal.fallbacks.reference.gathering import FEATURES, Gather, GatheringPlanner
from attn_hal.fallbacks.triton.config import ceil_div, fp8_name, padded
from attn_hal.fallbacks.triton.plan import AttentionPlanner
from attn_hal.fallbacks.triton.portable.gather import (
    GatherConfig,
    GatherSizes,
    Source,
    SourcePointers,
    SourceSizes,
    gather_tokens,
)
from attn_hal.fallbacks.triton.program import Program, load_program, pointer_type
from attn_hal.fallbacks.triton.run import kernel_of
from attn_hal.fallbacks.triton.target import Target
from attn_hal.fallbacks.triton.variants import has_hopper_kernel
from attn_hal.hal.ops import Request, Signature
from attn_hal.hal.provider import Planner

_BLOCK = 16


def attention_planner(signature: Signature, target: Target) -> Planner:
    if signature.features & FEATURES and not has_hopper_kernel(signature, target):
        on_plain_keys = functools.partial(AttentionPlanner, target=target)
        return GatheringPlanner(signature, functools.partial(plan_gather, target), on_plain_keys)
    return AttentionPlanner(signature, target)


def gather_program(request: Request, target: Target) -> Program:
    first, second = _source(request), _source(request.parts[-1])
    second = replace(second, has_lengths=request.extra_topk_length is not None)
    pointers, sizes = [], []
    for source in (first, second):
        pointers.append(SourcePointers(pointer_type(request.cache.dtype, source.aligned), "*i32", "*i32"))
        stride = "i64" + f":{16 // request.cache.itemsize}" * source.aligned
        sizes.append(SourceSizes._make([stride] * 2 + ["i64"] * 4 + ["i32"] * 3))
    out = pointer_type(request.out_dtype, aligned=True), "*i32", "*i32"
    config = GatherConfig(first, second, request.extra_k is not None, request.dim, _BLOCK, target.converts_e4m3fn)
    return Program(gather_tokens, (*pointers, out, GatherSizes(sizes[0], sizes[1], "i32"), config))


def plan_gather(target: Target, request: Request) -> Gather:
    first, second = _sizes(request), _sizes(request.parts[-1])
    if request.extra_k is None:
        second = second._replace(topk=0)
    batch, queries = request.query.shape[:2]
    programs = batch * queries * (max(ceil_div(first.topk, _BLOCK), 1) + ceil_div(second.topk, _BLOCK))
    launch = load_program(gather_program(request, target), target).launch
    kernel = kernel_of(target, range(9), (), [(launch, programs, (GatherSizes(first, second, queries),))])
    return lambda request, buffer: kernel((*_tensors(request), *buffer))


def _tensors(request: Request) -> tuple[Any, ...]:
    first = request.k, request.indices, request.topk_length
    return *first, request.extra_k, request.extra_indices, request.extra_topk_length


def _sizes(request: Request) -> SourceSizes:
    cache, indices, packed = request.cache, request.indices, request.cache_format
    assert indices is not None
    (pages, page_size), (data_step, *scales) = (
        cache.shape[:2],
        packed.steps(cache) if packed else (cache.stride(1), 0, 0),
    )
    strides = cache.stride(0) * (pages > 1), data_step * (page_size > 1), *scales, *indices.stride()[:2]
    return SourceSizes._make((*strides, max(page_size, 1), min(pages * page_size, 2**31 - 1), indices.shape[-1]))


def _source(request: Request) -> Source:
    cache, packed, sizes = request.cache, request.cache_format, _sizes(request)
    aligned = (cache.data_ptr() | (sizes.page_stride | sizes.data_step) * cache.itemsize) % 16 == 0
    latent = packed.latent if packed else request.dim
    plain = Source(request.topk_length is not None, aligned, latent, padded(latent), fp8_name(cache.dtype))
    if packed is None:
        return plain
    return replace(
        plain, value_type="e2m1" if packed.value_type == "e2m1" else "e4m3fn", group=packed.group,
        scale_type=packed.scale_type, rope=packed.rope, rope_offset=packed.rope_offset,
        rope_is_fp8=packed.rope_dtype == torch.float8_e4m3fn,
    )  # fmt: skip
