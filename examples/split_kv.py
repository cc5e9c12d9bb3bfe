"""Decode over a KV cache that is split across ranks, checked against one call on the whole of it.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/split_kv.py
"""

import os

import torch
import torch.distributed as dist

import attn_hal
from attn_hal.flash_attn import flash_attn_with_kvcache

BATCH, KEYS, HEADS, KV_HEADS, DIM = 4, 4096, 16, 4, 128


def main() -> None:
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    # Every rank makes the whole cache so that it can check the result. A server would hold only its own share.
    torch.manual_seed(0)
    q = torch.randn(BATCH, HEADS, DIM).to(device, torch.bfloat16)
    k, v = torch.randn(2, BATCH, KEYS, KV_HEADS, DIM).to(device, torch.bfloat16)
    sinks = torch.randn(HEADS).to(device)
    options = {"cu_seqlens_q": torch.arange(BATCH + 1, dtype=torch.int32, device=device), "return_softmax_lse": True}

    my_k, my_v = k.tensor_split(ranks, dim=1)[rank], v.tensor_split(ranks, dim=1)[rank]
    out, lse = flash_attn_with_kvcache(q, my_k, my_v, sinks=sinks if rank == 0 else None, **options)
    out, lse = attn_hal.merge_across_ranks(out, lse)

    whole_out, whole_lse = flash_attn_with_kvcache(q, k, v, sinks=sinks, **options)
    torch.testing.assert_close(out, whole_out, atol=2e-3, rtol=2e-2)
    torch.testing.assert_close(lse, whole_lse, atol=1e-3, rtol=0)
    print(f"rank {rank} of {ranks}: {my_k.shape[1]} of {KEYS} keys, and the merged result matches one call")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
