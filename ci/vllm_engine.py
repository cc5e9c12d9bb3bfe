"""Runs vLLM on this CPU through this checkout, in an environment that it makes in .venv-vllm/.

Arguments that it does not know go to pytest.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from ci.sglang_engines import ROOT, python_with

REQUIREMENTS = ROOT / "ci" / "vllm_requirements"
RELEASE = "0.32.0"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--speed", action="store_true", help="in place of the tests, time us beside vLLM's own backend")
    parser.add_argument("--environments", type=Path, default=ROOT / ".venv-vllm", help="where it is kept")
    options, others = parser.parse_known_args()
    python = python_with(RELEASE, options.environments.resolve(), REQUIREMENTS)
    # vLLM finds a plug-in only in an installed package.
    install = ["-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation", "--editable", ROOT]
    subprocess.run([python, *install], check=True)
    command = ["tests.engines.with_vllm.speed"] if options.speed else ["pytest", "tests/engines/with_vllm", *others]
    return subprocess.run(
        [python, "-m", *command], cwd=ROOT, env=os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    ).returncode


if __name__ == "__main__":
    sys.exit(main())
