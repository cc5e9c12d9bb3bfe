"""FlashAttention 2's padding and rotary helpers."""

import pytest
import torch

from attn_hal import flash_attn_2 as fa2
from tests.dialects.plain import assert_same, offsets, randn

ANGLES = torch.arange(30.0)[:, None] * 100.0 ** -(torch.arange(3) / 3)
TABLES = ANGLES.cos(), ANGLES.sin()


def turned(x, positions, interleaved=False, factor=1):
    """By complex multiplication."""
    pairs = (x[..., 0:6:2], x[..., 1:6:2]) if interleaved else (x[..., :3], x[..., 3:6])
    result = torch.complex(*pairs) * ((1j * ANGLES[positions]).exp() * factor)[..., None, :]
    parts = [torch.view_as_real(result).flatten(-2)] if interleaved else [result.real, result.imag]
    return torch.cat([*parts, x[..., 6:]], -1)


def test_unpad_and_pad():
    [x], mask = randn((2, 4, 3)), torch.tensor([[0, 1, 1, 0], [1, 0, 0, 0]])
    rows, indices, cuts, longest, used = fa2.unpad_input(x, mask, torch.tensor([[0, 0, 0, 1], [0, 0, 0, 0]]))
    assert (indices.tolist(), cuts.tolist(), longest, used.tolist()) == ([1, 2, 3, 4], [0, 3, 4], 3, [2, 1])
    assert (indices.dtype, cuts.dtype, used.dtype) == (torch.int64, torch.int32, torch.int32)
    rows, indices, *_ = fa2.unpad_input(x, mask.bool())
    assert_same(fa2.pad_input(rows, indices, 2, 4), x * mask[..., None], [x])
    _, indices, cuts, longest = fa2.unpad_input_for_concatenated_sequences(
        x, torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0]])
    )
    assert (indices.tolist(), cuts.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 1, 3, 7], 4)
    with pytest.raises(ValueError, match=r"mask has shape \(2, 3\)"):
        fa2.unpad_input(x, mask[:, :3])


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary(interleaved):
    [x], steps, starts = randn((2, 5, 2, 8)), torch.arange(5), torch.tensor([3, 11])
    assert_same(fa2.apply_rotary_emb(x, *TABLES, interleaved, False, 7), turned(x, steps + 7, interleaved), [x])
    expected = turned(x, steps + starts[:, None], interleaved)
    assert_same(fa2.apply_rotary_emb(x, *TABLES, interleaved, False, starts), expected, [x])
    flat = fa2.apply_rotary_emb(x.flatten(0, 1), *TABLES, interleaved, False, starts, offsets([5, 5]), 5)
    assert_same(flat, expected.flatten(0, 1), [x])
    assert_same(fa2.apply_rotary(expected, *TABLES, starts, interleaved=interleaved, conjugate=True), x)
    with pytest.raises(ValueError, match="cos has 30 positions"):
        fa2.apply_rotary_emb(x, *TABLES, seqlen_offsets=26)


@pytest.mark.parametrize("training", [False, True])
def test_the_module_turns_in_place(training):
    [x], steps = randn((2, 5, 3, 2, 8)), torch.arange(5) + 4
    decay = ((torch.arange(0, 6, 2) + 2.4) / 8.4) ** ((steps[:, None] - 9 // 2) / 16)
    parts = turned(x[:, :, 0], steps, factor=decay), turned(x[:, :, 1], steps, factor=1 / decay), x[:, :, 2]
    expected, rotary = torch.stack(parts, 2), fa2.RotaryEmbedding(6, 100.0, scale_base=16)
    with torch.set_grad_enabled(training):
        qkv, q, kv = x.clone(), x[:, :, 0].clone(), x[:, :, 1:].clone()
        together, apart = rotary(qkv, seqlen_offset=4), rotary(q, kv, seqlen_offset=4)
    for found in (together, torch.cat([apart[0][:, :, None], apart[1]], 2)):
        assert_same(found, expected, [x] * training)
    assert_same(qkv, expected)
