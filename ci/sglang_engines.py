"""Runs SGLang's releases on this CPU through this checkout, each in an environment that it makes in .venv-sglang/.

Arguments that it does not know go to pytest.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
REQUIREMENTS = ROOT / "ci" / "sglang_requirements"
TESTS = "tests/engines/with_sglang"
QUICK_RELEASE = "0.5.4"
QUICK_TESTS = "test_smollm2 or test_deepseek_through or not test_tokens"


def python_with(release: str, environments: Path, lists: Path = REQUIREMENTS) -> Path:
    """An interpreter that has this release. Its environment is made again only when the requirements change."""
    folder, requirements = environments / release, lists / f"{release}.txt"
    python, installed, wanted = folder / "bin" / "python", folder / "installed.txt", requirements.read_text()
    if not (installed.exists() and installed.read_text() == wanted):
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        pip = [str(python), "-m", "pip", "install", "--quiet", "--no-compile", "--disable-pip-version-check"]
        # torch alone gets its dependencies: they differ between its builds.
        subprocess.run([*pip, *(line for line in wanted.split() if line.startswith("torch=="))], check=True)
        subprocess.run([*pip, "--no-deps", "-r", requirements], check=True)
        installed.write_text(wanted)
    return python


def main() -> int:
    releases = sorted(path.stem for path in REQUIREMENTS.glob("*.txt"))
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--quick", action="store_true", help=f"only {QUICK_RELEASE}, and only three engine starts")
    parser.add_argument("--release", choices=releases, help="only this release")
    parser.add_argument("--speed", action="store_true", help="in place of the tests, time us beside torch_native")
    parser.add_argument("--environments", type=Path, default=ROOT / ".venv-sglang", help="where they are kept")
    options, others = parser.parse_known_args()
    environments = options.environments.resolve()

    command = ["-m", "pytest", TESTS, *(["-k", QUICK_TESTS] if options.quick else [])]
    if options.speed:
        command = ["-m", "tests.engines.with_sglang.speed"]
    if options.release or options.quick or options.speed:
        releases = [options.release or QUICK_RELEASE]
    # Every engine process imports thousands of modules. Compile those, once, and not all that are installed.
    variables = os.environ | {"PYTHONPYCACHEPREFIX": str(environments / "pycache"), "PYTHONDONTWRITEBYTECODE": ""}

    failed = []
    for release in releases:
        print(f"SGLang {release}", flush=True)
        if subprocess.run([python_with(release, environments), *command, *others], cwd=ROOT, env=variables).returncode:
            failed.append(release)
    if failed:
        print(f"Failed on SGLang {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
