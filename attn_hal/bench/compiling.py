"""Compiles the kernels of many rows at once, where each row's first call would compile its own."""

from collections.abc import Iterable
from contextlib import suppress

import torch

from attn_hal.bench.contenders import our_call
from attn_hal.bench.inputs import make_inputs
from attn_hal.bench.workload import Workload
from attn_hal.fallbacks.triton.parallel import side_by_side
from attn_hal.hal.dispatch import request_of
from attn_hal.hal.policy import current, use
from attn_hal.hal.provider import Planner
from attn_hal.hal.resolver import choose


def compile_ahead(workloads: Iterable[Workload], provider: str, device: torch.device, batch_invariant: bool) -> None:
    """Plan each row and run nothing. `warmup` would also compile the kernels of batches that no row has."""

    def plan(workload: Workload) -> None:
        with suppress(Exception):  # The row's own turn reports it.
            request, signature = request_of(our_call(make_inputs(workload, device, copies=1)[0]))
            if isinstance(bound := choose(signature, current.get())[1], Planner):
                bound.plan(request)

    with use(provider, batch_invariant=batch_invariant):
        side_by_side(plan, workloads)
