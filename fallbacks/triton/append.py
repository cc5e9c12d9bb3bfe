"""Append and rotary: one launch, then plain attention over the longer cache."""

from collections.abc import Hashable
from typing import Any

import torch

from attn_hal.fallbacks.triton.common.arguments import Tile
from attn_hal.fallbacks.triton.config import argument_types, config_of, fp8_name, padded
from attn_hal.fallbacks.triton.parallel import side_by_side
from attn_hal.fallbacks.triton.plan import AttentionPlanner
from attn_hal.fallbacks.triton.portable.append import AppendConfig, AppendPointers, AppendSizes, append_to_cache
from attn_hal.fallbacks.triton.program import Launch, Program, load_program, pointer_type
from attn_hal.fallbacks.triton.run import kernel_of
from attn_hal.fallbacks.triton.sizes import input_positions, row_strides, sizes_of
from attn_hal.fallbacks.triton.target import Target
from attn_hal.hal.ops import Feature, Request, Signature, signature_of
from attn_hal.hal.provider import Kernel, Planner

_APPEND_FIELDS = ("k_new", "v_new", "cu_seqlens_k_new", "rotary_cos", "rotary_sin", "rotary_seqlens")


def _append_config(request: Request, signature: Signature) -> AppendConfig:
    assert request.v_new is not None
    cos, dim_padded = request.rotary_cos, padded(signature.dim)
    return AppendConfig(
        varlen=request.cu_seqlens_k_new is not None,
        new_fp8=fp8_name(request.v_new.dtype),
        rotary_pairs=0 if cos is None else cos.shape[1],
        interleaved=bool(request.rotary_interleaved),
        has_rotary_seqlens=request.rotary_seqlens is not None,
        queries_advance=request.window != (-1, -1) or request.attention_chunk > 0,
        head_block=max(1, 1024 // max(dim_padded, padded(signature.dim_v))),
        dim_padded=dim_padded,
    )


def _append_dtypes(request: Request) -> tuple[torch.dtype, ...]:
    """Of the new tokens, the rotary tables and the turned queries."""
    assert request.v_new is not None
    cos = request.rotary_cos
    return request.v_new.dtype, torch.float32 if cos is None else cos.dtype, request.out_dtype


def append_program(request: Request, signature: Signature, target: Target) -> Program:
    new, table, turned = map(pointer_type, _append_dtypes(request))
    pointers = AppendPointers(new, new, "*i32", table, table, "*i32", turned, "*i32")
    sizes = AppendSizes(("i64",) * 3, ("i64",) * 3, "i64", "i64", "i32", "i32", "i32")
    attention_pointers, attention_sizes = argument_types(signature)
    constants = config_of(signature, target, Tile(1, 1, 4, 1)), _append_config(request, signature)
    return Program(append_to_cache, (attention_pointers, pointers, attention_sizes, sizes, *constants))


def _after_append(request: Request) -> Request:
    """The plain call that follows, with room for the new lengths and the turned queries."""
    query = request.query
    changes: dict[str, Any] = dict.fromkeys((*_APPEND_FIELDS, "uniform_seqlen_k"))
    changes["seqused_k"] = torch.empty(request.batch, dtype=torch.int32, device=query.device)
    if request.rotary_cos is not None:
        changes["q"] = torch.empty(query.shape, dtype=request.out_dtype, device=query.device)
        if request.qv is not None:
            changes["qv"] = request.qv.to(request.out_dtype)
    return request._replace(**changes)


class AppendPlanner(Planner):
    def __init__(self, signature: Signature, target: Target) -> None:
        self.signature, self.target = signature, target
        self._planners: dict[Signature, AttentionPlanner] = {}
        self._launches: dict[Hashable, Launch] = {}

    def _attention(self, plain: Request) -> AttentionPlanner:
        signature = signature_of(plain, Feature.BATCH_INVARIANT in self.signature.features)
        if signature not in self._planners:
            self._planners[signature] = AttentionPlanner(signature, self.target, appends=True)
        return self._planners[signature]

    def _launch(self, request: Request) -> Launch:
        key = _append_config(request, self.signature), *_append_dtypes(request)
        if key not in self._launches:
            self._launches[key] = load_program(append_program(request, self.signature, self.target), self.target).launch
        return self._launches[key]

    def warm(self, request: Request) -> None:
        plain = _after_append(request)
        side_by_side(lambda job: job(), [lambda: self._attention(plain).warm(plain), lambda: self._launch(request)])

    def plan(self, request: Request) -> Kernel:
        # Attention compiles first, so that nothing is written if it cannot.
        plain = _after_append(request)
        attend, launch = self._attention(plain).plan(plain), self._launch(request)
        assert request.v_new is not None
        batch, sizes = request.batch, sizes_of(request)
        cos, sin, new_tokens = request.rotary_cos, request.rotary_sin, request.v_new.shape[-3]
        varlen = request.cu_seqlens_k_new is not None or request.cu_seqlens_q is not None
        tokens = max(new_tokens, sizes.q_tokens if cos is not None else 0, 1)
        programs = min(tokens, max(1, (8 if varlen else 32) * self.target.num_sms // max(batch, 1)))
        tables = (0, 0, 0) if cos is None or sin is None else (cos.stride(0), sin.stride(0), cos.shape[0])
        new_sizes = AppendSizes(row_strides(request.k_new), row_strides(request.v_new), *tables, new_tokens, programs)
        # The turned queries and the new lengths follow the request's fields. Attention's four results are null.
        new = *map(Request._fields.index, _APPEND_FIELDS), len(request), len(request) + 1
        operands = *input_positions(request.op), None, None, None, None, *new
        write = kernel_of(self.target, operands, (), [(launch, batch * programs, (sizes, new_sizes))])

        def append(request: Request) -> tuple[Any, ...]:
            plain = _after_append(request)
            write((*request, plain.q, plain.seqused_k))
            return attend(plain)

        return append
