"""The indexer's logits and top-k, beyond the conformance cases: long rows, edges and bad input."""

from dataclasses import replace

import pytest
import torch

import attn_hal
from attn_hal import indexer
from attn_hal.conformance import Logits, Topk, WrongAnswer, compare, tokens, verify
from attn_hal.conformance.cases import PAGED_LOGITS

PACKED, RELATIVE, PAGED_TOPK = Logits(), Logits(later_spelling=True), Topk(page_size=64, out=True)
EMPTY = {
    "no-rows": Logits(ranges=()),
    "no-keys": Logits(keys=0, clean=True),
    "no-sequences": replace(PAGED_LOGITS, lengths=()),
    "no-lengths": replace(PAGED_LOGITS, lengths=(0, 0), clean=True),
    "topk-no-rows": Topk(lengths=()),
    "topk-no-lengths": Topk(lengths=(0, 0), page_size=4),
    "topk-of-none": Topk(k=0),
}


@pytest.mark.parametrize("spec", EMPTY.values(), ids=EMPTY)
def test_empty_calls(spec, own_target):
    verify(spec.build(own_target.device))


def test_long_rows(fast_target):
    rising = tuple((start % 5, 4100 + start) for start in range(70))
    verify(Logits(rising, keys=4200, heads=33, relative=True).build(fast_target.device))
    verify(replace(PAGED_LOGITS, lengths=(9000, 4097), queries=5, heads=16).build(fast_target.device))


@pytest.mark.parametrize("scores", ["normal", "ties", "close", "extreme"])
def test_topk_is_a_stable_sort(scores, fast_target):
    for k in (1, 2048, 5000):
        verify(Topk((40000, 4096, k + 1, 8193), k, scores, row_starts=True).build(fast_target.device))


def test_topk_of_sorted_and_periodic_scores(own_target):
    steps = torch.arange(6000.0, device=own_target.device)
    call = Topk((6000,) * 4, k=100).build(own_target.device)
    verify(call.replace(scores=torch.stack([steps, -steps, steps % 200, steps * 0])))


def test_a_short_row_reads_no_score(own_target):
    lengths = torch.tensor([3, 0], dtype=torch.int32, device=own_target.device)
    chosen = indexer.topk(torch.empty(2, 0, device=own_target.device), lengths, 4, row_starts=lengths)
    assert chosen.tolist() == [[0, 1, 2, -1], [-1] * 4]


def test_topk_writes_over_its_scores_and_into_columns(own_target):
    call = Topk().build(own_target.device)
    [expected], scores = verify(call), call.arguments["scores"]
    for out in (expected.new_empty(64, 5).T, scores.view(torch.int32)[:, :64]):
        assert torch.equal(call.replace(out=out).run()[0], expected)


def test_keys_may_start_anywhere_on_a_repeated_call(own_target):
    call = PACKED.build(own_target.device)
    verify(call)
    keys, scales = call.arguments["kv"]
    moved = keys.new_empty(keys.numel() + 1)[1:].view(keys.shape).copy_(keys)
    verify(call.replace(kv=(moved, scales)))


def test_a_negative_scale_applies_after_the_sum(own_target):
    call = PACKED.build(own_target.device)
    [plain], (keys, scales) = call.run(), call.arguments["kv"]
    assert torch.equal(verify(call.replace(kv=(keys, -scales)))[0][0, 3:150], -plain[0, 3:150])


def test_packed_keys_are_what_the_kernels_read():
    keys = torch.randn(7, 64, 1, 128, generator=torch.Generator().manual_seed(0))
    cache, layout = indexer.pack_keys(keys), tokens.fp8_index(128)
    assert (cache.shape, cache.dtype, cache.is_contiguous()) == ((7, 64, 1, 132), torch.uint8, True)
    torch.testing.assert_close(
        tokens.decode(tokens.join_pages(cache, layout), layout).float(), keys, rtol=2**-4, atol=1e-4
    )
    verify(PAGED_LOGITS.build().replace(kv_cache=cache))


def test_the_plan_is_a_placeholder():
    call = PAGED_LOGITS.build()
    plan = indexer.get_paged_mqa_logits_metadata(call.arguments["context_lens"], 64, indexer.get_num_sms())
    assert (plan.shape, plan.dtype) == ((indexer.get_num_sms() + 1, 2), torch.int32)
    verify(call.replace(schedule_meta=plan.fill_(2147480000)))


def test_the_judge_wants_the_smallest_positions():
    call = Topk(lengths=(700,), scores="ties").build()
    [chosen] = call.run()
    chosen[0, -1] = int((call.arguments["scores"][0] == 2.5).nonzero()[-1])
    with pytest.raises(WrongAnswer):
        compare(call, [chosen])


BAD_VALUES = [
    (PACKED, "cu_seq_len_k_start", 1, -1),
    (PACKED, "cu_seq_len_k_end", 1, -1),
    (RELATIVE, "cu_seq_len_k_end", 0, 200),
    (PAGED_LOGITS, "context_lens", (0, 0), 204),
    (PAGED_LOGITS, "context_lens", (1, 0), -1),
    (PAGED_LOGITS, "block_table", (0, 3), 7),
    (PAGED_LOGITS, "block_table", (2, 0), -1),
    (PAGED_TOPK, "lengths", 0, 705),
    (PAGED_TOPK, "lengths", 1, -1),
    (PAGED_TOPK, "page_table", (0, 10), -1),
    (PAGED_TOPK, "page_table", (0, 10), 2**25),
    (replace(PAGED_TOPK, row_to_batch=True), "row_to_batch", 2, 2),
    (Topk(out=True), "lengths", 0, 711),
    (Topk(out=True, row_starts=True), "row_starts", 0, -1),
    (Topk(out=True, offsets=True), "offsets", 0, 2**31 - 5),
]


@pytest.mark.parametrize("provider", ["torch", "native", "triton"])
@pytest.mark.parametrize(("spec", "name", "place", "value"), BAD_VALUES)
def test_bad_values_are_named_and_nothing_is_written(spec, name, place, value, provider):
    call = spec.build()
    call.arguments[name][place] = value
    with attn_hal.use(provider), pytest.raises(ValueError, match=rf"^{name}\[.*\] is {value}, expected"):
        call.run()
    assert "out" not in call.arguments or (call.arguments["out"] == -7).all()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_gpu_kernels_keep_inside_their_tensors_unchecked(device, monkeypatch):
    monkeypatch.setattr("attn_hal.hal.guards.check_indices", lambda request: None)
    with attn_hal.use("triton"):
        for spec, name, place, _ in BAD_VALUES:
            for value in (-(2**31), 2**31 - 1):
                call = replace(spec, **{"layout": "fused"} | ({"heads": 8} if isinstance(spec, Logits) else {})).build(
                    device
                )
                call.arguments[name][place] = value
                [result] = call.run()
                if "out" in call.arguments:
                    around = result.as_strided((5, 128), (128, 1), 0)
                    assert (around[:, :16] == 2147480000).all() and (around[:, 80:] == 2147480000).all()
        verify(PAGED_TOPK.build(device))


@pytest.mark.parametrize(
    ("spec", "name", "change", "error"),
    [
        (PACKED, "q", lambda q: q.bfloat16(), TypeError),
        (PACKED, "kv", lambda kv: kv[0], TypeError),
        (PACKED, "kv", lambda kv: (kv[0], kv[1][1:]), ValueError),
        (PACKED, "weights", lambda weights: weights[1:], ValueError),
        (PACKED, "cu_seq_len_k_end", lambda ends: ends.long(), TypeError),
        (replace(PACKED, relative=True), "clean_logits", lambda _: True, ValueError),
        (RELATIVE, "q", lambda q: q[0], TypeError),
        (RELATIVE, "max_seqlen_k", lambda _: False, TypeError),
        (RELATIVE, "max_seqlen_k", lambda _: 0, ValueError),
        (RELATIVE, "logits_dtype", lambda _: torch.int32, TypeError),
        (PAGED_LOGITS, "weights", lambda weights: weights[1:], ValueError),
        (PAGED_LOGITS, "kv_cache", lambda cache: cache[..., :128], ValueError),
        (PAGED_LOGITS, "kv_cache", lambda cache: cache[:, ::2], ValueError),
        (PAGED_LOGITS, "kv_cache", lambda cache: cache.as_strided((6, 64, 1, 132), (8450, 132, 132, 1)), ValueError),
        (PAGED_LOGITS, "block_table", lambda table: table[1:], ValueError),
        (PAGED_TOPK, "k", lambda _: -1, ValueError),
        (PAGED_TOPK, "out", lambda out: out[:, 1:], ValueError),
        (PAGED_TOPK, "page_size", lambda _: 0, ValueError),
        (PAGED_TOPK, "offsets", lambda _: torch.zeros(5, dtype=torch.int32), ValueError),
    ],
)
def test_malformed_calls_name_the_argument(spec, name, change, error):
    call = spec.build()
    call.run()
    with pytest.raises(error, match=f"^{name}"):
        call.replace(**{name: change(call.arguments[name])}).run()
