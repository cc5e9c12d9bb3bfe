"""A race shows as a call whose bits change from one run to the next."""

from typing import Annotated

import typer

import attn_hal
from tests.safety.kernels import ONE_CALL_PER_KERNEL, assert_repeats


def repeats(
    provider: str,
    device: str = "cpu",
    times: Annotated[int, typer.Option(min=1)] = 1000,
    kernels: Annotated[str, typer.Option(help="Names, between commas.")] = ",".join(ONE_CALL_PER_KERNEL),
) -> None:
    """Check one call of each kernel against the oracle, then repeat it and compare the bits."""
    failed = False
    for name in kernels.split(","):
        try:
            with attn_hal.use(provider):
                assert_repeats(ONE_CALL_PER_KERNEL[name].build(device), times)
            verdict = f"{times} identical repeats"
        except AssertionError as error:
            failed, verdict = True, f"WRONG: {error}"
        print(f"{provider}-{device} {name}: {verdict}", flush=True)
    if failed:
        raise typer.Exit(1)
