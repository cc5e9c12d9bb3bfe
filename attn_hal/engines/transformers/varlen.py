"""Batches whose sequences lie end to end in one row: padding-free batches, and continuous batching."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_hal.engines.transformers.calls import Spans, keywords, tokens_first
from attn_hal.engines.transformers.fallback import Scores
from attn_hal.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
from attn_hal.hal.errors import UnsupportedError

KEYWORDS = frozenset({
    "block_table", "cu_seq_lens_k", "cu_seq_lens_q", "k_cache", "logits_indices", "logits_processor_args",
    "max_length_k", "max_length_q", "read_index", "v_cache", "write_index",
})  # fmt: skip
PAGES_HINT = "pass ContinuousBatchingConfig(max_blocks_per_request=0)"


class Sequences(NamedTuple):
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int | None
    max_seqlen_k: int | None
    window: tuple[int, int]
    pages: tuple[Tensor, Tensor, Tensor] | None  # K, V and the table, which the new tokens are yet to be written to

    def run(self, query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Tensor:
        """In the layouts of `attend`."""
        dtype = value.dtype if self.pages is None else self.pages[1].dtype
        q, k, v = [tokens_first(states, dtype)[0] for states in (query, key, value)]
        options: dict[str, Any] = keywords(scores, self.window) | {"max_seqlen_q": self.max_seqlen_q}
        if self.pages is None:
            offsets = self.cu_seqlens_q, self.cu_seqlens_k
            out = flash_attn_varlen_func(q, k, v, *offsets, max_seqlen_k=self.max_seqlen_k, **options)
        else:
            k_cache, v_cache, table = self.pages
            options |= {"cu_seqlens_q": self.cu_seqlens_q, "cu_seqlens_k_new": self.cu_seqlens_q}
            cached = (self.cu_seqlens_k - self.cu_seqlens_q).diff()
            out = flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=cached, page_table=table, **options)
        return out[None]

    def tokens(self, queries: int) -> tuple[Tensor, Tensor]:
        """Each query's sequence and its place in that, as (1, queries)."""
        offsets = self.cu_seqlens_q.long()
        query = torch.arange(queries, device=offsets.device)[None]
        sequence = torch.searchsorted(offsets[1:-1], query, right=True)
        return sequence, query - offsets[sequence]

    def visible(self, queries: int, keys: int) -> Tensor:
        """As (1, 1, queries, keys) booleans."""
        (sequence, place), (left, right) = self.tokens(queries), self.window
        starts, ends = self.cu_seqlens_k[sequence], self.cu_seqlens_k[sequence + 1]
        position = ends - self.cu_seqlens_q.diff()[sequence] + place
        starts = starts if left < 0 else torch.maximum(starts, position - left)
        ends = ends if right < 0 else torch.minimum(ends, position + right + 1)
        return Spans(starts, ends).visible(keys)


def offsets_apply(module: Any, shape: torch.Size, window: tuple[int, int], given: dict[str, Any]) -> bool:
    """A model hands `cu_seq_lens_q` to all layers, though it counts only the text's tokens, and not an image's."""
    on_text = window[1] == 0 or hasattr(getattr(module, "config", None), "vocab_size")
    return "read_index" in given or (on_text and shape[0] == 1 and shape[2] == shape[3])


def sequences_of(module: Any, window: tuple[int, int], device: torch.device, given: dict[str, Any]) -> Sequences:
    """From the keywords that reached a layer."""
    offsets_q, offsets_k, longest_k = given["cu_seq_lens_q"], given.get("cu_seq_lens_k"), given.get("max_length_k")
    if "read_index" in given:
        if given.get("cache") is not None:
            raise UnsupportedError("continuous batching needs layers that update its cache: upgrade transformers")
        # It makes no mask, and not every layer names its window. This is the rule that its cache follows.
        size, types = getattr(module.config, "sliding_window", None), getattr(module.config, "layer_types", None)
        slides = size and (not types or types[module.layer_idx] == "sliding_attention")
        window = (size - 1 if size and slides else -1, 0)
    offsets = [offsets_q, offsets_q if offsets_k is None else offsets_k]
    for name, each in zip(("cu_seq_lens_q", "cu_seq_lens_k"), offsets, strict=True):
        if not isinstance(each, Tensor) or each.dim() != 1 or each.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"{name} is {each!r}, expected a 1-D tensor of int32 or int64")
    pages = None
    if given.get("block_table") is not None:
        if "k_cache" not in given:
            raise UnsupportedError(f"block_table came without the cache that it indexes: {PAGES_HINT}")
        pages = given["k_cache"], given["v_cache"], given["block_table"]
    # A maximum is only a hint, so one that lies on the device is not worth waiting for.
    longest = [None if isinstance(each, Tensor) else each for each in (given.get("max_length_q"), longest_k)]
    cu_seqlens_q, cu_seqlens_k = [each.to(device, torch.int32) for each in offsets]
    return Sequences(cu_seqlens_q, cu_seqlens_k, longest[0], longest[1], window, pages)
