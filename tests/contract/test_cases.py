"""The named conformance cases, on every provider."""

import pytest

from attn_hal.conformance import CASES, run_case

# The interpreter takes seconds for a case, so by default it gets the first of each feature.
FIRST_OF_FEATURE = {case.feature: case for case in reversed(CASES)}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case(case, target, pytestconfig):
    if target.interpreted and case is not FIRST_OF_FEATURE[case.feature] and not pytestconfig.getoption("--long"):
        pytest.skip("the interpreter runs this case with --long")
    status, detail = run_case(case, target.provider, target.device)
    if status == "refused" and not target.promises(case.spec):
        pytest.skip(f"{target} refuses: {detail}")
    assert status == "pass", detail


def test_names_are_unique():
    assert len({case.name for case in CASES}) == len(CASES)
