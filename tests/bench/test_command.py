"""`attn-hal bench`."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from attn_hal.bench import Contender, load_suite, random_batches
from attn_hal.cli import app

VERSION_1 = Path(__file__).with_name("version_1")  # Read and written by the first release. Never regenerate these.
ROWS = [
    {"name": "decode [a]", "call": "kvcache", "kv": 64, "dim": 32},
    {"name": "latent", "call": "mla", "kv": 64, "heads": 2},
]


def bench(*arguments):
    return CliRunner().invoke(app, ["bench", *map(str, arguments)])


@pytest.fixture
def own_suite(tmp_path):
    (tmp_path / "suite.json").write_text(json.dumps(ROWS))
    return "--suite", tmp_path / "suite.json", "--device", "cpu", "--repeats", 1


def test_json_is_all_that_is_printed(own_suite):
    result = bench(*own_suite, "--json", "--rows", "lat*", "--providers", "torch")
    report = json.loads(result.stdout)
    (row,) = report["rows"]
    assert (result.exit_code, report["batch_invariant"], row["name"]) == (0, False, "latent")
    assert row["speedups"] == pytest.approx({"torch": row["cells"]["SDPA"]["us"] / row["cells"]["torch"]["us"]})


def test_batch_invariance_is_asked_of_every_provider(own_suite):
    report = json.loads(bench(*own_suite, "--json", "--providers", "torch", "--batch-invariant").stdout)
    assert report["batch_invariant"]
    assert "batch_invariant" in report["rows"][0]["cells"]["torch"]["note"]


def test_a_saved_run_gives_the_same_table_and_a_chart(own_suite, tmp_path):
    pytest.importorskip("matplotlib")
    first = bench(*own_suite, "--save", tmp_path / "run.json")
    again = bench("--load", tmp_path / "run.json", "--chart", tmp_path / "chart.svg")
    assert (first.exit_code, again.exit_code, again.stdout) == (0, 0, first.stdout)
    assert all(text in first.stdout for text in ("| decode [a] ", "torch µs", "SDPA µs", "geometric mean", "| worst "))
    assert "triton" not in first.stdout
    assert "latent (vs SDPA)" in (tmp_path / "chart.svg").read_text()


def test_outputs_that_differ_fail_the_run(own_suite, monkeypatch):
    monkeypatch.setattr("attn_hal.cli.bench.baselines", lambda _: [Contender("echo", lambda x: lambda: x.q)])
    result = bench(*own_suite)
    assert result.exit_code == 1
    assert "torch differs" in result.stdout


def test_a_provider_that_serves_no_row_fails_the_run(own_suite):
    result = bench(*own_suite, "--providers", "flash_mla")
    assert result.exit_code == 1
    assert "flash_mla skipped" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--providers", "tritn"], "tritn"),
        (["--rows", "nothing"], "row matches 'nothing'"),
        (["--device", "gpu"], "device 'gpu'"),
        (["--suite", "absent.json"], "absent.json can't be read"),
        (["--chart", "chart.txt"], "--chart"),
        (["--save", "absent/run.json"], "no folder absent"),
        (["--load", "run.json", "--rows", "verify"], "--load times nothing"),
        (["--load", "run.json", "--random", "3"], "--load times nothing"),
        (["--random", "3", "--suite", "extra"], "takes no --suite"),
        (["--seed", "0"], "without --random"),
        (["--save", "run.svg", "--chart", "./run.svg"], "would overwrite the file of --save"),
    ],
)
def test_a_bad_option_is_named_before_anything_runs(arguments, message):
    result = bench(*arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


@pytest.mark.parametrize("link", [None, Path.symlink_to, Path.hardlink_to])
def test_a_run_is_never_saved_over_its_suite(own_suite, tmp_path, link):
    target = tmp_path / "other.json" if link else own_suite[1]
    if link:
        link(target, own_suite[1])
    result = bench(*own_suite, "--save", target)
    assert (result.exit_code, json.loads(own_suite[1].read_text())) == (2, ROWS)
    assert "would overwrite the file of --suite" in result.stderr


def test_random_batches_are_reported_with_the_worst():
    lightest = sorted(random_batches(30, 4, "cpu").values(), key=lambda w: w.bytes_moved)[:2]
    rows = ",".join(w.name for w in lightest)
    result = bench("--random", 30, "--seed", 4, "-r", rows, "--device", "cpu", "-p", "torch", "--repeats", 1, "--json")
    report = json.loads(result.stdout)
    speedup, name = min((row["speedups"]["torch"], row["name"]) for row in report["rows"])
    assert (len(report["rows"]), report["worst"]) == (2, {"torch": {"row": name, "speedup": speedup}})


def test_a_suite_of_version_1_means_what_it_did_and_runs():
    workloads = load_suite(VERSION_1 / "suite.json", "cpu").values()
    for workload, then in zip(workloads, json.loads((VERSION_1 / "workloads.json").read_text()), strict=True):
        assert {field: getattr(workload, field) for field in then} == then
    assert bench("--suite", VERSION_1 / "suite.json", "--device", "cpu", "-p", "torch", "--repeats", 1).exit_code == 0


def test_a_saved_run_of_version_1_loads_whole():
    then = json.loads((VERSION_1 / "run.json").read_text())
    now = json.loads(bench("--load", VERSION_1 / "run.json", "--json").stdout)
    assert now.pop("geometric_means") == pytest.approx(then.pop("geometric_means"))
    assert {key: now[key] for key in then} == then


def test_a_suite_is_not_taken_for_a_saved_run(own_suite):
    assert "not a saved run" in bench("--load", own_suite[1]).stderr


def test_a_saved_run_with_an_unknown_status_is_refused(own_suite, tmp_path):
    (tmp_path / "run.json").write_text(bench(*own_suite, "--json").stdout.replace('"ok"', '"OK"'))
    assert "status is 'OK'" in bench("--load", tmp_path / "run.json").stderr
