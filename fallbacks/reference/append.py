"""Append and rotary, done ahead of a kernel that has neither."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from attn_hal.fallbacks.reference.cache import Slots, as_stored, gather_numbered, locate, per_sequence, scatter
from attn_hal.hal.indices import Span, checked_spans, queries_turn_apart
from attn_hal.hal.ops import Feature, Request

FEATURES = frozenset({Feature.APPEND, Feature.VARLEN_APPEND, Feature.ROTARY, Feature.ROTARY_SEQLENS})


def apply_append(request: Request) -> Request:
    """Write the new keys and values into the cache, and return the request that then remains.

    That has the new lengths in `seqused_k`, and a rotated q (bfloat16 if it was FP8, and qv with it). Lengths, offsets
    and page numbers are checked on the host before anything is written.
    """
    if request.v_new is None:
        return request
    spans = checked_spans(request)
    remaining = after_append(request, spans)
    for cache, slots, tokens in appended_tokens(request, spans):
        scatter(cache, slots, tokens)
    return remaining


def after_append(request: Request, spans: list[Span]) -> Request:
    """What is left of a request once its new tokens are in the cache. It writes nothing."""
    device = request.query.device
    q, qv = request.q, request.qv
    if request.rotary_cos is not None:
        q = _rotated_queries(request, spans)
        qv = None if qv is None else qv.to(q.dtype)
    lengths = torch.tensor([span.k_start + span.k_len for span in spans], dtype=torch.int32, device=device)
    return request._replace(
        q=q, qv=qv, seqused_k=lengths, uniform_seqlen_k=None, max_seqlen_k=None, k_new=None, v_new=None,
        cu_seqlens_k_new=None, rotary_cos=None, rotary_sin=None, rotary_seqlens=None,
    )  # fmt: skip


def _each_token(runs: Sequence[tuple[int, ...]], device: torch.device) -> tuple[Tensor, ...]:
    """Given (count, *facts) for each sequence: each token's number within its sequence, then its sequence's facts."""
    table = torch.tensor(runs, dtype=torch.int64, device="cpu")
    counts = table[:, 0].clone()
    table[:, 0] = counts.cumsum(0) - counts
    table = table.repeat_interleave(counts, dim=0)
    table[:, 0] = torch.arange(len(table), device="cpu") - table[:, 0]
    return table.to(device).unbind(1)


def _rotated_queries(request: Request, spans: list[Span]) -> Tensor:
    q = request.query
    rotated = q.to(request.out_dtype, copy=True, memory_format=torch.contiguous_format)
    if any(span.q_len for span in spans):
        steps, starts, turns = _each_token([(s.q_len, s.q_start, s.rotary_start) for s in spans], q.device)
        tokens, rows = rotated.flatten(0, -3), starts + steps
        positions = turns + steps if queries_turn_apart(request) else turns
        tokens[rows] = _rotate(request, tokens[rows], positions).to(rotated.dtype)
    return rotated


def appended_tokens(request: Request, spans: list[Span]) -> Iterator[tuple[Tensor, Slots, Tensor]]:
    """Each cache, with the slots that the request writes in it and what they must then hold."""
    if not any(span.new_len for span in spans):
        return
    runs = [(s.new_len, s.batch, s.new_start, s.row, s.append_at, s.rotary_start) for s in spans]
    steps, sequences, starts, rows, ends, turns = _each_token(runs, request.query.device)
    slots, sources = locate(request, rows, ends + steps), starts + steps
    for cache, new, descale, turned in (
        (request.k, request.k_new, request.k_descale, request.rotary_cos is not None),
        (request.v, request.v_new, request.v_descale, False),
    ):
        if cache is None or new is None:
            continue
        tokens = gather_numbered(new, sources)
        if turned:
            tokens = _rotate(request, tokens, turns + steps)
        divisor = None if new.dtype == cache.dtype else per_sequence(descale, request, sequences)
        yield cache, slots, as_stored(tokens, cache.dtype, divisor)


def _rotate(request: Request, tokens: Tensor, positions: Tensor) -> Tensor:
    """(tokens, heads, dim) turned to their positions, in float32."""
    assert request.rotary_cos is not None and request.rotary_sin is not None
    cos, sin = request.rotary_cos[positions, None].float(), request.rotary_sin[positions, None].float()
    half = cos.shape[-1]
    result = tokens.to(torch.float32, copy=True)
    turning = result[..., : 2 * half]
    x, y = (turning[..., ::2], turning[..., 1::2]) if request.rotary_interleaved else turning.split(half, dim=-1)
    x[...], y[...] = x * cos - y * sin, x * sin + y * cos
    return result
