"""Runs one workload: every contender's output is compared, then all are timed in turns."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attn_hal.bench.contenders import Call, Contender, NotApplicable, provider
from attn_hal.bench.inputs import Inputs, last_level_cache_bytes, make_inputs
from attn_hal.bench.results import Cell, Row
from attn_hal.bench.sparse_steps import comparable
from attn_hal.bench.timing import Rates, interleave, sampler
from attn_hal.bench.workload import Workload


@dataclass(eq=False)
class _Entry:
    contender: Contender
    cell: Cell
    calls: Sequence[Call] = ()
    output: Tensor | None = None

    def fail(self, error: Exception) -> None:
        lines = str(error).strip().splitlines() or [""]
        if isinstance(error, NotApplicable):
            self.cell.status, self.cell.note = "skipped", lines[0]
        else:
            self.cell.status, self.cell.note = "failed", f"{type(error).__name__}: {lines[0]}"


def _output(result: Any) -> Tensor:
    output: Tensor = result if isinstance(result, Tensor) else result[0]
    return output


def relative_error(result: Any, reference: Any, q_lengths: Sequence[int] = (1,)) -> float:
    """The relative L2 distance between two calls' outputs, whatever their shapes; inf if either is not finite.

    With `q_lengths` it is that of the worst sequence. A long context has small outputs, which a batch's norm hides.
    """
    ours, theirs = (_output(each).float().reshape(-1) for each in (result, reference))
    if ours.shape != theirs.shape:
        return math.inf
    tokens, lengths = sum(q_lengths), torch.tensor(q_lengths)
    squares = torch.stack([each.view(tokens, -1).square().sum(1) for each in (ours - theirs, theirs)], 1).cpu()
    distance, size = torch.segment_reduce(squares, "sum", lengths=lengths).T
    error = float((distance / size).max().sqrt())
    return error if math.isfinite(error) else math.inf


def _first_call(contender: Contender, inputs: Sequence[Inputs]) -> _Entry:
    entry = _Entry(contender, Cell(peer=contender.peer, variant=contender.variant))
    device = inputs[0].q.device
    try:
        entry.calls = [contender.bind(copy) for copy in inputs]
        if device.type != "cuda":
            entry.output = _output(entry.calls[0]())
            return entry
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        output = _output(entry.calls[0]())
        torch.cuda.synchronize(device)
        entry.output = output
        entry.cell.scratch_bytes = max(0, torch.cuda.max_memory_allocated(device) - before - output.nbytes)
    except Exception as error:
        entry.fail(error)
    return entry


def _compare(entries: list[_Entry], inputs: Sequence[Inputs]) -> str | None:
    """Judge every output by a peer's, or else by the `torch` provider's. Returns the judge's name."""
    if not entries:
        return None
    judges = [e for e in entries if e.contender.peer] or [e for e in entries if e.contender.name == "torch"]
    judge = judges[0] if judges else _first_call(provider("torch"), inputs[:1])
    if judge.output is None:
        for entry in entries:
            entry.cell.status, entry.cell.note = "failed", f"nothing to compare with: torch: {judge.cell.note}"
        return None
    workload, step = inputs[0].workload, inputs[0].step

    def defined_part(entry: _Entry) -> Tensor:
        output = _output(entry.output)
        return output if step is None else comparable(workload, step, output)

    tolerance, reference = workload.tolerance, defined_part(judge)
    for entry in entries:
        error = relative_error(defined_part(entry), reference, workload.q_lengths)
        entry.cell.error = error if math.isfinite(error) else None
        if error > tolerance:
            entry.cell.status = "differs"
            entry.cell.note = f"relative error {error:.2g} against {judge.contender.name}, expected at most {tolerance}"
    return judge.contender.name


def run_workload(
    workload: Workload,
    contenders: Sequence[Contender],
    device: torch.device | str,
    rates: Rates | None = None,
    repeats: int | None = None,
    inputs: Sequence[Inputs] | None = None,
) -> Row:
    """A contender that raises, or whose output differs, gets a note in its cell and the others go on."""
    device = torch.device(device)
    inputs = inputs or make_inputs(workload, device)
    entries = [_first_call(contender, inputs) for contender in contenders]
    ran = [entry for entry in entries if entry.output is not None]
    reference = _compare(ran, inputs)
    samplers = {}
    for entry in ran:
        entry.output = None
        try:
            samplers[entry] = sampler(entry.calls, device, entry.contender.capturable)
        except Exception as error:
            entry.fail(error)
    for entry, microseconds in interleave(samplers, device, repeats).items():
        entry.cell.us = microseconds
    cells: dict[str, Cell] = {}
    for entry in entries:
        name = entry.contender.name
        cells[name] = min(cells.get(name, entry.cell), entry.cell, key=lambda c: (c.status != "ok", c.us or math.inf))
    cold = len(inputs) * workload.bytes_moved > last_level_cache_bytes(device)
    return Row(workload.name, cells, rates.floor_us(workload) if rates else None, reference, cold)
