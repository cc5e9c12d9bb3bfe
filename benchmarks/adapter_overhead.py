"""Host time that a call through attn_hal adds to a vendor's kernel. Needs an SM90 GPU, and vLLM or flash_mla.

The vendor's Python function, and the torch op under it, get the very arguments that they get through the adapter.
FlashMLA's dense decode is also timed reusing a plan, as the later layers of a model do when they call it directly.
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
from torch._ops import OpOverload, OpOverloadPacket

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


def first_seen(run: Run, find: Callable[[FrameType], Any]) -> Any:
    """What `find` makes of the first Python call, during `run`, that it makes anything of."""
    seen = []
    sys.setprofile(lambda frame, event, _: seen.append(find(frame)) if event == "call" else None)
    try:
        run()
    finally:
        sys.setprofile(None)
    return next(filter(None, seen), None)


def vendor_function(frame: FrameType) -> tuple[Callable[..., Any], dict[str, Any]] | None:
    code, home = frame.f_code, frame.f_globals
    if code.co_name not in _ENTRY_POINTS or home["__name__"].startswith("attn_hal"):
        return None
    return home[code.co_name], {name: frame.f_locals[name] for name in code.co_varnames[: code.co_argcount]}


def vendor_op(frame: FrameType) -> Run | None:
    op = frame.f_locals.get("self") if frame.f_code.co_name == "__call__" else None
    if not isinstance(op, OpOverloadPacket | OpOverload) or str(op).startswith("aten"):
        return None
    return functools.partial(op, *frame.f_locals["args"], **frame.f_locals["kwargs"])


def contenders(ours: Run) -> dict[str, Run]:
    """`ours` must not have run yet: later calls don't enter the vendor's Python. Some builds have no op."""
    function, given = first_seen(ours, vendor_function)
    arguments = list(given.values())
    planned = functools.partial(function, *arguments)
    runs = {"attn_hal": ours, "function": planned, "op": first_seen(planned, vendor_op)}
    if "tile_scheduler_metadata" in given and given["indices"] is None:
        plan = type(given["tile_scheduler_metadata"])
        runs["function"] = lambda: function(*arguments[:5], plan(), *arguments[6:])
        runs["op"], runs["op, reusing a plan"] = first_seen(runs["function"], vendor_op), runs["op"]
    return {name: run for name, run in runs.items() if run is not None}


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
                times = microseconds(contenders(functools.partial(call.callable, **call.arguments)))
            bare = "op" if "op" in times else "function"
            cells = ", ".join(f"{name} {value:.1f}" for name, value in times.items())
            print(f"{provider}, {label}: adds {times['attn_hal'] - times[bare]:.1f} to the {bare} (µs: {cells})")


if __name__ == "__main__":
    main()
