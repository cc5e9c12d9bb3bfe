"""Runs conformance cases in a child process, since a vendor kernel that faults ends its process or spoils the GPU."""

import dataclasses
import faulthandler
import json
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence

import torch

from attn_hal.conformance import Attention, Case, Outcome, run_case
from attn_hal.hal.ops import Feature
from attn_hal.hal.policy import use
from attn_hal.hal.provider import NEEDS_ORDINARY_INPUTS

_CASE_SECONDS = 600
_MARK = b"attn-hal outcome: "


def outcomes(
    provider: str, device: torch.device, cases: Sequence[Case], threads: int
) -> Iterator[tuple[Case, Outcome]]:
    """Each case's outcome in turn. A case that ends the child is WRONG, and a new child takes the rest."""
    waiting = list(cases)
    environment = {
        "OMP_NUM_THREADS": str(threads),
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
    }
    while waiting:
        command = [sys.executable, "-m", __name__, provider, str(device)]
        with tempfile.TemporaryFile() as log, tempfile.TemporaryFile() as given:
            pickle.dump(waiting, given)
            given.seek(0)
            with subprocess.Popen(command, stdin=given, stdout=subprocess.PIPE, stderr=log, env=environment) as child:
                assert child.stdout is not None
                retired = False
                for line in child.stdout:
                    if line.startswith(_MARK):
                        outcome = Outcome(*json.loads(line.removeprefix(_MARK)))
                        retired = _spoils_process(outcome)
                        yield waiting.pop(0), outcome
            if waiting and not retired:
                log.seek(0)
                last_words = log.read().decode(errors="replace").strip().splitlines()[-1:]
                detail = ": ".join([f"ended the process (status {child.returncode})", *last_words])
                yield waiting.pop(0), Outcome("WRONG", detail)


def judge(case: Case, provider: str, device: torch.device | str) -> Outcome:
    """A provider that needs ordinary inputs is checked on those, since an engine may promise them."""
    outcome = _with_or_without_lse(case, provider, device)
    if outcome.status != "refused" or NEEDS_ORDINARY_INPUTS not in outcome.detail:
        return outcome
    with use(ordinary_inputs=True):
        second = _with_or_without_lse(case, provider, device)
    if second.status != "pass":
        return second
    return Outcome("pass", ", ".join(filter(None, ["on ordinary inputs", second.detail])))


def _with_or_without_lse(case: Case, provider: str, device: torch.device | str) -> Outcome:
    """Most cases ask for the LSE. A provider that has none is still checked on their output."""
    outcome = run_case(case, provider, device)
    if outcome.status != "refused" or not isinstance(case.spec, Attention) or Feature.LSE.value not in outcome.detail:
        return outcome
    second = run_case(dataclasses.replace(case, spec=dataclasses.replace(case.spec, lse=False)), provider, device)
    return Outcome("pass", "without the LSE") if second.status == "pass" else second


def _spoils_process(outcome: Outcome) -> bool:
    """After a device error every later launch fails too."""
    return outcome.status == "WRONG" and outcome.detail.startswith("raised") and " error" in outcome.detail


def _serve(provider: str, device: str) -> None:
    for case in pickle.load(sys.stdin.buffer):
        faulthandler.dump_traceback_later(_CASE_SECONDS, exit=True)
        outcome = judge(case, provider, device)
        # On a line of its own, whatever a vendor has printed.
        print(f"\n{_MARK.decode()}{json.dumps(outcome)}", flush=True)
        if _spoils_process(outcome):
            return


if __name__ == "__main__":
    _serve(*sys.argv[1:])
