"""The per-call path: allocate the results, gather the pointers, launch."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch

from attn_hal.fallbacks.triton.common.arguments import Sizes
from attn_hal.fallbacks.triton.cuda_launch import PackedLaunch
from attn_hal.fallbacks.triton.program import Launch, on_stream, prepared
from attn_hal.fallbacks.triton.sizes import input_getter, input_positions
from attn_hal.fallbacks.triton.target import Target
from attn_hal.hal.provider import Kernel
from attn_hal.hal.request import Op, Request
from attn_hal.hal.shortcut.extension import Extension, extension
from attn_hal.hal.shortcut.recipe import Recipe
from attn_hal.hal.shortcut.runner import runner


class Step(NamedTuple):
    launch: Launch
    programs: int
    sizes: Sizes
    scratch_floats: int = 0


def _scratch_allocator(device: torch.device) -> tuple[Callable[[int, int], int], Callable[[int], object]]:
    """Scratch memory comes from torch's allocator in each call, so it belongs to the call's stream or graph."""
    if device.type == "cuda":
        # These skip making a tensor, which would cost a tenth of the whole call.
        return torch._C._cuda_cudaCachingAllocator_raw_alloc, torch._C._cuda_cudaCachingAllocator_raw_delete
    held: dict[int, torch.Tensor] = {}

    def allocate(size: int, stream: int) -> int:
        memory = torch.empty(size, dtype=torch.uint8, device=device)
        held[memory.data_ptr()] = memory
        return memory.data_ptr()

    return allocate, held.pop


def launching(steps: Sequence[Step], example: Request, target: Target) -> Kernel:
    """A kernel that runs these steps for requests of the example's geometry."""
    inputs, device, empty = input_getter(example.op), example.query.device, torch.empty
    out_shape, out_dtype, lse_shape = example.out_shape, example.out_dtype, example.lse_shape
    wants_lse, wants_max_logits = example.return_lse, example.op is Op.SPARSE_PREFILL
    # No tile covers the rows that seqused_q leaves out, nor any row of a batch with no sequences.
    clears = example.seqused_q is not None or not steps
    writes_callers_out = example.has_plain_out and not clears
    scratch_bytes = 4 * max((step.scratch_floats for step in steps), default=0)
    allocate, release = _scratch_allocator(device)
    launches = [prepared(step.launch, step.programs, step.sizes) for step in steps]

    def run(request: Any, stream: int) -> tuple[Any, ...]:
        out = request.out if writes_callers_out else empty(out_shape, dtype=out_dtype, device=device)
        lse = empty(lse_shape, dtype=torch.float32, device=device) if wants_lse else None
        max_logits = empty(lse_shape, dtype=torch.float32, device=device) if wants_max_logits else None
        if clears:
            out.zero_()
            if lse is not None:
                lse.fill_(-torch.inf)
        pointers = [0 if tensor is None else tensor.data_ptr() for tensor in (*inputs(request), out, lse, max_logits)]
        scratch = allocate(scratch_bytes, stream) if scratch_bytes else 0
        try:
            arguments = (*pointers, scratch)
            for launch in launches:
                launch(stream, arguments)
        finally:
            if scratch:
                release(scratch)
        return (out, max_logits, lse) if wants_max_logits else (out, lse)

    kernel, loaded = on_stream(target, run), extension()
    packed = [launch for launch in launches if isinstance(launch, PackedLaunch)]
    if loaded is None or clears or not packed:
        return kernel
    fast = runner(loaded, kernel, device)
    fast.add(_recipe(loaded, packed, example, scratch_bytes), None)
    return cast(Kernel, fast)


def _recipe(loaded: Extension, launches: Sequence[PackedLaunch], example: Request, scratch_bytes: int) -> Recipe:
    """What `launching` does in Python, for a call whose results need no clearing."""
    recipe = Recipe(loaded)
    inputs = [None if example[place] is None else recipe.field(place) for place in input_positions(example.op)]
    beside = next(slot for slot in inputs if slot is not None)
    if example.has_plain_out:
        out = recipe.field(Request._fields.index("out"))
    else:
        out = recipe.allocate(example.out_shape, example.out_dtype, beside)
    lse, max_logits = (
        recipe.allocate(example.lse_shape, torch.float32, beside) if wanted else None
        for wanted in (example.return_lse, example.op is Op.SPARSE_PREFILL)
    )
    scratch = recipe.allocate((scratch_bytes,), torch.uint8, beside) if scratch_bytes else None
    for launch in launches:
        recipe.launch(launch.as_step((*inputs, out, lse, max_logits, scratch)))
    recipe.results = (out, lse) if max_logits is None else (out, max_logits, lse)
    return recipe
