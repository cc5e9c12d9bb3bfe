"""Where a batch's queries and keys lie, in the tensors that the attention calls take. Nothing here syncs the device."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Layout:
    page_table: Tensor
    lengths: Tensor  # of the keys, with the batch's own tokens
    query_offsets: Tensor | None  # None where every sequence has `max_queries` of them
    max_queries: int | None
    max_length: int | None = None


@dataclass(frozen=True)
class Sequences:
    """A batch as SGLang describes it."""

    rows: Tensor  # of `req_to_token`
    lengths: Tensor
    host_lengths: Tensor | None  # SGLang's copy on the CPU, where it keeps one
    uncounted: int = 0  # speculative tokens that are in the cache but not yet in `lengths`
    query_lengths: Tensor | None = None
    max_queries: int | None = 1

    @property
    def max_length(self) -> int | None:
        if self.host_lengths is None or self.host_lengths.numel() == 0:
            return None
        return int(self.host_lengths.max()) + self.uncounted


def offsets_of(lengths: Tensor) -> Tensor:
    return torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))


class LayoutBuilder:
    """Turns SGLang's table of token slots into a table of pages: afresh, or in buffers that a graph has captured."""

    def __init__(self, req_to_token: Tensor, page_size: int) -> None:
        self._page_starts = req_to_token[:, ::page_size]
        self._page_size = page_size
        self._buffers: tuple[Tensor, Tensor, Tensor] | None = None

    def fresh(self, sequences: Sequences) -> Layout:
        longest = sequences.max_length
        pages = None if longest is None else max(1, -(-longest // self._page_size))
        table = self._page_starts[:, :pages][sequences.rows] // self._page_size
        lengths = (sequences.lengths + sequences.uncounted).to(torch.int32)
        offsets = None if sequences.query_lengths is None else offsets_of(sequences.query_lengths)
        return Layout(table.to(torch.int32), lengths, offsets, sequences.max_queries, longest)

    def reserve(self, max_batch: int) -> None:
        shapes = (max_batch, self._page_starts.shape[1]), (max_batch,), (max_batch + 1,)
        table, lengths, offsets = (self._page_starts.new_zeros(shape, dtype=torch.int32) for shape in shapes)
        self._buffers = table, lengths, offsets

    def in_graph_buffers(self, sequences: Sequences) -> Layout:
        """The same addresses for every batch of one size. The table keeps its full width, for replays to grow into."""
        if self._buffers is None:
            raise RuntimeError("init_cuda_graph_state must be called before a graph is captured or replayed")
        source = self.fresh(sequences)
        batch, pages = source.page_table.shape
        table, lengths, offsets = self._buffers
        if batch > len(lengths):
            raise ValueError(
                f"the batch has {batch} sequences, expected at most the {len(lengths)} reserved for graphs"
            )
        table[:batch, :pages] = source.page_table
        lengths[:batch] = source.lengths
        if source.query_offsets is None:
            return Layout(table[:batch], lengths[:batch], None, source.max_queries)
        offsets[: batch + 1] = source.query_offsets
        return Layout(table[:batch], lengths[:batch], offsets[: batch + 1], source.max_queries)
