"""Every instruction set against the oracle and the recordings."""

import random
from dataclasses import replace

import pytest
import torch

from attn_hal.conformance import CASES, compare, verify
from attn_hal.conformance.cases import ABSORBED, DECODE, LATENT, PREFILL, SPARSE_DECODE, SPARSE_PREFILL
from tests.conftest import Target
from tests.contract.recordings import RECORDINGS, load
from tests.contract.test_recordings import assert_as_recorded
from tests.safety.generate import draw

FP8 = torch.float8_e4m3fn
LONG = replace(DECODE, k_lens=(3000, 1, 700), heads=8, dim=128)
# Each is cut up in another way: by keys, by heads, by rows, or by several.
SCHEDULED = {
    "keys": LONG,
    "keys-sinks-window": replace(LONG, window=(1500, 0), sinks=torch.float32, freed_pages=True),
    "keys-scores-far-below-zero": replace(LONG, score_offset=-1e6, dtype=torch.float32),
    "keys-fp8-odd-head": replace(LONG, dim=72, dim_v=40, cache_dtype=FP8, descales="kv", page_size=3),
    "keys-head-major": replace(LONG, layout="head_major", dtype=torch.float16),
    "segments": replace(LONG, window=(1500, 0), freed_pages=True, num_splits=1),
    "rows-and-segments": replace(LONG, q_lens=(40, 1, 3), k_lens=(2070, 1, 1025), dim=72, num_splits=1),
    "uneven-heads": replace(LONG, heads=35, kv_heads=35, k_lens=(900, 1, 70)),
    "verify": replace(LONG, q_lens=(3, 1, 5), softcap=5.0),
    "rows": replace(PREFILL, q_lens=(600, 9), k_lens=(700, 9), heads=3, kv_heads=1),
    "rows-chunks": replace(PREFILL, q_lens=(600, 9), k_lens=(500, 9), heads=2, kv_heads=1, chunk=100),
    "rows-and-keys": replace(LONG, q_lens=(40,), k_lens=(3000,), heads=4, kv_heads=1, window=(2500, 0)),
    "mla": replace(LATENT, k_lens=(1500, 1, 300)),
    "mla-fp8": replace(LATENT, k_lens=(1500, 1, 300), cache_dtype=FP8, descales="k"),
    "whole-and-broken-groups-of-keys": replace(LONG, dim=160, dim_v=96, page_size=48, window=(1003, 0)),
    "fp8-odd-steps": replace(LONG, dim=160, dim_v=224, cache_dtype=FP8, descales="kv", window=(1003, 0)),
    "mla-200-heads": replace(LATENT, q_lens=(1,), k_lens=(2100,), heads=200, cache_dtype=FP8),
    "qv-two-descales": replace(ABSORBED, k_lens=(1100, 1, 3), heads=2, cache_dtype=FP8, descales="qkv"),
    "qv-few-heads": replace(ABSORBED, k_lens=(1100, 1, 3), heads=3),
    "prefix-by-keys": replace(LONG, k_lens=(3000, 2900, 3100), prefixes=((0, 2800),) * 3),
    "prefixes-by-rows": replace(
        LONG,
        q_lens=(1, 5, 16) * 9,
        k_lens=(1100,) * 27,
        prefixes=((0, 1024), (0, 512)) * 13 + ((1, 0),),
        dim=32,
        sinks=torch.float32,
    ),
    "sparse-decode": replace(SPARSE_DECODE, batch=1, heads=5, topk=1000, pages=20, sinks=True),
    "sparse-prefill": replace(SPARSE_PREFILL, batch=1, heads=20, topk=1000, pages=20),
}


def test_conformance_cases(isa):
    for case in (each for each in CASES if Target("native", "cpu").promises(each.spec)):
        try:
            verify(case.spec.build(), case.strict)
        except AssertionError as error:
            pytest.fail(f"{case.name}: {error}")


def test_recordings(isa):
    for name in RECORDINGS:
        call, recorded = load(name)
        assert_as_recorded(call, call.run(), recorded)


@pytest.mark.parametrize("spec", SCHEDULED.values(), ids=SCHEDULED)
def test_calls_shared_among_threads(spec, isa, set_threads):
    call = spec.build()
    set_threads(7)
    results = call.run()
    set_threads(1)
    compare(call, results)


def test_generated_calls(isa, pytestconfig):
    for seed in range(3000 if pytestconfig.getoption("--long") else 150):
        source = random.Random(f"{isa.isa} {seed}")
        spec = draw(source, source)
        try:
            verify(spec.build())
        except AssertionError as error:
            pytest.fail(f"{spec}: {error}")
