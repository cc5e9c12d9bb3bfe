"""Generated calls against the float64 oracle. A call is a function of its number, so any one can be run again."""

import multiprocessing
import random
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Annotated

import torch
import typer

import attn_hal
from attn_hal.cli.check import default_jobs
from attn_hal.conformance import Case, run_case
from attn_hal.conformance.cases import Spec
from attn_hal.hal import registry
from tests.conftest import Target
from tests.safety.generate import draw, draw_mixed

# The most keys and the most sequences. The rare ones are long enough to be split, or more than a schedule's block.
_SCALES = ((40, 5),) * 9 + ((300, 5),) * 9 + ((3000, 3), (40, 70))
_REPORT_SECONDS = 10
_GPU_CALLS_PER_KIND, _GPU_MIXED_EVERY = 25, 3
_LEAST_SHARE = 25


@dataclass(frozen=True)
class _Run:
    target: Target
    calls_per_kind: int
    mixed_every: int
    batch_invariant: bool
    deadline: float

    def spec(self, number: int) -> Spec:
        kind_number = number // self.calls_per_kind
        kind, size = random.Random(f"kind {kind_number}"), random.Random(number)
        if self.mixed_every and kind_number % self.mixed_every == 0:
            return draw_mixed(kind, size)
        return draw(kind, size, self.target.provider, *size.choice(_SCALES))

    def __call__(self, numbers: range) -> Counter[str]:
        counts = Counter[str]()
        with attn_hal.use(batch_invariant=self.batch_invariant):
            for number in numbers:
                if time.time() > self.deadline:
                    break
                spec = self.spec(number)
                case = Case(str(number), "generated", spec)
                status, detail = run_case(case, self.target.provider, self.target.device)
                if status == "refused" and self.target.promises(spec):
                    status, detail = "WRONG", f"refused: {detail}"
                if status == "WRONG":
                    print(f"call {number}: {detail}\n  {spec}", flush=True)
                counts[status] += 1
        return counts


def generated(
    provider: str,
    device: str = "cpu",
    calls: int = 100_000,
    first: Annotated[int, typer.Option(help="The first call's number.")] = 0,
    calls_per_kind: Annotated[
        int | None, typer.Option(min=1, help="Calls in a row that need the same kernels. Default: GPU 25, CPU 1.")
    ] = None,
    mixed_every: Annotated[
        int | None, typer.Option(min=0, help="One kind in this many is a large mixed batch. Default: GPU 3, CPU none.")
    ] = None,
    jobs: Annotated[int | None, typer.Option(min=1, help="Processes. Default: on a GPU, one per core.")] = None,
    batch_invariant: bool = False,
    seconds: Annotated[float, typer.Option(help="Stop early after this long.")] = float("inf"),
) -> None:
    """Put generated calls to a provider. A refusal counts as wrong where the provider promises the call."""
    target, counts, on_gpu = Target(provider, device), Counter[str](), device != "cpu"
    calls_per_kind = calls_per_kind or (_GPU_CALLS_PER_KIND if on_gpu else 1)
    mixed_every = _GPU_MIXED_EVERY * on_gpu if mixed_every is None else mixed_every
    jobs = jobs or (default_jobs([torch.device(device)]) if on_gpu else 1)
    run = _Run(target, calls_per_kind, mixed_every, batch_invariant, time.time() + seconds)
    # A process takes whole kinds, so that no two compile the same kernels.
    end, step = first + calls, calls_per_kind * max(_LEAST_SHARE // calls_per_kind, 1)
    shares = [range(max(at, first), min(at + step, end)) for at in range(first - first % step, end, step)]

    def report() -> None:
        version = getattr(registry.load(provider), "version", lambda: None)()
        tally = ", ".join(f"{counts[status]} {status}" for status in ("pass", "refused", "WRONG"))
        print(f"{target} ({version}), {counts.total()} calls from {first}: {tally}", flush=True)

    threads, reported = max(torch.get_num_threads() // jobs, 1), time.monotonic()
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), torch.set_num_threads, (threads,)) as pool:
        for tally in pool.map(run, shares):
            counts += tally
            if (now := time.monotonic()) > reported + _REPORT_SECONDS:
                reported = now
                report()
    report()
    if counts["WRONG"] or not counts["pass"]:
        raise typer.Exit(1)
