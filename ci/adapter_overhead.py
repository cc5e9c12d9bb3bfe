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
from attn_hal.conformance import Call, cases

_CALLS, _ROUNDS = 20, 41
_DECODE = replace(cases.DECODE, heads=32, kv_heads=8, dim=128, lse=False)
_SPECS: dict[str, cases.Spec] = {
    "paged decode": _DECODE,
    "paged decode, 4-D q": replace(_DECODE, packed_q=False),
    "extend": replace(_DECODE, q_lens=(5, 1, 70)),
    "varlen": replace(cases.PREFILL, lse=False),
    "dense MLA": cases.LATENT,
    "sparse decode": cases.SPARSE_DECODE,
    "sparse prefill": cases.SPARSE_PREFILL,
}
_ENTRY_POINTS = ("flash_attn_varlen_func", "flash_mla_with_kvcache", "flash_mla_sparse_fwd")


def bare_op(call: Call) -> dict[str, Callable[[], Any]]:
    """The vendor's last torch op on the arguments that it is seen to get. Some builds have none."""
    seen = {}

    def watch(frame: FrameType, event: str, _: Any) -> None:
        op = frame.f_locals.get("self") if event == "call" and frame.f_code.co_name == "__call__" else None
        if isinstance(op, OpOverloadPacket | OpOverload) and not str(op).startswith("aten"):
            seen["op"] = functools.partial(op, *frame.f_locals["args"], **frame.f_locals["kwargs"])

    sys.setprofile(watch)
    call.run()
    sys.setprofile(None)
    return seen


def vendor_calls(call: Call) -> dict[str, Callable[[], Any]]:
    """The vendor's function on the arguments that it is seen to get."""
    seen = []

    def watch(frame: FrameType, event: str, _: Any) -> None:
        name, home = frame.f_code.co_name, frame.f_globals
        if event == "call" and name in _ENTRY_POINTS and not home["__name__"].startswith("attn_hal"):
            parameters = frame.f_code.co_varnames[: frame.f_code.co_argcount]
            given = {key: frame.f_locals[key] for key in parameters}
            seen.append((home[name], given))

    sys.setprofile(watch)
    call.run()
    sys.setprofile(None)
    function, given = seen[0]
    positional = functools.partial(function, *given.values())
    if "tile_scheduler_metadata" not in given or given["indices"] is not None:
        return {"function": positional}
    arguments, plan = list(given.values()), type(given["tile_scheduler_metadata"])
    return {"function": lambda: function(*arguments[:5], plan(), *arguments[6:]), "reusing a plan": positional}


def microseconds(contenders: dict[str, Callable[[], Any]]) -> dict[str, float]:
    """Medians of interleaved bursts, each too short to fill the launch queue."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(_ROUNDS):
        for name, run in contenders.items():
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
                call.run()
                ours = functools.partial(call.callable, **call.arguments)
                times = microseconds({"attn_hal": ours, **vendor_calls(call), **bare_op(call)})
            added = ", ".join(
                f"{times['attn_hal'] - times[name]:.1f} to the {name}" for name in ("function", "op") if name in times
            )
            cells = ", ".join(f"{name} {value:.1f}" for name, value in times.items())
            print(f"{provider}, {label}: adds {added} (µs: {cells})")


if __name__ == "__main__":
    main()
