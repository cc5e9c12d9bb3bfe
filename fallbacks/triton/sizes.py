"""A request's tensors as the kernels' pointers and sizes."""

import functools

from torch import Tensor

from attn_hal.fallbacks.triton.common.arguments import UNBOUNDED, ExtraSizes, Pointers, Schedule, Sizes
from attn_hal.hal.ops import FLASH_MLA_OPS, SPARSE_OPS, Op, Request
from attn_hal.hal.tensors import last_row_capacity, table_row_capacity

_INPUT_POINTERS = Pointers._fields[: Pointers._fields.index("out")]
_NO_SCHEDULE, _NO_EXTRA = Schedule(), ExtraSizes()


@functools.cache
def input_positions(op: Op) -> tuple[int, ...]:
    """Where a request has its tensors, in the order of `Pointers`, up to the outputs."""
    fields = {"table": "page_table"}
    if op in FLASH_MLA_OPS:
        fields |= {"qv": "q", "v": "k", "v_descale": "k_descale"}
    if op in SPARSE_OPS:
        fields |= {"table": "indices", "seqused_k": "topk_length"}
    return tuple(Request._fields.index(fields.get(name, name)) for name in _INPUT_POINTERS)


def row_strides(tensor: Tensor | None, batched: bool = False) -> tuple[int, int, int]:
    """(outer, token, head) strides. With three dimensions the first is the token's, or if `batched` the outer one."""
    if tensor is None:
        return 0, 0, 0
    # A dimension of size 1 may carry a stride that breaks the promised alignment.
    sizes, strides = tensor.shape, tensor.stride()
    first, second = strides[0] * (sizes[0] > 1), strides[1] * (sizes[1] > 1)
    if len(sizes) == 4:
        return first, second, strides[2] * (sizes[2] > 1)
    return (first, 0, second) if batched else (0, first, second)


def _descale_strides(descale: Tensor | None) -> tuple[int, ...]:
    return (0, 0) if descale is None or descale.numel() == 1 else descale.stride()


def _key_sizes(request: Request, sparse: bool, extra_topk: int) -> tuple[int, int, int, int, int, int, int]:
    """From `table_batch` to `pages`."""
    shape, table, table_batch, table_token = request.cache.shape, request.page_table, 0, 0
    if sparse:
        assert request.indices is not None
        table_batch, table_token, _ = request.indices.stride()
        table_token *= request.indices.shape[1] > 1
        whole = capacity = last = request.indices.shape[-1] + extra_topk
        rows = request.batch
    elif table is not None:
        (rows, width), page_size, table_batch = table.shape, shape[1], table.stride(0)
        whole, capacity = min(width * page_size, UNBOUNDED), min(table_row_capacity(table) * page_size, UNBOUNDED)
        last = min(last_row_capacity(table) * page_size, UNBOUNDED)
    else:
        rows = shape[0]
        whole = capacity = last = shape[-3]
    if 0 in shape or rows == 0 or capacity == 0:
        whole = capacity = last = 0
    tokens = whole if request.uniform_seqlen_k is None else request.uniform_seqlen_k
    return table_batch, table_token, tokens, capacity, last, rows, shape[0]


def most_visible_keys(sizes: Sizes, whatever_the_cache: bool = False) -> int:
    """The most keys that one query can see."""
    capacity = UNBOUNDED if whatever_the_cache else sizes.k_capacity
    if sizes.spans[0]:
        return int(capacity)
    return int(min(capacity, sizes.window_left + sizes.window_right + 1, sizes.chunk or UNBOUNDED))


def _span_sizes(request: Request, ranges: Tensor) -> tuple[int, ...]:
    return ranges.shape[1], *ranges.stride()[:2], UNBOUNDED if request.span_left < 0 else request.span_left


def _extra_sizes(cache: Tensor, indices: Tensor) -> ExtraSizes:
    (pages, page_size), (_, queries, topk) = cache.shape[:2], indices.shape
    return ExtraSizes(cache.stride(0), indices.stride(0), indices.stride(1) * (queries > 1), page_size, pages, topk)


def sizes_of(request: Request) -> Sizes:
    """All but the schedule."""
    shape, mla, sparse = request.query.shape, request.op in FLASH_MLA_OPS, request.op in SPARSE_OPS
    by_token = request.op is Op.SPARSE_PREFILL
    q_tokens, (left, right) = 1 if by_token else shape[-3], request.window
    q, k = row_strides(request.q, by_token), row_strides(request.k, by_token)
    qv, v = (q, k) if mla else (row_strides(request.qv), row_strides(request.v))
    k_descale, slopes = _descale_strides(request.k_descale), request.alibi_slopes
    extra = _NO_EXTRA if request.extra_indices is None else _extra_sizes(request.parts[1].cache, request.extra_indices)
    return Sizes(
        *q,
        *qv,
        *k,
        *v,
        *_key_sizes(request, sparse, extra.topk),
        lse_batch=shape[-2] * q_tokens * (request.cu_seqlens_q is None),
        lse_token=1,
        lse_head=q_tokens,
        descale_strides=(
            _descale_strides(request.q_descale)
            + k_descale
            + (k_descale if mla else _descale_strides(request.v_descale))
        ),
        sequences=request.batch * (q_tokens if sparse else 1),
        q_tokens=q_tokens,
        window_left=UNBOUNDED if left < 0 else left,
        window_right=UNBOUNDED - 1 if right < 0 else right,
        chunk=int(request.attention_chunk),
        scale=request.scale,
        softcap=float(request.softcap),
        alibi_batch=0 if slopes is None or slopes.dim() == 1 else slopes.stride(0),
        spans=(0, 0, 0, 0) if request.mm_prefix_range is None else _span_sizes(request, request.mm_prefix_range),
        extra=extra,
        schedule=_NO_SCHEDULE,
    )
