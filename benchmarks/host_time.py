"""Host µs from a call's entry to its return: of resolving alone, of an eager decode, and of a call with new sizes.

python benchmarks/host_time.py [FOLDER of the binaries that peers.py takes]
"""

import contextlib
import functools
import statistics
import sys
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from peers import fa3, load_peers

import attn_hal
from attn_hal.bench import load_suite, make_inputs, our_call
from attn_hal.bench.contenders import Call
from attn_hal.bench.machine import hardware_name, pick_device
from attn_hal.flash_attn import flash_attn_with_kvcache
from attn_hal.hal import registry
from attn_hal.hal.ops import Feature, Op, Signature
from attn_hal.hal.provider import Kernel, Provider
from attn_hal.warming import warm

ROWS = ("decode-small", "decode-long", "decode-page64", "mla-h16")
# Few enough calls between syncs that the launch queue never fills and blocks the host.
CALLS, ROUNDS = 50, 15
NEW_SIZES = 5000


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


def layer_calls(device: torch.device) -> dict[str, Iterator[Call]]:
    """Calls of one layer: the same one over and over, and calls whose sizes no call before them had.

    A CPU's time includes its kernel's, so there the layer is tiny and the token counts stay small.
    """
    on_gpu, most = device.type == "cuda", NEW_SIZES + 64
    batch, heads, kv_heads, dim, keys = (8, 32, 8, 128, 32) if on_gpu else (2, 2, 1, 32, 8)
    q = torch.zeros(most, heads, dim, dtype=torch.bfloat16, device=device)
    cache = torch.zeros(most, 1, kv_heads, dim, dtype=torch.bfloat16, device=device)
    offsets = torch.arange(batch + 1, dtype=torch.int32, device=device)
    table = torch.arange(most, dtype=torch.int32, device=device).repeat(batch, 1)
    lengths = torch.full_like(offsets[1:], keys)

    def call(tokens: int, width: int) -> Call:
        given = {"page_table": table[:, :width], "cache_seqlens": lengths, "cu_seqlens_q": offsets * tokens // batch}
        given |= {"max_seqlen_q": -(-tokens // batch), "causal": True}
        return functools.partial(flash_attn_with_kvcache, q[:tokens], cache, cache, **given)

    sizes = range(64, most)
    return {
        "repeated": (call(batch, keys) for _ in sizes),
        "new table width": (call(batch, n) for n in sizes),
        "new token count": (call(n, keys) if on_gpu else call(batch + 1 + n % 4, keys + n // 4) for n in sizes),
    }


def report_new_sizes(label: str, device: torch.device) -> None:
    """Under the overrides in force, with the kinds of call taking turns."""
    warm([next(calls) for calls in layer_calls(device).values()])
    kinds = layer_calls(device)
    times: dict[str, list[float]] = {name: [] for name in kinds}
    for step, calls in enumerate(zip(*kinds.values(), strict=True)):
        for name, call in zip(kinds, calls, strict=True):
            start = time.perf_counter()
            call()
            times[name].append(1e6 * (time.perf_counter() - start))
        if step % 16 == 0:
            getattr(torch, device.type).synchronize(device)
    # The first calls of a layer validate it and choose its provider.
    figures = (f"{name} {statistics.median(each):.1f} (longest {max(each[1:]):.0f})" for name, each in times.items())
    print(f"{label}, medians of {NEW_SIZES:,} calls: {', '.join(figures)}")


@contextlib.contextmanager
def resolving_only() -> Iterator[None]:
    with mock.patch.object(registry, "load", return_value=DoNothing()), attn_hal.use("torch", batch_invariant=False):
        yield


def main() -> None:
    device = pick_device(None)
    with_fa3 = len(sys.argv) > 1 and load_peers(sys.argv[1])
    print(f"{hardware_name(device)}, torch {torch.__version__}: host µs per call")
    for workload in load_suite(rows=ROWS).values():
        on_gpu = device.type == "cuda"
        (inputs,) = make_inputs(workload if on_gpu else workload.tiny(), device, copies=1)
        call = our_call(inputs)
        # The choice is cached, so the stand-in need only be there for the first call.
        with resolving_only():
            call()
        calls: dict[str, Any] = {"resolving": (call, ("torch",))}
        with attn_hal.use("triton"):
            if on_gpu and attn_hal.explain(call).provider:
                calls["triton"] = call, ("triton",)
        if with_fa3:
            calls["FA3's bare op, planned"] = fa3(inputs), ()
            calls["FA3's bare op, unplanned"] = fa3(inputs, planned=False), ()
        print(f"{workload.name}: " + ", ".join(f"{name} {us:.1f}" for name, us in host_us(calls, device).items()))
    with resolving_only():
        report_new_sizes("resolving", device)
    provider = "triton" if device.type == "cuda" else "native"
    with attn_hal.use(provider, batch_invariant=False):
        attn_hal.warmup(heads=32, kv_heads=8, head_size=128, device=device)
        report_new_sizes(provider, device)


if __name__ == "__main__":
    main()
