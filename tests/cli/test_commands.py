"""`attn-hal doctor` and `attn-hal check`."""

import importlib.metadata
import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from attn_hal.cli import app
from tests.adapters.stand_ins import vllm
from tests.resolver import toy

_FLAWED = """
def kernel(self, request):
    print("chatter, and no newline", end="")
    if request.q.element_size() == 2 and request.q.dtype != __import__("torch").bfloat16:
        os.write(2, b"CUDA error: an illegal memory access")
        os._exit(1)
    return attend(request._replace(causal=True))
"""


def invoke(*arguments):
    return CliRunner().invoke(app, list(arguments), env={"COLUMNS": "200"}, catch_exceptions=False)


def test_help_lists_the_commands_without_importing_torch():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "attn_hal", "--help"], capture_output=True, text=True
    )
    assert result.returncode == 0
    assert all(name in result.stdout for name in ("doctor", "check", "bench", "run"))
    assert " torch\n" not in result.stderr


def test_version():
    result = invoke("--version")
    assert (result.exit_code, result.stdout) == (0, f"attn-hal {importlib.metadata.version('attn-hal')}\n")


@pytest.mark.parametrize(
    ("command", "option"), [("doctor", "json"), ("check", "provider"), ("bench", "json"), ("run", "COMMAND")]
)
def test_each_command_has_its_own_help(command, option):
    result = invoke(command, "--help")
    assert result.exit_code == 0
    assert option in result.stdout


def test_doctor_as_json(process):
    process.on("h100")
    process.install({}, "vllm", "0.35.0")
    process.imports(vllm.new())
    process.set(DISABLE="ipex", PROVIDER="torch", DEVICE="xpu")
    report = json.loads(invoke("doctor", "--json", "-d", "cpu").stdout)
    (device,) = report["devices"]
    assert (device["kind"], device["arch"], device["fp8_dtypes"][0]) == ("cuda", "sm_90", "float8_e4m3fn")
    assert device["providers"]["vllm"] == {"version": "0.35.0", "state": "ready"}
    assert device["providers"]["ipex"]["state"] == "disabled by ATTN_HAL_DISABLE"
    assert device["calls"]["extend"] == {
        "provider": "vllm",
        "refusals": {"flash_mla": ["has no flash_attn_with_kvcache"], "aiter": ["not installed"]},
    }
    assert "the cache is torch.float8_e4m3fn" in device["calls"]["decode, FP8 cache"]["refusals"]["vllm"][0]
    assert "ATTN_HAL_PROVIDER is not one of the library's settings" in report["notes"]
    assert "ATTN_HAL_DEVICE=xpu fits no device that torch sees" in report["notes"]


def test_doctor_as_tables(process):
    process.on("h100")
    process.imports(vllm.new())
    result = invoke("doctor", "-d", "cpu")
    assert result.exit_code == 0
    assert all(
        text in result.stdout for text in ("NVIDIA H100", "227 KiB", "not installed", "vllm: [FA3] the cache is")
    )


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        (["doctor"], {"PROVIDERS": "tritn"}, "ATTN_HAL_PROVIDERS has 'tritn', expected one of: flash_mla"),
        (["check"], {"LOG": "2"}, "ATTN_HAL_LOG has '2'"),
        (["check", "--provider", "fa3"], {}, "--provider has 'fa3', expected one of: flash_mla"),
        (["check", "--cases", "nothing"], {}, "--cases has 'nothing'"),
        (["doctor", "--device", "cuda:99"], {}, "--device has 'cuda:99'"),
    ],
)
def test_a_bad_option_or_setting_is_a_message_and_status_2(process, arguments, variables, message):
    process.set(**variables)
    result = invoke(*arguments)
    assert result.exit_code == 2
    assert message in result.output


def test_check_passes_on_a_sound_provider(process):
    process.set(DISABLE="native")
    result = invoke("check", "--device", "cpu", "--cases", "softcap,merge-base-?")
    assert result.exit_code == 0
    assert all(
        text in result.stdout for text in ("pass 2/2", "vllm was not checked: not installed", "0 refused, 0 WRONG")
    )


def test_check_reports_wrong_answers_and_outlives_a_crash(process):
    toy.install(process, acme=_FLAWED)
    result = invoke("check", "--provider", "acme", "--device", "cpu", "--cases", "varlen", "--json")
    report = json.loads(result.stdout)
    found = {each["case"].removeprefix("varlen-"): each for each in report["results"]}
    assert (result.exit_code, report["ok"]) == (1, False)
    names = "prefill", "fp16", "cached-prefix", "not-causal", "paged"
    assert [found[name]["status"] for name in names] == ["pass", "WRONG", "pass", "WRONG", "refused"]
    assert found["fp16"]["detail"] == "ended the process (status 1): CUDA error: an illegal memory access"


@pytest.mark.parametrize(("provider", "cases"), [("vllm", "decode"), ("acme", "merge-base-e")])
def test_check_fails_if_a_provider_asked_for_served_nothing(process, provider, cases):
    toy.install(process, acme="")
    result = invoke("check", "--provider", provider, "--device", "cpu", "--cases", cases)
    assert result.exit_code == 1
    assert f"{provider} served nothing" in result.stdout
