"""One row of a suite: a causal bf16 attention call, and the least work that answers it."""

from dataclasses import dataclass, replace

from attn_hal.hal.request import PACKED_LATENT, PACKED_ROPE, PACKED_TOKEN_BYTES

SPARSE_CALLS = ("sparse-decode", "sparse-prefill")
LATENT_CALLS = ("mla", *SPARSE_CALLS)
CALLS = ("kvcache", "varlen", *LATENT_CALLS)
_SHORTEST_SKEWED = 16


@dataclass(frozen=True)
class Workload:
    """A size of 0 takes the call's default. docs/benchmarks.md explains each field."""

    name: str
    call: str
    kv: int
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

    def __post_init__(self) -> None:
        latent = self.call in LATENT_CALLS
        defaults = {
            "kv_heads": 1 if latent else 8,
            "dim": PACKED_LATENT + PACKED_ROPE if latent else 128,
            "dim_v": PACKED_LATENT if latent else self.dim or 128,
            "page": 64 if latent else 16,
        }
        for field, default in defaults.items():
            object.__setattr__(self, field, getattr(self, field) or default)

    @property
    def kv_lengths(self) -> list[int]:
        return [max(_SHORTEST_SKEWED, self.kv // (i + 1)) if self.skew else self.kv for i in range(self.batch)]

    @property
    def q_lengths(self) -> list[int]:
        return [min(self.q or length, length) for length in self.kv_lengths]

    @property
    def tolerance(self) -> float:
        """The relative L2 distance within which two outputs agree."""
        return 5e-2 if self.fp8 else 1e-2

    @property
    def flops(self) -> int:
        """Of both products, over the keys that each query sees."""
        reach = self.topk or (self.window + 1 if self.window >= 0 else max(self.kv_lengths))

        def pairs(length: int) -> int:
            rising = min(length, reach)
            return rising * (rising + 1) // 2 + (length - rising) * reach

        seen = sum(pairs(kv) - pairs(kv - q) for q, kv in zip(self.q_lengths, self.kv_lengths, strict=True))
        return 2 * seen * self.heads * (self.dim + self.dim_v)

    @property
    def token_bytes(self) -> int:
        if self.call == "sparse-decode":
            return PACKED_TOKEN_BYTES
        width = self.dim if self.call in LATENT_CALLS else self.dim + self.dim_v
        return self.kv_heads * width * (1 if self.fp8 else 2)

    @property
    def bytes_moved(self) -> int:
        """The visible part of the cache, q and the output, once each."""

        def visible(q: int, kv: int) -> int:
            return min(kv, q * self.topk or (q + self.window if self.window >= 0 else kv))

        keys = sum(map(visible, self.q_lengths, self.kv_lengths))
        row = self.dim * (1 if self.fp8 is True else 2) + self.dim_v * 2
        return keys * self.token_bytes + sum(self.q_lengths) * self.heads * row

    def tiny(self, batch: int = 2, q: int = 256, kv: int = 512) -> "Workload":
        """The same call, heads, page size and features, with at most these lengths."""
        kv = min(self.kv, kv)
        return replace(self, batch=min(self.batch, batch), q=min(self.q, q, kv), kv=kv)
