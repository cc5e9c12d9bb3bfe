"""Whose threads run the kernels, and that the bits don't depend on them."""

import subprocess
import sys
import time
from dataclasses import replace

import pytest
import torch

from attn_hal.conformance import verify
from attn_hal.fallbacks.native.abi import Pool
from tests.native.test_answers import LONG, SCHEDULED
from tests.safety.kernels import assert_same_bits
from tests.safety.test_determinism import BATCHES, regrouped, rows_of
from tests.safety.test_single_split import LAYERS, assert_same_at_any_stage


@pytest.mark.parametrize("name", ["keys", "uneven-heads", "rows", "rows-and-keys", "mla", "sparse-decode"])
def test_invariant_bits_on_any_thread_count(name, isa, serve, set_threads):
    call = SCHEDULED[name].build()
    with serve(isa, batch_invariant=True):
        set_threads(1)
        alone = call.run()
        for count in (2, 9):
            set_threads(count)
            assert_same_bits(call.run(), alone, f"{count} threads")


def test_invariant_bits_in_a_mixed_batch(isa, serve, set_threads):
    spec = BATCHES["mixed-window-sinks"]
    call = spec.build()
    set_threads(3)
    with serve(isa, batch_invariant=True):
        together = call.run()
        for sequence in range(len(spec.k_lens)):
            alone, rows = regrouped(call, spec, [sequence])
            assert_same_bits(alone.run(), rows_of(together, rows), f"sequence {sequence}")


@pytest.mark.parametrize("name", [*LAYERS, "fp32"])
def test_single_split_bits_at_any_stage(name, isa, set_threads):
    assert_same_at_any_stage(LAYERS.get(name) or replace(LAYERS["bf16"], dtype=torch.float32), "cpu", set_threads)


def test_a_sparse_segment_may_be_empty(isa, serve, set_threads):
    call = replace(SCHEDULED["sparse-decode"], topk=4200).build()
    call.arguments["indices"][..., :1100] = call.arguments["indices"][..., 2000:3100] = -1
    with serve(isa, batch_invariant=True):
        set_threads(1)
        alone = verify(call)
        set_threads(9)
        assert_same_bits(call.run(), alone)


_GROWTH = """
import re, torch, attn_hal
from attn_hal.flash_attn import flash_attn_with_kvcache

def peak_kib(batch, keys=8192):
    table = torch.zeros(1, keys // 256, dtype=torch.int32).expand(batch, -1)
    q, k = torch.ones(batch, 1, 16, 32).bfloat16(), torch.ones(1, 256, 1, 32).bfloat16()
    with attn_hal.use("native", batch_invariant=True):
        flash_attn_with_kvcache(q, k, k, page_table=table, cache_seqlens=keys)
    return int(re.search(r"VmHWM: *(.+) kB", open("/proc/self/status").read())[1])

torch.set_num_threads(4)
before = peak_kib(4)
print(peak_kib(1000) - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_invariant_scratch_does_not_grow_with_the_batch(built):
    """Records of every split of these 1,000 sequences would take over 40 MiB."""
    assert int(subprocess.check_output([sys.executable, "-c", _GROWTH], timeout=120)) < 12 << 10


def share_of_other_threads(call):
    """Of the CPU time of some calls. Unlike a speed, it doesn't depend on the machine's load."""
    time.sleep(0.2)  # Idle OpenMP threads spin for a while.
    process, thread = time.process_time(), time.thread_time()
    while time.process_time() - process < 0.3:
        call.run()
    return 1 - (time.thread_time() - thread) / (time.process_time() - process)


@pytest.mark.parametrize("entry", ["torch_parallel_for", "gomp_parallel"])
def test_one_long_sequence_runs_on_torchs_threads(entry, built, serve, set_threads):
    if not getattr(built.pool, entry):
        pytest.skip(f"this torch has no {entry}")
    call = replace(LONG, q_lens=(1,), k_lens=(30_000,), kv_heads=1).build()
    with serve(replace(built, pool=Pool(**{entry: getattr(built.pool, entry)}))):
        set_threads(1)
        assert share_of_other_threads(call) < 0.1
        set_threads(4)
        assert share_of_other_threads(call) > 0.3
        verify(call)


def test_with_no_pool_the_caller_does_all_the_work(built, serve, set_threads):
    set_threads(4)
    with serve(replace(built, pool=Pool())):
        verify(LONG.build())
