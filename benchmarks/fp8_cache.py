"""An FP8 cache beside a bf16 one on the CPU's `native` kernels, taking turns so that a noisy machine slows both alike.

python benchmarks/fp8_cache.py [THREADS ...]
"""

import sys
from dataclasses import replace

import torch

import attn_hal
from attn_hal.bench import load_suite, make_inputs, our_call, time_calls
from attn_hal.bench.machine import hardware_name
from attn_hal.hal import registry

ROWS = ("cpu-decode", "cpu-mla-h16", "cpu-mla-h128", "cpu-extend")
CACHES = {"bf16": False, "FP8": True, "FP8 with a bf16 q": "cache"}
REPEATS = 41
CPU = torch.device("cpu")


def main() -> None:
    threads = [int(count) for count in sys.argv[1:]] or [torch.get_num_threads()]
    for workload in load_suite(kind="cpu", rows=ROWS).values():
        calls = {
            name: [our_call(inputs) for inputs in make_inputs(replace(workload, fp8=fp8), CPU)]
            for name, fp8 in CACHES.items()
        }
        for count in threads:
            torch.set_num_threads(count)
            with attn_hal.use("native"):
                times = time_calls(calls, CPU, REPEATS)
            plain = times.pop("bf16")
            ratios = ", ".join(f"{name} {plain / time:.3f}× its speed" for name, time in times.items())
            machine = f"{hardware_name(CPU)}, {registry.load('native').version()}"
            print(f"{machine}: {workload.name}: bf16 {plain:,.0f} µs, {ratios}", flush=True)


if __name__ == "__main__":
    main()
