"""Two-way spans and ALiBi beside every other argument, and where a sequence's keys are split."""

import random
from dataclasses import replace

import pytest

import attn_hal
from attn_hal.conformance import Attention, verify
from attn_hal.conformance.attention import KVCACHE, VARLEN
from tests.safety.generate import draw

_LONG = Attention(q_lens=(1, 3, 150), k_lens=(2500, 1300, 1200), window=(20, 0), freed_pages=True)
_LONG_SPANS = ((5, 2499),), ((0, 9), (100, 1298)), ((30, 1100), (1101, 1190))


@pytest.mark.parametrize("num_splits", [0, 1])
def test_a_span_far_wider_than_the_window(fast_target, set_threads, num_splits):
    set_threads(3)
    verify(replace(_LONG, spans=_LONG_SPANS, alibi="by head", num_splits=num_splits).build(fast_target.device))


@pytest.mark.parametrize("provider", ["native", "torch"])
def test_generated(provider):
    numbers, checked = random.Random(0), 0
    while checked < 60:
        spec = draw(numbers, numbers, provider)
        if getattr(spec, "function", None) not in (KVCACHE, VARLEN) or not spec.k_lens:
            continue
        spans = tuple(
            tuple((numbers.randint(-3, keys), numbers.randint(0, keys + 9)) for _ in range(numbers.randint(0, 3)))
            for keys in spec.k_lens
        )
        alibi = numbers.choice(("", "by head", "by sequence"))
        with attn_hal.use(provider):
            verify(replace(spec, spans=spans, clamp_spans=numbers.random() < 0.3, alibi=alibi).build())
        checked += 1
