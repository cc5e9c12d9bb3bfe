"""The benchmark behind `attn-hal bench`. docs/benchmarks.md has the method, and these pieces' use in a script."""

from attn_hal.bench.contenders import Contender, NotApplicable, baselines, our_call, provider
from attn_hal.bench.inputs import Inputs, make_inputs
from attn_hal.bench.random_batches import random_batches
from attn_hal.bench.runner import relative_error, run_workload
from attn_hal.bench.suite import load_suite
from attn_hal.bench.timing import Rates, measure_rates, time_calls
from attn_hal.bench.workload import Workload

__all__ = [
    "Contender",
    "Inputs",
    "NotApplicable",
    "Rates",
    "Workload",
    "baselines",
    "load_suite",
    "make_inputs",
    "measure_rates",
    "our_call",
    "provider",
    "random_batches",
    "relative_error",
    "run_workload",
    "time_calls",
]
