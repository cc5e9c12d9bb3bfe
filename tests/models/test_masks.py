"""Every mask is either followed exactly or refused."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import attn_hal
from attn_hal.engines.transformers import spans
from attn_hal.engines.transformers.attention import attend
from attn_hal.engines.transformers.masks import make_mask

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


def test_a_long_mask_is_read_in_blocks(monkeypatch):
    monkeypatch.setattr(spans, "_BLOCK_ENTRIES", 50)
    padding = torch.arange(11) >= torch.tensor([[0], [6]])
    visible = torch.ones(7, 11, dtype=torch.bool).tril(4) & padding[:, None]
    assert_follows(visible, make_mask(2, 7, 11, q_offset=4, attention_mask=padding))


def test_left_padding_needs_no_copy_and_one_sequence_per_row():
    mask = make_mask(2, 9, 9, attention_mask=torch.arange(9) >= torch.tensor([[0], [6]]))
    assert mask.key_order is mask.cu_seqlens_q is None
    assert (mask.starts.tolist(), mask.ends.tolist()) == ([0, 6], [9, 9])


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


@pytest.mark.parametrize(
    ("mask", "error", "message"),
    [
        (TREE, attn_hal.UnsupportedError, "query 2 of batch row 0"),
        (torch.where(CAUSAL, 0.0, -2.0), attn_hal.UnsupportedError, "bias"),
        (torch.cat([CAUSAL, CAUSAL.mT], 1), attn_hal.UnsupportedError, "between heads"),
        (CAUSAL[0], attn_hal.UnsupportedError, "4-D"),
        (torch.zeros(1, 4), attn_hal.UnsupportedError, "0s and 1s"),
        (make_mask(1, 4, 3), attn_hal.UnsupportedError, "made for shape"),
        (CAUSAL.long(), TypeError, "dtype"),
        (CAUSAL[..., :3], ValueError, "shape"),
    ],
)
def test_other_masks_are_refused_by_name(mask, error, message):
    with pytest.raises(error, match=f"attention_mask .*{message}"):
        attend(LAYER, *states(1, 4, 4), mask)


@pytest.mark.parametrize("use", [lambda mask: torch.zeros(4) + mask, lambda mask: mask.size(), lambda mask: mask[0]])
def test_a_model_that_computes_with_the_mask_is_stopped(use):
    with pytest.raises(attn_hal.UnsupportedError, match="computes with its attention_mask"):
        use(make_mask(1, 4, 4))


def test_hooks_that_move_tensors_pass_a_mask_by():
    assert not hasattr(make_mask(1, 4, 4), "to")
