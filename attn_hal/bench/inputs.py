"""A workload's tensors, in enough copies that no call finds its cache in the device's own."""

import functools
import itertools
import math
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from attn_hal.bench.slots import shuffled_table, top_k_slots
from attn_hal.bench.sparse_steps import step_call
from attn_hal.bench.workload import DTYPES, LATENT_CALLS, SPARSE_CALLS, STEP_CALLS, Workload
from attn_hal.flash_mla import pack_fp8_cache

FP8 = torch.float8_e4m3fn
_MAX_COPIES = 128
_MAX_BYTES = 8 << 30
_UNKNOWN_CACHE_BYTES = 128 << 20


@dataclass(frozen=True)
class Inputs:
    """What every contender is given. Copies share the small tensors, as a model's layers do."""

    workload: Workload
    q: Tensor  # (tokens, heads, dim); (batch, q, heads, dim) for sparse-decode, and for mla without a mix
    k: Tensor  # (pages, page, kv heads, dim); (tokens, kv heads, dim) for varlen and sparse-prefill
    v: Tensor | None  # None for the latent calls
    page_table: Tensor | None
    kv_lengths: Tensor
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_q: int
    max_kv: int  # the workload's context, if it has one: under a graph the host knows no better
    indices: Tensor | None
    sinks: Tensor | None
    descale: Tensor | None  # ones, for an FP8 cache: (batch, kv heads), or (1,) for mla
    # A step of a sparse model, with every argument by keyword. `q` and `k` are its first two, and the rest is unused.
    step: "functools.partial[Any] | None" = None

    @property
    def scale(self) -> float:
        return float(self.workload.dim**-0.5)

    def split_latent(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """MLA as FlashAttention takes it: views of packed q, k, v and qv, where q and k are the rotary parts."""
        q, latent = self.q.flatten(0, -3), self.workload.dim_v
        return q[..., latent:], self.k[..., latent:], self.k[..., :latent], q[..., :latent]


def last_level_cache_bytes(device: torch.device) -> int:
    """A GPU's L2, or every L3 of the host."""
    if device.type == "cuda":
        return getattr(torch.cuda.get_device_properties(device), "L2_cache_size", 0) or _UNKNOWN_CACHE_BYTES
    try:
        caches = Path("/sys/devices/system/cpu").glob("cpu[0-9]*/cache/index3")
        sizes = {(cache / "shared_cpu_list").read_text(): (cache / "size").read_text() for cache in caches}
        return sum(int(size.strip().removesuffix("K")) << 10 for size in sizes.values()) or _UNKNOWN_CACHE_BYTES
    except (OSError, ValueError):
        return _UNKNOWN_CACHE_BYTES


def make_inputs(workload: Workload, device: torch.device | str, copies: int | None = None) -> list[Inputs]:
    """Equal inputs at different addresses."""
    return with_copies(_random_inputs(workload, torch.device(device)), copies)


def with_copies(first: Inputs, copies: int | None = None) -> list[Inputs]:
    """By default there are enough for the bytes read to fill the last cache twice."""
    if copies is None:
        wanted = math.ceil(2 * last_level_cache_bytes(first.q.device) / first.workload.bytes_moved)
        held = sum(tensor.nbytes for tensor in (first.q, first.k, first.v) if tensor is not None)
        copies = min(max(2, wanted), _MAX_COPIES, _MAX_BYTES // held)

    def copy() -> Inputs:
        if first.step is not None:
            return deepcopy(first)  # It keeps the padding between pages.
        return replace(first, q=first.q.clone(), k=first.k.clone(), v=None if first.v is None else first.v.clone())

    return [first, *(copy() for _ in range(copies - 1))]


def _random_inputs(w: Workload, device: torch.device) -> Inputs:
    generator, dtype = torch.Generator(device).manual_seed(0), DTYPES[w.dtype]

    def normal(*shape: int, fp8: bool = bool(w.fp8)) -> Tensor:
        values = torch.randn(shape, generator=generator, device=device, dtype=dtype)
        return values.to(FP8) if fp8 else values

    def ints(values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    if w.call in STEP_CALLS:
        step, lengths = step_call(w, generator), ints(w.kv_lengths)
        q, k = (each[0] if isinstance(each, tuple) else each for each in [*step.keywords.values()][:2])
        offsets = [ints([0, *itertools.accumulate(each)]) for each in (w.q_lengths, w.kv_lengths)]
        return Inputs(
            w, q, k, None, None, lengths, offsets[0], offsets[1], max(w.q_lengths), w.kv, None, None, None, step
        )
    # Under fp8="cache" q holds FP8 values in a wide type, so a peer that needs an FP8 q gets the same numbers.
    q = normal(sum(w.q_lengths), w.heads, w.dim).to(FP8 if w.fp8 is True else dtype)
    if w.call in ("mla", "sparse-decode") and not w.mix:
        q = q.unflatten(0, (w.batch, -1))
    table = None
    slots: tuple[int, ...] = (sum(w.kv_lengths),)
    if w.call not in ("varlen", "sparse-prefill"):
        table, pages = shuffled_table(w, generator)
        slots = pages, w.page
    k = normal(*slots, w.kv_heads, w.dim)
    descale_shape = (1,) if w.call == "mla" else (w.batch, w.kv_heads)
    return Inputs(
        workload=w,
        q=q,
        k=pack_fp8_cache(k) if w.call == "sparse-decode" else k,
        v=None if w.call in LATENT_CALLS else normal(*slots, w.kv_heads, w.dim_v),
        page_table=table,
        kv_lengths=ints(w.kv_lengths),
        cu_seqlens_q=ints([0, *itertools.accumulate(w.q_lengths)]),
        cu_seqlens_k=ints([0, *itertools.accumulate(w.kv_lengths)]),
        max_q=max(w.q_lengths),
        max_kv=w.context or max(w.kv_lengths),
        indices=top_k_slots(w, table, generator) if w.call in SPARSE_CALLS else None,
        sinks=normal(w.heads, fp8=False) if w.sinks else None,
        descale=torch.ones(1, device=device).expand(descale_shape) if w.fp8 else None,
    )
