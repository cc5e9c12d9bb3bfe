"""Every mask is followed exactly, on our kernels or else by SDPA."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModel, masking_utils

import attn_hal
from attn_hal.engines.transformers import attention, calls, masks
from attn_hal.engines.transformers.attention import attend
from attn_hal.engines.transformers.rules import make_mask
from tests.models.tiny import padded_batch, tiny_model

LAYER = torch.nn.Identity()


def states(batch, queries, keys):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(batch, 2, tokens, 8, generator=generator) for tokens in (queries, keys, keys)]


def assert_follows(visible, mask, **options):
    q, k, v = states(*visible.shape)
    scores = (q @ k.mT * 8**-0.5).masked_fill(~visible[:, None], -torch.inf)
    expected = (scores.softmax(-1).nan_to_num() @ v).transpose(1, 2)
    assert_close(attend(LAYER, q, k, v, mask, **options)[0], expected, atol=1e-5, rtol=1e-5)


@st.composite
def masks_of_spans(draw):
    """Spans that mostly grow or slide from one query to the next, less some keys that nobody sees."""
    batch, queries, keys = draw(st.integers(1, 3)), draw(st.integers(1, 9)), draw(st.integers(1, 12))
    visible = torch.zeros(batch, queries, keys, dtype=torch.bool)
    anywhere = st.integers(0, keys)
    for row in visible:
        start, end = sorted(draw(st.tuples(anywhere, anywhere)))
        for query in row:
            query[start:end] = True
            moves = st.sampled_from([(start, end + 1), (start + 1, end + 1), (start, end)])
            start, end = draw(moves if draw(st.integers(0, 4)) else st.tuples(anywhere, anywhere))
        row[:, draw(st.lists(st.integers(0, keys - 1), max_size=2))] = False
    return visible


@settings(max_examples=300, deadline=None, derandomize=True)
@given(masks_of_spans())
def test_any_mask_of_spans_is_followed(visible):
    assert_follows(visible, visible[:, None])


@st.composite
def mask_arguments(draw):
    """As transformers' `create_*_mask` functions make them."""
    batch, queries, size = draw(st.integers(1, 3)), draw(st.integers(1, 9)), draw(st.integers(1, 5))

    def table(elements, columns):
        row = st.lists(elements, min_size=columns, max_size=columns)
        return torch.tensor(draw(st.lists(row, min_size=batch, max_size=batch)))

    functions = [
        masking_utils.causal_mask_function,
        masking_utils.bidirectional_mask_function,
        masking_utils.sliding_window_causal_mask_function(size),
        masking_utils.sliding_window_bidirectional_mask_function(size - 1),
        masking_utils.chunked_causal_mask_function(size, table(st.integers(0, 3), 1)[:, 0]),
    ]
    function = draw(st.sampled_from(functions))
    if draw(st.integers(0, 3)) == 0:
        positions = table(st.sampled_from([1, 1, 1, -2]), queries).cumsum(1) + 20
        ids = (positions.diff(prepend=positions[:, :1] - 1) != 1).cumsum(1)
        function = masking_utils.remap_positions_for_packed_sequence(function, positions)
        function = masking_utils.and_masks(function, masking_utils.packed_sequence_mask_function(ids))
        return batch, queries, queries, 0, 0, function, None
    dropped, past, spare = draw(st.tuples(*[st.sampled_from([0, 0, 1, 4])] * 3))
    padding = table(st.booleans(), dropped + past + queries) if draw(st.booleans()) else None
    q_offset = draw(st.sampled_from([int, torch.tensor]))(dropped + past)
    return batch, queries, past + queries + spare, q_offset, dropped, function, padding


@settings(max_examples=400, deadline=None, derandomize=True)
@given(mask_arguments())
def test_a_mask_function_means_what_it_does_to_sdpa(arguments):
    visible = masking_utils.sdpa_mask(*arguments, allow_is_causal_skip=False)
    mask = make_mask(*arguments)
    assert torch.equal(mask.visible(), visible)
    assert_follows(visible[:, 0], mask)


@pytest.mark.parametrize("queries", [1, 3])
@pytest.mark.parametrize("dense", [False, True])
def test_graph_capture_reads_no_mask(queries, dense, monkeypatch, logged):
    """One query stays on our kernels. More go to SDPA."""
    for module in (calls, attention):
        monkeypatch.setattr(module, "is_capturing", lambda device: True)
    padding = torch.tensor([[1, 1, 1, 1, 1, 1, 1], [0, 1, 1, 0, 1, 1, 1]]).bool()
    mask = make_mask(2, queries, 9, 7 - queries, 0, masking_utils.sliding_window_causal_mask_function(5), padding)
    visible = mask.visible()
    with attn_hal.use("native"), Operations() as operations:
        attend(LAYER, *states(2, queries, 9), visible if dense else mask)
    assert not operations.names & {"aten::_local_scalar_dense", "aten::nonzero", "aten::equal"}
    assert_follows(visible[:, 0], visible if dense else mask)
    assert len(logged()) == (queries > 1)


def test_an_unknown_mask_function_is_read_in_blocks(monkeypatch):
    monkeypatch.setattr(masks, "_BLOCK_ENTRIES", 50)
    padding = torch.arange(11) >= torch.tensor([[0], [6]])
    visible = torch.ones(7, 11, dtype=torch.bool).tril(5) & padding[:, None]
    assert_follows(visible, make_mask(2, 7, 11, 4, 0, lambda row, head, q, key: key <= q + 1, padding))


class Operations(TorchDispatchMode):
    """Notes their names, and counts the elements that they return."""

    names, count = frozenset(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.names |= {function.name()}
        self.count += result.numel() if isinstance(result, torch.Tensor) else 0
        return result


@pytest.mark.parametrize("side", ["none", "left", "right"])
@pytest.mark.parametrize("kind", ["mistral", "llama4_text", "modernbert"])
def test_work_outside_the_kernels_is_linear_in_length(kind, side):
    model, counts = tiny_model(kind, AutoModel, hidden_size=8, head_dim=2, intermediate_size=2), []
    model.set_attn_implementation("attn_hal")
    for length in (200, 2000):
        with torch.no_grad(), attn_hal.use("native"), Operations() as operations:
            model(**padded_batch(side, (length, length // 2)))
        counts.append(operations.count)
    assert counts[1] <= 10.1 * counts[0]


def test_a_mask_of_ones_makes_the_call_of_no_mask():
    assert make_mask(2, 9, 9, attention_mask=torch.ones(2, 9, dtype=torch.bool)).calls == [calls.Call((-1, 0))]


def test_left_padding_needs_no_copy_and_one_sequence_per_row():
    (call,) = calls.plan(make_mask(2, 9, 9, attention_mask=torch.arange(9) >= torch.tensor([[0], [6]])).spans)
    assert call.key_order is call.cu_seqlens_q is None
    assert (call.starts.tolist(), call.ends.tolist()) == ([0, 6], [9, 9])


def test_right_padding_is_not_one_sequence_per_token():
    planned = calls.plan(make_mask(2, 99, 99, attention_mask=torch.arange(99) < torch.tensor([[99], [6]])).spans)
    assert [len(call.ends) for call in planned] == [3, 3]


@pytest.mark.parametrize("hidden", [-torch.inf, torch.finfo(torch.float32).min])
def test_an_additive_mask_is_followed(hidden):
    visible = torch.ones(2, 6, 6, dtype=torch.bool).tril().triu(-2)
    assert_follows(visible, torch.where(visible[:1, None], 0, hidden))


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("window", [None, 3])
@pytest.mark.parametrize("causal", [False, True])
def test_a_layer_without_a_full_mask_follows_its_keywords(causal, window, padded):
    behind = torch.arange(3, 9)[:, None] - torch.arange(9)
    padding = torch.arange(9) >= torch.tensor([[0], [4 * padded]])
    visible = (behind.abs() < (window or 99)) & ((behind >= 0) | (not causal)) & padding[:, None]
    assert_follows(visible, padding.long() if padded else None, is_causal=causal, sliding_window=window)


CAUSAL = torch.ones(1, 1, 4, 4, dtype=torch.bool).tril()
TREE = torch.tensor([[[[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 0, 1, 1]]]]).bool()


def test_a_layer_may_give_a_tensor_for_its_scale_and_a_pair_for_its_window():
    assert_follows(CAUSAL[0], make_mask(1, 4, 4), scaling=torch.tensor(8**-0.5), sliding_window=(9, 0))


def assert_as_sdpa(mask, dense=None):
    q, k, v = states(1, 4, 4)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask if dense is None else dense)
    assert_close(attend(LAYER, q, k, v, mask)[0], expected.transpose(1, 2))


@pytest.mark.parametrize("hidden", [-torch.inf, torch.finfo(torch.float32).min])
def test_a_query_that_an_additive_mask_blinds_gets_what_sdpa_gives(hidden):
    assert_as_sdpa(torch.where(CAUSAL.tril(-2), 0, hidden))


@pytest.mark.parametrize("mask", [CAUSAL[0], CAUSAL[0, 0], CAUSAL[0, 0, 1:2], CAUSAL[..., 1:2, :], torch.zeros(1, 4)])
def test_masks_broadcast_as_in_sdpa(mask):
    assert_as_sdpa(mask)


@pytest.mark.parametrize(
    ("mask", "reason"),
    [
        (TREE, "skip keys"),
        (torch.where(CAUSAL, 0.0, -2.0), "bias"),
        (torch.cat([CAUSAL, CAUSAL.mT], 1), "between heads"),
        (make_mask(1, 4, 4, mask_function=lambda row, head, q, key: TREE[0, 0, q, key]), "skip keys"),
    ],
)
def test_other_masks_go_to_sdpa_or_are_refused_by_name(mask, reason, request):
    with pytest.raises(attn_hal.UnsupportedError, match=f"attention_mask .*{reason}"):
        attend(LAYER, *states(1, 4, 4), mask)
    logged = request.getfixturevalue("logged")
    assert_as_sdpa(mask)
    assert [reason in line for line in logged()] == [True]


@pytest.mark.parametrize(
    ("mask", "error"), [(CAUSAL.long(), TypeError), ([0], TypeError), (CAUSAL[..., :3], ValueError)]
)
def test_malformed_masks_are_errors_even_with_the_fallback(mask, error, logged):
    with pytest.raises(error, match="attention_mask"):
        attend(LAYER, *states(1, 4, 4), mask)


@pytest.mark.parametrize(
    "use",
    [
        lambda mask: torch.ones(4) + mask,
        lambda mask: 1 - mask,
        lambda mask: mask == 0,
        lambda mask: mask[0],
        lambda mask: mask[:, :, :, :2],
        lambda mask: mask.mT,
        lambda mask: mask.to(torch.bool),
        lambda mask: mask.expand(2, 2, 4, 4),
        lambda mask: torch.cat([mask, mask], dim=-1),
    ],
)
def test_a_model_that_computes_with_the_mask_gets_that_of_eager_attention(use, request):
    with pytest.raises(attn_hal.UnsupportedError, match="computes with its attention_mask"):
        use(make_mask(1, 4, 4))
    request.getfixturevalue("logged")
    assert torch.equal(use(make_mask(1, 4, 4)), use(masking_utils.eager_mask(1, 4, 4)))


def test_a_mask_that_the_model_has_written_to_is_followed(logged):
    mask, expected = make_mask(1, 4, 4), CAUSAL.clone()
    mask[:, :, 0, 1], expected[:, :, 0, 1] = 0, True
    assert_as_sdpa(mask, expected)


def test_moving_or_slicing_a_mask_builds_no_tensor():
    mask = make_mask(1, 4, 4).to("cpu", non_blocking=True)[:, :, :, :4][:, :, -2:, :]
    assert_follows(CAUSAL[0, :, -2:], mask)
