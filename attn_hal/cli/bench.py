"""`attn-hal bench`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.progress import Progress

from attn_hal.bench import Contender, Workload, baselines, load_suite, measure_rates, provider, run_workload
from attn_hal.bench.chart import check_chart_path, draw_chart
from attn_hal.bench.compiling import compile_ahead
from attn_hal.bench.machine import hardware_name, pick_device, usable_providers, versions
from attn_hal.bench.model import model_workloads
from attn_hal.bench.random_batches import random_batches
from attn_hal.bench.results import Cell, Report, Row
from attn_hal.bench.suite import select, suite_path
from attn_hal.bench.table import print_table
from attn_hal.cli.options import Model, PageSize, Ranks, require_model
from attn_hal.hal import registry
from attn_hal.hal.policy import current
from attn_hal.hal.settings import require_known, split_names


def bench(
    context: typer.Context,
    rows: Annotated[
        list[str] | None, typer.Option("--rows", "-r", help="Names or patterns, as in 'verify,mla-*'. Default: all.")
    ] = None,
    providers: Annotated[
        list[str] | None,
        typer.Option("--providers", "-p", help="As in 'triton,torch'. Default: all usable, less torch on a GPU."),
    ] = None,
    suite: Annotated[
        str, typer.Option(help="'standard', 'traffic', 'extra', 'sparse', or your own JSON file.")
    ] = "standard",
    device: Annotated[str | None, typer.Option(help="As in 'cpu' or 'cuda:1'. Default: a GPU if present.")] = None,
    batch_invariant: Annotated[bool, typer.Option("--batch-invariant", help="Time the batch-invariant mode.")] = False,
    repeats: Annotated[int | None, typer.Option(min=1, help="Samples per median. Default: GPU 9, CPU 11.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of the table.")] = False,
    save: Annotated[Path | None, typer.Option(dir_okay=False, help="Write the JSON here after every row.")] = None,
    load: Annotated[Path | None, typer.Option(help="Show a saved run, and time nothing.")] = None,
    chart: Annotated[Path | None, typer.Option(dir_okay=False, help="Draw a chart here (.svg, .png, .pdf).")] = None,
    random: Annotated[int | None, typer.Option(min=1, help="Draw this many serving batches, for a suite.")] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="Of --random. Default: 0.")] = None,
    model: Model = None,
    ranks: Ranks = None,
    page_size: PageSize = None,
) -> None:
    """Time every usable provider beside its peers, after checking that their outputs agree."""
    try:
        _check_outputs({"--suite": suite_path(suite), "--load": load}, {"--save": save, "--chart": chart})
        if random and suite != "standard":
            raise ValueError("--random draws its own rows, so it takes no --suite")
        require_model(model, ranks, page_size)
        if model and (random or load or suite != "standard"):
            raise ValueError("--model has its own rows, so it takes no --suite, --random or --load")
        if seed is not None and not random:
            raise ValueError("--seed has no meaning without --random")
        if chart:
            check_chart_path(chart)
        if load:
            if rows or providers or device or batch_invariant or repeats or save or random or suite != "standard":
                raise ValueError("--load times nothing, so it takes only --json and --chart")
            report = Report.load(load)
        else:
            where = pick_device(device)
            patterns = [part.strip() for row in rows or () for part in row.split(",")]
            kind = "cpu" if where.type == "cpu" else "gpu"
            if model:
                listed = model_workloads(model, ranks or 1, page_size or 1, kind)
            else:
                listed = random_batches(random, seed or 0, kind) if random else load_suite(suite, kind)
            workloads = select(listed, patterns, kind)
            names = split_names(providers or ()) or usable_providers(where)
            require_known("--providers", tuple(names), registry.default_order())
            batch_invariant = batch_invariant or current.get().batch_invariant
            # The scripts in benchmarks/ run this command with their peers as the context's object.
            peers = context.obj if isinstance(context.obj, list) else []
            # SDPA empties a CPU's caches for whoever runs next, which would not be each of the others equally often.
            others = peers if peers and where.type == "cpu" else [*peers, *baselines(where)]
            contenders = [*(provider(name, batch_invariant) for name in names), *others]
            report = _run(list(workloads.values()), contenders, where, batch_invariant, repeats, save)
        if as_json:
            typer.echo(report.to_json())
        else:
            print_table(report)
        if chart:
            draw_chart(report, chart)
    except (OSError, ValueError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(2) from None
    if not report.sound:
        raise typer.Exit(1)


def _check_outputs(inputs: dict[str, Path | None], outputs: dict[str, Path | None]) -> None:
    taken = {option: path for option, path in inputs.items() if path}
    for option, path in outputs.items():
        if path is None:
            continue
        if not path.parent.is_dir():
            raise ValueError(f"{path} can't be written: there is no folder {path.parent}")
        for other, used in taken.items():
            if path.samefile(used) if path.exists() and used.exists() else path.resolve() == used.resolve():
                raise ValueError(f"{option} is {path}, which would overwrite the file of {other}")
        taken[option] = path


def _run(
    workloads: Sequence[Workload],
    contenders: Sequence[Contender],
    device: torch.device,
    batch_invariant: bool,
    repeats: int | None,
    save: Path | None,
) -> Report:
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    # Refreshed by hand: a thread that redraws would disturb the timing.
    with Progress(console=console, transient=True, auto_refresh=False, redirect_stdout=False) as progress:
        task = progress.add_task("compiling", total=len(workloads))
        if device.type != "cpu" and any(each.name == "triton" for each in contenders):
            compile_ahead(workloads, "triton", device, batch_invariant)
        progress.update(task, description="read and GEMM rates", refresh=True)
        rates = measure_rates(device)
        report = Report(hardware_name(device), versions(device), rates.read_gb_s, rates.gemm_tflop_s, batch_invariant)
        for done, workload in enumerate(workloads):
            progress.update(task, description=workload.name.replace("[", r"\["), completed=done, refresh=True)
            try:
                row = run_workload(workload, contenders, device, rates, repeats)
            except RuntimeError as error:  # Most likely the inputs don't fit in memory.
                failure = Cell(peer=False, status="failed", note=str(error).partition("\n")[0])
                row = Row(workload.name, {each.name: failure for each in contenders if not each.peer})
            report.rows.append(row)
            if not console.is_terminal:
                console.print(str(row))
            if save:
                save.write_text(report.to_json() + "\n")
    return report
