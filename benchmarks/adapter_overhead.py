"""Host time that a call through attn_hal adds to a vendor's Python function. Needs an SM90 GPU, and vLLM or flash_mla.

The function gets the very arguments that it gets through the adapter. The limit is 15 µs.
"""

import functools
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from types import FrameType
from typing import Any

import torch

import attn_hal
from attn_hal.conformance import cases

Run = Callable[[], Any]

_CALLS, _ROUNDS = 20, 101
_DECODE = replace(cases.DECODE, heads=32, kv_heads=8, dim=128, lse=False)
_SPECS: dict[str, cases.Spec] = {
    "paged decode": _DECODE,
    "paged decode, 4-D q": replace(_DECODE, packed_q=False),
    "paged decode, 4-D q and LSE": replace(_DECODE, packed_q=False, lse=True),
    "paged decode, into out": replace(_DECODE, packed_q=False, out=True),
    "extend": replace(_DECODE, q_lens=(5, 1, 70)),
    "varlen": replace(cases.PREFILL, lse=False),
    "dense MLA": cases.LATENT,
    "sparse decode": cases.SPARSE_DECODE,
    "sparse prefill": cases.SPARSE_PREFILL,
}
_ENTRY_POINTS = ("flash_attn_varlen_func", "flash_mla_with_kvcache", "flash_mla_sparse_fwd")


def vendor_call(ours: Run) -> Run:
    """The call of the vendor's function that `ours` makes."""
    seen = []

    def watch(frame: FrameType, event: str, _: Any) -> None:
        code, home = frame.f_code, frame.f_globals
        if event == "call" and code.co_name in _ENTRY_POINTS and not home["__name__"].startswith("attn_hal"):
            given = {name: frame.f_locals[name] for name in code.co_varnames[: code.co_argcount]}
            seen.append((home[code.co_name], given))

    sys.setprofile(watch)
    try:
        ours()
    finally:
        sys.setprofile(None)
    function, given = seen[0]
    arguments = list(given.values())
    if "tile_scheduler_metadata" in given and given["indices"] is None:
        plan = type(given["tile_scheduler_metadata"])  # Dense MLA plans in each call, since a plan may be stale.
        return lambda: function(*arguments[:5], plan(), *arguments[6:])
    return functools.partial(function, *arguments)


def microseconds(runs: dict[str, Run]) -> dict[str, float]:
    """Medians of interleaved bursts, each too short to fill the launch queue."""
    samples: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(_ROUNDS):
        for name, run in runs.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(_CALLS):
                run()
            samples[name].append((time.perf_counter() - start) / _CALLS * 1e6)
    return {name: statistics.median(each) for name, each in samples.items()}


def main() -> None:
    print(torch.cuda.get_device_name(), "torch", torch.__version__)
    for provider in ("vllm", "flash_mla"):
        for label, spec in _SPECS.items():
            call = spec.build("cuda")
            with attn_hal.use(provider):
                if attn_hal.explain(call.callable, **call.arguments).provider is None:
                    continue
                ours = functools.partial(call.callable, **call.arguments)
                times = microseconds({"ours": ours, "vendor": vendor_call(ours)})
            added = times["ours"] - times["vendor"]
            print(f"{provider}, {label}: adds {added:.1f} µs to the function's {times['vendor']:.1f}")


if __name__ == "__main__":
    main()
