"""Attention by its definition, in float64, for autograd to differentiate."""

import math

import torch


def plain(q, k, v, causal=False, window_size=(-1, -1), softcap=0.0, softmax_scale=None, qv=None, attention_chunk=0,
          alibi_slopes=None):  # fmt: skip
    """(out, lse) of (B, S, H, D) tensors."""
    q, k, v = (each.double().transpose(1, 2) for each in (q, k, v))
    k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (k, v))
    scores, width = q @ k.mT, q.shape[-1]
    if qv is not None:
        scores, width = scores + qv.double().transpose(1, 2) @ v.mT, width + v.shape[-1]
    scores = scores * (softmax_scale or width**-0.5)
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    keys = torch.arange(k.shape[2])
    positions = torch.arange(q.shape[2])[:, None] + k.shape[2] - q.shape[2]
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[..., None, None] * (positions - keys).abs()
    left, right = window_size[0], 0 if causal else window_size[1]
    seen = ((left < 0) | (keys >= positions - left)) & ((right < 0) | (keys <= positions + right))
    if attention_chunk:
        seen &= keys // attention_chunk == positions // attention_chunk
    any_seen = seen.any(-1, keepdim=True)
    scores = scores.masked_fill(~seen & any_seen, -math.inf)
    out = (scores.softmax(-1) * any_seen) @ v
    return out.transpose(1, 2), scores.logsumexp(-1).masked_fill(~any_seen[:, 0], -math.inf)


def plain_varlen(q, k, v, q_lens, k_lens, alibi_slopes=None, **options):
    slopes = [None] * len(q_lens) if alibi_slopes is None else alibi_slopes.expand(len(q_lens), -1)
    parts = zip(q.split(q_lens), k.split(k_lens), v.split(k_lens), slopes, strict=True)
    outs, lses = zip(
        *(plain(a[None], b[None], c[None], alibi_slopes=s, **options) for a, b, c, s in parts), strict=True
    )
    return torch.cat(outs, 1)[0], torch.cat(lses, 2)[0]


def offsets(lengths):
    return torch.tensor([0, *lengths]).cumsum(0, dtype=torch.int32)


def randn(*shapes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(dtype).requires_grad_() for shape in shapes]


def assert_same(found, expected, inputs=(), tolerance=2e-5):
    """In value, and in the gradients of `inputs`."""
    torch.testing.assert_close(found.double(), expected.double(), atol=tolerance, rtol=tolerance)
    if inputs:
        weights = torch.randn(found.shape, generator=torch.Generator().manual_seed(1)).to(found.dtype)
        ours, theirs = (
            torch.autograd.grad(each, inputs, weights.to(each.dtype), retain_graph=True) for each in (found, expected)
        )
        torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=tolerance)
