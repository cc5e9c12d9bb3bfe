"""Runs one row of matrix.json on this machine: `attn-hal check` on the row's device, then the row's tests.

It fails if the device is missing, if any answer is WRONG, or if a provider refuses a case that the row lists for it.
In those lists `*` is a wildcard, and a leading `!` takes cases out. The `triton` provider is checked again on each of
the row's `triton_releases`, which are installed for that.
"""

import argparse
import fnmatch
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
MATRIX: dict[str, Any] = json.loads((ROOT / "ci" / "matrix.json").read_text())


def selected(patterns: Sequence[str], names: Sequence[str]) -> set[str]:
    chosen: set[str] = set()
    for pattern in patterns:
        matches = set(fnmatch.filter(names, pattern.removeprefix("!")))
        if not matches:
            raise SystemExit(f"matrix.json has {pattern!r}, which matches no case")
        chosen = chosen - matches if pattern.startswith("!") else chosen | matches
    return chosen


def device_problem(row: dict[str, Any], doctor: dict[str, Any]) -> str | None:
    found = {device["device"]: device for device in doctor["devices"]}
    if row["device"] in found and found[row["device"]]["family"] in row["families"]:
        return None
    present = ", ".join(f"{name} ({device['family']})" for name, device in found.items())
    return f"the row needs {row['device']} ({' or '.join(row['families'])}), and this machine has {present}"


def check_problems(row: dict[str, Any], check: dict[str, Any]) -> list[str]:
    problems = [f"{name} is not usable: {reason}" for name, reason in check["skipped"].items()]
    names = sorted({result["case"] for result in check["results"]})
    required = {provider: selected(patterns, names) for provider, patterns in row["serves"].items() if names}
    for result in check["results"]:
        if result["status"] == "WRONG" or (
            result["status"] == "refused" and result["case"] in required[result["provider"]]
        ):
            problems.append("{provider}, {case}: {status}: {detail}".format(**result))
    return problems


def _ask(*arguments: str, **variables: str) -> dict[str, Any]:
    command = [sys.executable, "-m", "attn_hal", *arguments, "--json"]
    result = subprocess.run(command, cwd=ROOT, env=os.environ | variables, stdout=subprocess.PIPE, text=True)
    if not result.stdout:
        raise SystemExit(f"attn-hal {arguments[0]} ended with status {result.returncode} and no report")
    report: dict[str, Any] = json.loads(result.stdout)
    return report


def release_problems(row: dict[str, Any], release: str) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        install = ["install", "--quiet", "--no-deps", "--target", folder, f"triton=={release}.*"]
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)
        paths = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
        check = _ask("check", "--device", row["device"], "--provider", "triton", PYTHONPATH=paths)
    return [f"on Triton {release}: {problem}" for problem in check_problems(row, check)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("row", choices=MATRIX)
    parser.add_argument("--no-tests", action="store_true", help="stop after the conformance cases")
    options = parser.parse_args()
    row = MATRIX[options.row]
    if problem := device_problem(row, _ask("doctor")):
        print(f"FAILED {options.row}: {problem}")
        return 1
    check = _ask("check", "--device", row["device"], "--provider", ",".join(row["serves"]))
    for provider in row["serves"]:
        statuses = [result["status"] for result in check["results"] if result["provider"] == provider]
        print(f"{provider}: {', '.join(f'{statuses.count(each)} {each}' for each in ('pass', 'refused', 'WRONG'))}")
    problems = check_problems(row, check)
    for release in row.get("triton_releases", ()):
        problems += release_problems(row, release)
    if problems:
        print("\n".join(f"FAILED {options.row}: {problem}" for problem in problems))
        return 1
    sys.stdout.flush()
    return 0 if options.no_tests else subprocess.call([sys.executable, "-m", "pytest", *row["pytest"]], cwd=ROOT)


if __name__ == "__main__":
    sys.exit(main())
