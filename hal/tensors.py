"""Facts about how a tensor lies in memory."""

from operator import mul

import torch
from torch import Tensor

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)


def has_unit_rows(tensor: Tensor) -> bool:
    return tensor.dim() == 0 or tensor.stride(-1) == 1 or tensor.shape[-1] == 1 or tensor.numel() == 0


def is_aligned(tensor: Tensor) -> bool:
    """Whether every innermost row starts on 16 bytes. Dimensions of size 1 may carry any stride."""
    steps = (stride for size, stride in zip(tensor.shape[:-1], tensor.stride(), strict=False) if size > 1)
    return tensor.data_ptr() % 16 == 0 and all(stride * tensor.itemsize % 16 == 0 for stride in steps)


def span(tensor: Tensor) -> int:
    """Elements from its first to its last, gaps included."""
    if tensor.is_contiguous():
        return tensor.numel()
    strides = tensor.stride()
    return int(sum(map(mul, tensor.shape, strides)) - sum(strides) + 1)


def extent(tensor: Tensor) -> int:
    """Elements from its first to the end of its storage."""
    return tensor.untyped_storage().nbytes() // tensor.itemsize - int(tensor.storage_offset())


def table_row_capacity(table: Tensor) -> int:
    """How many entries a page table's row may hold.

    Engines capture a narrow view of a wide table in a graph and replay it with long sequences, so on an accelerator a
    row runs to the next one (a single row, to the end of the storage). For the last row, see `last_row_capacity`.
    """
    rows, width = table.shape
    if table.is_cpu or width == 0:  # A tensor with no elements has no address.
        return width
    return extent(table) if rows == 1 else max(width, table.stride(0))


def last_row_capacity(table: Tensor) -> int:
    """`table_row_capacity` for the last row, which the end of the storage may cut."""
    return min(table_row_capacity(table), extent(table) - (table.shape[0] - 1) * table.stride(0))


def table_entries(table: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """`table[rows, columns]`, where columns may pass the end of a narrow view."""
    entries = extent(table)
    return table.as_strided((entries,), (1,))[(rows * table.stride(0) + columns).clamp_(max=entries - 1)]
