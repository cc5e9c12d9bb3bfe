"""sgl-kernel's CPU ops, behind SGLang's Intel AMX backend. They index a flat cache through a table of slots."""

import math
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor

from attn_hal.adapters import operands
from attn_hal.adapters.base import Route, dtype_refusals
from attn_hal.adapters.packages import Unusable
from attn_hal.adapters.routes.flash_attention import varlen_keys
from attn_hal.adapters.rows import Sequences, without_empty_rows
from attn_hal.detect import DeviceInfo
from attn_hal.hal.ops import FLASH_ATTN_OPS, Feature, Op, Request, Signature
from attn_hal.hal.provider import Kernel

_SPLITS = 8
# Above this it picks tiles whose causal mask lets later keys through in some releases.
_LONGEST_EXTEND = 4096


class _AmxOp(Route):
    families = ("amx",)
    # No softcap, which extend ignores.
    features = frozenset({Feature.VARLEN_Q, Feature.VARLEN_KV, Feature.PAGED, Feature.SEQUSED_K, Feature.CAUSAL})
    modules = ("sgl_kernel",)
    distributions = ("sglang-kernel-cpu", "sgl-kernel-cpu", "sglang-kernel", "sgl-kernel")
    op_name: ClassVar[str]
    old_arity: ClassVar[int]  # beside SGLang 0.5.4
    # Later releases end in ever more of these: no cross attention, window, sinks or tree.
    tail: ClassVar[tuple[Any, ...]]

    def __init__(self, device: DeviceInfo) -> None:
        super().__init__(device)
        if not hasattr(torch.ops.sgl_kernel, self.op_name):
            raise Unusable(f"this build has no {self.op_name}")
        self._op = getattr(torch.ops.sgl_kernel, self.op_name)
        # Beside SGLang 0.5.4, 0.5.14, 0.5.19 and 1.0.1. In the last, two FP8 scales follow the cache.
        forms = (((), ()), ((), self.tail[:4]), ((), self.tail), ((1.0, 1.0), self.tail))
        by_arity = {self.old_arity + len(scales) + len(tail): (scales, tail) for scales, tail in forms}
        arity = len(self._op.default._schema.arguments)
        if arity not in by_arity:
            raise Unusable(f"{self.op_name} has another API: {arity} arguments, not one of {list(by_arity)}")
        self._scales, self._tail = by_arity[arity]

    def call(self, up_to_cache: tuple[Any, ...], *rest: Any) -> None:
        self._op(*up_to_cache, *self._scales, *rest, *self._tail)

    def refusals(self, signature: Signature) -> Iterator[str]:
        yield from dtype_refusals(signature)
        if signature.dim % 32 or signature.dim_v % 32:
            yield f"head sizes {signature.dim}/{signature.dim_v} are not multiples of 32"
        if not signature.contiguous_kv and not varlen_keys(signature):
            yield "needs contiguous caches"
        if signature.wide_offsets:
            yield "has 32-bit offsets"


class AmxDecode(_AmxOp):
    label = "AMX decode"
    ops = FLASH_ATTN_OPS | {Op.MLA}
    features = _AmxOp.features | {Feature.LSE}
    op_name, old_arity, tail = "decode_attention_cpu", 13, (False, 0, None, None)

    def refusals(self, signature: Signature) -> Iterator[str]:
        yield from super().refusals(signature)
        if not signature.single_query:
            yield "takes one query token for each sequence"
        if varlen_keys(signature):
            yield "writes to its keys, and so takes them only in a cache"
        if signature.op is Op.MLA and (signature.kv_heads, signature.dim - signature.dim_v) != (1, 64):
            yield "takes a latent cache only with one KV head and 64 rotary columns"

    def launcher(self, request: Request) -> Kernel:
        sequences, slots_of = Sequences(request), _slots(request)
        heads, dim_v, empty_lse = request.query.shape[-2], request.dim_v, request.empty_lse

        def launch(each: Any) -> tuple[Tensor, Tensor | None]:
            rows, q, k = sequences.rows(each), each.q.flatten(0, -3), each.k.flatten(0, 1)
            v = k[..., :dim_v] if each.v is None else each.v.flatten(0, 1)
            out, lse = q.new_zeros((len(q), heads, dim_v)), q.new_full((heads, len(q)), empty_lse, dtype=torch.float32)
            live = rows.keys.nonzero().flatten()
            if len(live):
                slots, sequence, keys = slots_of(each, int(rows.keys.max())), rows.sequence[live], rows.keys[live]
                # It begins by storing a new token, so it is handed the one that is already there.
                last, result = slots[sequence, keys - 1], q.new_empty((len(live), heads, dim_v))
                # Older releases don't write the LSE of a split that has no keys.
                partial = lse.new_zeros((len(live), heads, _SPLITS, dim_v + 1))
                partial[..., -1] = -math.inf
                self.call(
                    (q[live].contiguous(), k, v), result, k[last], v[last], last, partial, slots, sequence, keys,
                    each.scale, 0.0,
                )  # fmt: skip
                out[live], lse[:, live] = result, partial[..., -1].logsumexp(-1).T
            return out, lse

        return operands.with_varlen_queries(launch, request)


class AmxExtend(_AmxOp):
    label = "AMX extend"
    ops = FLASH_ATTN_OPS
    op_name, old_arity, tail = "extend_attention_cpu", 14, (False, 0, None, None, None, True)

    def refusals(self, signature: Signature) -> Iterator[str]:
        yield from super().refusals(signature)
        if Feature.CAUSAL not in signature.features:
            yield "is always causal"

    def launcher(self, request: Request) -> Kernel:
        sequences, slots_of = Sequences(request), _slots(request)

        def launch(each: Any) -> tuple[Tensor, None]:
            rows, q = sequences.rows(each), each.q.flatten(0, -3).clone(memory_format=torch.contiguous_format)
            k, v, out = each.k.flatten(0, -3), each.v.flatten(0, -3), q.new_empty((*q.shape[:2], each.dim_v))
            runs = list(_runs(sequences.offsets(each).tolist(), sequences.lengths(each).tolist()))
            if runs:
                slots = slots_of(each, int(rows.keys.max()))
                # It reads each query's own key from tensors laid out like q, and only the earlier ones from the cache.
                own = slots[rows.sequence, (rows.keys - 1).clamp_(min=0)].masked_fill_(rows.keys == 0, 0)
                sequence, keys, queries, starts = torch.tensor(runs, device="cpu").T.contiguous()
                self.call(
                    (q, k[own], v[own], out, k, v), slots, sequence, keys, queries, starts, int(queries.max()),
                    each.scale, 0.0,
                )  # fmt: skip
            return without_empty_rows(out, rows), None

        return operands.with_varlen_queries(launch, request)


def _runs(offsets: list[int], lengths: list[int]) -> Iterator[tuple[int, int, int, int]]:
    """For each run of queries that see some key: its sequence, its last query's keys, its length and its start."""
    for sequence, (start, end, keys) in enumerate(zip(offsets, offsets[1:], lengths, strict=False)):
        for first in range(max(start, end - keys), end, _LONGEST_EXTEND):
            stop = min(first + _LONGEST_EXTEND, end)
            yield sequence, keys - (end - stop), stop - first, first


def _slots(request: Request) -> Any:
    """A function that gives the slots of each sequence's first keys, as an int64 table."""
    table_of = None if operands.has_varlen_keys(request) else operands.pages(request)

    def slots(each: Any, count: int) -> Tensor:
        steps = torch.arange(count, device="cpu")
        if table_of is None:
            return each.cu_seqlens_k[:-1, None] + steps
        page_size = each.k.shape[1]
        return (table_of(each)[:, steps // page_size].long() * page_size + steps % page_size).contiguous()

    return slots
