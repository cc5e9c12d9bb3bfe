"""Puts the conformance cases to aiter's real unified attention, in Triton's interpreter, through our adapter.

    python -m ci.real_aiter FOLDER    # a checkout of ROCm/aiter

Only the modules that ask the GPU about itself are replaced. The cases run in float16: the interpreter has no bfloat16.
"""

import os

os.environ["TRITON_INTERPRET"] = "1"

import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import torch

from attn_hal import detect
from attn_hal.cli.check_worker import judge
from attn_hal.conformance import CASES, Attention, Case
from tests.adapters.edges import EDGES
from tests.adapters.stand_ins import module, package
from tests.machines import MACHINES


def main(checkout: str) -> int:
    chip, home = SimpleNamespace(name="gfx942", is_rdna=False), "aiter.ops.triton"
    for each in package(
        module(f"{home}.utils._triton.arch_info", get_arch=lambda: chip.name),
        module(f"{home}.utils.device_info", get_num_sms=lambda: 4),
        module(f"{home}._triton_kernels.flash_attn_triton_amd.utils", get_arch=lambda: chip),
    ):
        each.__path__ = [str(Path(checkout, *each.__name__.split(".")))]
        sys.modules[each.__name__] = each
    detect.facts.gather = lambda device: MACHINES["mi300"]
    counts: Counter[str] = Counter()
    for case in (*CASES, *(Case(name, "edges", spec) for name, spec in EDGES.items())):
        spec = case.spec
        if isinstance(spec, Attention) and spec.dtype.itemsize == 2 and not spec.cache_dtype:
            half = replace(spec, dtype=torch.float16, sinks=spec.sinks and torch.float32)
            status, detail = judge(replace(case, spec=half), "aiter", "cpu")
            counts[status] += 1
            if status != "refused":
                print(status, case.name, detail, flush=True)
    print(dict(counts))
    return int(counts["WRONG"] > 0 or not counts["pass"])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
