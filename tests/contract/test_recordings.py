"""Results recorded from the real FlashAttention 3 and FlashMLA kernels, against every provider and the oracle.

The recordings are not part of the project. ATTN_HAL_TEST_VECTORS names their folder.
"""

import json
import os
import runpy
from pathlib import Path

import pytest
import torch

from attn_hal import UnsupportedError
from attn_hal.conformance import Call, oracle
from tests.conftest import OWN_PROVIDERS, missing

FOLDER = Path(os.environ.get("ATTN_HAL_TEST_VECTORS") or Path(__file__).parents[3] / "shared" / "vectors")
INDEX = FOLDER / "cases.json"
RECORDINGS = json.loads(INDEX.read_text()) if INDEX.exists() else [{"name": "absent"}]
each_recording = pytest.mark.parametrize("recording", RECORDINGS, ids=lambda recording: recording["name"])


@pytest.fixture(scope="module")
def load(pytestconfig):
    if not INDEX.exists():
        missing(pytestconfig, "recordings", "no recordings: set ATTN_HAL_TEST_VECTORS to their folder")
    from safetensors.torch import load_file

    outputs, make_arguments = (
        load_file(FOLDER / "outputs.safetensors"),
        runpy.run_path(FOLDER / "vectors.py")["arguments"],
    )

    def call_and_results(recording, device):
        call = Call(recording["function"], make_arguments(recording, device))
        if call.function.startswith("flash_attn"):
            call = call.replace(return_softmax_lse=True)
        elif "kvcache" in call.function:
            call = call.replace(tile_scheduler_metadata=None)
        return call, [outputs[key] for key in sorted(outputs) if key.startswith(recording["name"] + "/")]

    return call_and_results


def assert_as_recorded(call, results, recorded):
    assert [result.shape for result in results] == [tensor.shape for tensor in recorded]
    (out, *statistics), (recorded_out, *recorded_statistics) = (
        [tensor.cpu().double() for tensor in tensors] for tensors in (results, recorded)
    )
    limit = 5e-2 if call.arguments["q"].element_size() == 1 else 1e-2
    assert (out - recorded_out).norm() <= limit * recorded_out.norm()
    torch.testing.assert_close(statistics, recorded_statistics, atol=1e-2, rtol=0)


@each_recording
def test_provider_matches(recording, target, load, pytestconfig):
    if target.interpreted and not pytestconfig.getoption("--long"):
        pytest.skip("the interpreter runs the recordings with --long")
    call, recorded = load(recording, target.device)
    try:
        results = call.run()
    except UnsupportedError as error:
        if target.provider in OWN_PROVIDERS:
            raise
        pytest.skip(str(error))
    assert [result.dtype for result in results] == [tensor.dtype for tensor in recorded]
    assert_as_recorded(call, results, recorded)


@each_recording
def test_oracle_matches(recording, load):
    call, recorded = load(recording, "cpu")
    assert_as_recorded(call, oracle.evaluate(call.function, call.arguments), recorded)
