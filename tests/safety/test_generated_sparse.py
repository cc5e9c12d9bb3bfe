"""Generated calls of the indexer, the top-k and V4's decode are answered rightly."""

import random
from dataclasses import replace

import pytest
import torch

from attn_hal.conformance import Logits, Topk, tokens, verify
from attn_hal.conformance.cases import V4_DECODE

LAYOUTS = "contiguous", "fused", "head_major", "unaligned"


def _lengths(size, longest):
    return tuple(size.choice([0, 1, 64, size.randint(0, longest), longest]) for _ in range(size.randint(1, 4)))


def draw_logits(kind, size, longest):
    later = kind.random() < 0.5
    spec = Logits(
        heads=kind.choice([1, 3, 16, 17, 32, 49, 64, 128]), dim=kind.choice([4, 36, 64, 128]), later_spelling=later,
        logits_dtype=kind.choice([torch.float32, torch.float16]) if later else torch.float32,
    )  # fmt: skip
    if kind.random() < 0.5:
        paging = {"page_size": kind.choice([1, 5, 64, 256]), "queries": kind.randint(1, 5)}
        return replace(spec, **paging, lengths=_lengths(size, longest), last_lengths_only=size.random() < 0.5)
    ranges = tuple((size.randint(0, longest), size.randint(0, longest + 9)) for _ in range(size.randint(1, 9)))
    relative = kind.random() < 0.5
    return replace(spec, ranges=ranges, keys=longest, relative=relative, clean=not relative)


def draw_topk(kind, size, longest):
    page_size = size.choice([None, 1, 7, 64])
    return Topk(
        _lengths(size, 20 * longest), size.choice([1, 2, 63, 64, longest]),
        size.choice(["normal", "ties", "close", "extreme"]), size.random() < 0.5, page_size,
        row_to_batch=size.random() < 0.5, offsets=page_size is None and size.random() < 0.5, out=size.random() < 0.5,
        positions=size.random() < 0.5,
    )  # fmt: skip


def draw_v4(kind, size, longest):
    name = kind.choice(list(tokens.LAYOUTS))
    return replace(
        V4_DECODE, kv_format=name, dim=576 if name in ("V32", "nvfp4_ds_mla") else 512, heads=kind.choice([1, 8, 20]),
        use_legacy=kind.random() < 0.5, topk_length=kind.random() < 0.5, sinks=kind.random() < 0.5,
        batch=size.randint(1, 3), queries=size.randint(1, 2), topk=size.randint(1, longest),
        extra_topk=size.randint(1, longest), page_size=size.choice([1, 7, 64]), extra_page_size=size.choice([1, 2, 64]),
    )  # fmt: skip


@pytest.mark.parametrize("draw", [draw_logits, draw_topk, draw_v4])
def test_generated_calls_match_the_oracle(draw, own_target, pytestconfig):
    count = (2 if own_target.interpreted else 24) * (20 if pytestconfig.getoption("--long") else 1)
    for number in range(count):
        # A GPU compiles for each kind, so it sees few.
        kind, size = random.Random(number % 4 if own_target.device == "cuda" else number), random.Random(f"{number}")
        spec = replace(
            draw(kind, size, 70 if own_target.interpreted else 200), layout=kind.choice(LAYOUTS), seed=number
        )
        try:
            verify(spec.build(own_target.device))
        except Exception as error:
            raise AssertionError(spec) from error
