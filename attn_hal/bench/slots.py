"""Where a workload's keys lie: its page table, and the slots that a top-k would pick."""

import math

import torch
from torch import Tensor

from attn_hal.bench.workload import Workload


def shuffled_table(w: Workload, generator: torch.Generator) -> tuple[Tensor, int]:
    """The table and the pool's size. Unused entries name page 0, which some peers read."""
    device, shared = generator.device, w.shared_pages
    own = [math.ceil(length / w.page) - shared for length in w.kv_lengths]
    in_prefixes = w.prefixes * shared
    order = torch.randperm(in_prefixes + sum(own), generator=generator, device=device, dtype=torch.int32)
    table = order.new_zeros(w.batch, max(shared + max(own), math.ceil(w.context / w.page)))
    used = torch.arange(max(own), device=device) < torch.tensor(own, device=device)[:, None]
    table[:, :shared] = order[:in_prefixes].view(w.prefixes, shared)[torch.arange(w.batch) % w.prefixes]
    table[:, shared : shared + max(own)][used] = order[in_prefixes:]
    return table, len(order)


def top_k_slots(w: Workload, table: Tensor | None, generator: torch.Generator) -> Tensor:
    """For each query, distinct random keys at or before it; -1 where there are too few."""
    device, queries = generator.device, w.q_lengths[0]
    width = max(*w.kv_lengths, w.topk)
    position = torch.tensor(w.kv_lengths, device=device)[:, None] - queries + torch.arange(queries, device=device)
    scores = torch.rand(w.batch, queries, width, generator=generator, device=device)
    scores, keys = scores.masked_fill_(torch.arange(width, device=device) > position[..., None], -1).topk(w.topk)
    keys = keys.masked_fill(scores < 0, 0)
    if table is not None:
        keys = table.gather(1, keys.flatten(1) // w.page).view_as(keys) * w.page + keys % w.page
    slots = keys.masked_fill(scores < 0, -1).int()
    return slots if table is not None else slots.view(queries, 1, w.topk)
