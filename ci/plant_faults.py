"""Shows that the tests can fail: plants one fault at a time in a copy of the tree, and runs the default tests on it.

`python ci/plant_faults.py [NAME...]` needs no GPU. It needs the native kernels built, and g++ to build them again.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]


class Fault(NamedTuple):
    file: str
    right: str
    wrong: str
    tests: tuple[str, ...]  # pytest's arguments: a part of the default tests, to save time


def _cases(keywords: str) -> tuple[str, ...]:
    return "tests/contract/test_cases.py", "-k", keywords


def _wide_offsets(target: str) -> tuple[str, ...]:
    return "tests/safety/test_scale.py", "-k", f"{target} and pages_past_2_31"


def _stand_in(release: str) -> tuple[str, ...]:
    return (f"tests/adapters/test_stand_ins.py::test_right_or_refused[{release}]",)


_MASK, _SEQUENCE, _RESULTS = (f"fallbacks/triton/common/{name}.py" for name in ("mask", "sequence", "results"))
FAULTS = {
    "triton-window-off-by-one": Fault(
        _MASK, "position - S.window_left,", "position - S.window_left + 1,", _cases("triton-cpu and window")
    ),
    "triton-dropped-descale": Fault(
        _SEQUENCE, "return scale * k_descale,", "return scale,", _cases("triton-cpu and fp8")
    ),
    "triton-32-bit-offset": Fault(
        _SEQUENCE,
        "return outer.to(tl.int64), token.to(tl.int64)",
        "return outer.to(tl.int32), token.to(tl.int32)",
        _wide_offsets("triton-cpu"),
    ),
    "triton-empty-row-divides-by-zero": Fault(
        _RESULTS, "tl.where(empty, 0.0, 1.0 / row_sum)", "1.0 / row_sum", _cases("triton-cpu and empty")
    ),
    "native-32-bit-offset": Fault(
        "fallbacks/native/csrc/call.h", "return b * batch +", "return int32_t(b * batch) +", _wide_offsets("native")
    ),
    "native-splits-weighed-alike": Fault(
        "fallbacks/native/csrc/kernel/results.h",
        "std::exp(own_max - row_max)",
        "1",
        ("tests/safety/test_determinism.py", "-k", "native"),
    ),
    "torch-causal-from-the-top-left": Fault(
        "fallbacks/reference/dense.py", "numbers + k_lens - q_lens", "numbers + 0 * k_lens", _cases("torch-cpu")
    ),
    "torch-reads-past-a-length": Fault(
        "fallbacks/reference/dense.py", "first + torch.minimum(offsets, last)", "first + offsets", _cases("torch-cpu")
    ),
    "torch-finite-stand-in-for-minus-infinity": Fault(
        "fallbacks/reference/dense.py", "None, None], -math.inf)", "None, None], -1e5)", _cases("torch-cpu")
    ),
    "append-turns-keys-one-step-short": Fault(
        "fallbacks/reference/append.py",
        "tokens, turns + steps)",
        "tokens, turns + (steps - 1).clamp(min=0))",
        _cases("native and rotary"),
    ),
    "fa3-offsets-of-q-for-k": Fault(
        "adapters/routes/fa3.py", "each.cu_seqlens_k, *scales", "each.cu_seqlens_q, *scales", _stand_in("fa3")
    ),
    "flash-mla-lse-left-in-base-2": Fault(
        "adapters/routes/mla.py",
        "(gives_log2 - request.log2_lse)",
        "(0 - request.log2_lse)",
        _stand_in("flash_mla-tensor-plans"),
    ),
}


def _python(tree: Path, *arguments: str) -> subprocess.CompletedProcess[str]:
    environment = os.environ | {"PYTHONPATH": str(tree), "PYTHONDONTWRITEBYTECODE": "1", "COLUMNS": "240"}
    return subprocess.run([sys.executable, *arguments], cwd=tree, env=environment, capture_output=True, text=True)


def _try(fault: Fault, tree: Path) -> tuple[bool, str]:
    """Whether tests that pass without the fault fail with it, and the evidence."""
    shutil.copytree(ROOT, tree, symlinks=True, ignore=shutil.ignore_patterns(".*", "build", "dist", "__pycache__"))
    source, pytest = (tree / fault.file).read_text(), ("-m", "pytest", "-x", "-v", "-rf", "--tb=no", *fault.tests)
    if source.count(fault.right) != 1:
        return False, f"{fault.file} has {fault.right!r} {source.count(fault.right)} times, expected once"
    if (clean := _python(tree, *pytest)).returncode:
        return False, f"the tests fail without the fault:\n{clean.stdout[-2000:]}"
    (tree / fault.file).write_text(source.replace(fault.right, fault.wrong))
    if "/csrc/" in fault.file:
        _python(tree, "setup.py", "build_ext", "--inplace", "--force").check_returncode()
    run = _python(tree, *pytest)
    if run.returncode < 0:
        return True, f"{re.findall(r'tests/.*::[^ ]+', run.stdout)[-1]} - ended by signal {-run.returncode}"
    failures = re.findall(r"^FAILED (.*)", run.stdout, re.MULTILINE)
    return bool(failures), failures[0] if failures else run.stdout.splitlines()[-1]


def main(names: list[str]) -> int:
    if unknown := set(names) - FAULTS.keys():
        sys.exit(f"no fault is named {', '.join(unknown)}; expected some of: {', '.join(FAULTS)}")
    missed = 0
    for name in names or FAULTS:
        with tempfile.TemporaryDirectory() as folder:
            caught, evidence = _try(FAULTS[name], Path(folder, "tree"))
        print(f"{name}: {'caught' if caught else 'NOT CAUGHT'}\n  {evidence}", flush=True)
        missed += not caught
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
