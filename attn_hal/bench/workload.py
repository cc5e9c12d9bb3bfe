"""One row of a suite: an attention call, and the least work that answers it."""

from dataclasses import dataclass, replace

import torch

from attn_hal.hal.formats import V4, V32

SPARSE_CALLS = ("sparse-decode", "sparse-prefill")
LATENT_CALLS = ("mla", *SPARSE_CALLS)
# The steps of a sparse model. Their inputs are made in sparse_steps.py.
LOGITS_CALLS, PICKING_CALLS = ("logits", "paged-logits"), ("topk", "v4-decode")
STEP_CALLS = (*LOGITS_CALLS, *PICKING_CALLS)
CALLS = ("kvcache", "varlen", *LATENT_CALLS, *STEP_CALLS)
V4_WINDOW = 128
DTYPES = {
    **dict.fromkeys(("bf16", "bfloat16"), torch.bfloat16),
    **dict.fromkeys(("fp16", "float16"), torch.float16),
    **dict.fromkeys(("fp32", "float32"), torch.float32),
}
_SHORTEST_SKEWED = 16
_FLASH_MLA_PAGE = 64


@dataclass(frozen=True)
class Workload:
    """A size of 0 takes the call's default. docs/benchmarks.md explains each field."""

    name: str
    call: str
    kv: int = 0
    batch: int = 1
    q: int = 1
    heads: int = 32
    kv_heads: int = 0
    dim: int = 0
    dim_v: int = 0
    page: int = 0
    topk: int = 0
    window: int = -1
    skew: bool = False
    sinks: bool = False
    fp8: bool | str = False
    mix: tuple[tuple[int, int, int], ...] = ()  # (count, q, kv) of each kind of sequence; sets batch, q and kv
    context: int = 0
    shared: int = 0
    causal: bool = True
    softcap: float = 0.0
    dtype: str = "bf16"
    prefixes: int = 1  # Sequence i begins with the `shared` tokens of prefix i % prefixes.

    def __post_init__(self) -> None:
        latent = self.call in LATENT_CALLS
        defaults = {
            "kv_heads": 1 if latent else 8,
            "dim": V32.dim if latent else 128,
            "dim_v": V32.latent if latent else self.dim or 128,
            "page": _FLASH_MLA_PAGE if latent else 16,
        }
        if self.call in STEP_CALLS:
            dim = V4.dim if self.call == "v4-decode" else 128
            defaults = {"kv_heads": 1, "dim": dim, "dim_v": dim, "page": _FLASH_MLA_PAGE}
        for field, default in defaults.items():
            object.__setattr__(self, field, getattr(self, field) or default)
        if self.mix:
            counts, queries, keys = zip(*self.mix, strict=True)
            for field, size in {"batch": sum(counts), "q": max(queries), "kv": max(keys)}.items():
                object.__setattr__(self, field, size)

    @property
    def kv_lengths(self) -> list[int]:
        if self.mix:
            return [kv for count, _, kv in self.mix for _ in range(count)]
        return [max(_SHORTEST_SKEWED, self.kv // (i + 1)) if self.skew else self.kv for i in range(self.batch)]

    @property
    def q_lengths(self) -> list[int]:
        if self.mix:
            return [q or kv for count, q, kv in self.mix for _ in range(count)]
        return [min(self.q or length, length) for length in self.kv_lengths]

    @property
    def through_qv(self) -> bool:
        """MLA that FlashMLA's call doesn't cover, which engines give to `flash_attn_with_kvcache` with `qv`."""
        return self.call == "mla" and self.dim > self.dim_v and (bool(self.mix) or self.page != _FLASH_MLA_PAGE)

    @property
    def shared_pages(self) -> int:
        return self.shared // self.page

    @property
    def tolerance(self) -> float:
        """The relative L2 distance within which two outputs agree."""
        if self.call == "topk":
            return 0
        return 5e-2 if self.fp8 else 1e-2

    @property
    def flops(self) -> int:
        """Of both products, over the keys that each query sees."""
        reach = self.topk or (self.window + 1 if self.window >= 0 else max(self.kv_lengths))

        def pairs(length: int) -> int:
            rising = min(length, reach)
            return rising * (rising + 1) // 2 + (length - rising) * reach

        lengths = zip(self.q_lengths, self.kv_lengths, strict=True)
        seen = sum(pairs(kv) - pairs(kv - q) if self.causal else q * kv for q, kv in lengths)
        if self.call == "v4-decode":
            seen += V4_WINDOW * sum(self.q_lengths)
        depth = 0 if self.call == "topk" else self.dim + self.dim_v * (self.call not in LOGITS_CALLS)
        return 2 * seen * self.heads * depth

    @property
    def token_bytes(self) -> int:
        if self.call == "sparse-decode":
            return V32.token_bytes
        if self.call in STEP_CALLS:
            return V4.token_bytes if self.call == "v4-decode" else self.dim + 4
        width = self.dim if self.call in LATENT_CALLS else self.dim + self.dim_v
        return self.kv_heads * width * (1 if self.fp8 else DTYPES[self.dtype].itemsize)

    @property
    def bytes_moved(self) -> int:
        """The visible part of the cache, q and the output, once each."""
        rows, scores = sum(self.q_lengths), sum(q * kv for q, kv in zip(self.q_lengths, self.kv_lengths, strict=True))
        if self.call == "topk":
            return 4 * (scores + rows * self.topk)
        if self.call in LOGITS_CALLS:
            return (sum(self.kv_lengths) + rows * self.heads) * self.token_bytes + 4 * scores

        def visible(q: int, kv: int) -> int:
            return min(kv, q * self.topk or (q + self.window if self.window >= 0 else kv))

        seen = list(map(visible, self.q_lengths, self.kv_lengths))
        prefix = self.shared_pages * self.page
        in_prefix = [max(0, prefix - (kv - count)) for count, kv in zip(seen, self.kv_lengths, strict=True)]
        keys = sum(seen) - sum(in_prefix) + sum(max(in_prefix[i :: self.prefixes]) for i in range(self.prefixes))
        size = DTYPES[self.dtype].itemsize
        row = self.dim * (1 if self.fp8 is True else size) + self.dim_v * size
        keys += V4_WINDOW * rows * (self.call == "v4-decode")
        return keys * self.token_bytes + sum(self.q_lengths) * self.heads * row

    def tiny(self, batch: int = 2, q: int = 256, kv: int = 512) -> "Workload":
        """The same call, heads, page size and features, with at most these sizes for each kind of sequence."""
        kv = min(self.kv, kv)
        mix = tuple((min(count, batch), min(new, q, kv), min(keys, kv)) for count, new, keys in self.mix)
        small = replace(self, batch=min(self.batch, batch), q=min(self.q, q, kv), kv=kv, mix=mix)
        return replace(small, shared=min(self.shared, *small.kv_lengths), prefixes=min(self.prefixes, small.batch))
