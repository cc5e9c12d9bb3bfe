"""Each query token as a row of its own, for kernels that attend one token at a time or mishandle an empty row."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from attn_hal.adapters import operands, repack
from attn_hal.hal.ops import Request


class Rows(NamedTuple):
    """One int64 for each query token, in varlen order."""

    sequence: Tensor
    keys: Tensor  # how many of the sequence's first keys it sees; 0 for a token after the last sequence


class Sequences:
    """The query offsets and key lengths of one geometry's requests."""

    def __init__(self, request: Request) -> None:
        self.offsets, self.lengths = operands.query_offsets(request), operands.key_lengths(request)

    def rows(self, request: Request) -> Rows:
        """A window's left edge is the kernel's to apply. It reads no value on the host."""
        offsets, lengths = self.offsets(request).long(), self.lengths(request).long()
        tokens = torch.arange(request.query.shape[:-2].numel(), device=offsets.device)
        sequence = torch.searchsorted(offsets[1:], tokens, right=True).clamp_(max=request.batch - 1)
        later = offsets[sequence + 1] - 1 - tokens
        keys = lengths[sequence] - later if request.window[1] == 0 else lengths[sequence]
        return Rows(sequence, keys.clamp_(min=0).masked_fill_((later < 0) | (tokens < offsets[0]), 0))


def without_empty_rows(out: Tensor, rows: Rows) -> Tensor:
    """Zeros in place of whatever a kernel left where a (T, H, D) output's row sees no key."""
    return out.masked_fill_((rows.keys == 0)[:, None, None], 0)


def empty_row_clearer(request: Request) -> Callable[[Request, Tensor], Tensor]:
    """As `without_empty_rows`, for a contiguous 16-bit output, in one launch where there is Triton."""
    sequences = Sequences(request)
    if not repack.has_triton(request.query.device):
        return lambda each, out: without_empty_rows(out, sequences.rows(each))
    from attn_hal.adapters.rows_kernel import clearer

    clear = clearer(request)
    return lambda each, out: clear((out, sequences.offsets(each), sequences.lengths(each)))[0]


def has_few_queries(request: Request, most: int) -> bool:
    """By the shapes, or by the caller's word. `spreader` is right even if that is not."""
    hint = request.max_seqlen_q if request.cu_seqlens_q is not None else None
    return operands.longest_query(request) <= most or (hint is not None and hint <= most)


def spreader(request: Request, least_keys: int = 0) -> Callable[[Request], tuple[Tensor, ...]]:
    """Makes each query token a sequence: gives its count of keys, and a table row of their pages followed by zeros.

    A kernel for decode takes token i for sequence i's, which `cu_seqlens_q` doesn't promise. A row that sees no key
    gets `least_keys` keys of page 0.
    """
    sequences, table_of, page_size = Sequences(request), operands.whole_rows(request), request.cache.shape[1]
    if repack.has_triton(request.query.device):
        from attn_hal.adapters import rows_kernel

        spread = rows_kernel.spreader(request, table_of(request), least_keys)
        return lambda each: spread((sequences.offsets(each), sequences.lengths(each), table_of(each)))

    def by_torch(each: Request) -> tuple[Tensor, Tensor]:
        rows, table = sequences.rows(each), table_of(each)
        unused = torch.arange(table.shape[1], device=table.device) * page_size >= rows.keys[:, None]
        return rows.keys.clamp(min=least_keys).int(), table[rows.sequence].masked_fill_(unused, 0)

    return by_torch


def one_query_each(request: Request) -> operands.Getter:
    """The query offsets that go with `spreader`."""
    tokens, device = request.query.shape[:-2].numel(), request.query.device
    return operands.Constant(lambda: torch.arange(tokens + 1, dtype=torch.int32, device=device), device)
