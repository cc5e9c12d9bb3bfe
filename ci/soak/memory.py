"""Memory must not grow with the number of calls, nor with the number of different plans."""

import ctypes
import gc
import mmap
import random
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import torch
import typer

import attn_hal
from attn_hal.conformance import Merge
from attn_hal.conformance.cases import APPEND, DECODE, LATENT, SPARSE_PREFILL

_SPECS = (
    replace(APPEND, page_size=16),
    replace(LATENT, k_lens=(37, 1, 300)),
    replace(SPARSE_PREFILL, heads=16),
    Merge(),
)
_PARTS = 10
# The dispatcher's plans are bounded in number, but how many it holds at one moment varies.
_HOST_SLACK = 4 << 20


def _in_use(device: str) -> tuple[int, int]:
    """Resident bytes on the host (Linux), and the bytes that torch holds on the device."""
    gc.collect()
    getattr(ctypes.CDLL(None), "malloc_trim", lambda keep: None)(0)
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    return resident, 0 if device == "cpu" else torch.cuda.memory_reserved(device)


def memory(provider: str, device: str = "cpu", calls: Annotated[int, typer.Option(min=_PARTS)] = 100_000) -> None:
    """Make many calls, a quarter of them needing a new plan. Memory must not grow after the first tenth."""
    steady, changing = [spec.build(device) for spec in _SPECS], DECODE.build(device)
    choices, readings = random.Random(0), []
    with attn_hal.use(provider):
        for number in range(1, calls + 1):
            (choices.choice(steady) if number % 4 else changing.replace(max_seqlen_k=number)).run()
            if number % (calls // _PARTS) == 0:
                readings.append(_in_use(device))
                host, held = (size / 2**20 for size in readings[-1])
                print(f"{provider}-{device} after {number} calls: host {host:.1f} MiB, device {held:.1f}", flush=True)
    host_growth, device_growth = (last - first for first, last in zip(readings[0], readings[-1], strict=True))
    print(f"growth: host {host_growth / 2**20:+.1f} MiB, device {device_growth / 2**20:+.1f}")
    if host_growth > _HOST_SLACK or device_growth > 0:
        raise typer.Exit(1)
