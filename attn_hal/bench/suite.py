"""Reads suites of workloads: the two that ship with the package, or a user's own file."""

import dataclasses
import fnmatch
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from attn_hal.bench.workload import CALLS, LATENT_CALLS, SPARSE_CALLS, Workload

BUILT_IN = ("standard", "extra")
_FIELDS = [field.name for field in dataclasses.fields(Workload)]
_LEAST = {"kv": 1, "batch": 1, "q": 0, "heads": 1, "kv_heads": 1, "dim": 1, "dim_v": 1, "page": 1, "topk": 1}
_LEAST["window"] = -1
_ONLY_FOR = {
    "batch": ("kvcache", "varlen", "mla", "sparse-decode"),
    "kv_heads": ("kvcache", "varlen"),
    "dim": ("kvcache", "varlen", "mla"),
    "dim_v": ("kvcache", "varlen", "mla"),
    "page": ("kvcache", "mla", "sparse-decode"),
    "topk": SPARSE_CALLS,
    "window": ("kvcache", "varlen"),
    "sinks": ("kvcache", "varlen"),
    "fp8": ("kvcache", "varlen", "mla"),
}


def read_json(path: Path) -> Any:
    """In any Unicode encoding. A key given twice is an error, since either value may be the one meant."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        keys = [key for key, _ in pairs]
        if repeated := [key for key in keys if keys.count(key) > 1]:
            raise ValueError(f"the key {repeated[0]!r} appears twice in one object")
        return dict(pairs)

    try:
        return json.loads(path.read_bytes(), object_pairs_hook=unique)
    except OSError as error:
        raise ValueError(f"{path} can't be read: {error.strerror}") from None
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None


def load_suite(suite: str | Path = "standard", kind: str = "gpu", rows: Sequence[str] = ()) -> dict[str, Workload]:
    """A suite's "gpu" or "cpu" workloads by name. `rows` keeps those that match a name or a pattern like `mla-*`."""
    path = Path(__file__).with_name(f"{suite}.json") if suite in BUILT_IN else Path(suite)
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
    for pattern in rows:
        if not fnmatch.filter(workloads, pattern):
            raise ValueError(f"no {kind} row matches {pattern!r}: expected some of {', '.join(workloads)}")
    return {name: w for name, w in workloads.items() if not rows or any(fnmatch.fnmatch(name, p) for p in rows)}


def _parse(row: Any) -> Workload:
    if not isinstance(row, dict):
        raise ValueError(f"it is {row!r}, expected an object")
    given = {key: _checked(key, value) for key, value in row.items() if value is not None}
    for key in ("name", "call", "kv", *["topk"] * (given.get("call") in SPARSE_CALLS)):
        if key not in given:
            raise ValueError(f"{key} is missing")
    workload = Workload(**given)
    plain = Workload(workload.name, workload.call, workload.kv)
    for key, calls in _ONLY_FOR.items():
        if workload.call not in calls and getattr(workload, key) != getattr(plain, key):
            raise ValueError(f"{key} has no meaning for {workload.call}, only for {', '.join(calls)}")
    if workload.heads % workload.kv_heads:
        raise ValueError(f"kv_heads is {workload.kv_heads}, expected a divisor of the {workload.heads} heads")
    if workload.q > workload.kv:
        raise ValueError(f"q is {workload.q}, expected at most kv ({workload.kv}), which counts the query's tokens")
    if workload.call in LATENT_CALLS and len(set(workload.q_lengths)) > 1:
        raise ValueError(f"skew gives queries of several lengths, which {workload.call} can't take")
    if workload.call in LATENT_CALLS and workload.dim_v > workload.dim:
        raise ValueError(f"dim_v is {workload.dim_v}, expected at most dim ({workload.dim})")
    return workload


def _checked(key: str, value: Any) -> Any:
    if key not in _FIELDS:
        raise ValueError(f"{key!r} is no field, expected some of: {', '.join(_FIELDS)}")
    if key in _LEAST:
        value = int(value) if isinstance(value, float) and value.is_integer() else value
        valid, expected = type(value) is int and value >= _LEAST[key], f"a whole number of at least {_LEAST[key]}"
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
