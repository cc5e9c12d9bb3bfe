"""Builds sparse MLA calls, with invalid and repeated indices, and NaN in every slot that none names."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from attn_hal.conformance import tokens as packed
from attn_hal.conformance.call import GARBAGE_PAGES, Call, Layout, Source


@dataclass(frozen=True)
class Sparse:
    """Sparse prefill over `batch` tokens, or sparse decode with `queries` tokens for each of `batch` sequences."""

    prefill: bool = False
    batch: int = 3
    queries: int = 1
    heads: int = 64
    topk: int = 128
    pages: int = 5
    page_size: int = 64
    dim: int = 576
    dim_v: int = 512
    dtype: torch.dtype = torch.bfloat16
    cache_dtype: torch.dtype | None = None  # as `dtype`; uint8 for packed tokens
    scale: float | None = 0.05
    sinks: bool = False
    topk_length: bool = False
    log2: bool = False
    out: bool = False
    layout: Layout = "contiguous"
    seed: int = 0
    kv_format: str = "V32"  # of packed tokens
    use_legacy: bool = False
    extra_topk: int | None = None  # into a second cache
    extra_page_size: int = 2
    extra_format: str | None = None  # as `kv_format`

    def build(self, device: torch.device | str = "cpu") -> Call:
        source = Source(self.seed, device, self.layout)
        indices, lengths, named = self._indices(source)
        cache = self._cache(source, named)
        rows = (self.batch,) if self.prefill else (self.batch, self.queries)
        arguments: dict[str, Any] = {
            "q": source.place(source.normal(*rows, self.heads, self.dim), self.dtype),
            "indices": source.place(indices, torch.int32),
            "attn_sink": (source.normal(self.heads) * 4).to(device) if self.sinks else None,
            "topk_length": source.ints(lengths) if self.topk_length else None,
            "out": source.out((*rows, self.heads, self.dim_v), self.dtype) if self.out else None,
        }
        if self.prefill:
            arguments |= {"kv": cache, "sm_scale": self.scale, "d_v": self.dim_v, "return_log2_lse": self.log2}
            return Call("flash_mla_sparse_fwd", arguments)
        arguments |= dict.fromkeys(("block_table", "cache_seqlens", "tile_scheduler_metadata"))
        arguments |= {"k_cache": cache, "head_dim_v": self.dim_v, "softmax_scale": self.scale}
        if self.kv_format == "V32_NO_ROPE":  # The others are told by their widths.
            arguments["kv_format"] = self.kv_format
        if self.use_legacy:
            arguments["use_legacy"] = True
        if self.extra_topk is not None:
            arguments |= self._extra(source, self.extra_topk)
        return Call("flash_mla_with_kvcache", arguments | {"is_fp8_kvcache": cache.element_size() == 1})

    def _extra(self, source: Source, topk: int) -> dict[str, Any]:
        pool = {"pages": 200 // self.extra_page_size + 1, "page_size": self.extra_page_size}
        second = replace(self, topk=topk, kv_format=self.extra_format or self.kv_format, **pool)  # type: ignore[arg-type]
        indices, lengths, named = second._indices(source)
        return {
            "extra_k_cache": second._cache(source, named),
            "extra_indices_in_kvcache": source.place(indices, torch.int32),
            "extra_topk_length": source.ints(lengths) if self.topk_length else None,
        }

    def _indices(self, source: Source) -> tuple[Tensor, Tensor, Tensor]:
        """The indices, how many of each row count, and the slots that those name. Never slot 0, a likely clamp."""
        slots, shape = self.pages * self.page_size, (self.batch, 1 if self.prefill else self.queries, self.topk)
        invalid = torch.tensor([-1, slots, *GARBAGE_PAGES])[source.integers(0, 4, *shape)]
        indices = torch.where(source.integers(0, 4, *shape) == 0, invalid, source.integers(1, slots, *shape))
        indices[1:2, 0] = -1
        lengths = source.integers(0 if self.topk_length else self.topk, self.topk + 1, self.batch)
        counted = (indices >= 0) & (indices < slots) & (torch.arange(self.topk) < lengths[:, None, None])
        return indices, lengths, indices[counted]

    def _cache(self, source: Source, named: Tensor) -> Tensor:
        slots = self.pages * self.page_size
        unused = torch.ones(slots, dtype=torch.bool).index_fill(0, named, False)
        is_packed, layout = self.cache_dtype == torch.uint8, packed.LAYOUTS[self.kv_format]
        tokens = packed.draw(source, layout, slots, 1) if is_packed else source.normal(slots, 1, self.dim)
        tokens[unused] = 255 if is_packed else math.nan
        paged = tokens if self.prefill else tokens.unflatten(0, (self.pages, self.page_size))
        if is_packed and packed.is_split(self.kv_format, self.use_legacy):
            return packed.split_pages(paged, layout, source)
        return source.place(paged, self.cache_dtype or self.dtype)
