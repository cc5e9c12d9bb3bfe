"""The public functions under torch.compile: a request becomes one opaque op, which dispatches when the graph runs.

So the overrides in force, and any error about a tensor, are those of run time, as in an eager call.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attn_hal.hal.errors import UnsupportedError
from attn_hal.hal.request import MERGE_TENSORS, REQUEST_TENSORS, MergeRequest, Op, Request
from attn_hal.hal.validate import refuse_gradient, validate

_CALLBACKS = ("score_mod", "mask_mod", "aux_tensors")
_OPTION_TYPES = {
    "op": "str",
    "softmax_scale": "float?",
    "causal": "bool",
    "window_left": "SymInt",
    "window_right": "SymInt",
    "attention_chunk": "SymInt",
    "softcap": "float",
    "return_lse": "bool",
    "max_seqlen_q": "SymInt?",
    "max_seqlen_k": "SymInt?",
    "num_splits": "SymInt",
    "uniform_seqlen_k": "SymInt?",
    "rotary_interleaved": "bool",
    "head_dim_v": "SymInt?",
    "log2_lse": "bool",
}
_TENSORS, _MERGE_TENSORS = Request._fields[:REQUEST_TENSORS], MergeRequest._fields[:MERGE_TENSORS]
_OPTIONS = tuple(field for field in Request._fields[REQUEST_TENSORS:] if field not in _CALLBACKS)
_library = torch.library.Library("attn_hal", "DEF")


def dispatch_compiled(request: Request | MergeRequest) -> tuple[Any, ...]:
    """What `dispatch` does while it is being traced."""
    if isinstance(request, MergeRequest):
        v, s = torch.ops.attn_hal.merge(*_detached(request, _MERGE_TENSORS), request.base2)
        request.v_merged.copy_(v)
        request.s_merged.copy_(s)
        return request.v_merged, request.s_merged
    for field in _CALLBACKS:
        if getattr(request, field) is not None:
            raise UnsupportedError(f"{field} can't be part of a torch.compile graph: expected None")
    attend = torch.ops.attn_hal.attend if request.v_new is None else torch.ops.attn_hal.append_and_attend
    options = [getattr(request, field) for field in _OPTIONS[1:]]
    out, first, second = attend(*_detached(request, _TENSORS), request.op.name, *options)
    if request.out is not None:
        request.out.copy_(out)
        out = request.out
    return (out, first, second) if request.op is Op.SPARSE_PREFILL else (out, first)


def _detached(request: Request | MergeRequest, fields: Sequence[str]) -> list[Any]:
    """The name of a field that needs a gradient (or ""), then the tensors.

    The op refuses when it runs: an error raised while tracing would reach the caller as the compiler's own.
    """
    needy, tensors = "", []
    for field in fields:
        tensor = getattr(request, field)
        if tensor is not None and tensor.requires_grad and torch.is_grad_enabled():
            needy, tensor = needy or field, tensor.detach()
        tensors.append(tensor)
    return [needy, *tensors]


def _serve(request: Request | MergeRequest) -> tuple[Any, ...]:
    from attn_hal.hal.dispatch import dispatch  # It imports this module.

    return dispatch(request, type(request), traceable=False)


def _request(fields: Sequence[Any]) -> Request:
    return Request(*fields)._replace(op=Op[fields[REQUEST_TENSORS]])


def _statistics(request: Request) -> int:
    return 2 if request.op is Op.SPARSE_PREFILL else int(request.return_lse)


def _three(request: Request, results: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """An op has a fixed number of results, so empty tensors make up for those not asked for."""
    return *results, *(request.query.new_empty(0, dtype=torch.float32) for _ in range(3 - len(results)))


def _attend(needy: str, *fields: Any) -> tuple[Tensor, ...]:
    request = _request(fields)
    if needy:
        refuse_gradient(request.op, needy)
    out = request.out
    if out is not None and (out.shape, out.dtype) != (request.out_shape, request.out_dtype):
        validate(request)
    # The graph copies the result into `out`, which keeps this op free of side effects.
    results = _serve(request if out is None else request._replace(out=None))
    return _three(request, [result.contiguous() for result in results[: 1 + _statistics(request)]])


def _attend_shapes(needy: str, *fields: Any) -> tuple[Tensor, ...]:
    request = _request(fields)
    out = request.query.new_empty(request.out_shape, dtype=request.out_dtype)
    return _three(request, [out, *(request.new_lse() for _ in range(_statistics(request)))])


def _merge_shapes(needy: str, *fields: Any) -> tuple[Tensor, ...]:
    request = MergeRequest(*fields)
    return tuple(like.new_empty(like.shape) for like in (request.v_merged, request.s_merged))


def _merge(needy: str, *fields: Any) -> tuple[Tensor, ...]:
    if needy:
        refuse_gradient(Op.MERGE, needy)
    v, s = _merge_shapes(needy, *fields)
    _serve(MergeRequest(*fields)._replace(v_merged=v, s_merged=s))
    return v, s


def _define(
    name: str, parameters: list[str], results: int, run: Callable[..., Any], shapes: Callable[..., Any]
) -> None:
    # A compiler must not lay a cache out afresh: that would copy it, and lose the width of a narrow page table.
    keep_strides = getattr(torch.Tag, "needs_exact_strides", torch.Tag.needs_fixed_stride_order)
    schema = f"{name}(str needs_grad, {', '.join(parameters)}) -> ({', '.join(['Tensor'] * results)})"
    _library.define(schema, tags=(keep_strides,))
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"attn_hal::{name}", shapes, lib=_library)


def _parameters(written: dict[str, str]) -> list[str]:
    tensors = [f"Tensor{written.get(field, '')}? {field}" for field in _TENSORS]
    return tensors + [f"{_OPTION_TYPES[field]} {field}" for field in _OPTIONS]


_define("attend", _parameters({}), 3, _attend, _attend_shapes)
_define("append_and_attend", _parameters({"k": "(a!)", "v": "(b!)"}), 3, _attend, _attend_shapes)
_define("merge", [*(f"Tensor {field}" for field in _MERGE_TENSORS), "bool base2"], 2, _merge, _merge_shapes)
