"""Builds FlashAttention and dense MLA calls: NaN wherever no query looks, garbage in unused table entries."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Literal

import torch
from torch import Tensor

from attn_hal.conformance.call import Call, Layout, Source, poison
from attn_hal.flash_mla import get_mla_metadata

KVCACHE, VARLEN, MLA = "flash_attn_with_kvcache", "flash_attn_varlen_func", "flash_mla_with_kvcache"
MLA_FP8, MLA_QUANTIZATION = f"{MLA}_fp8", f"{MLA}_quantization"
_STALE = 200.0  # It fits every FP8 type.
_SPARE = 3  # unused rows after a sequence, and unused pages in a pool


@dataclass(frozen=True)
class Attention:
    """A description of one call, from which `build` makes the same tensors on any device."""

    function: str = KVCACHE
    q_lens: tuple[int, ...] = (1, 1, 1)
    k_lens: tuple[int, ...] = (37, 1, 150)  # without left padding or what is appended
    heads: int = 4
    kv_heads: int = 2
    dim: int = 64
    dim_v: int | None = None  # as `dim`
    dtype: torch.dtype = torch.bfloat16
    cache_dtype: torch.dtype | None = None  # as `dtype`
    page_size: int | None = 16
    packed_q: bool = True  # otherwise `q_lens` are equal, or `seqused_q` is set
    packed_k: bool = True  # varlen only: whether there is a cu_seqlens_k
    lengths: Literal["tensor", "int", "implied"] = "tensor"  # implied: by the offsets, or else by the shapes
    seqused_q: bool = False
    batch_idx: bool = False
    leftpad: tuple[int, ...] | None = None
    causal: bool = True
    window: tuple[int, int] = (-1, -1)
    chunk: int = 0
    softcap: float = 0.0
    scale: float | None = None
    sinks: torch.dtype | None = None
    qv: bool = False
    only_qv: bool = False
    descales: str = ""  # which of "qkv" are given
    descale_form: Literal["per_head", "broadcast", "single"] = "per_head"
    new_lens: tuple[int, ...] | None = None
    new_dtype: torch.dtype | None = None  # as `dtype`
    packed_new: bool = False  # otherwise `new_lens` are equal
    rotary_dim: int = 0
    interleaved: bool = True
    rotary_seqlens: bool = False
    num_splits: int = 0
    max_seqlen: Literal["exact", "none", "wrong"] = "exact"
    lse: bool = True
    out: bool = False
    layout: Layout = "contiguous"
    # ramp: q = 0, V[j] = j + 1 and sinks of 0. saturating: some appended values pass the range of FP8.
    values: Literal["normal", "ramp", "saturating"] = "normal"
    score_offset: float = 0.0  # added to every q·k
    stray_queries: int = 0  # packed rows after the last sequence
    freed_pages: bool = False  # the table has garbage for the pages behind the window too
    seed: int = 0
    alibi: Literal["", "by head", "by sequence"] = ""
    ordinary: bool = False  # Unused slots hold a large number, and unused table entries name a spare page.
    spans: tuple[tuple[tuple[int, int], ...], ...] | None = None  # each sequence's two-way ranges
    clamp_spans: bool = False
    # For each sequence, a prompt's number and how many of its tokens' whole pages the sequence's table begins with.
    prefixes: tuple[tuple[int, int], ...] | None = None

    def build(self, device: torch.device | str = "cpu") -> Call:
        return _Builder(self, device).call()


def _offsets(counts: Sequence[int]) -> list[int]:
    return [0, *accumulate(counts)]


class _Builder:
    def __init__(self, spec: Attention, device: torch.device | str) -> None:
        self.spec, self.source = spec, Source(spec.seed, device, spec.layout)
        self.batch, self.dim_v = len(spec.k_lens), spec.dim_v or spec.dim
        self.is_mla, self.is_varlen = spec.function.startswith(MLA), spec.function == VARLEN
        # K and V are drawn side by side, V first as in an absorbed MLA cache.
        self.width = spec.dim if self.is_mla else self.dim_v + spec.dim
        self.pads, self.news = spec.leftpad or (0,) * self.batch, spec.new_lens or (0,) * self.batch
        self.lengths = [pad + length for pad, length in zip(self.pads, spec.k_lens, strict=True)]
        self.ends = [length + new for length, new in zip(self.lengths, self.news, strict=True)]
        self.arguments: dict[str, Any] = {"causal": spec.causal, "softmax_scale": spec.scale}

    def call(self) -> Call:
        self.add_queries()
        self.add_cache()
        self.add_lengths()
        self.add_descales()
        if self.spec.new_lens is not None:
            self.add_append()
        if self.spec.alibi:
            shape = (len(self.spec.q_lens),) * (self.spec.alibi == "by sequence") + (self.spec.heads,)
            self.arguments["alibi_slopes"] = (self.source.normal(*shape).abs() / 8).float().to(self.source.device)
        if self.spec.spans is not None:
            most = max(map(len, self.spec.spans))
            ranges = torch.tensor([[*each, *[(0, 0)] * (most - len(each))] for each in self.spec.spans])
            self.arguments["mm_prefix_range"] = self.source.place(ranges.view(self.batch, most, 2), torch.int32)
            self.arguments["mm_prefix_clamp_sliding_window"] = self.spec.clamp_spans
        if self.spec.sinks is not None:
            sinks = self.source.normal(self.spec.heads) * (0 if self.spec.values == "ramp" else 3)
            self.arguments["attn_sink" if self.is_mla else "sinks"] = sinks.to(self.spec.sinks).to(self.source.device)
        if self.is_mla:
            self.add_mla_options()
        else:
            self.add_flash_attn_options()
        return Call(self.spec.function, self.arguments)

    def add_queries(self) -> None:
        spec, source, arguments = self.spec, self.source, self.arguments
        rooms = [length + _SPARE * spec.seqused_q for length in spec.q_lens]
        packed = spec.packed_q and not self.is_mla
        rooms = rooms if packed else [max(rooms, default=1)] * self.batch
        starts, self.max_queries = _offsets(rooms), max(rooms, default=1)
        tokens = poison(starts[-1] + spec.stray_queries * packed, spec.heads, spec.dim + self.dim_v)
        for start, length in zip(starts, spec.q_lens, strict=False):
            tokens[start : start + length] = source.normal(length, *tokens.shape[1:]) * (spec.values != "ramp")
        if spec.score_offset:
            tokens[..., 0] = 256
        tokens = tokens if packed else tokens.unflatten(0, (self.batch, self.max_queries))
        q, qv = (part.contiguous() for part in tokens.split([spec.dim, self.dim_v], dim=-1))
        arguments["q"] = None if spec.only_qv else source.place(q, spec.dtype)
        if spec.qv or spec.only_qv:
            arguments["qv"] = source.place(qv, spec.dtype)
        if not self.is_mla:
            arguments["cu_seqlens_q"] = source.ints(starts) if packed else None
        if spec.seqused_q:
            arguments["seqused_q"] = source.ints(spec.q_lens)
        if spec.out:
            arguments["out"] = source.out(tuple(qv.shape), spec.dtype)

    def unseen(self, b: int) -> int:
        """How many of a sequence's cached keys lie behind what its first query sees."""
        spec = self.spec
        position = spec.k_lens[b] + self.news[b] - spec.q_lens[b]
        behind = [position - spec.window[0]] * (spec.window[0] >= 0)
        behind += [position // spec.chunk * spec.chunk] if spec.chunk else []
        reach = behind[0] if spec.clamp_spans and spec.window[0] >= 0 else 0
        starts = [max(first, reach, 0) for first, last in (spec.spans[b] if spec.spans else ()) if last >= position]
        return min(max([0, *behind]), spec.k_lens[b], *starts) if spec.q_lens[b] else spec.k_lens[b]

    def tokens(self, first: int, count: int) -> Tensor:
        tokens = self.source.normal(count, self.spec.kv_heads, self.width)
        if self.spec.values == "ramp":
            tokens[..., : self.dim_v] = torch.arange(first + 1, first + count + 1)[:, None, None]
        if self.spec.score_offset:
            tokens[..., -self.spec.dim] = self.spec.score_offset / 256
        return tokens

    def add_cache(self) -> None:
        spec, source, arguments = self.spec, self.source, self.arguments
        spare = _SPARE * (spec.lengths != "implied")
        row_count = self.batch + 2 * spec.batch_idx
        rows = source.shuffled(row_count)[: self.batch].tolist() if spec.batch_idx else list(range(self.batch))
        token_shape, starts, table = (spec.kv_heads, self.width), None, None
        if spec.page_size:
            table, pages = self.page_table(spec.page_size, rows, row_count, spare)
            pool = poison(pages, spec.page_size, *token_shape)
            arguments["block_table" if self.is_mla else "page_table"] = source.place(table, torch.int32)
        elif self.is_varlen and spec.packed_k:
            starts = _offsets([end + spare for end in self.ends])
            pool = poison(starts[-1], *token_shape)
        else:
            pool = poison(row_count, max(self.ends, default=0) + spare, *token_shape)
        for b, row in enumerate(rows):
            first = self.unseen(b)
            at = torch.arange(self.pads[b] + first, self.lengths[b])
            if table is not None:
                pool[table[row, at // pool.shape[1]], at % pool.shape[1]] = self.tokens(first, len(at))
            else:
                pool[(row, at) if starts is None else at + starts[b]] = self.tokens(first, len(at))
        pool = pool.nan_to_num(_STALE) if spec.ordinary else pool
        self.add_keys_and_values(pool, "" if self.is_varlen else "_cache", spec.cache_dtype or spec.dtype)
        if self.is_varlen:
            arguments["cu_seqlens_k"] = source.ints(starts or _offsets(self.ends)) if spec.packed_k else None
        if spec.batch_idx:
            arguments["cache_batch_idx"] = source.ints(rows)

    def page_table(self, page_size: int, rows: list[int], row_count: int, spare: int) -> tuple[Tensor, int]:
        counts = [-(-end // page_size) for end in self.ends]
        table = self.source.garbage_pages(row_count, max(counts, default=0) + spare)
        pages = self.source.shuffled(sum(counts) + _SPARE)
        table = table.fill_(pages[-1]) if self.spec.ordinary else table
        prompts: dict[tuple[int, int], int] = {}
        for b, start in enumerate(_offsets(counts)[:-1]):
            own = pages[start : start + counts[b]].clone()
            prompt, shared = self.spec.prefixes[b] if self.spec.prefixes else (b, 0)
            # A sequence may end inside a shared page, unless it appends there.
            for entry in range(min(shared // page_size, self.lengths[b] // page_size if self.news[b] else counts[b])):
                own[entry] = prompts.setdefault((prompt, entry), int(own[entry]))
            freed = (self.pads[b] + self.unseen(b)) // page_size * self.spec.freed_pages
            table[rows[b], freed : counts[b]] = own[freed:]
        return table, len(pages)

    def add_keys_and_values(self, tokens: Tensor, suffix: str, dtype: torch.dtype) -> None:
        place, widths = self.source.place, [self.dim_v, self.spec.dim]
        if self.is_mla:
            self.arguments["k_cache"] = place(tokens, dtype)
            return
        if self.spec.layout == "fused":
            v, k = place(tokens, dtype).split(widths, dim=-1)
        else:
            v, k = (place(part.contiguous(), dtype) for part in tokens.split(widths, dim=-1))
        self.arguments |= {f"k{suffix}": None if self.spec.only_qv else k, f"v{suffix}": v}

    def add_lengths(self) -> None:
        if self.spec.lengths != "implied":
            lengths = self.lengths[0] if self.spec.lengths == "int" else self.source.ints(self.lengths)
            self.arguments["seqused_k" if self.is_varlen else "cache_seqlens"] = lengths
        if self.spec.leftpad is not None:
            self.arguments["cache_leftpad"] = self.source.ints(self.pads)

    def add_descales(self) -> None:
        spec, per_head = self.spec, (self.batch, self.spec.kv_heads)
        form = "single" if self.is_mla else spec.descale_form
        for letter in spec.descales:
            # Neighbours differ, across sequences and across heads.
            choices = torch.tensor([0.5, 3.0, 0.8, 1.3, 2.0] if letter == "v" else [0.5, 1.5, 0.8, 1.2, 0.7])
            count = self.batch * spec.kv_heads if form == "per_head" else 1
            values = choices[(torch.arange(count) + self.source.integers(0, 5)) % 5].to(self.source.device)
            values = values.view(per_head) if form == "per_head" else values
            name = f"descale_{letter}" if self.is_mla else f"{letter}_descale"
            name = "k_scale" if spec.function == MLA_QUANTIZATION else name
            self.arguments[name] = values.expand(per_head) if form == "broadcast" else values

    def add_append(self) -> None:
        spec, source = self.spec, self.source
        parts = [self.tokens(length, new) for length, new in zip(spec.k_lens, self.news, strict=True)]
        tokens = torch.cat(parts) if spec.packed_new else torch.stack(parts)
        if spec.values == "saturating":
            tokens[..., 1], tokens[..., -1] = 6e4, -6e4
        self.add_keys_and_values(tokens, "", spec.new_dtype or spec.dtype)
        if spec.packed_new:
            self.arguments["cu_seqlens_k_new"] = source.ints(_offsets(self.news))
        if spec.rotary_dim:
            starts = source.integers(0, 50, self.batch).tolist() if spec.rotary_seqlens else self.lengths
            positions = max(starts) + max(*spec.q_lens, *self.news, 1)
            angles = source.normal(positions, spec.rotary_dim // 2) * 3
            dtype = torch.bfloat16 if spec.dtype.itemsize == 1 else spec.dtype
            self.arguments |= {
                "rotary_cos": angles.cos().to(source.device, dtype),
                "rotary_sin": angles.sin().to(source.device, dtype),
                "rotary_interleaved": spec.interleaved,
                "rotary_seqlens": source.ints(starts) if spec.rotary_seqlens else None,
            }

    def add_flash_attn_options(self) -> None:
        spec = self.spec
        hints = {"exact": (self.max_queries, max(self.ends, default=0)), "none": (None, None), "wrong": (1, 1)}
        self.arguments |= {
            "max_seqlen_q": hints[spec.max_seqlen][0],
            "window_size": spec.window,
            "attention_chunk": spec.chunk,
            "softcap": spec.softcap,
            "num_splits": spec.num_splits,
            "return_softmax_lse": spec.lse,
        }
        if self.is_varlen:
            self.arguments["max_seqlen_k"] = hints[spec.max_seqlen][1]
        if spec.only_qv:
            self.arguments["only_qv"] = True

    def add_mla_options(self) -> None:
        spec, arguments = self.spec, self.arguments
        # Planned for one query token whatever the call has, as the DCU backend does.
        plan, splits = get_mla_metadata(arguments["cache_seqlens"], spec.heads // spec.kv_heads, spec.kv_heads)
        arguments |= {"head_dim_v": self.dim_v, "tile_scheduler_metadata": plan, "num_splits": splits}
