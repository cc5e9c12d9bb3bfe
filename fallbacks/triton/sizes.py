"""A request's tensors as the kernels' pointers and sizes."""

from torch import Tensor

from attn_hal.fallbacks.triton.common.arguments import UNBOUNDED, Pointers, Schedule, Sizes
from attn_hal.hal.request import FLASH_MLA_OPS, SPARSE_OPS, Op, Request, last_row_capacity, table_row_capacity

_INPUT_POINTERS = Pointers._fields[: Pointers._fields.index("out")]
NO_SCHEDULE = Schedule(*[0] * len(Schedule._fields))


def input_positions(op: Op) -> list[int]:
    """Where a request has its tensors, in the order of `Pointers`, up to the outputs."""
    fields = {"table": "page_table"}
    if op in FLASH_MLA_OPS:
        fields |= {"qv": "q", "v": "k", "v_descale": "k_descale"}
    if op in SPARSE_OPS:
        fields |= {"table": "indices", "seqused_k": "topk_length"}
    return [Request._fields.index(fields.get(name, name)) for name in _INPUT_POINTERS]


def row_strides(tensor: Tensor | None, batched: bool = False) -> tuple[int, int, int]:
    """(outer, token, head) strides. With three dimensions the first is the token's, or if `batched` the outer one."""
    if tensor is None:
        return 0, 0, 0
    # A dimension of size 1 may carry a stride that breaks the promised alignment.
    steps = [stride if size > 1 else 0 for size, stride in zip(tensor.shape[:-1], tensor.stride(), strict=False)]
    if len(steps) == 2:
        steps.insert(1 if batched else 0, 0)
    return steps[0], steps[1], steps[2]


def _descale_strides(descale: Tensor | None) -> tuple[int, int]:
    if descale is None or descale.numel() == 1:
        return 0, 0
    return descale.stride(0), descale.stride(1)


def _key_sizes(request: Request) -> dict[str, int]:
    cache, table = request.cache, request.page_table
    if request.op in SPARSE_OPS:
        assert request.indices is not None
        topk, (batch, token, _) = request.indices.shape[-1], request.indices.stride()
        sizes = {"table_batch": batch, "table_token": token * (request.indices.shape[1] > 1)}
        whole = capacity = last = topk
        rows = request.batch
    elif table is not None:
        rows, page_size, row = table.shape[0], cache.shape[1], table_row_capacity(table)
        sizes = {"table_batch": table.stride(0), "table_token": 0}
        whole, capacity = table.shape[1] * page_size, row * page_size
        last = last_row_capacity(table) * page_size
    else:
        sizes = {"table_batch": 0, "table_token": 0}
        rows = cache.shape[0]
        whole = capacity = last = cache.shape[-3]
    if cache.numel() == 0 or rows == 0 or capacity == 0:
        whole = capacity = last = 0
    lengths = {
        "k_tokens": whole if request.uniform_seqlen_k is None else request.uniform_seqlen_k,
        "k_capacity": capacity,
        "last_k_capacity": last,
    }
    limit = UNBOUNDED if table is not None else 2**31 - 1
    return sizes | {name: min(n, limit) for name, n in lengths.items()} | {"cache_rows": rows, "pages": cache.shape[0]}


def sizes_of(request: Request) -> Sizes:
    """All but the schedule."""
    query, mla, by_token = request.query, request.op in FLASH_MLA_OPS, request.op is Op.SPARSE_PREFILL
    heads, q_tokens = query.shape[-2], 1 if by_token else query.shape[-3]
    operands = (request.q, request.q, request.k, request.k) if mla else (request.q, request.qv, request.k, request.v)
    strides = [stride for tensor in operands for stride in row_strides(tensor, by_token)]
    descales = request.q_descale, request.k_descale, request.k_descale if mla else request.v_descale
    left, right = request.window
    return Sizes(
        **dict(zip(Sizes._fields, strides, strict=False)),
        **_key_sizes(request),
        lse_batch=heads * q_tokens * (request.cu_seqlens_q is None),
        lse_token=1,
        lse_head=q_tokens,
        descale_strides=tuple(stride for descale in descales for stride in _descale_strides(descale)),
        sequences=request.batch * (q_tokens if request.op in SPARSE_OPS else 1),
        q_tokens=q_tokens,
        window_left=UNBOUNDED if left < 0 else left,
        window_right=UNBOUNDED - 1 if right < 0 else right,
        chunk=int(request.attention_chunk),
        scale=request.scale,
        softcap=float(request.softcap),
        schedule=NO_SCHEDULE,
    )
