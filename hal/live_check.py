"""ATTN_HAL_CHECK: checks each call's indices before its kernel runs, and a sample of its result afterwards."""

import random
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_hal.fallbacks.reference import full_precision
from attn_hal.fallbacks.reference.append import after_append, appended_tokens
from attn_hal.fallbacks.reference.cache import gather
from attn_hal.fallbacks.reference.dense import attend_tile
from attn_hal.fallbacks.reference.indexer import fill_logits, fill_topk
from attn_hal.fallbacks.reference.merge import merge
from attn_hal.fallbacks.reference.sparse import attend_sparse
from attn_hal.hal.devices import is_capturing
from attn_hal.hal.indices import Span, checked_spans
from attn_hal.hal.ops import OPERATIONS, SPARSE_OPS, LogitsRequest, MergeRequest, Op, Request, Signature, TopkRequest
from attn_hal.hal.ops.attention import MAX_LENGTH
from attn_hal.hal.provider import Kernel
from attn_hal.hal.ranges import IndexerRequest, check_ranges
from attn_hal.hal.tensors import FP8_DTYPES, last_row_capacity

_RANDOM_SAMPLES = 2
_KEY_BLOCK = 4096
_EXTRA_ROWS = ("extra_indices", "extra_topk_length")
# Well above what rounding gives, since a false alarm stops a server. The first is relative, in L2 over a sample.
_ERRORS = {False: (3e-2, 2e-2), True: (1.5e-1, 1e-1)}  # (values, LSE), by whether FP8 rounding is involved
_random = random.Random(0)  # Our own, so that checking never changes what the engine samples.


class _Sample(NamedTuple):
    what: str
    found: Tensor
    expected: Tensor
    is_lse: bool = False
    lse: Tensor | None = None  # of the rows that these values come from


def checking(kernel: Kernel, provider: str, signature: Signature) -> Kernel:
    """The kernel, raising ValueError on a bad index and RuntimeError on a wrong result. It reads on the host."""
    device, context = signature.device, f"{provider} serving {signature}"

    def checked(request: Request | MergeRequest | IndexerRequest) -> tuple[Any, ...]:
        if device.type == "meta":
            return kernel(request)
        if is_capturing(device):
            if isinstance(request, Request):
                _assert_table_holds_lengths(request)
            return kernel(request)
        try:
            if isinstance(request, IndexerRequest):
                check_ranges(request)
            spans = checked_spans(request) if isinstance(request, Request) and request.op not in SPARSE_OPS else []
        except ValueError as error:
            raise ValueError(f"{error}\nATTN_HAL_CHECK found this before {context}") from None
        if isinstance(request, IndexerRequest):
            results = kernel(request)
            with full_precision(device):
                if problem := _indexer_difference(request, results[0]):
                    raise RuntimeError(f"ATTN_HAL_CHECK: wrong result from {context}: {problem}")
            return results
        inputs = _kept(request)
        results = kernel(request)
        with full_precision(device):
            for sample in _samples(inputs, spans, results):
                coarse = signature.q_dtype in FP8_DTYPES or sample.found.dtype in FP8_DTYPES
                if problem := _difference(sample, *_ERRORS[coarse]):
                    raise RuntimeError(f"ATTN_HAL_CHECK: wrong {sample.what} from {context}: {problem}")
        return results

    return checked


def _assert_table_holds_lengths(request: Request) -> None:
    """On the device, so that each replay checks it. A compiler's copy of a narrow view ends with its last row."""
    table, lengths = request.page_table, request.seqused_k
    if table is not None and lengths is not None and table.numel() and last_row_capacity(table) == table.shape[1]:
        names = map(OPERATIONS[request.op].name_of, ("seqused_k", "page_table"))
        problem = "ATTN_HAL_CHECK: {} has outgrown the width of {}, which may be a copy of a narrow view".format(*names)
        torch._assert_async((lengths <= min(table.shape[1] * request.cache.shape[1], MAX_LENGTH)).all(), problem)


def _kept(request: Request | MergeRequest) -> Request | MergeRequest:
    """The request with copies of whatever its outputs may overwrite."""
    if isinstance(request, MergeRequest):
        copies: list[Any] = [tensor.clone() for tensor in request if isinstance(tensor, Tensor)]
        return MergeRequest._make([*copies, request.base2])
    return request._replace(out=None)


def _samples(request: Request | MergeRequest, spans: list[Span], results: Sequence[Any]) -> Iterator[_Sample]:
    if isinstance(request, MergeRequest):
        v, s = merge(request)
        yield _Sample("merged values", results[0], v, lse=s)
        yield _Sample("merged LSE", results[1], s, is_lse=True)
    elif request.op in SPARSE_OPS:
        yield from _sparse_samples(request, results)
    else:
        if request.v_new is not None:
            for cache, slots, tokens in appended_tokens(request, spans):
                name = "v_cache" if cache is request.v else "k_cache"
                yield _Sample(f"tokens appended to {name}", gather(cache, slots), tokens)
            request = after_append(request, spans)
        yield from _dense_samples(request, [span for span in spans if span.q_len], results)


def _dense_samples(request: Request, spans: list[Span], results: Sequence[Any]) -> Iterator[_Sample]:
    if not spans:
        return
    longest = max(spans, key=lambda span: span.k_len)
    rows = [(spans[-1], 0), (longest, longest.q_len - 1)]
    rows += [(span, _random.randrange(span.q_len)) for span in _random.choices(spans, k=_RANDOM_SAMPLES)]
    for span, step in dict.fromkeys(rows):
        _, out, lse = attend_tile(request, [span], range(step, step + 1), _KEY_BLOCK)
        row = (span.batch, step) if request.query.dim() == 4 else (span.q_start + step,)
        where = f"query {step} of sequence {span.batch} ({span.q_len} queries, {span.k_len} keys)"
        yield _Sample(f"output for {where}", results[0][row], out[0, 0], lse=lse)
        if request.return_lse:
            yield _Sample(f"LSE for {where}", results[1].transpose(-1, -2)[row], lse[0, 0], is_lse=True)


def _sparse_samples(request: Request, results: Sequence[Any]) -> Iterator[_Sample]:
    names = ("output", "max_logits", "LSE") if request.op is Op.SPARSE_PREFILL else ("output", "LSE")
    for row in _random.sample(range(request.batch), min(request.batch, _RANDOM_SAMPLES + 1)):
        fields = {name: getattr(request, name) for name in ("q", "indices", "topk_length", *_EXTRA_ROWS)}
        alone = {name: tensor[row : row + 1] for name, tensor in fields.items() if tensor is not None}
        right = attend_sparse(request._replace(**alone))
        for name, found, expected in zip(names, results, right, strict=True):
            yield _Sample(f"{name} for row {row}", found[row], expected[0], name != "output", right[-1])


def _indexer_difference(request: IndexerRequest, found: Tensor) -> str | None:
    """A few rows are worked out again, with the others emptied."""
    rows = _random.sample(range(len(found)), min(len(found), _RANDOM_SAMPLES + 1))
    sampled = torch.zeros(len(found), dtype=torch.bool, device=found.device)
    sampled[rows] = True
    if isinstance(request, LogitsRequest):
        right = torch.full_like(found, torch.nan)
        fill_logits(request._replace(ends=request.ends * sampled.view(request.ends.shape), logits=right))
        return _difference(_Sample("logits", found[rows], right[rows]), *_ERRORS[False])
    assert isinstance(request, TopkRequest)
    right = torch.empty_like(found)
    fill_topk(request._replace(lengths=request.lengths * sampled, out=right, positions=None))
    return next((f"row {row} is not torch's" for row in rows if not torch.equal(found[row], right[row])), None)


def _difference(sample: _Sample, relative: float, absolute: float) -> str | None:
    """How the two differ, if by too much. Where torch too has NaN, the inputs are at fault and not the provider."""
    found, expected = sample.found.float(), sample.expected.float()
    error = (found - expected).masked_fill_((found == expected) | expected.isnan(), 0).abs_()
    finite = expected.nan_to_num(0, 0, 0).abs_()
    if sample.is_lse:
        return None if (error <= absolute + 1e-4 * finite).all() else f"up to {float(error.max()):.3g} from torch's"
    if sample.lse is not None and sample.lse.numel():
        # Huge scores keep few bits after the point in float32, and so do the weights made from them.
        relative += 8 * torch.finfo(torch.float32).eps * float(sample.lse.nan_to_num(0, 0, 0).abs().max())
    error.masked_fill_(error <= torch.finfo(sample.found.dtype).tiny, 0)
    distance, size = float(error.norm()), float(finite.norm())
    return None if distance <= relative * size else f"{distance:.3g} from torch's in L2, whose norm is {size:.3g}"
