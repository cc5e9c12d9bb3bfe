"""Threads, tasks and streams may call at once."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

import attn_hal
from attn_hal.conformance import compare, verify
from attn_hal.conformance.cases import DECODE, EXTEND
from tests.safety.kernels import ONE_CALL_PER_KERNEL, assert_same_bits, served


def provider_for(call):
    return attn_hal.explain(call.callable, **call.arguments).provider


@pytest.mark.parametrize("threads", [1, 3])
def test_thread_counts(threads, fast_target, set_threads):
    set_threads(threads)
    verify(replace(EXTEND, q_lens=(1, 15, 17, 31, 33), k_lens=(1, 15, 17, 31, 33)).build(fast_target.device))
    verify(ONE_CALL_PER_KERNEL["decode"].build(fast_target.device))


def test_threads_call_at_once(fast_target):
    """Pairs of them have one geometry, and so share whatever is remembered for it."""
    specs = [replace(ONE_CALL_PER_KERNEL[name], seed=seed) for name in ("decode", "extend", "mla") for seed in (1, 2)]
    calls, start = [spec.build(fast_target.device) for spec in specs], threading.Barrier(len(specs), timeout=60)
    on_gpu = fast_target.device == "cuda"

    def work(call):
        with attn_hal.use(fast_target.provider), torch.cuda.stream(torch.cuda.Stream()) if on_gpu else nullcontext():
            start.wait()
            results = [call.run() for _ in range(50 if on_gpu else 5)]
            compare(call, results[0])
            for later in results[1:]:
                assert_same_bits(later, results[0])

    if on_gpu:
        torch.cuda.synchronize()
    with ThreadPoolExecutor(len(calls)) as pool:
        list(pool.map(work, calls))


def test_use_is_local_to_its_thread():
    call, meeting = DECODE.build(), threading.Barrier(2, timeout=60)

    def work(invariant):
        with attn_hal.use("torch", batch_invariant=invariant):
            meeting.wait()
            provider = provider_for(call)
            meeting.wait()
        return provider

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, [False, True])) == ["torch", None]


def test_use_is_local_to_its_task():
    call = DECODE.build()

    async def work(invariant):
        with attn_hal.use("torch", batch_invariant=invariant):
            await asyncio.sleep(0)
            return provider_for(call)

    async def both():
        return await asyncio.gather(work(False), work(True))

    assert asyncio.run(both()) == ["torch", None]


@pytest.mark.parametrize("name", ["decode", "append", "mla", "sparse-prefill", "merge"])
def test_work_goes_on_the_current_stream(name, gpu_target):
    call = served(ONE_CALL_PER_KERNEL[name].build("cuda"))
    expected, query = verify(call), call.arguments["v_a" if name == "merge" else "q"]
    values = query.clone()
    query.fill_(float("nan"))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # A kernel on any other stream would start meanwhile, and read NaN.
        query.copy_(values)
        assert_same_bits(call.run(), expected)


def test_tensors_on_another_gpu(gpu_target):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with torch.cuda.device(0):
        verify(served(ONE_CALL_PER_KERNEL["decode"].build("cuda:1")))
