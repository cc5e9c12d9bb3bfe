"""Host µs from a call's entry to its return: of resolving alone, and of an eager decode, beside FA3's if given.

python benchmarks/host_time.py [FOLDER of the binaries that peers.py takes]
"""

import statistics
import sys
import time
from typing import Any
from unittest import mock

import torch
from peers import fa3, load_peers

import attn_hal
from attn_hal.bench import load_suite, make_inputs, our_call
from attn_hal.bench.contenders import Call
from attn_hal.bench.machine import hardware_name, pick_device
from attn_hal.hal import registry
from attn_hal.hal.provider import Kernel, Provider
from attn_hal.hal.request import Op
from attn_hal.hal.signature import Feature, Signature

ROWS = ("decode-small", "decode-long", "decode-page64", "mla-h16")
# Few enough calls between syncs that the launch queue never fills and blocks the host.
CALLS, ROUNDS = 50, 15


class DoNothing(Provider):
    name = "torch"
    ops = frozenset(Op)
    features = frozenset(Feature)
    checks_indices = True

    def refusals(self, signature: Signature) -> list[str]:
        return []

    def bind(self, signature: Signature) -> Kernel:
        return lambda request: (None, None)


def host_us(calls: dict[str, tuple[Call, tuple[str, ...]]], device: torch.device) -> dict[str, float]:
    """The median for each call under its providers, taken in turns."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, (call, providers) in calls.items():
            with attn_hal.use(*providers, batch_invariant=False):
                call()
                getattr(torch, device.type).synchronize(device)
                start = time.perf_counter()
                for _ in range(CALLS):
                    call()
                samples[name].append(1e6 * (time.perf_counter() - start) / CALLS)
    return {name: statistics.median(times) for name, times in samples.items()}


def main() -> None:
    device = pick_device(None)
    with_fa3 = len(sys.argv) > 1 and load_peers(sys.argv[1])
    print(f"{hardware_name(device)}, torch {torch.__version__}: host µs per call")
    for workload in load_suite(rows=ROWS).values():
        on_gpu = device.type == "cuda"
        (inputs,) = make_inputs(workload if on_gpu else workload.tiny(), device, copies=1)
        call = our_call(inputs)
        # The choice is cached, so the stand-in need only be there for the first call.
        with (
            mock.patch.object(registry, "load", return_value=DoNothing()),
            attn_hal.use("torch", batch_invariant=False),
        ):
            call()
        calls: dict[str, Any] = {"resolving": (call, ("torch",))}
        with attn_hal.use("triton"):
            if on_gpu and attn_hal.explain(call).provider:
                calls["triton"] = call, ("triton",)
        if with_fa3:
            calls["FA3's bare op, planned"] = fa3(inputs), ()
            calls["FA3's bare op, unplanned"] = fa3(inputs, planned=False), ()
        print(f"{workload.name}: " + ", ".join(f"{name} {us:.1f}" for name, us in host_us(calls, device).items()))


if __name__ == "__main__":
    main()
