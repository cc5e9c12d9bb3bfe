"""`merge_across_ranks`, between real processes on loopback."""

import socket
import subprocess
import sys

import pytest
import torch

import attn_hal
from tests.engines.processes import ROOT, environment, free_port

LOOPBACK = environment(GLOO_SOCKET_IFNAME=socket.if_indextoname(1), OMP_NUM_THREADS="1")


def test_two_ranks_equal_a_single_call(tmp_path):
    command = [sys.executable, "-m", "tests.engines.rank_cases"]
    ranks = [subprocess.Popen([*command, rank, tmp_path / "store"], cwd=ROOT, env=LOOPBACK) for rank in "01"]
    try:
        assert [rank.wait(timeout=120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def test_the_example_runs_under_torchrun():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*torchrun, f"--master-port={free_port()}", "examples/split_kv.py"]
    output = subprocess.check_output(command, cwd=ROOT, env=LOOPBACK, text=True, timeout=180)
    assert output.count("2048 of 4096 keys, and the merged result matches one call") == 2


@pytest.mark.parametrize(
    ("out", "lse", "error", "message"),
    [
        (torch.zeros(3, 2, 8), torch.zeros(3, 2), ValueError, r"lse has shape \(3, 2\), expected \(2, 3\)"),
        (torch.zeros(1, 3, 2, 8), torch.zeros(1, 2, 3), ValueError, "out has shape"),
        (torch.zeros(3, 2, 8), None, TypeError, "lse is of type NoneType"),
        (torch.zeros(3, 2, 8).long(), torch.zeros(2, 3), TypeError, "out has dtype torch.int64"),
        (torch.zeros(3, 2, 8), torch.zeros(2, 3, device="meta"), ValueError, "lse is on meta"),
        (torch.zeros(3, 2, 8).requires_grad_(), torch.zeros(2, 3), attn_hal.UnsupportedError, "out requires grad"),
        (torch.zeros(3, 2, 8), torch.zeros(2, 3), RuntimeError, "init_process_group"),
    ],
)
def test_bad_arguments_are_named(out, lse, error, message):
    with pytest.raises(error, match=message):
        attn_hal.merge_across_ranks(out, lse)
