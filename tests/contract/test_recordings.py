"""Results recorded from the real FlashAttention 3, FlashMLA and DeepGEMM, against every provider and the judge."""

import pytest
import torch

from attn_hal import UnsupportedError
from attn_hal.conformance import WrongAnswer, compare, indexer_oracle, oracle
from tests.conftest import OWN_PROVIDERS
from tests.contract.recordings import RECORDINGS, load

each_recording = pytest.mark.parametrize("name", RECORDINGS)


def assert_as_recorded(call, results, recorded):
    assert [result.shape for result in results] == [tensor.shape for tensor in recorded]
    (out, *statistics), (recorded_out, *recorded_statistics) = (
        [tensor.cpu().double() for tensor in tensors] for tensors in (results, recorded)
    )
    if call.function.endswith("logits"):
        out, recorded_out, limit = out[recorded_out.isfinite()], recorded_out[recorded_out.isfinite()], 5e-4
    else:
        limit = 5e-2 if call.arguments["q"].element_size() == 1 else 1e-2
    assert (out - recorded_out).norm() <= limit * recorded_out.norm()
    torch.testing.assert_close(statistics, recorded_statistics, atol=1e-2, rtol=0)


@each_recording
def test_provider_matches(name, target, pytestconfig):
    if target.interpreted and not pytestconfig.getoption("--long"):
        pytest.skip("the interpreter runs the recordings with --long")
    call, recorded = load(name, target.device)
    try:
        results = call.run()
    except UnsupportedError as error:
        if target.provider in OWN_PROVIDERS:
            raise
        pytest.skip(str(error))
    assert [result.dtype for result in results] == [tensor.dtype for tensor in recorded]
    assert_as_recorded(call, results, recorded)


@each_recording
def test_oracle_matches(name):
    call, recorded = load(name)
    if call.function.endswith("logits"):
        logits, _ = indexer_oracle.logits(call.arguments)
        assert torch.equal(logits.isnan(), recorded[0].isinf())
        assert_as_recorded(call, [logits], recorded)
    else:
        assert_as_recorded(call, oracle.evaluate(call.function, call.arguments), recorded)


@each_recording
def test_the_judge_passes_the_real_kernels_and_not_much_worse(name):
    call, (out, *statistics) = load(name)
    compare(call, (out, *statistics))
    worse = 1.02 if call.function.endswith("logits") else 1.08 if call.arguments["q"].element_size() == 1 else 1.03
    with pytest.raises(WrongAnswer):
        compare(call, (out * worse, *statistics))
