"""Spells a merge as the struct that the kernels take."""

import math
import struct
from typing import Any

import torch

from attn_hal.fallbacks.native import abi
from attn_hal.fallbacks.native.attention import byte_strides
from attn_hal.fallbacks.native.library import Library
from attn_hal.hal.ops import MERGE_TENSORS, MergeRequest
from attn_hal.hal.provider import Kernel, Planner
from attn_hal.hal.tensors import has_unit_rows

_encode_addresses = struct.Struct(f"q{len(abi.MERGE_ADDRESSED)}P").pack


class MergePlanner(Planner):
    def __init__(self, library: Library) -> None:
        self._library = library

    def plan(self, request: MergeRequest) -> Kernel:
        if not all(map(has_unit_rows, (request.v_a, request.v_b, request.v_merged))):
            return self._merge_compacted
        tokens, heads, dim = request.v_a.shape
        call = abi.MergeCall(
            pool=self._library.pool,
            isa=abi.ISAS.index(self._library.isa),
            v_format=abi.FORMATS[request.v_a.dtype],
            s_a_format=abi.FORMATS[request.s_a.dtype],
            s_b_format=abi.FORMATS[request.s_b.dtype],
            s_merged_format=abi.FORMATS[request.s_merged.dtype],
            tokens=tokens,
            heads=heads,
            dim=dim,
            lse_unit=math.log2(math.e) if request.base2 else 1,
            **{f"{name}_strides": (0, *byte_strides(getattr(request, name))[:2]) for name in abi.MERGE_ADDRESSED},
        )
        geometry, merge_states = bytes(call)[abi.MergeCall.pool.offset :], self._library.merge_states

        def kernel(request: Any) -> tuple[Any, ...]:
            addresses = [tensor.data_ptr() for tensor in request[:MERGE_TENSORS]]
            merge_states(_encode_addresses(torch.get_num_threads(), *addresses) + geometry)
            return request.v_merged, request.s_merged

        return kernel

    def _merge_compacted(self, request: MergeRequest) -> tuple[Any, ...]:
        v_a, v_b = request.v_a.contiguous(), request.v_b.contiguous()
        compact = request._replace(v_a=v_a, v_b=v_b, v_merged=v_a.new_empty(v_a.shape))
        self.plan(compact)(compact)
        return request.v_merged.copy_(compact.v_merged), request.s_merged
