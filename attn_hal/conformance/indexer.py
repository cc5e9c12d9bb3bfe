"""Builds calls of the indexer's logits and of `topk`, with NaN in every key or score that no row covers."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from attn_hal.conformance import tokens
from attn_hal.conformance.call import Call, Layout, Source


@dataclass(frozen=True)
class Logits:
    """Packed keys with a row for each of `ranges`, or with `page_size` a sequence for each of `lengths`."""

    ranges: tuple[tuple[int, int], ...] = ((3, 150), (3, 151), (70, 70), (160, 161), (90, 20), (160, 999), (0, 1))
    keys: int = 300
    page_size: int | None = None
    lengths: tuple[int, ...] = (200, 0, 1, 64)  # of a sequence's last token
    queries: int = 1
    last_lengths_only: bool = False  # the older form of `context_lens`
    heads: int = 64
    dim: int = 128
    later_spelling: bool = False
    relative: bool = False  # Always so in the later spelling.
    clean: bool = False
    fp4: bool = False
    logits_dtype: torch.dtype = torch.float32
    layout: Layout = "contiguous"
    seed: int = 0

    def build(self, device: torch.device | str = "cpu") -> Call:
        source = Source(self.seed, device, self.layout)
        layout = tokens.MXFP4 if self.fp4 else tokens.fp8_index(self.dim)
        rows = (len(self.ranges),) if self.page_size is None else (len(self.lengths), self.queries)
        q, q_scales = self._apart(source, tokens.draw(source, layout, *rows, self.heads))
        arguments: dict[str, Any] = {
            "q": (q, q_scales if self.fp4 else None) if self.later_spelling else q,
            "weights": source.place(source.normal(math.prod(rows), self.heads) * 0.05, torch.float32),
            **({"logits_dtype": self.logits_dtype} if self.later_spelling else {"clean_logits": self.clean}),
            **(self._packed(source, layout) if self.page_size is None else self._paged(source, layout, self.page_size)),
        }
        paging = "" if self.page_size is None else "paged_"
        return Call(f"fp8_{'fp4_' * self.later_spelling}{paging}mqa_logits", arguments)

    def _apart(self, source: Source, rows: Tensor) -> tuple[Tensor, Tensor]:
        scales = rows[..., -4:].contiguous().view(torch.int32 if self.fp4 else torch.float32)[..., 0]
        codes = source.place(rows[..., :-4].clone(), torch.uint8)
        return codes if self.fp4 else codes.view(torch.float8_e4m3fn), scales.to(source.device)

    def _packed(self, source: Source, layout: tokens.Layout) -> dict[str, Any]:
        keys, unused = tokens.draw(source, layout, self.keys), torch.ones(self.keys, dtype=torch.bool)
        for start, end in self.ranges:
            unused[start:end] = False
        keys[unused] = 255
        longest = max([1, *(min(end, self.keys) - start for start, end in self.ranges)])
        return {
            "kv": self._apart(source, keys),
            "cu_seq_len_k_start": source.ints([start for start, _ in self.ranges]),
            "cu_seq_len_k_end": source.ints([end for _, end in self.ranges]),
            "max_seqlen_k": longest if self.relative or self.later_spelling else 0,
        }

    def _paged(self, source: Source, layout: tokens.Layout, page_size: int) -> dict[str, Any]:
        counts = [-(-length // page_size) for length in self.lengths]
        table, pages = source.garbage_pages(len(counts), max(counts, default=0) + 1), source.shuffled(sum(counts)) + 1
        keys = tokens.draw(source, layout, len(pages) + 1, page_size, 1)
        keys[0] = 255
        for row, (length, own) in enumerate(zip(self.lengths, pages.split(counts), strict=True)):
            table[row, : len(own)] = own
            keys[own[-1:], (length - 1) % page_size + 1 :] = 255
        lengths = torch.tensor(self.lengths, dtype=torch.int32)
        by_token = (lengths[:, None] + torch.arange(1 - self.queries, 1)).clamp(min=0)
        return {
            "kv_cache": tokens.split_pages(keys, layout, source),
            "context_lens": source.ints(lengths if self.last_lengths_only else by_token),
            "block_table": source.place(table, torch.int32),
            "schedule_meta": None,
            "max_context_len": max(self.lengths, default=0) + 3,
        }


@dataclass(frozen=True)
class Topk:
    """A row for each of `lengths`."""

    lengths: tuple[int, ...] = (700, 0, 64, 65, 3)
    k: int = 64
    # ties: a few values, with both zeros. close: all share their top 16 bits. extreme: infinities, subnormals, NaN.
    scores: Literal["normal", "ties", "close", "extreme"] = "normal"
    row_starts: bool = False
    page_size: int | None = None
    row_to_batch: bool = False
    offsets: bool = False
    out: bool = False
    positions: bool = False
    dtype: torch.dtype = torch.float32
    layout: Layout = "contiguous"
    seed: int = 0

    def build(self, device: torch.device | str = "cpu") -> Call:
        source, rows, longest = Source(self.seed, device, self.layout), len(self.lengths), max(self.lengths, default=0)
        starts, lengths = source.integers(0, 10, rows) * self.row_starts, torch.tensor(self.lengths, dtype=torch.int32)
        scores, positions = self._scores(source, rows, longest + 10), torch.arange(longest + 10) - starts[:, None]
        scores[(positions < 0) | (positions >= lengths[:, None])] = math.nan
        arguments: dict[str, Any] = {
            "scores": source.place(scores, self.dtype),
            "lengths": source.ints(lengths),
            "k": self.k,
            "row_starts": source.ints(starts) if self.row_starts else None,
            "offsets": source.ints(source.integers(0, 10**6, rows)) if self.offsets else None,
            "out": source.place(torch.full((rows, self.k), -7), torch.int32) if self.out else None,
        }
        if self.positions:
            arguments["positions"] = source.place(torch.full((rows, self.k), -7), torch.int32)
        if self.page_size is not None:
            table = source.integers(0, 10**5, 2 if self.row_to_batch else rows, -(-longest // self.page_size))
            if self.row_to_batch:
                arguments["row_to_batch"] = source.ints(source.integers(0, 2, rows))
            else:
                table[torch.arange(table.shape[1]) * self.page_size >= lengths[:, None]] = -1
            arguments |= {"page_table": source.place(table, torch.int32), "page_size": self.page_size}
        return Call("topk", arguments)

    def _scores(self, source: Source, *shape: int) -> Tensor:
        if self.scores == "normal":
            return source.normal(*shape)
        if self.scores == "close":
            signs = torch.arange(shape[0])[:, None] % 2 * -2 + 1
            return (source.integers(0, 2**11, *shape) + 0x3F800000).int().view(torch.float32) * signs
        ties = [-1.0, 0.0, -0.0, 0.0, -0.0, 0.0, -0.0, 2.5]
        values = torch.tensor(ties if self.scores == "ties" else [-math.inf] * 4 + [-1e-44, 0, 1e-44, math.inf])
        scores = values[source.integers(0, len(values), *shape)]
        if self.scores == "extreme":
            scores[:, 8:10] = torch.tensor([-1, 0x7FC00000], dtype=torch.int32).view(torch.float32)
        return scores
