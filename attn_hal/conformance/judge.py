"""Decides whether a call gave the right results and changed only what it should."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from attn_hal.conformance import indexer_oracle, oracle
from attn_hal.conformance.call import Call
from attn_hal.conformance.oracle import as_bits

FP8_RELATIVE_ERROR = 5e-2
LSE_ERROR = 1e-2
# A token's relative L2 error. A right kernel has about 0.3% in bfloat16, and 3% where it rounds P to FP8.
TOKEN_RELATIVE_ERROR = 0.1
_TOKEN_RELATIVE_ERRORS = {torch.bfloat16: 2e-2, torch.float16: 5e-3, torch.float32: 1e-3}
# Of a logit's usual size. Hopper sums FP8 products in about 14 bits, and the rest of the arithmetic is float32.
LOGIT_ERROR = 2e-3
_OUTPUT_ARGUMENTS = {"out": 0, "v_merged": 0, "s_merged": 1}


class WrongAnswer(AssertionError):
    """A provider served a call and got it wrong."""


def verify(call: Call, strict: bool = False) -> tuple[Tensor, ...]:
    """Run a call under the overrides in force and return its results, or raise WrongAnswer.

    `strict` grants nothing for the baseline's error, for inputs on which plain torch loses everything.
    """
    before = call.clone()
    results = call.run()
    if call.function == "flash_attn_with_kvcache" and call.arguments.get("v") is not None:
        _check_append(call, before)
    compare(before, results, strict)
    for name, position in _OUTPUT_ARGUMENTS.items():
        if (given := call.arguments.get(name)) is not None:
            _require(results[position] is given, f"{name} is not the tensor returned")
            before.arguments[name].copy_(given)
    if (positions := call.arguments.get("positions")) is not None:
        _compare_indexer(before.replace(page_table=None, offsets=None), positions)
        before.arguments["positions"].copy_(positions)
    if call.function.endswith("logits"):
        _require(
            results[0].stride(0) * results[0].itemsize % 1024 == 0 or not results[0].numel(),
            "the rows of the logits are not padded",
        )
    elif not call.arguments.keys() & _OUTPUT_ARGUMENTS.keys():
        _require(results[0].is_contiguous(), "the output is not contiguous")
    require_unchanged(call, before)
    return results


def compare(call: Call, results: Sequence[Tensor], strict: bool = False) -> None:
    """Judge results against the oracle's for a call whose caches already hold what it appends."""
    arguments = call.arguments
    if call.function == "topk" or call.function.endswith("logits"):
        return _compare_indexer(call, results[0])
    query = next(arguments[name] for name in ("q", "qv", "v_a") if arguments.get(name) is not None)
    fp8 = query.element_size() == 1
    expected = oracle.evaluate(call.function, arguments)
    if call.function.startswith("flash_attn") and not arguments.get("return_softmax_lse"):
        expected = expected[:1]
    _require(len(results) == len(expected), f"{len(results)} results, expected {len(expected)}")
    names = ("out", "max_logits", "lse") if len(expected) == 3 else ("out", "lse")
    for name, result, right in zip(names, results, expected, strict=False):
        dtype = torch.float32 if name != "out" else torch.bfloat16 if fp8 else query.dtype
        found, wanted = (tuple(result.shape), result.dtype, result.device), (tuple(right.shape), dtype, query.device)
        _require(found == wanted, f"{name} is {found}, expected {wanted}")
        if name != "out":
            error = torch.where(result == right, 0, result - right).abs()
            _within(name, result, right, error, LSE_ERROR + 1e-6 * right.nan_to_num(0, 0, 0).abs())
    out, right = results[0], expected[0]
    if out.numel() == 0:
        return
    error = (out - right).abs()
    _within("out, in an empty row,", out, right, error.masked_fill(right.any(-1, keepdim=True), 0), 0.0)
    if fp8:
        distance, size = float(error.norm()), float(right.norm())
        _require(distance <= FP8_RELATIVE_ERROR * size, f"out is {distance:.3g} away in L2, from a norm of {size:.3g}")
    # A mean of many values is far smaller than the limit on each, so over a long sequence even zeros would pass that.
    limit = math.inf if fp8 else 2 * torch.finfo(out.dtype).eps * oracle.largest_value(call.function, arguments)
    token_error = _per_token(error, right, out.dtype)
    usual = TOKEN_RELATIVE_ERROR if fp8 or strict else _TOKEN_RELATIVE_ERRORS[out.dtype]
    token_limit: Tensor | float = usual
    if not (fp8 or strict) and (float(error.max()) > limit or (token_error > usual).any()):
        baseline = (oracle.evaluate(call.function, arguments, query.dtype)[0] - right).abs().nan_to_num(0, 0)
        limit += 2 * float(baseline.max())
        # Large scores magnify any rounding, and by chance not in the same tokens as the baseline's.
        rough = _per_token(baseline, right, out.dtype)
        token_limit = (TOKEN_RELATIVE_ERROR + 2 * rough).clamp(max=max(usual, 1.5 * float(rough.max())))
    _within("out", out, right, error, limit)
    _within("the relative L2 error of the token", token_error, torch.zeros_like(token_error), token_error, token_limit)


def _compare_indexer(call: Call, result: Tensor) -> None:
    if call.function == "topk":
        right, dtype, limit = indexer_oracle.topk(call.arguments), torch.int32, torch.tensor(0)
    else:
        (right, sizes), dtype = indexer_oracle.logits(call.arguments), call.arguments.get("logits_dtype", torch.float32)
        limit = LOGIT_ERROR * sizes + torch.finfo(dtype).eps * right.nan_to_num(0, 0, 0).abs()
    found, wanted = (tuple(result.shape), result.dtype, result.device), (tuple(right.shape), dtype, right.device)
    _require(found == wanted, f"the result is {found}, expected {wanted}")
    error = torch.where((result == right) | right.isnan(), 0, result.double() - right).abs()
    _within("the result", result, right, error, limit.to(error.device).expand_as(error))


def _per_token(error: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    """Relative, beyond what underflows. 0 where a token has so few values that all may be near 0 by chance."""
    distance, size = (values.flatten(-2).norm(dim=-1) for values in (error, right))
    counts = (distance > torch.finfo(dtype).tiny) & (right.shape[-1] >= 16)
    return torch.where(counts, distance / size, 0)


def require_unchanged(call: Call, before: Call) -> None:
    """Every byte of every argument's storage, beyond the tensor's own elements too, is as in `before`."""
    for name, value in call.arguments.items():
        pair = value, before.arguments[name]
        for versions in zip(*pair, strict=True) if isinstance(value, tuple) else [pair]:
            if isinstance(versions[0], Tensor):
                now, then = (each.new_empty(0, dtype=torch.uint8).set_(each.untyped_storage()) for each in versions)
                _require(torch.equal(now, then), f"{name}, or the memory around it, was modified")


def _check_append(call: Call, before: Call) -> None:
    """Leaves the caches of `before` as the provider wrote them, since rounding may go either way."""
    oracle.append(before.arguments)
    for letter in "v" if call.arguments.get("only_qv") else "kv":
        name, new = f"{letter}_cache", call.arguments[letter]
        cache, right = call.arguments[name], before.arguments[name]
        if torch.equal(as_bits(cache), as_bits(right)):
            continue
        computed = new.dtype != cache.dtype or (letter == "k" and call.arguments.get("rotary_cos") is not None)
        written, wanted = cache.double(), right.double()
        error = torch.where(as_bits(cache) == as_bits(right), 0, written - wanted).abs()
        step = 0.25 if "e5m2" in str(cache.dtype) else torch.finfo(cache.dtype).eps
        one_place = step * (wanted.nan_to_num(0).abs() + torch.finfo(cache.dtype).tiny)
        # Rotation subtracts products rounded to float32, so a small result carries the error of a large input.
        cancellation = 4 * torch.finfo(torch.float32).eps * float(new.float().abs().max()) if new.numel() else 0.0
        _within(f"{name}, after the append,", written, wanted, error, (one_place + cancellation) * computed)
        as_bits(right).copy_(as_bits(cache))


def _within(name: str, result: Tensor, right: Tensor, error: Tensor, limit: Tensor | float) -> None:
    bad = ~(error <= limit)  # NaN is bad too.
    if bad.any():
        at = tuple(bad.nonzero()[0].tolist())
        allowed = float(limit[at] if isinstance(limit, Tensor) else limit)
        raise WrongAnswer(
            f"{name} at {list(at)} is {float(result[at]):.7g}, expected {float(right[at]):.7g} within {allowed:.2g} "
            f"({int(bad.sum())} of {bad.numel()} values are off)"
        )


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise WrongAnswer(problem)
