"""Runs SGLang on the CPU under `attn-hal run`, in a process group of its own."""

import contextlib
import json
import os
import re
import sys
import time
import urllib.request
from dataclasses import dataclass

from tests.engines.processes import LOOPBACK, ROOT, RUN, free_port, running, write_files
from tests.engines.with_sglang.models import NEW_TOKENS

ENVIRONMENT = LOOPBACK | {"SGLANG_USE_CPU_ENGINE": "1", "TORCHDYNAMO_DISABLE": "1"}
_PATH = ROOT / "tests/engines/with_sglang/startup", ROOT, *filter(None, [os.environ.get("PYTHONPATH")])
ENGINE = {
    "device": "cpu",
    "dtype": "float32",
    "attention_backend": "fa3",
    "max_total_tokens": 2048,
    "context_length": 512,
    "disable_overlap_schedule": True,
    "grammar_backend": "none",
    "host": "127.0.0.1",
}


@dataclass
class Answers:
    tokens: list
    logprobs: list
    details: list

    @classmethod
    def of(cls, details):
        chosen = [answer["output_token_logprobs"] for answer in details]
        return cls([[c[1] for c in row] for row in chosen], [[c[0] for c in row] for row in chosen], details)


@dataclass
class Run:
    answers: dict
    calls: set
    workers: int


def _declare_entry_point(folder):
    """What installing attn-hal would leave for SGLang to find. Its environment gets this checkout by path."""
    declared = re.search(r'entry-points\."(sglang.*)"\]\n(.*)', (ROOT / "pyproject.toml").read_text())
    group, entry = declared[1], declared[2].replace('"', "")
    files = {"METADATA": "Name: attn-hal\nVersion: 0\n", "entry_points.txt": f"[{group}]\n{entry}\n"}
    write_files(folder / "attn_hal-0.dist-info", files)


def started(module, arguments, log, environment=None, as_plugin=False):
    command = [*([] if as_plugin else RUN), sys.executable, "-m", module, *map(str, arguments)]
    variables = os.environ | ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(map(str, _PATH))} | (environment or {})
    if as_plugin:
        _declare_entry_point(log.parent)
        variables |= {"SGLANG_PLUGINS": "attn_hal", "PYTHONPATH": f"{variables['PYTHONPATH']}{os.pathsep}{log.parent}"}
    return running(command, log, variables)


def generate(folder, model, modes=("usual",), environment=None, **options):
    engine = ENGINE | {"model_path": model.folder, "skip_tokenizer_init": True} | options
    job = {"engine": engine, "modes": modes, "prompts": model.prompts, "new_tokens": NEW_TOKENS}
    (folder / "job.json").write_text(json.dumps(job))
    with started("tests.engines.with_sglang.generate", [folder], folder / "log", environment) as process:
        process.wait(timeout=600)
    log = (folder / "log").read_text()
    assert (folder / "answers.json").exists(), log[-6000:]
    assert "attn_hal cannot hook" not in log, log
    served, warmed = (set((folder / name).read_text().splitlines()) for name in ("served", "warmed"))
    assert not served - warmed, "on a GPU, these calls could compile after the engine is ready"
    answers = json.loads((folder / "answers.json").read_text())
    calls = [path.name.split() for path in folder.glob("called *")]
    kinds = {kind for *_, kind in calls}
    workers = {worker for _, worker, *_ in calls}
    return Run({mode: Answers.of(details) for mode, details in answers.items()}, kinds, len(workers))


@contextlib.contextmanager
def serving(log, model_folder, as_plugin=False, **options):
    """`python -m sglang.launch_server` on loopback. Yields a function that posts JSON to it."""
    port = free_port()
    arguments = ["--model-path", model_folder, "--port", port]
    for name, value in (ENGINE | options).items():
        arguments += [f"--{name.replace('_', '-')}", value][: 1 if value is True else 2]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(path, body):
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", json.dumps(body).encode(), headers)
        with direct.open(request, timeout=600) as reply:
            return json.load(reply)

    environment = {"ATTN_HAL_LOG": "1", "no_proxy": "127.0.0.1"}
    with started("sglang.launch_server", arguments, log, environment, as_plugin) as process:
        deadline = time.monotonic() + 300
        while "ready to roll" not in log.read_text():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-6000:]
            time.sleep(0.5)
        yield post
