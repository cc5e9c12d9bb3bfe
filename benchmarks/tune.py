"""Times launch settings of the Triton kernels beside today's, and beside the peers. Needs a GPU.

    python benchmarks/tune.py [--peers FOLDER] 'decode-*:block_n=64,stages=3' 'mla-h16:portable=1' 'prefill-*:'

A trial is a pattern of rows, and fields of `Tile` to change; `combine.block_m` is the combine kernel's. `portable=1`
leaves the Gluon kernels out, `batch_invariant=1` and `shared_prefix=1` set those modes, and an upper-case name sets a
constant of the planner. `after_plain=1` puts a small kernel without PDL before each call, and counts its time too.
Trials compile in parallel, and a crash or a hang costs one row.
"""

import argparse
import ast
import contextlib
import dataclasses
import fnmatch
import functools
import multiprocessing
import os
import signal
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from peers import load_peers

from attn_hal.bench import Contender, Inputs, random_batches
from attn_hal.bench.contenders import Call, our_call
from attn_hal.bench.inputs import make_inputs
from attn_hal.bench.runner import run_workload
from attn_hal.bench.suite import BUILT_IN, load_suite
from attn_hal.bench.timing import measure_rates
from attn_hal.fallbacks.triton import plan, plan_line, plan_queued, variants
from attn_hal.fallbacks.triton.target import target_of
from attn_hal.hal.dispatch import request_of
from attn_hal.hal.policy import use

ROWS = {name: workload for suite in BUILT_IN for name, workload in load_suite(suite).items()}
ROW_SECONDS = 25


@contextlib.contextmanager
def changed(settings: dict[str, Any]) -> Iterator[None]:
    fields = {name: value for name, value in settings.items() if name.islower()}
    preferred = variants._preferred

    def choose(variant: variants.Variant, *others: Any) -> Any:
        function, tile = preferred(variant, *others)
        kind = {"COMBINE": "combine", "PLAN": "plan", "FIND": "find"}.get(variant.name.partition("_")[0], "")
        own = {name.rpartition(".")[2]: value for name, value in fields.items() if name.rpartition(".")[0] == kind}
        return function, dataclasses.replace(tile, **own)

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(variants, "_preferred", choose))
        for name in settings.keys() - fields.keys():
            owner = next(each for each in (plan, plan_line, plan_queued, variants) if hasattr(each, f"_{name}"))
            stack.enter_context(mock.patch.object(owner, f"_{name}", settings[name]))
        yield


def bind(trial: str, inputs: Inputs) -> Call:
    settings = {name: ast.literal_eval(value) for name, value in (s.split("=") for s in trial.split(",") if s)}
    with use(batch_invariant=bool(settings.pop("batch_invariant", False))):
        request, signature = request_of(our_call(inputs))
    signature = dataclasses.replace(signature, shares_prefixes=bool(settings.pop("shared_prefix", False)))
    target = target_of(inputs.q.device)
    if settings.pop("portable", False):
        target = dataclasses.replace(target, gluon=False)
    counter = torch.zeros(1, device=inputs.q.device) if settings.pop("after_plain", False) else None
    with changed(settings):
        call = functools.partial(plan.AttentionPlanner(signature, target).plan(request), request)
    return call if counter is None else lambda: (counter.add_(1), call())[1]


def compile_trial(job: tuple[str, str]) -> None:
    with contextlib.suppress(Exception):  # The timed run reports it.
        bind(job[1], make_inputs(ROWS[job[0]], "cuda", copies=1)[0])
    torch.cuda.empty_cache()


def time_rows(trials: dict[str, list[str]], peers: str | None, started: Any) -> None:
    others, start = load_peers(peers) if peers else [], time.monotonic()
    rates = measure_rates("cuda")
    print(torch.cuda.get_device_name(), rates, flush=True)
    for name in list(trials)[started.value :]:
        started.value += 1
        signal.alarm(ROW_SECONDS)
        ours = [Contender(trial or "today", functools.partial(bind, trial), peer=False) for trial in trials[name]]
        row = run_workload(ROWS[name], [*others, *ours], "cuda", rates)
        best = min((cell.us for cell in row.cells.values() if cell.peer and cell.us), default=row.floor_us)
        print(f"{name}: estimate {row.floor_us:.1f}, at {time.monotonic() - start:.0f} s")
        for label, cell in row.cells.items():
            if cell.status != "skipped":
                timing = f"{cell.us:8.1f} {best / cell.us:5.2f}x" if cell.us and best else ""
                print(f"  {timing} {label} {cell.note or ''}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, fromfile_prefix_chars="@")
    parser.add_argument("trials", nargs="+")
    parser.add_argument("--peers")
    parser.add_argument("--random", type=int, default=0, help="add this many drawn batches to the rows")
    parser.add_argument("--suite", help="add this file's rows")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    ROWS.update(random_batches(options.random, options.seed))
    ROWS.update(load_suite(options.suite) if options.suite else {})
    trials: dict[str, list[str]] = {}
    for pattern, _, trial in (text.partition(":") for text in options.trials):
        for name in fnmatch.filter(ROWS, pattern):
            trials[name] = list(dict.fromkeys([*trials.get(name, [""]), trial]))
    processes, start = multiprocessing.get_context("fork"), time.monotonic()
    jobs = [(name, trial) for name in trials for trial in trials[name]]
    with processes.Pool(min(len(jobs), len(os.sched_getaffinity(0)))) as pool:
        pool.map(compile_trial, jobs, chunksize=1)
    print(f"compiled {len(jobs)} trials in {time.monotonic() - start:.0f} s", flush=True)
    started = processes.Value("i", 0)
    while (before := started.value) < len(trials):
        worker = processes.Process(target=time_rows, args=(trials, options.peers, started))
        worker.start()
        worker.join()
        if worker.exitcode:
            print(f"{list(trials)[started.value - 1]}: ended with {worker.exitcode}", flush=True)
        if started.value == before:
            break


if __name__ == "__main__":
    main()
