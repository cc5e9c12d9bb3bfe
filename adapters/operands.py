"""Puts a request's tensors in the form that vendor kernels want, with no copy of a cache or a table and no sync.

Most functions decide once for a geometry, and return what is then called with each request.
"""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from attn_hal.adapters import repack
from attn_hal.hal.devices import is_capturing
from attn_hal.hal.ops import Request
from attn_hal.hal.provider import Kernel
from attn_hal.hal.tensors import last_row_capacity, table_row_capacity

T = TypeVar("T")
Getter = Callable[[Any], Any]

# Longer than any sequence, and small enough for the kernels' int32 sums.
ENDLESS = 2**29
_TILED = ("q", "k", "v", "qv")
_INDICES = ("page_table", "seqused_k", "cu_seqlens_q", "cu_seqlens_k", "cache_batch_idx", "cache_leftpad", "indices")
_in_graphs: dict[int, Any] = {}


class Constant(Generic[T]):
    """Device data that depends on the geometry alone, made once and then handed to every call.

    Each stream makes its own, since another may not have filled it yet. What is made during a graph capture is filled
    only on replay, so it is not kept; what a graph borrows is kept for good.
    """

    def __init__(self, make: Callable[[], T], device: torch.device) -> None:
        self._make, self._device = make, device
        self._cuda_index = device.index if device.type == "cuda" else None
        self._is_cpu = device.type == "cpu"
        self._by_stream: dict[int, T] = {}

    def __call__(self, request: Request | None = None) -> T:
        stream = 0
        if self._cuda_index is not None:
            if is_capturing(self._device):
                return self._for_graph()
            stream = torch._C._cuda_getCurrentRawStream(self._cuda_index)
        elif not self._is_cpu:
            return self._make()
        if stream not in self._by_stream:
            self._by_stream[stream] = self._make()
        return self._by_stream[stream]

    def _for_graph(self) -> T:
        for made in self._by_stream.values():
            _in_graphs[id(made)] = made
            return made
        return self._make()


def filled(request: Request, value: int) -> Constant[Tensor]:
    """An int32 for each sequence."""
    batch, device = request.batch, request.query.device
    return Constant(lambda: torch.full((batch,), value, dtype=torch.int32, device=device), device)


def query_offsets(request: Request) -> Getter:
    if request.cu_seqlens_q is not None:
        return attrgetter("cu_seqlens_q")
    (batch, step), device = request.query.shape[:2], request.query.device
    return Constant(lambda: torch.arange(0, (batch + 1) * step, step, dtype=torch.int32, device=device), device)


def longest_query(request: Request) -> int:
    """A bound on one sequence's query tokens: the caller's, unless it is missing or too small for the shapes."""
    if request.cu_seqlens_q is None:
        return request.query.shape[1]
    tokens, hint = request.query.shape[0], int(request.max_seqlen_q or 0)
    return min(hint, tokens) if hint * request.batch >= tokens else tokens


def needs_lse(request: Request) -> bool:
    return request.return_lse or request.sinks is not None


def has_varlen_keys(request: Request) -> bool:
    return request.cache.dim() == 3


def key_lengths(request: Request) -> Getter:
    """Each sequence's keys, with any left padding, however the call gave them."""
    if request.seqused_k is not None:
        return attrgetter("seqused_k")
    if request.cu_seqlens_k is not None:
        return lambda each: torch.diff(each.cu_seqlens_k)
    if request.uniform_seqlen_k is not None:
        return filled(request, request.uniform_seqlen_k)
    pages = 1 if request.page_table is None else request.page_table.shape[1]
    return filled(request, pages * request.cache.shape[1])


def pages(request: Request) -> Getter:
    """The page table. A dense cache is a pool with one page for each sequence."""
    if request.page_table is not None:
        return attrgetter("page_table")
    if request.cache_batch_idx is not None:
        return lambda each: each.cache_batch_idx.unsqueeze(1)
    batch, device = request.batch, request.query.device
    return Constant(lambda: torch.arange(batch, dtype=torch.int32, device=device).unsqueeze(1), device)


def whole_rows(request: Request) -> Getter:
    """As `pages`, for kernels that size their work by the table's width: a captured view is widened to its rows."""
    table = request.page_table
    if table is None or (table.shape[0] > 1 and table_row_capacity(table) == table.shape[1]):
        return pages(request)
    rows, step, most = table.shape[0], table.stride(0), (2**31 - 1) // 2 // request.cache.shape[1]

    def widened(each: Request) -> Tensor:
        view = each.page_table
        assert view is not None
        return view.as_strided((rows, min(last_row_capacity(view), most)), (step, 1))

    return widened


def most_keys(request: Request) -> int:
    """A bound on one sequence's keys that holds for every replay of a graph."""
    if request.page_table is None:
        return request.cache.shape[-3]
    return min(table_row_capacity(request.page_table) * request.cache.shape[1], ENDLESS)


def offsets_of(lengths: Tensor) -> Tensor:
    return torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))


def with_varlen_queries(launch: Kernel, request: Request, fills_out: bool = False) -> Kernel:
    """For kernels that return (T, H, D), in the caller's `out` if `fills_out`, and an (H, T) LSE or None."""
    if request.cu_seqlens_q is not None:
        return launch
    out_shape = request.out_shape
    batch_lse = repack.lse_batcher(request) if needs_lse(request) else None

    def batched(each: Any) -> tuple[Tensor, Tensor | None]:
        out, lse = launch(each)
        return each.out if fills_out else out.view(*out_shape), None if batch_lse is None else batch_lse(lse)

    return batched


def _regular_strides(tensor: Tensor, tiled: bool) -> tuple[int, ...]:
    strides = list(tensor.stride())
    if tensor.shape[-1] == 1:
        strides[-1] = 1
    for axis in reversed(range(tensor.dim() - 1) if tiled else ()):
        if tensor.shape[axis] == 1 and not (
            0 < strides[axis] < 2**31 and strides[axis] * tensor.element_size() % 16 == 0
        ):
            strides[axis] = tensor.shape[axis + 1] * strides[axis + 1]
    return tuple(strides)


def with_regular_strides(kernel: Kernel, request: Request) -> Kernel:
    """A dimension of size 1 may carry any stride, but CUDA's tensor maps reject most, and that ends the process."""
    given = {name: tensor for name in (*_TILED, *_INDICES) if (tensor := getattr(request, name)) is not None}
    regular = {name: _regular_strides(tensor, name in _TILED) for name, tensor in given.items()}
    odd = {name: (given[name].shape, strides) for name, strides in regular.items() if strides != given[name].stride()}
    if not odd:
        return kernel
    return lambda each: kernel(each._replace(**{name: getattr(each, name).as_strided(*odd[name]) for name in odd}))
