"""Finds the portable kernel's best settings for some workloads, and then their fastest providers."""

import bisect
import copy
import functools
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from attn_hal.bench.contenders import Call, Contender, our_call, provider
from attn_hal.bench.inputs import Inputs, make_inputs, with_copies
from attn_hal.bench.runner import run_workload
from attn_hal.bench.workload import Workload
from attn_hal.fallbacks.triton import TritonProvider
from attn_hal.fallbacks.triton.parallel import side_by_side
from attn_hal.hal import profile as profiles
from attn_hal.hal.dispatch import request_of
from attn_hal.hal.ops import Signature
from attn_hal.hal.ops.signature import FEW_QUERIES
from attn_hal.hal.policy import current, use
from attn_hal.hal.profile import TILE_VALUES, LayerProfile, Profile
from attn_hal.hal.provider import Planner
from attn_hal.hal.resolver import resolve

Tile = dict[str, int]
# A change must save this share of the time, or it may be noise.
_MARGIN = 0.02
_BEFORE = "triton, before"
# Steps along TILE_VALUES. A tile's size and its warps often pay only together.
_MOVES = [{name: step} for name in TILE_VALUES for step in (-1, 1)]
_MOVES += [{name: step, "warps": step} for name in ("block_m", "block_n") for step in (-1, 1)]
# So do fewer keys and a limit on registers; and more stages, which leave room for fewer programs, and more warps.
_MOVES += [{"block_n": -step, "registers": step} for step in (-1, 1)]
_MOVES += [{"stages": step, "warps": step} for step in (-1, 1)]


@dataclass(frozen=True)
class Change:
    """Who serves a workload, and in how many µs, without and with the new profile. Both are from one run."""

    workload: str
    before: tuple[str | None, float | None]
    after: tuple[str | None, float | None]


def neighbours(name: str, tile: Tile) -> Iterator[Tile]:
    for move in _MOVES:
        if name == "few_rows" and "block_m" in move:  # The planner gives it 16 rows at most.
            continue
        places = {key: bisect.bisect_left(TILE_VALUES[key], tile[key]) + step for key, step in move.items()}
        if all(0 <= place < len(TILE_VALUES[key]) for key, place in places.items()):
            yield tile | {key: TILE_VALUES[key][place] for key, place in places.items()}


def descend(name: str, tile: Tile, times_of: Callable[[list[Tile]], list[float]], deadline: float) -> Tile:
    """Moves to the fastest neighbour while that pays. `times_of` gives inf for a tile that fails or answers wrongly."""
    tried = [tile]
    while time.monotonic() < deadline and (fresh := [each for each in neighbours(name, tile) if each not in tried]):
        tried += fresh
        own, *others = times_of([tile, *fresh])
        if not min(others) < own * (1 - _MARGIN):
            break
        tile = fresh[others.index(min(others))]
    return tile


def _triton_under(profile: Profile, name: str) -> Contender:
    """Planned afresh, since a policy would remember the kernels of another profile."""

    @functools.cache
    def planner(signature: Signature) -> Any:
        bound = TritonProvider().bind(signature)
        assert isinstance(bound, Planner)
        return bound

    def bind(inputs: Inputs) -> Call:
        provider("triton").bind(inputs)  # It raises if the call is refused.
        request, signature = request_of(our_call(inputs))
        with profiles.on_trial(profile):
            return functools.partial(planner(signature).plan(request), request)

    return Contender(name, bind, peer=False)


class Tuner:
    """`announce` is told what is being timed. `faults` gathers the providers that failed or answered wrongly."""

    def __init__(self, device: torch.device, names: Sequence[str], announce: Callable[[str], None]) -> None:
        self._device, self._names, self._announce = device, names, announce
        self._before = profiles.of_device(device) or Profile.empty(device)
        self.profile, self.faults = copy.deepcopy(self._before), list[str]()
        # One copy of each row's inputs is kept. The others exist only while it is timed.
        self._inputs = functools.cache(lambda workload: make_inputs(workload, device, copies=1)[0])

    def run(self, workloads: Sequence[Workload], seconds: float) -> list[Change]:
        deadline, signatures = time.monotonic() + seconds, {each: self._signature(each) for each in workloads}
        if "triton" in self._names:
            self._compile(workloads, [_triton_under(self._before, "triton")])
            searches = self._searches(signatures)
            for left, ((layer, name), (tile, rows)) in zip(range(len(searches), 0, -1), searches.items(), strict=True):
                share = time.monotonic() + (deadline - time.monotonic()) / left
                best = descend(name, tile, functools.partial(self._time_tiles, layer, name, rows), share)
                if best != tile:
                    self.profile.layers.setdefault(layer, LayerProfile()).tiles[name] = best
        phases = defaultdict(list)
        for workload, signature in signatures.items():
            phases[profiles.layer_name(signature), profiles.phase_of(signature)].append(workload)
        return [change for key, rows in phases.items() for change in self._rank(*key, rows, signatures[rows[0]])]

    def _signature(self, workload: Workload) -> Signature:
        signature = request_of(our_call(self._inputs(workload)))[1]
        return replace(signature, few_queries=max(workload.q_lengths) <= FEW_QUERIES)  # as it will be under the profile

    def _compile(self, workloads: Sequence[Workload], contenders: Sequence[Contender]) -> None:
        def plan(job: tuple[Contender, Inputs]) -> None:
            with suppress(Exception):  # Its timed turn reports it.
                job[0].bind(job[1])

        self._announce("compiling")
        side_by_side(plan, [(each, inputs) for inputs in map(self._inputs, workloads) for each in contenders])

    def _searches(self, signatures: dict[Workload, Signature]) -> dict[tuple[str, str], tuple[Tile, list[Workload]]]:
        """Each tile in use, by its layer and name, with the workloads that run on it."""
        from attn_hal.fallbacks.triton.plan import AttentionPlanner  # These import Triton.
        from attn_hal.fallbacks.triton.target import target_of

        found: dict[tuple[str, str], tuple[Tile, list[Workload]]] = {}
        for workload, signature in signatures.items():
            tiles = {}
            with suppress(Exception):  # The ranking reports it.
                provider("triton").bind(inputs := self._inputs(workload))
                request: Any = request_of(our_call(inputs))[0]
                tiles = AttentionPlanner(signature, target_of(self._device)).portable_tiles(request)
            # A prefill also launches a kernel for short sequences, of which it has none.
            for name, tile in ({"prefill": tiles["prefill"]} if "prefill" in tiles else tiles).items():
                fields = {key: getattr(tile, key) or 0 for key in TILE_VALUES}
                found.setdefault((profiles.layer_name(signature), name), (fields, []))[1].append(workload)
        return found

    def _time_tiles(self, layer: str, name: str, rows: Sequence[Workload], tiles: list[Tile]) -> list[float]:
        contenders = []
        for tile in tiles:
            trial = copy.deepcopy(self.profile)
            trial.layers.setdefault(layer, LayerProfile()).tiles[name] = tile
            contenders.append(_triton_under(trial, str(tile)))
        self._compile(rows, contenders)
        times = [self._time(row, contenders) for row in rows]
        return [_mean(times, each.name) for each in contenders]

    def _time(self, workload: Workload, contenders: Sequence[Contender]) -> dict[str, float]:
        """The µs of those that agree with the first to run."""
        self._announce(workload.name)
        peers = [replace(each, peer=True) for each in contenders]
        row = run_workload(workload, peers, self._device, inputs=with_copies(self._inputs(workload)))
        for name in self._names:
            if name in row.cells and row.cells[name].status in ("failed", "differs"):
                self.faults.append(f"{name} on {workload.name}: {row.cells[name].note}")
        return row.times(peer=True)

    def _sound(self, workload: Workload, contenders: Sequence[Contender]) -> list[Contender]:
        """Those that agree with `torch` on a small form of the workload. On the whole, it would take minutes."""
        self._announce(f"checking {workload.name}")
        cells = run_workload(workload.tiny(), contenders, self._device, repeats=1).cells
        bad = {name: cell.note for name, cell in cells.items() if cell.status in ("failed", "differs")}
        self.faults += [f"{name} on {workload.name}: {note}" for name, note in bad.items()]
        return [each for each in contenders if cells[each.name].status == "ok"]

    def _rank(self, layer: str, phase: str, rows: Sequence[Workload], signature: Signature) -> list[Change]:
        with use(ordinary_inputs=True):
            usual = resolve(signature, current.get()).provider
        contenders = [_triton_under(self.profile, n) if n == "triton" else provider(n) for n in self._names]
        if usual == "triton":
            contenders.append(_triton_under(self._before, _BEFORE))
        times = [self._time(row, self._sound(row, contenders)) for row in rows]
        means = {name: _mean(times, name) * (1 - _MARGIN * (name == usual)) for name in self._names}
        ranked = sorted((name for name in means if means[name] < float("inf")), key=means.__getitem__)
        if ranked:
            self.profile.layers.setdefault(layer, LayerProfile()).providers[phase] = ranked
        best, old = ranked[0] if ranked else usual, _BEFORE if usual == "triton" else usual
        return [
            Change(row.name, (usual, each.get(old or "")), (best, each.get(best or "")))
            for row, each in zip(rows, times, strict=True)
        ]


def _mean(times: Sequence[dict[str, float]], name: str) -> float:
    return statistics.geometric_mean(each.get(name, float("inf")) for each in times)
