"""`attn-hal run`, as a real process."""

import signal
import subprocess
import sys

import pytest

from tests.engines.processes import ROOT, RUN, environment, python, write_files


def run(*command, **options):
    return subprocess.run([*RUN, *command], env=environment(), capture_output=True, text=True, timeout=60, **options)


def test_spawned_workers_and_their_children_are_reached(tmp_path):
    code = """
        import multiprocessing, subprocess, sys
        def worker():
            from sgl_kernel.flash_attn import flash_attn_with_kvcache
            grandchild = subprocess.check_output([sys.executable, "-c", "import flash_mla; print(flash_mla.__doc__)"])
            return flash_attn_with_kvcache.__module__.partition(".")[0], grandchild.split()[0].decode()
        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(*pool.apply(worker))
    """
    assert python(tmp_path, code, RUN).stdout.split() == ["attn_hal", "attn_hal"]


def test_arguments_streams_and_exit_status_pass_through():
    code = "import sys; print(sys.argv[1:], input()); sys.exit(42)"
    result = run(sys.executable, "-c", code, "--help", "-I", "two words", "--", input="typed")
    assert (result.returncode, result.stdout) == (42, "['--help', '-I', 'two words', '--'] typed\n")


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 7), (signal.SIGKILL, -signal.SIGKILL)])
def test_signals_reach_the_command(number, status):
    code = "import signal, sys, time; signal.signal(15, lambda *_: sys.exit(7)); print(flush=True); time.sleep(60)"
    with subprocess.Popen([*RUN, sys.executable, "-c", code], env=environment(), stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert process.wait(timeout=30) == status


def test_another_sitecustomize_still_runs(tmp_path):
    write_files(tmp_path, {"sitecustomize.py": "MARK = 'theirs'"})
    assert python(tmp_path, "import sgl_fa3, sitecustomize; print(sitecustomize.MARK)", RUN).stdout == "theirs\n"


def test_an_environment_without_attn_hal_is_lent_the_package(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "engine"], check=True)
    (tmp_path / "path").mkdir()
    (tmp_path / "path" / "packaging").symlink_to(pytest.importorskip("packaging").__path__[0])
    code = f"import os; os.chdir({str(tmp_path)!r}); import sgl_fa3; print(sgl_fa3.__doc__)"
    command = [*RUN, "env", "-C", tmp_path, tmp_path / "engine/bin/python", "-c", code]
    variables = environment() | {"PYTHONPATH": str(tmp_path / "path")}
    assert "attn_hal in the place" in subprocess.check_output(command, cwd=ROOT, env=variables, text=True)


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        (["no-such-engine"], 127, "no-such-engine: command not found"),
        ([__file__], 126, "Permission denied"),
        ([sys.executable, "-X", "dev", "-uI", "-c", "pass"], 2, "-uI ignores PYTHONPATH"),
        ([], 2, "Missing argument"),
    ],
)
def test_a_command_that_cannot_work_is_refused(command, status, message):
    result = run(*command)
    assert result.returncode == status
    assert message in result.stderr


def test_with_the_log_on_a_command_that_never_called_us_says_so(tmp_path):
    call = "import torch, sgl_kernel; sgl_kernel.merge_state(*[torch.ones(1, 1, 8), torch.ones(1, 1)] * 2)"
    in_a_child = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {call!r}], check=True)"
    remark = "made no attention call to attn-hal"
    assert remark not in python(tmp_path, in_a_child, RUN, ATTN_HAL_LOG="1").stderr
    assert remark not in python(tmp_path, "", RUN).stderr
    assert remark in python(tmp_path, "import attn_hal; attn_hal.install()", ATTN_HAL_LOG="1").stderr
    command = [*RUN, "sh", "-c", "kill -KILL $$"]
    killed = subprocess.run(command, env=environment(ATTN_HAL_LOG="1"), capture_output=True, text=True, timeout=60)
    assert (killed.returncode, killed.stderr.count(remark)) == (-signal.SIGKILL, 1)
