"""Reads suites of workloads: those that ship with the package, or a user's own file."""

import dataclasses
import fnmatch
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from attn_hal.bench.workload import CALLS, DTYPES, LATENT_CALLS, PICKING_CALLS, SPARSE_CALLS, STEP_CALLS, Workload
from attn_hal.hal.files import read_json

BUILT_IN = ("standard", "traffic", "extra", "sparse")
_FIELDS = [field.name for field in dataclasses.fields(Workload)] + ["q16"]
_LEAST = {"kv": 1, "batch": 1, "q": 0, "heads": 1, "kv_heads": 1, "dim": 1, "dim_v": 1, "page": 1, "topk": 1}
_LEAST |= {"window": -1, "context": 0, "shared": 0, "prefixes": 1}
_MOST = 2**31 - 1  # Lengths and offsets are int32.
_MOST_SEQUENCES = 2**24
_ONLY_FOR = {
    "batch": ("kvcache", "varlen", "mla", "sparse-decode", *STEP_CALLS),
    "kv_heads": ("kvcache", "varlen"),
    "dim": ("kvcache", "varlen", "mla"),
    "dim_v": ("kvcache", "varlen", "mla"),
    "page": ("kvcache", "mla", "sparse-decode", "paged-logits", "v4-decode"),
    "topk": (*SPARSE_CALLS, *PICKING_CALLS),
    "window": ("kvcache", "varlen"),
    "sinks": ("kvcache", "varlen", "v4-decode"),
    "fp8": ("kvcache", "varlen", "mla"),
    "mix": ("kvcache", "varlen", "mla"),
    "context": ("kvcache", "mla"),
    "shared": ("kvcache", "mla"),
    "prefixes": ("kvcache", "mla"),
    "causal": ("kvcache", "varlen", "mla"),
    "softcap": ("kvcache", "varlen"),
    "dtype": ("kvcache", "varlen", "mla"),
}


def suite_path(suite: str | Path) -> Path:
    return Path(__file__).with_name(f"{suite}.json") if suite in BUILT_IN else Path(suite)


def load_suite(suite: str | Path = "standard", kind: str = "gpu", rows: Sequence[str] = ()) -> dict[str, Workload]:
    """A suite's "gpu" or "cpu" workloads by name. `rows` keeps those that match a name or a pattern like `mla-*`."""
    path = suite_path(suite)
    content = read_json(path)
    listed = content.get(kind) if isinstance(content, dict) else content
    if not isinstance(listed, list) or not listed:
        raise ValueError(f"{path} has no {kind} rows: expected a list of rows, or an object with one under {kind!r}")
    workloads: dict[str, Workload] = {}
    for number, row in enumerate(listed, 1):
        try:
            workload = _parse(row)
            if workload.name in workloads:
                raise ValueError(f"the name {workload.name!r} is already taken")
        except ValueError as error:
            raise ValueError(f"{path}, {kind} row {number}: {error}") from None
        workloads[workload.name] = workload
    return select(workloads, rows, kind)


def select(workloads: dict[str, Workload], rows: Sequence[str], kind: str) -> dict[str, Workload]:
    for pattern in rows:
        if not fnmatch.filter(workloads, pattern):
            raise ValueError(f"no {kind} row matches {pattern!r}: expected some of {', '.join(workloads)}")
    return {name: w for name, w in workloads.items() if not rows or any(fnmatch.fnmatch(name, p) for p in rows)}


def _parse(row: Any) -> Workload:
    if not isinstance(row, dict):
        raise ValueError(f"it is {row!r}, expected an object")
    given = {key: _checked(key, value) for key, value in row.items() if value is not None}
    for key in ("name", "call", *["kv"] * ("mix" not in given), *["topk"] * (given.get("call") in _ONLY_FOR["topk"])):
        if key not in given:
            raise ValueError(f"{key} is missing")
    if "mix" in given and (clashing := [key for key in ("batch", "q", "kv", "skew") if given.get(key)]):
        raise ValueError(f"{clashing[0]} has no meaning beside mix, which gives every length")
    if given.pop("q16", False):
        if not given.get("fp8"):
            raise ValueError("q16 has no meaning without fp8")
        given["fp8"] = "cache"
    plain = Workload(given["name"], given["call"])
    for key, calls in _ONLY_FOR.items():
        if plain.call not in calls and key in given and given[key] != getattr(plain, key):
            raise ValueError(f"{key} has no meaning for {plain.call}, only for {', '.join(calls)}")
    workload = Workload(**given)
    _check_lengths(workload)
    if workload.heads % workload.kv_heads:
        raise ValueError(f"kv_heads is {workload.kv_heads}, expected a divisor of the {workload.heads} heads")
    if workload.window >= 0 and not workload.causal:
        raise ValueError("causal is false, but a window ends at the query's own key")
    if workload.fp8 is True and DTYPES[workload.dtype] != DTYPES[plain.dtype]:
        raise ValueError('dtype has no meaning when q and the cache are both FP8: "fp8": "cache" keeps q wide')
    if workload.call == "mla" and workload.mix and not workload.through_qv:
        raise ValueError(f"dim_v is {workload.dim_v}, expected less than dim ({workload.dim}) with mix")
    if workload.call in LATENT_CALLS and workload.dim_v > workload.dim:
        raise ValueError(f"dim_v is {workload.dim_v}, expected at most dim ({workload.dim})")
    return workload


def _check_lengths(w: Workload) -> None:
    if w.batch > _MOST_SEQUENCES:
        raise ValueError(f"the batch has {w.batch} sequences, expected at most {_MOST_SEQUENCES}")
    lengths = w.kv_lengths
    if sum(lengths) > _MOST:
        raise ValueError(f"the batch has {sum(lengths)} keys, expected at most {_MOST}")
    for _, q, kv in w.mix or [(w.batch, w.q, w.kv)]:
        if q > kv:
            raise ValueError(f"q is {q}, expected at most kv ({kv}), which counts the query's tokens")
    if w.call in (*LATENT_CALLS, *STEP_CALLS) and w.skew and len(set(w.q_lengths)) > 1:
        raise ValueError(f"skew gives queries of several lengths, which {w.call} can't take")
    if 0 < w.context < max(lengths):
        raise ValueError(f"context is {w.context}, expected at least the longest sequence's {max(lengths)} keys")
    if w.shared > min(lengths):
        raise ValueError(f"shared is {w.shared}, expected at most the shortest sequence's {min(lengths)} keys")
    if w.prefixes > 1 and not w.shared:
        raise ValueError("prefixes has no meaning without shared")
    if w.prefixes > w.batch:
        raise ValueError(f"prefixes is {w.prefixes}, expected at most the batch's {w.batch} sequences")


def _whole(name: str, value: Any, least: int, most: int = _MOST) -> int:
    if type(value) not in (int, float) or not least <= value <= most or value != int(value):
        raise ValueError(f"{name} is {json.dumps(value)}, expected a whole number from {least} to {most}")
    return int(value)


def _mix(value: Any) -> tuple[tuple[int, int, int], ...]:
    if not (isinstance(value, list) and value and all(isinstance(kind, list) and len(kind) == 3 for kind in value)):
        raise ValueError(f"mix is {json.dumps(value)}, expected a list of [count, query tokens, keys]")
    return tuple(
        (_whole("a count in mix", count, 1), _whole("a q in mix", q, 0), _whole("a kv in mix", kv, 1))
        for count, q, kv in value
    )


def _checked(key: str, value: Any) -> Any:
    if key not in _FIELDS:
        raise ValueError(f"{key!r} is no field, expected some of: {', '.join(_FIELDS)}")
    if key in _LEAST:
        return _whole(key, value, _LEAST[key], sys.maxsize if key == "window" else _MOST)
    if key == "mix":
        return _mix(value)
    if key == "softcap":
        valid, expected = type(value) in (int, float) and 0 <= value <= _MOST, f"a number from 0 to {_MOST}"
    elif key == "dtype":
        valid, expected = isinstance(value, str) and value in DTYPES, f"one of: {', '.join(DTYPES)}"
    elif key == "name":
        valid, expected = isinstance(value, str) and bool(value.strip()) and value.isprintable(), "printable text"
    elif key == "call":
        valid, expected = value in CALLS, f"one of: {', '.join(CALLS)}"
    elif key == "fp8":
        valid, expected = isinstance(value, bool) or value == "cache", 'true, false or "cache"'
    else:
        valid, expected = isinstance(value, bool), "true or false"
    if not valid:
        raise ValueError(f"{key} is {json.dumps(value)}, expected {expected}")
    return value
