"""Generated calls are answered rightly, and spoiled ones raise an error that names the argument."""

import random
import re

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from attn_hal import UnsupportedError
from attn_hal.conformance import verify
from attn_hal.conformance.judge import require_unchanged
from tests.safety.generate import draw, draw_mixed
from tests.safety.spoil import malformed, out_of_range

GPU_KERNEL_KINDS = 12


def for_drawn_specs(target, config, examples, check):
    examples *= 20 if config.getoption("--long") else 1
    # Shrinking in the interpreter would take hours.
    phases = [Phase.generate] + [Phase.shrink] * (not target.interpreted)

    @st.composite
    def specs(data):
        size = data(st.randoms(use_true_random=False))
        kind = random.Random(data(st.integers(1, GPU_KERNEL_KINDS))) if target.device == "cuda" else size
        return draw(kind, size, target.provider, longest=40 if target.interpreted else 300)

    options = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
    settings(max_examples=examples, derandomize=True, phases=phases, **options)(given(specs())(check))()


def test_generated_calls_match_the_oracle(target, pytestconfig):
    def check(spec):
        try:
            verify(spec.build(target.device))
        except UnsupportedError:
            if target.promises(spec):
                raise

    for_drawn_specs(target, pytestconfig, 10 if target.interpreted else 60 if target.device == "cuda" else 300, check)


@pytest.mark.parametrize("kind", range(GPU_KERNEL_KINDS))
def test_mixed_batches_match_the_oracle(kind, fast_target, pytestconfig):
    calls, values = (3, 60_000_000) if fast_target.device == "cuda" else (1, 2_000_000)
    for number in range(calls * (20 if pytestconfig.getoption("--long") else 1)):
        spec = draw_mixed(random.Random(kind), random.Random(f"{kind} {number}"), values)
        verify(spec.build(fast_target.device))


def assert_each_is_named(call, spoils):
    for name, value in spoils:
        bad = call.replace(**{name: value})
        # A meta tensor has no bytes to compare.
        watched = call if getattr(value, "is_meta", False) else bad
        before = watched.clone()
        with pytest.raises((ValueError, TypeError)) as raised:
            bad.run()
            pytest.fail(f"a spoiled {name} was accepted: {value!r}")
        assert re.search(rf"\b{name}\b", str(raised.value)), f"{name} is not named in: {raised.value}"
        assert "expected" in str(raised.value)
        require_unchanged(watched, before)


def test_malformed_calls_name_the_argument(fast_target, pytestconfig):
    def check(spec):
        call = spec.build(fast_target.device)
        assert_each_is_named(call, malformed(call))

    for_drawn_specs(fast_target, pytestconfig, 30, check)


def test_indices_out_of_range_name_the_argument(target, pytestconfig, request):
    if target.device != "cpu":
        request.getfixturevalue("live_check")

    def check(spec):
        call = spec.build(target.device)
        try:
            assert_each_is_named(call, out_of_range(call, spec))
        except UnsupportedError:
            if target.promises(spec):
                raise

    for_drawn_specs(target, pytestconfig, 40, check)
