"""Runs whole SGLang engines on this GPU, with graphs on, and checks and times them. See docs/sglang.md.

Python 3.12 needs torch, torchvision, transformers and the other common packages that SGLang imports. The rest come
from a bundle, which is downloaded unless it is there already.
"""

import argparse
import contextlib
import fnmatch
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ci.sglang_gpu import bundle, report
from ci.sglang_gpu.jobs import JOBS, OURS, REAL_FA3, WAVES, Job
from tests.engines.processes import LOOPBACK, ROOT, RUN, running

HERE = Path(__file__).parent
ENVIRONMENT = LOOPBACK | {
    "HF_HUB_OFFLINE": "1",
    "USE_FLAX": "0",
    "USE_TF": "0",
    "PYTHONUNBUFFERED": "1",
    "PYTHONDONTWRITEBYTECODE": "",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "ATTN_HAL_LOG": "1",
    "SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK": "1",
    "SGLANG_RUST_BUILD_MODE": "never",
    "SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND": "python",
    # So that a prefix of 2,500 tokens is expanded in chunks, which are merged.
    "SGLANG_CHUNKED_PREFIX_CACHE_THRESHOLD": "1024",
    "SGLANG_MAX_KV_CHUNK_CAPACITY": "2048",
}


class Runner:
    def __init__(self, options: argparse.Namespace) -> None:
        self.work, self.fa3, self.seconds = options.work.resolve(), options.fa3, options.seconds
        self.tritons = dict(each.split("=", 1) for each in options.triton)
        self.logs = self.work / "logs"

    def run(self, release: str, command: list, log: Path, first: tuple[Path, ...] = (), **variables: str) -> None:
        """Whatever becomes of the command, it and its children have ended when this returns."""
        path = [*first, HERE / "stand_ins", self.tritons.get(release), self.work / release, self.work / "common", ROOT]
        variables["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, [*path, os.environ.get("PYTHONPATH")])))
        variables["PYTHONPYCACHEPREFIX"] = str(self.work / "bytecode")
        if release == "0.5.4":  # 1.0.1 refuses the old name.
            variables["SGL_CHUNKED_PREFIX_CACHE_THRESHOLD"] = ENVIRONMENT["SGLANG_CHUNKED_PREFIX_CACHE_THRESHOLD"]
        environment = os.environ | ENVIRONMENT | variables
        with running(command, log, environment) as process, contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(self.seconds)

    def prepare(self, release: str, what: str) -> None:
        command = [sys.executable, "-m", "ci.sglang_gpu.prepare", what, self.work / "models" / release]
        self.run(release, command, self.logs / f"{release}-{what}.log")

    def job(self, job: Job) -> dict:
        folder = self.logs / job.wave / str(job)
        folder.mkdir(parents=True)
        options = job.options(self.work / "models" / job.release, JOBS.index(job))
        description = {
            "task": job.task,
            "is timed": job.wave != "checked",
            "options": options,
            "started at": time.time(),
        }
        (folder / "job.json").write_text(json.dumps(description))
        command = [*(RUN if job.backend in OURS else []), sys.executable, "-m", "ci.sglang_gpu.engine", folder]
        cold = job.task in ("start", "unwarmed")
        variables = {
            "TRITON_CACHE_DIR": tempfile.mkdtemp(dir=self.work) if cold else str(self.work / "triton"),
            "JOB_FOLDER": str(folder),
            "REAL_FA3": str(self.fa3),
            "ATTN_HAL_SHARED_PREFIX": {"samples": "0", "shared": "1"}.get(job.task, ""),
        }
        self.run(job.release, command, folder / "log", (HERE / REAL_FA3,) * (job.backend == REAL_FA3), **variables)
        (folder / "quiet").touch()
        if not (folder / "result.json").exists():
            print(f"{job} failed:\n{(folder / 'log').read_text()[-400:]}", flush=True)
        return report.read(folder)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m ci.sglang_gpu", description=__doc__)
    parser.add_argument("jobs", nargs="*", default=["*"], help="patterns, such as '1.0.1-llama-*'; all by default")
    parser.add_argument("--bundle", type=Path, default=ROOT / ".venv-sglang" / "bundle", help="its folder")
    parser.add_argument("--only-bundle", action="store_true", help="make it, for a machine with no network, and stop")
    parser.add_argument("--triton", action="append", default=[], metavar="RELEASE=FOLDER", help="for one SGLang")
    parser.add_argument("--fa3", type=Path, help="vLLM's _vllm_fa3_C.abi3.so, to time real FA3 too")
    parser.add_argument("--work", type=Path, default=ROOT / ".venv-sglang" / "gpu", help="for packages and caches")
    parser.add_argument("--logs", type=Path, default=Path("sglang-gpu-logs"), help="the archive, without .tar.gz")
    parser.add_argument("--seconds", type=float, default=300, help="after which a job is ended")
    options = parser.parse_args()
    jobs = [job for job in JOBS if any(fnmatch.fnmatch(str(job), pattern) for pattern in options.jobs)]
    jobs = [job for job in jobs if job.backend != REAL_FA3 or options.fa3]
    if not jobs:
        parser.error(f"no job matches. They are: {', '.join(map(str, JOBS))}")
    bundle.make(options.bundle)
    if options.only_bundle:
        return 0

    runner, start, results = Runner(options), time.monotonic(), {}
    shutil.rmtree(runner.logs, ignore_errors=True)
    runner.logs.mkdir(parents=True)
    try:
        with ThreadPoolExecutor(len(JOBS)) as pool:
            bundle.unpack(options.bundle, runner.work, pool)
            steps = [(release, what) for release in {job.release for job in jobs} for what in ("models", "kernels")]
            list(pool.map(lambda step: runner.prepare(*step), steps))
            # The timed jobs come last, when the machine is quiet and SGLang has built its own kernels.
            for name in WAVES:
                print(f"{time.monotonic() - start:.0f} s: {name}", flush=True)
                wave = [job for job in jobs if job.wave == name]
                results |= zip(wave, pool.map(runner.job, wave), strict=True)
                shutil.make_archive(str(options.logs), "gztar", runner.logs)
    finally:
        passed = report.show(results)
        print(f"{time.monotonic() - start:.0f} s in all. The logs are in {options.logs}.tar.gz")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
