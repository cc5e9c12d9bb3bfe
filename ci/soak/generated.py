"""Generated calls against the float64 oracle. A call is a function of its number, so any one can be run again."""

import random
import time
from collections import Counter
from typing import Annotated

import typer

import attn_hal
from attn_hal.conformance import Case, run_case
from attn_hal.conformance.cases import Spec
from attn_hal.hal import registry
from tests.conftest import Target
from tests.safety.generate import draw

# The most keys and the most sequences. The rare ones are long enough to be split, or more than a schedule's block.
_SCALES = ((40, 5),) * 9 + ((300, 5),) * 9 + ((3000, 3), (40, 70))
_REPORT_SECONDS = 10


def numbered_spec(number: int, provider: str, calls_per_kind: int) -> Spec:
    kind, size = random.Random(f"kind {number // calls_per_kind}"), random.Random(number)
    return draw(kind, size, provider, *size.choice(_SCALES))


def generated(
    provider: str,
    device: str = "cpu",
    calls: int = 100_000,
    first: Annotated[int, typer.Option(help="The first call's number. Give each process its own range.")] = 0,
    calls_per_kind: Annotated[int, typer.Option(min=1, help="Calls in a row that need the same kernels.")] = 1,
    batch_invariant: bool = False,
    seconds: Annotated[float, typer.Option(help="Stop early after this long.")] = float("inf"),
) -> None:
    """Put generated calls to a provider. A refusal counts as wrong where the provider promises the call."""
    target, counts = Target(provider, device), Counter[str]()
    started = reported = time.monotonic()

    def report() -> None:
        version = getattr(registry.load(provider), "version", lambda: None)()
        tally = ", ".join(f"{counts[status]} {status}" for status in ("pass", "refused", "WRONG"))
        print(f"{target} ({version}), {counts.total()} calls from {first}: {tally}", flush=True)

    with attn_hal.use(batch_invariant=batch_invariant):
        for number in range(first, first + calls):
            spec = numbered_spec(number, provider, calls_per_kind)
            status, detail = run_case(Case(str(number), "generated", spec), provider, device)
            if status == "refused" and target.promises(spec):
                status, detail = "WRONG", f"refused: {detail}"
            if status == "WRONG":
                print(f"call {number}: {detail}\n  {spec}", flush=True)
            counts[status] += 1
            if (now := time.monotonic()) > started + seconds:
                break
            if now > reported + _REPORT_SECONDS:
                reported = now
                report()
    report()
    if counts["WRONG"] or not counts["pass"]:
        raise typer.Exit(1)
