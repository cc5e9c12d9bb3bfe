"""Clocks: graph replay on a GPU, wall time elsewhere, and the rates that give an estimate of a workload's time."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch

from attn_hal.bench.contenders import Call
from attn_hal.bench.inputs import last_level_cache_bytes
from attn_hal.bench.workload import Workload

GPU_REPEATS, CPU_REPEATS = 9, 11
_LEAST_CALLS_PER_GRAPH = 8
_SETTLING_SECONDS = 0.25

Key = TypeVar("Key")
# Given how many samples all contenders have taken, starts one more. What it returns reads the µs per call.
Sampler = Callable[[int], Callable[[], float]]


@functools.cache
def _capture_stream(device: torch.device) -> "torch.cuda.Stream":
    return torch.cuda.Stream(device)


def _graph_sampler(calls: Sequence[Call], device: torch.device) -> Sampler:
    # A graph holds only addresses. `sample` refers to this list, which keeps the calls' tensors and plans alive.
    captured = list(calls) * math.ceil(_LEAST_CALLS_PER_GRAPH / len(calls))
    graph, stream = torch.cuda.CUDAGraph(), _capture_stream(device)
    torch.cuda.synchronize(device)
    # Not `torch.cuda.graph`, which empties the allocator's cache each time.
    with torch.cuda.stream(stream):
        calls[0]()
        stream.synchronize()
        graph.capture_begin()
        try:
            for call in captured:
                call()
        finally:
            graph.capture_end()

    def sample(_: int) -> Callable[[], float]:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        with torch.cuda.stream(stream):
            start.record()
            graph.replay()
            end.record()

        def read() -> float:
            end.synchronize()
            return 1e3 * start.elapsed_time(end) / len(captured)

        return read

    return sample


def _wall_sampler(calls: Sequence[Call], device: torch.device) -> Sampler:
    synchronize = getattr(torch, device.type).synchronize

    def sample(turn: int) -> Callable[[], float]:
        synchronize(device)
        start = time.perf_counter()
        calls[turn % len(calls)]()
        synchronize(device)
        elapsed = time.perf_counter() - start
        return lambda: 1e6 * elapsed

    return sample


def sampler(calls: Sequence[Call], device: torch.device, capturable: bool = True) -> Sampler:
    """Prepare to time one contender, given its call on each copy of the inputs."""
    return (_graph_sampler if capturable and device.type == "cuda" else _wall_sampler)(calls, device)


def _settle_clocks(samplers: Sequence[Sampler]) -> None:
    """Under load a GPU soon meets its power limit and slows. A median must not fall on either side of that."""
    end = time.monotonic() + _SETTLING_SECONDS
    while samplers and time.monotonic() < end:
        for read in [sample(0) for sample in samplers]:
            read()


def interleave(samplers: Mapping[Key, Sampler], device: torch.device, repeats: int | None = None) -> dict[Key, float]:
    """Median µs per call. Contenders take turns in a rotating order, so that drift and heat fall on all alike."""
    keys = list(samplers)
    readers: dict[Key, list[Callable[[], float]]] = {key: [] for key in keys}
    if device.type == "cuda":
        _settle_clocks(list(samplers.values()))
    # The first round is a warm-up. Nothing is read until the end, so a GPU never waits for a launch.
    rounds = 1 + (repeats or (GPU_REPEATS if device.type == "cuda" else CPU_REPEATS))
    for turn in range(rounds * len(keys)):
        key = keys[(turn - turn // len(keys)) % len(keys)]
        readers[key].append(samplers[key](turn))
    return {key: statistics.median(read() for read in reads[1:]) for key, reads in readers.items()}


def time_calls(
    calls: Mapping[Key, Sequence[Call]], device: torch.device | str, repeats: int | None = None
) -> dict[Key, float]:
    """Median µs per call of each contender, given its call on each copy of the inputs."""
    where = torch.device(device)
    return interleave({key: sampler(rotation, where) for key, rotation in calls.items()}, where, repeats)


@dataclass(frozen=True)
class Rates:
    """What torch reaches on this device when it sums a large tensor, and when it multiplies large matrices."""

    read_gb_s: float
    gemm_tflop_s: float

    def floor_us(self, workload: Workload) -> float:
        return max(workload.bytes_moved / self.read_gb_s / 1e3, workload.flops / self.gemm_tflop_s / 1e6)


def measure_rates(device: torch.device | str) -> Rates:
    where = torch.device(device)

    def microseconds(call: Call, repeats: int = 5) -> float:
        return time_calls({"": [call]}, where, repeats)[""]

    def gemm(size: int, dtype: torch.dtype) -> float:
        a, b = torch.randn(2, size, size, device=where, dtype=dtype)
        return 2 * size**3 / microseconds(lambda: a @ b.T) / 1e6

    on_cpu = where.type == "cpu"
    data = torch.ones(max(4 * last_level_cache_bytes(where), 0 if on_cpu else 2 << 30) // 4, device=where)
    read = data.nbytes / microseconds(data.sum) / 1e3
    if not on_cpu:
        return Rates(read, gemm(8192, torch.bfloat16))
    # Without bf16 instructions, a CPU multiplies faster in float32.
    dtype = max(torch.bfloat16, torch.float32, key=lambda dtype: gemm(512, dtype))
    return Rates(read, gemm(4096 if torch.get_num_threads() >= 8 else 2048, dtype))
