"""The plan of a mixed batch, made in the interpreter: right answers from split keys, and no program left with most."""

from dataclasses import replace

import pytest
import torch

import attn_hal
from attn_hal.conformance import Attention, verify
from attn_hal.hal.dispatch import request_of

pytest.importorskip("triton", minversion="3.4")

from attn_hal.fallbacks.triton.common import queue
from attn_hal.fallbacks.triton.common.arguments import Pointers
from attn_hal.fallbacks.triton.plan import AttentionPlanner
from attn_hal.fallbacks.triton.sizes import sizes_of
from attn_hal.fallbacks.triton.target import target_of

SMALL = Attention(heads=8, kv_heads=2, dim=16)
SMS = 132


def _planned(spec, q_lens, k_lens, sms):
    """The plan's header and tables, and the schedule that it was made for."""
    call = replace(spec, q_lens=(1,), k_lens=(1,)).build()
    request, signature = request_of(call.callable, **call.arguments)
    sizes = sizes_of(request)._replace(sequences=len(q_lens), q_tokens=sum(q_lens), cache_rows=2**20, k_capacity=2**20)
    planner = AttentionPlanner(signature, replace(target_of(signature.device), num_sms=sms))
    plan, attend, _ = planner._queues.steps(sizes, sizes.k_capacity, 0)
    scratch, schedule = torch.empty(attend.scratch_floats, dtype=torch.int32), plan.sizes.schedule
    given = {
        "cu_seqlens_q": torch.tensor([0, *q_lens]).cumsum(0, dtype=torch.int32),
        "seqused_k": torch.tensor(k_lens, dtype=torch.int32),
        "scratch": scratch,
    }
    pointers = [given[name].data_ptr() if name in given else 0 for name in Pointers._fields]
    plan.launch.start(plan.launch.prepare(1, plan.sizes), pointers)
    tables = scratch[schedule.partials_at + schedule.scratch_rows * (spec.dim + 2) :]
    return scratch[:8].tolist(), tables[: queue.TABLES.value * len(q_lens)].view(-1, len(q_lens)), schedule


@pytest.mark.parametrize(
    "kinds",
    [
        [(3, 20, 70_000)],
        [(1, 30, 50_000), (11, 1, 300)],
        [(1, 1, 90_000), (1, 700, 700)],
        [(150, 1, 900), (2, 100, 40_000), (5, 3, 9000)],
        [(70, 32, 6000)],
    ],
    ids=["few-turns", "turn-among-decodes", "long-decode-beside-a-prefill", "two-groups", "just-over-one-round"],
)
def test_no_piece_of_work_outlasts_a_fair_share(kinds):
    q_lens, k_lens = zip(*[(q, k) for count, q, k in kinds for _ in range(count)], strict=True)
    header, tables, schedule = _planned(SMALL, q_lens, k_lens, SMS)
    tiles = (torch.tensor(q_lens) * 4 / schedule.block_m).ceil() * SMALL.kv_heads
    splits, keys = tables[queue.SPLIT_COUNT.value], torch.tensor(k_lens)
    assert sum(header[queue.LENGTH.value :][:2]) == (tiles * splits).sum()
    assert sorted(tables[queue.ORDER.value].tolist()) == list(range(len(q_lens)))
    ends = torch.zeros(SMS)
    for piece in (keys / splits).repeat_interleave((tiles * splits).long()).sort(descending=True).values:
        ends[ends.argmin()] += piece
    # A few blocks are not worth a split.
    assert ends.max() <= 1.15 * (tiles * keys).sum() / SMS + 6 * schedule.block_n


def test_a_small_mixed_batch_takes_one_round():
    header, _, _ = _planned(SMALL, [29, 1, 1, 1], [500, 9000, 9000, 30_000], SMS)
    assert SMS // 2 < sum(header[queue.LENGTH.value :][:2]) <= SMS


def test_a_batch_that_fills_the_device_is_not_split():
    header, tables, _ = _planned(SMALL, [4096] * 4, [4096] * 4, SMS)
    assert header[queue.SPLIT_ROWS.value] == 0
    assert tables[queue.SPLIT_COUNT.value].tolist() == [1] * 4


@pytest.mark.parametrize(
    "spec", [SMALL, replace(SMALL, window=(2500, 0), sinks=torch.float32, page_size=64)], ids=["causal", "window"]
)
def test_split_turns_beside_decodes_and_a_prefill(spec):
    q_lens, k_lens = (1, 19, 0, 37, 1), (70, 3000, 9, 37, 0)
    assert _planned(spec, q_lens, k_lens, target_of(torch.device("cpu")).num_sms)[0][queue.SPLIT_ROWS.value] > 0
    with attn_hal.use("triton"):
        verify(replace(spec, q_lens=q_lens, k_lens=k_lens).build())


@pytest.mark.parametrize(
    "spec",
    [
        replace(
            SMALL, heads=6, q_lens=(43, 0, 1, 86, 42, 130, 22, 1, 64, 50), k_lens=(43, 9, 200, 90, 42, 130) + (70,) * 4
        ),
        replace(SMALL, packed_q=False, q_lens=(140,) * 2, k_lens=(700, 140), window=(30, 0)),
    ],
    ids=["varlen", "batched"],
)
def test_short_tiles_are_taken_in_turn_with_no_plan(spec):
    call = spec.build()
    request, signature = request_of(call.callable, **call.arguments)
    (step,) = AttentionPlanner(signature, target_of(signature.device))._queues.steps(sizes_of(request), 200, 0)
    assert step.sizes.schedule.tickets > 2 * step.programs
    with attn_hal.use("triton"):
        verify(call)
