"""What each of two gloo ranks checks. test_distributed.py starts them."""

import math
import sys

import pytest
import torch
import torch.distributed as dist

import attn_hal
from attn_hal.flash_attn import flash_attn_with_kvcache

KEYS = 40


def split_at_equals_one_call(rank, cut, dtype, with_sinks=False, scale=None):
    torch.manual_seed(cut)
    q, (k, v) = torch.randn(5, 6, 32).to(dtype), torch.randn(2, 3, KEYS, 2, 32).to(dtype)
    sinks = torch.randn(6) if with_sinks else None
    # The second sequence has no keys on either rank.
    lengths = torch.tensor([KEYS, 0, 27], dtype=torch.int32)
    offsets = torch.tensor([0, 1, 2, 5], dtype=torch.int32)
    options = {"cu_seqlens_q": offsets, "return_softmax_lse": True, "softmax_scale": scale}
    whole = flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths, sinks=sinks, **options)

    start, end = (0, cut) if rank == 0 else (cut, KEYS)
    mine = (lengths - start).clamp(0, end - start)
    k, v = k.roll(-start, 1), v.roll(-start, 1)
    part = flash_attn_with_kvcache(q, k, v, cache_seqlens=mine, sinks=None if rank else sinks, **options)
    before = [tensor.clone() for tensor in part]
    out, lse = attn_hal.merge_across_ranks(*part)

    assert out.is_contiguous() and lse.is_contiguous() and all(map(torch.equal, part, before))
    torch.testing.assert_close(out, whole[0], atol=1e-5 if dtype == torch.float32 else 2e-2, rtol=0)
    torch.testing.assert_close(lse, whole[1], atol=1e-4, rtol=1e-6)


def either_infinity_is_empty_whatever_the_output_holds(rank):
    out = torch.full((1, 2, 4), math.nan if rank else 3.0)
    lse = torch.tensor([[math.inf], [-math.inf]]) if rank else torch.tensor([[-2e5], [2e5]])
    merged, merged_lse = attn_hal.merge_across_ranks(out, lse)
    assert merged.eq(3).all() and merged_lse.tolist() == [[-2e5], [2e5]]
    assert attn_hal.merge_across_ranks(out[:0], lse[:, :0])[1].shape == (2, 0)


def a_group_leaves_other_ranks_out(rank):
    groups = [dist.new_group([member]) for member in range(2)]
    out, lse = torch.full((1, 1, 4), float(rank)), torch.zeros(1, 1)
    assert attn_hal.merge_across_ranks(out, lse, groups[rank])[0].eq(rank).all()
    with pytest.raises(ValueError, match="group does not include this process"):
        attn_hal.merge_across_ranks(out, lse, groups[1 - rank])


def main(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    for cut in (KEYS // 2, 0, KEYS):
        for dtype in (torch.float32, torch.bfloat16):
            split_at_equals_one_call(rank, cut, dtype)
        split_at_equals_one_call(rank, cut, torch.float32, with_sinks=True)
    split_at_equals_one_call(rank, 13, torch.float32, scale=1e3)
    either_infinity_is_empty_whatever_the_output_holds(rank)
    a_group_leaves_other_ranks_out(rank)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
