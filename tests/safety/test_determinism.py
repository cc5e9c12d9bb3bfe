"""A repeated call gives the same bits, and in batch-invariant mode so does a sequence in any company."""

from dataclasses import replace

import pytest
import torch

import attn_hal
from attn_hal.conformance import verify
from attn_hal.conformance.cases import ABSORBED, DECODE, LATENT, PAGED_LOGITS, PREFILL, SPARSE_DECODE, SPARSE_PREFILL
from attn_hal.conformance.oracle import as_bits
from tests.safety.kernels import ONE_CALL_PER_KERNEL, assert_repeats, assert_same_bits

# Decode, verify and prefill together, with lengths on both sides of any split size.
MIXED = {"q_lens": (1, 130, 1, 4, 1, 20), "k_lens": (5000, 700, 3, 2100, 640, 20)}
DECODES = {"q_lens": (1,) * 6, "k_lens": MIXED["k_lens"]}
BATCHES = {
    "decode": replace(DECODE, **DECODES),
    "mixed": replace(DECODE, **MIXED),
    "mixed-window-sinks": replace(DECODE, **MIXED, window=(600, 0), sinks=torch.bfloat16),
    "mixed-fp8": replace(DECODE, **MIXED, cache_dtype=torch.float8_e4m3fn, descales="kv"),
    "mixed-qv": replace(ABSORBED, q_lens=(1, 9, 1), k_lens=(2500, 300, 3)),
    "varlen": replace(PREFILL, **MIXED, lengths="tensor"),
    "mla": replace(LATENT, q_lens=(1,) * 3, k_lens=(2500, 300, 3)),
}


@pytest.fixture
def invariant(fast_target):
    if fast_target.provider == "torch":
        pytest.skip("torch refuses batch-invariant mode")
    with attn_hal.use(batch_invariant=True):
        yield fast_target


def regrouped(call, spec, order):
    """The call for these of its sequences, in this order, and the rows of the original's results that it gives."""
    arguments, changes = call.arguments, {}
    for name in ("cache_seqlens", "seqused_k", "page_table", "block_table", "k_descale", "v_descale"):
        if arguments.get(name) is not None:
            changes[name] = arguments[name][order]
    rows = order
    for offsets, tensors in (("cu_seqlens_k", ("k", "v")), ("cu_seqlens_q", ("q", "qv"))):
        if arguments.get(offsets) is not None:
            bounds = arguments[offsets].tolist()
            rows = [row for b in order for row in range(bounds[b], bounds[b + 1])]
            changes[offsets] = arguments[offsets].new_tensor([0, *(bounds[b + 1] - bounds[b] for b in order)])
            changes[offsets] = changes[offsets].cumsum(0, dtype=torch.int32)
        changes |= {name: arguments[name][rows] for name in tensors if arguments.get(name) is not None}
    for hint, lengths in (("max_seqlen_q", spec.q_lens), ("max_seqlen_k", spec.k_lens)):
        if hint in arguments:
            changes[hint] = max(lengths[b] for b in order)
    return call.replace(**changes), rows


def rows_of(results, rows):
    out, lse = results
    return out[rows], lse[:, rows] if lse.dim() == 2 else lse[rows]


@pytest.mark.parametrize("spec", BATCHES.values(), ids=BATCHES)
def test_any_company_and_position(spec, invariant):
    call, everyone = spec.build(invariant.device), list(range(len(spec.k_lens)))
    together = verify(call)
    crowd = [0, *[2] * (300 if spec.function != PREFILL.function else 9), 1]
    for order in (*([b] for b in everyone), everyone[::-1], everyone[::2], crowd):
        other, rows = regrouped(call, spec, order)
        assert_same_bits(other.run(), rows_of(together, rows), f"sequences {order[:6]}")


def test_decode_alone_as_a_batched_query(invariant):
    spec = BATCHES["mixed"]
    call = spec.build(invariant.device)
    alone, rows = regrouped(call, spec, [0])
    out, lse = alone.replace(q=alone.arguments["q"][None], cu_seqlens_q=None, max_seqlen_q=None).run()
    assert_same_bits((out[0], lse[0]), rows_of(call.run(), rows))


@pytest.mark.parametrize("name", ["mixed", "mla"])
def test_any_page_placement_and_table_width(name, invariant):
    call = BATCHES[name].build(invariant.device)
    key = "block_table" if name == "mla" else "page_table"
    caches = {cache: call.arguments[cache].flip(0) for cache in {"k_cache", "v_cache"} & call.arguments.keys()}
    table = torch.nn.functional.pad(len(caches["k_cache"]) - 1 - call.arguments[key], (0, 4000), value=-1)
    assert_same_bits(call.replace(**caches, **{key: table}).run(), call.run())


@pytest.mark.parametrize("name", ["decode", "mixed", "mla"])
def test_any_thread_count_and_hint(name, invariant, set_threads):
    call = BATCHES[name].build(invariant.device)
    first = call.run()
    for threads, hints in ((3, {"num_splits": 5}), (1, {"max_seqlen_q": None}), (8, {"num_splits": 1})):
        set_threads(threads)
        assert_same_bits(call.replace(**hints if name != "mla" else {}).run(), first, f"{threads} threads, {hints}")


@pytest.mark.parametrize("spec", [SPARSE_DECODE, SPARSE_PREFILL], ids=["decode", "prefill"])
def test_sparse_rows(spec, invariant):
    call = replace(spec, batch=40, topk=1024, heads=16).build(invariant.device)
    together = call.run()
    for rows in ([0], [39, 5]):
        alone = call.replace(**{name: call.arguments[name][rows] for name in ("q", "indices")})
        assert_same_bits(alone.run(), [result[rows] for result in together])


def test_a_tokens_logits(invariant):
    call = replace(PAGED_LOGITS, lengths=(5000, 700), queries=3).build(invariant.device)
    given = call.arguments
    last = {name: given[name][1:, 2:] for name in ("q", "context_lens")}
    [alone] = call.replace(**last, weights=given["weights"][5:], block_table=given["block_table"][1:]).run()
    assert_same_bits([alone[0, :700]], [call.run()[0][5, :700]])


def test_torch_does_not_promise_it():
    with attn_hal.use("torch", batch_invariant=True), pytest.raises(attn_hal.UnsupportedError, match="batch_invariant"):
        DECODE.build().run()


@pytest.mark.parametrize("name", ONE_CALL_PER_KERNEL)
def test_repeats_give_the_same_bits(name, fast_target, set_threads):
    set_threads(2)
    assert_repeats(ONE_CALL_PER_KERNEL[name].build(fast_target.device), 50 if fast_target.device == "cuda" else 4)


def test_one_flipped_bit_is_noticed():
    tensor = torch.tensor([1.0, float("nan")])
    assert_same_bits([tensor], [tensor.clone()])
    with pytest.raises(AssertionError):
        assert_same_bits([tensor], [(as_bits(tensor) ^ 1).view(torch.float32)])
