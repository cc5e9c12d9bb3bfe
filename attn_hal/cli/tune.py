"""`attn-hal tune`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

from attn_hal.bench.machine import pick_device, usable_providers
from attn_hal.bench.model import model_workloads
from attn_hal.bench.tuning import Change, Tuner
from attn_hal.cli.options import MODEL_HELP, PageSize, Ranks, usage_errors
from attn_hal.hal import profile, registry
from attn_hal.hal.settings import require_known, settings, split_names


def tune(
    model: Annotated[str, typer.Option(help=MODEL_HELP)],
    ranks: Ranks = None,
    page_size: PageSize = None,
    output: Annotated[Path, typer.Option("--output", "-o", dir_okay=False, help="The profile to write.")] = Path(
        "attn-hal-profile.json"
    ),
    providers: Annotated[
        list[str] | None, typer.Option("--providers", "-p", help="Default: all usable, less torch on a GPU.")
    ] = None,
    device: Annotated[str | None, typer.Option(help="As in 'cpu' or 'cuda:1'. Default: a GPU if present.")] = None,
    minutes: Annotated[float, typer.Option(min=0, help="No round of the kernel's settings starts after this.")] = 3,
) -> None:
    """Time every usable provider, and the portable kernel's settings, on one model's layers. Write a profile."""
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    with usage_errors():
        if settings().batch_invariant:
            raise ValueError("ATTN_HAL_BATCH_INVARIANT is on, and that mode takes no profile")
        _check_output(output)
        where = pick_device(device)
        workloads = model_workloads(model, ranks or 1, page_size or 1, "cpu" if where.type == "cpu" else "gpu")
        names = split_names(providers or ()) or [n for n in usable_providers(where) if n not in settings().disable]
        require_known("--providers", names, registry.names())
        tuner = Tuner(where, names, lambda step: console.print(f"... {step}"))
        changes = tuner.run(list(workloads.values()), 60 * minutes)
    _print(changes)
    for fault in tuner.faults:
        console.print(f"Left out: {fault}")
    if not any(change.after[1] for change in changes):
        console.print("No provider served the model, so no profile was written.")
        raise typer.Exit(1)
    try:
        tuner.profile.write(output)
    except OSError as error:
        console.print(f"attn-hal: {output} can't be written: {error.strerror}")
        raise typer.Exit(2) from None
    typer.echo(f"To use it, set ATTN_HAL_PROFILE={output.resolve()}")


def _check_output(path: Path) -> None:
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise ValueError(f"{path} can't be written: {path.parent} is no folder that you may write to")
    if path.exists():
        try:
            profile.read(path)
        except ValueError as error:
            raise ValueError(f"--output would overwrite another file. {error}") from None


def _print(changes: Sequence[Change]) -> None:
    table = Table("row", "before", "µs", "after", "µs", "speed")
    for change in changes:
        (old, old_us), (new, new_us) = change.before, change.after
        cells = [old or "nobody", old_us and f"{old_us:.1f}", new or "nobody", new_us and f"{new_us:.1f}"]
        table.add_row(
            change.workload, *(cell or "" for cell in cells), f"{old_us / new_us:.2f}×" if old_us and new_us else ""
        )
    Console(highlight=False).print(table)
