"""`attn-hal check`."""

import fnmatch
import json
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.markup import escape
from rich.progress import Progress
from rich.table import Table

from attn_hal.bench.model import model_cases
from attn_hal.cli.check_worker import outcomes
from attn_hal.cli.options import AsJson, Devices, Model, PageSize, Ranks, pick_devices, require_model, usage_errors
from attn_hal.conformance import CASES, Case
from attn_hal.hal import registry
from attn_hal.hal.resolver import DISABLED, obstacle_of
from attn_hal.hal.settings import device_info, require_known, settings, split_names

_MOST_JOBS = 16
_GPU_BYTES_PER_JOB = 3 << 30  # A context, the kernels and the oracle's scores.
# The providers that compile a kernel for each case, and so gain from several processes.
_COMPILING = ("triton", "flashinfer", "aiter", "deep_gemm")

Target = tuple[str, torch.device]


@dataclass(frozen=True)
class Result:
    provider: str
    device: str
    feature: str
    case: str
    status: str
    detail: str


def check(
    providers: Annotated[
        list[str] | None,
        typer.Option("--provider", "-p", help="It must serve something. Default: all that are usable."),
    ] = None,
    devices: Devices = None,
    patterns: Annotated[
        list[str] | None, typer.Option("--cases", "-c", help="Names or patterns, as in 'decode-*,mla-*'. Default: all.")
    ] = None,
    jobs: Annotated[
        int | None, typer.Option(min=1, help="Processes at a time. Default: one per core, up to 16.")
    ] = None,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Give the reason for each refusal.")] = False,
    as_json: AsJson = False,
    model: Model = None,
    ranks: Ranks = None,
    page_size: PageSize = None,
) -> None:
    """Check this machine's providers against a float64 oracle.

    Exits with 1 if any answer is WRONG, or if a provider that was asked for served nothing.
    """
    with usage_errors():
        asked = split_names(providers or ())
        require_known("--provider", asked, registry.names())
        require_model(model, ranks, page_size)
        cases = _pick_cases(patterns, model_cases(model, ranks or 1, page_size or 1) if model else CASES)
        targets, skipped = _targets(asked, pick_devices(devices))
    results = _run(targets, cases, jobs)
    idle = [name for name in asked if all(each.status == "refused" for each in results if each.provider == name)]
    ok = not idle and any(each.status == "pass" for each in results) and all(each.status != "WRONG" for each in results)
    if as_json:
        used = {str(device): str(device_info(device)) for _, device in targets}
        report = {"ok": ok, "devices": used, "served_nothing": idle, "skipped": skipped}
        typer.echo(json.dumps(report | {"results": [asdict(each) for each in results]}, indent=2))
    else:
        _print(results, skipped, idle, verbose)
    raise typer.Exit(0 if ok else 1)


def _pick_cases(texts: list[str] | None, offered: Sequence[Case]) -> list[Case]:
    patterns = [pattern for text in texts or () for pattern in text.lower().replace(",", " ").split()] or ["*"]

    def matches(case: Case, pattern: str) -> bool:
        return pattern == case.feature or fnmatch.fnmatchcase(case.name, pattern)

    for pattern in patterns:
        if not any(matches(case, pattern) for case in offered):
            features = ", ".join(dict.fromkeys(case.feature for case in offered))
            raise ValueError(f"--cases has {pattern!r}, expected a case's name, a pattern, or one of: {features}")
    return [case for case in offered if any(matches(case, pattern) for pattern in patterns)]


def _targets(asked: Sequence[str], devices: Sequence[torch.device]) -> tuple[list[Target], dict[str, str]]:
    """Each provider on each device where it is usable, and why the other providers are usable nowhere."""
    targets, skipped = [], {}
    for name in asked or registry.default_order():
        if not asked and name in settings().disable:
            skipped[name] = DISABLED
            continue
        obstacles = {device: obstacle_of(name, device, named=False) for device in devices}
        if asked and all(obstacles.values()):  # Only now is Triton's slow interpreter worth a turn.
            obstacles = {device: obstacle_of(name, device) for device in devices}
        targets += [(name, device) for device, obstacle in obstacles.items() if not obstacle]
        if all(obstacles.values()):
            skipped[name] = "; ".join(dict.fromkeys(map(str, obstacles.values())))
    return targets, skipped


def default_jobs(devices: Sequence[torch.device]) -> int:
    """A process for each core, as far as the GPUs' memory goes."""
    memories = [torch.cuda.get_device_properties(device).total_memory for device in devices if device.type == "cuda"]
    fitting = [max(memory // _GPU_BYTES_PER_JOB, 1) for memory in memories]
    return min(device_info(torch.device("cpu")).cores, _MOST_JOBS, *fitting)


def _run(targets: Sequence[Target], cases: Sequence[Case], jobs: int | None) -> list[Result]:
    cores = device_info(torch.device("cpu")).cores
    jobs = jobs or default_jobs([device for _, device in targets])
    shares = {name: min(jobs, len(cases)) if name in _COMPILING else 1 for name, _ in targets}
    tasks = [(name, device, cases[at :: shares[name]]) for name, device in targets for at in range(shares[name])]
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        bar = progress.add_task("Checking", total=len(targets) * len(cases))

        def work(name: str, device: torch.device, share: Sequence[Case]) -> list[Result]:
            results = []
            for case, outcome in outcomes(name, device, share, max(cores // jobs, 1)):
                results.append(Result(name, str(device), case.feature, case.name, *outcome))
                progress.advance(bar)
            return results

        with ThreadPoolExecutor(jobs) as pool:
            found = [each for results in pool.map(lambda task: work(*task), tasks) for each in results]
    by_key = {(each.provider, each.device, each.case): each for each in found}
    return [by_key[name, str(device), case.name] for name, device in targets for case in cases]


def _cell(results: Sequence[Result]) -> str:
    count = Counter(each.status for each in results)
    if count["WRONG"]:
        return f"[bold red]WRONG {count['WRONG']}/{len(results)}[/]"
    return f"[green]pass[/] {count['pass']}/{len(results)}" if count["pass"] else "[dim]refused[/]"


def _print(results: Sequence[Result], skipped: dict[str, str], idle: Sequence[str], verbose: bool) -> None:
    console = Console(highlight=False)
    for device in dict.fromkeys(each.device for each in results):
        here = [each for each in results if each.device == device]
        names = list(dict.fromkeys(each.provider for each in here))
        console.print(f"[bold]{device}[/]: {escape(str(device_info(torch.device(device))))}")
        table = Table("feature", *names)
        for feature in dict.fromkeys(each.feature for each in here):
            row = [each for each in here if each.feature == feature]
            table.add_row(feature, *(_cell([each for each in row if each.provider == name]) for name in names))
        console.print(table)
    lines = [f"{name} was not checked: {reason}" for name, reason in skipped.items()]
    for status in ("refused",) * verbose + ("WRONG",):
        lines += [
            f"{status} {each.provider} on {each.device}, {each.case}: {each.detail}"
            for each in results
            if each.status == status
        ]
    count = Counter(each.status for each in results)
    lines += [f"{name} served nothing" for name in idle]
    lines.append(f"{count['pass']} passed, {count['refused']} refused, {count['WRONG']} WRONG")
    console.print("\n".join(lines), markup=False, soft_wrap=True)
