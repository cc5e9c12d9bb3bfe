"""Draws the batches that a server sees: decodes, with verifies, extends and prefills among them."""

import math
import random
from dataclasses import dataclass, replace

from attn_hal.bench.workload import Workload

# (heads, KV heads, head size) of common models, whole or split over ranks.
_GQA_HEADS = (
    (32, 8, 128), (8, 1, 128), (16, 2, 128), (64, 8, 128), (28, 4, 128), (40, 8, 128), (32, 4, 128), (16, 8, 128),
    (24, 8, 128), (16, 1, 128), (8, 2, 128), (64, 8, 64), (16, 8, 256),
)  # fmt: skip
_MLA_HEADS = (16, 16, 32, 64, 128)
_PAGES = (1, 16, 16, 32, 64, 128, 256)
# Each layer has kernels of its own to compile, so a seed has only a few.
_LAYERS = 12
_MLA_EVERY = 4
_MOST_CACHED, _MOST_NEW = 80_000, 1_500


@dataclass(frozen=True)
class _Budget:
    """What one step may cost. An engine's scheduler has such limits too."""

    cache_bytes: int
    flops: float


_BUDGETS = {"gpu": _Budget(2 << 30, 2e12), "cpu": _Budget(256 << 20, 3e10)}


def random_batches(count: int, seed: int = 0, kind: str = "gpu") -> dict[str, Workload]:
    """Workloads by name, sized for a "gpu" or a "cpu". A greater count adds rows, and leaves the earlier ones alone."""
    draw, budget = random.Random(seed), _BUDGETS[kind]
    gqa = iter(draw.sample(_GQA_HEADS, _LAYERS))
    layers = [_layer(draw, next(gqa) if number % _MLA_EVERY else None) for number in range(1, _LAYERS + 1)]
    batches = (_batch(draw, number + 1, layers[number % _LAYERS], budget) for number in range(count))
    return {batch.name: batch for batch in batches}


def _layer(draw: random.Random, gqa: tuple[int, int, int] | None) -> Workload:
    page = draw.choice(_PAGES)
    if gqa is None:
        heads = draw.choice(_MLA_HEADS)
        return Workload(f"mla{heads}-p{page}", "mla", heads=heads, page=page)
    heads, kv_heads, dim = gqa
    return Workload(
        f"h{heads}/{kv_heads}-d{dim}-p{page}", "kvcache", heads=heads, kv_heads=kv_heads, dim=dim, page=page
    )


def _batch(draw: random.Random, number: int, layer: Workload, budget: _Budget) -> Workload:
    def size(least: int, most: int) -> int:
        return round(math.exp(draw.uniform(math.log(least), math.log(most))))

    def extend() -> tuple[int, int, int]:
        new = size(2, _MOST_NEW)
        cached = 0 if draw.random() < 0.15 else size(256, _MOST_CACHED)
        return size(1, min(32, 2 * _MOST_NEW // new)), new, cached + new

    while True:
        mix = [(size(1, 128), 1, size(64, _MOST_CACHED)) for _ in range(draw.randint(0, 3))]
        mix += [extend() for _ in range(draw.choice((0, 1, 1, 1, 2, 2)))]
        if not mix:
            continue
        draw.shuffle(mix)
        lengths = "+".join(f"{count}x{q}@{kv}" for count, q, kv in mix)
        batch = replace(layer, name=f"{number}-{layer.name}-{lengths}", mix=tuple(mix))
        if sum(batch.kv_lengths) * batch.token_bytes <= budget.cache_bytes and batch.flops <= budget.flops:
            return batch
