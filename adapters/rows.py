"""Each query token as a row of its own, for kernels that attend one token at a time or mishandle an empty row."""

from typing import NamedTuple

import torch
from torch import Tensor

from attn_hal.adapters import operands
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
        """For calls with no window. It reads no value on the host."""
        offsets, lengths = self.offsets(request).long(), self.lengths(request).long()
        tokens = torch.arange(request.query.shape[:-2].numel(), device=offsets.device)
        sequence = torch.searchsorted(offsets[1:], tokens, right=True).clamp_(max=request.batch - 1)
        later = offsets[sequence + 1] - 1 - tokens
        keys = lengths[sequence] - later if request.window[1] == 0 else lengths[sequence]
        return Rows(sequence, keys.clamp_(min=0).masked_fill_((later < 0) | (tokens < offsets[0]), 0))


def without_empty_rows(out: Tensor, rows: Rows) -> Tensor:
    """Zeros in place of whatever a kernel left where a (T, H, D) output's row sees no key."""
    return out.masked_fill_((rows.keys == 0)[:, None, None], 0)
