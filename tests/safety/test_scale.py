"""Offsets past 2³¹, more sequences than a grid axis holds, and memory that stays linear."""

import math
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from attn_hal.conformance import Attention, Merge, compare, oracle
from attn_hal.conformance.attention import VARLEN
from attn_hal.conformance.cases import (
    ABSORBED,
    APPEND,
    DECODE,
    DENSE,
    EXTEND,
    LATENT,
    PREFIXED,
    SPARSE_DECODE,
    SPARSE_PREFILL,
)
from attn_hal.conformance.oracle import as_bits
from attn_hal.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
from attn_hal.flash_mla import flash_mla_sparse_fwd, flash_mla_with_kvcache

MANY = 70_000
CACHES = {"k_cache", "v_cache", "kv"}


class LargestAllocation(TorchDispatchMode):
    """The size in bytes of the largest tensor that torch made. Views make none."""

    size = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        old, new = (
            {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tree_leaves(x) if torch.is_tensor(t)}
            for x in ((args, kwargs), result)
        )
        self.size = max([self.size, *(new[address] for address in new.keys() - old.keys())])
        return result


def far_into_a_pool(tensor):
    """A pool that ends with the tensor, past 2³¹ elements, and the rows before it. Those take no memory on a CPU."""
    skipped = 2**31 // tensor[0].numel() + 1
    pool = tensor.new_empty(skipped + len(tensor), *tensor.shape[1:])
    pool[skipped:] = tensor
    return pool, skipped


def far_apart(tensor):
    """The tensor with its last row 2³¹ elements or more from its first."""
    step = math.ceil(2**31 / (len(tensor) - 1) / 64) * 64
    storage = tensor.new_empty(step * (len(tensor) - 1) + tensor[0].numel())
    return storage.as_strided(tensor.shape, (step, *tensor.stride()[1:])).copy_(tensor)


def assert_same_as_near(near, **far):
    call = near.replace(**far)
    with LargestAllocation() as allocations:
        results = call.run()
    assert allocations.size < 2**29, "a cache was copied"
    if near.function == "flash_attn_with_kvcache":
        oracle.append(near.arguments)
        for name in CACHES & far.keys():
            assert torch.equal(as_bits(far[name][-len(near.arguments[name]) :]), as_bits(near.arguments[name]))
    compare(near, results)


PAGED = {
    "decode": DECODE,
    "extend-page-1": replace(EXTEND, page_size=1),
    "append": replace(APPEND, page_size=16),
    "mla": LATENT,
    "mla-fp8": replace(LATENT, cache_dtype=torch.float8_e4m3fn),
}


@pytest.mark.parametrize("spec", PAGED.values(), ids=PAGED)
def test_pages_past_2_31(spec, own_target):
    near, far = spec.build(own_target.device), {}
    for name in CACHES & near.arguments.keys():
        far[name], skipped = far_into_a_pool(near.arguments[name])
    name = "block_table" if "block_table" in near.arguments else "page_table"
    table = near.arguments[name]
    assert_same_as_near(near, **far, **{name: torch.where((table >= 0) & (table < 2**20), table + skipped, table)})


@pytest.mark.parametrize("spec", [SPARSE_DECODE, SPARSE_PREFILL], ids=["decode", "prefill"])
def test_sparse_slots_past_2_31(spec, fast_target):
    near, name = spec.build(fast_target.device), "kv" if spec.prefill else "k_cache"
    (pool, skipped), indices = far_into_a_pool(near.arguments[name]), near.arguments["indices"]
    moved = indices + skipped * (1 if spec.prefill else spec.page_size)
    assert_same_as_near(near, **{name: pool}, indices=torch.where((indices >= 0) & (indices < 2**20), moved, indices))


def test_packed_keys_past_2_31(fast_target):
    near = PREFIXED.build(fast_target.device)
    (k, skipped), (v, _) = (far_into_a_pool(near.arguments[name]) for name in "kv")
    assert_same_as_near(near, k=k, v=v, cu_seqlens_k=near.arguments["cu_seqlens_k"] + skipped)


@pytest.mark.parametrize(
    ("spec", "names"),
    [(APPEND, ("k_cache", "v_cache")), (DENSE, ("q",)), (EXTEND, ("q",)), (PREFIXED, ("k", "v"))],
    ids=["dense-cache", "batched-q", "packed-q", "packed-kv"],
)
def test_strides_that_reach_past_2_31(spec, names, fast_target):
    near = spec.build(fast_target.device)
    assert_same_as_near(near, **{name: far_apart(near.arguments[name]) for name in names})


@pytest.mark.parametrize("function", ["kvcache", "append", "varlen", "mla", "sparse"])
def test_70_000_sequences(function, fast_target):
    """Sequence b has b % 5 keys, whose values are b % 7, b % 7 + 1 and so on. With q = 0 it gets their mean."""
    b = torch.arange(MANY, dtype=torch.int32, device=fast_target.device)
    lengths, steps = b % 5, b[:5]
    values = ((b % 7)[:, None] + steps).bfloat16()
    cache = values.masked_fill(steps >= lengths[:, None], math.nan)[..., None, None].repeat(1, 1, 1, 16)
    q, table = cache.new_zeros(MANY, 1, 2, 16), b[:, None].clone()
    if function == "kvcache":
        out = flash_attn_with_kvcache(q, cache, cache, cache_seqlens=lengths, page_table=table)
    elif function == "append":
        new = values.gather(1, lengths[:, None].long())[..., None, None].repeat(1, 1, 1, 16)
        out, lengths = flash_attn_with_kvcache(q, cache, cache.clone(), new, new, cache_seqlens=lengths), lengths + 1
    elif function == "varlen":
        offsets, packed = torch.cat([b, b[-1:] + 1]), cache.flatten(0, 1)
        out = flash_attn_varlen_func(q[:, 0], packed, packed, offsets, 5 * offsets, seqused_k=lengths)
    elif function == "mla":
        out, _ = flash_mla_with_kvcache(q, cache, table, lengths, 16, None)
    else:
        indices = (5 * b[:, None] + steps).masked_fill(steps >= lengths[:, None], -1)
        out, _, _ = flash_mla_sparse_fwd(q[:, 0], cache.flatten(0, 1), indices[:, None], 1.0, 16)
    means = (b % 7 + (lengths - 1) / 2) * (lengths > 0)
    assert torch.equal(out.view(MANY, 32).float(), means[:, None].expand(MANY, 32))


def test_merge_of_70_000_tokens(fast_target):
    call = Merge(tokens=MANY, heads=1, dim=8).build(fast_target.device)
    compare(call, call.run())


def test_prefill_builds_no_score_matrix(fast_target):
    """The scores of 8,192 tokens would take 256 MiB for each head."""
    length = 8192
    spec = Attention(VARLEN, (length,), (length,), 2, 1, 16, page_size=None, lengths="implied", values="ramp")
    call = spec.build(fast_target.device)
    with LargestAllocation() as allocations:
        out, lse = call.run()
    assert allocations.size <= 2**26
    seen = torch.arange(1, length + 1, device=out.device)
    torch.testing.assert_close(lse, seen.log().expand(2, length), atol=1e-3, rtol=0)
    means = call.arguments["v"][:, 0, 0].double().cumsum(0) / seen
    torch.testing.assert_close(out[:, 1, 0].double(), means, atol=0, rtol=2**-7)


@pytest.mark.parametrize("cache_dtype", [None, torch.float8_e4m3fn], ids=["bf16", "fp8"])
def test_slices_of_one_buffer_are_not_copied(cache_dtype, fast_target):
    near = replace(ABSORBED, cache_dtype=cache_dtype).build(fast_target.device)
    buffer = torch.cat([as_bits(near.arguments[name]) for name in ("v_cache", "k_cache")], dim=-1)
    pool, skipped = far_into_a_pool(buffer.view(cache_dtype or torch.bfloat16))
    table = near.arguments["page_table"]
    moved = torch.where((table >= 0) & (table < 2**20), table + skipped, table)
    assert_same_as_near(near, v_cache=pool[..., :512], k_cache=pool[..., 512:], page_table=moved)
