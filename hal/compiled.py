"""The public functions under torch.compile: a request becomes one opaque op, which dispatches when the graph runs.

So the overrides in force, and any error about a tensor, are those of run time, as in an eager call.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attn_hal.hal.errors import UnsupportedError
from attn_hal.hal.ops import OPERATIONS, LogitsRequest, MergeRequest, Op, Request, TopkRequest
from attn_hal.hal.ops.declaration import Array, Check, fields_of

_library = torch.library.Library("attn_hal", "DEF")
PLAIN_SCALARS = (int, float, torch.SymInt, torch.SymFloat)
_MOST_RESULTS = 3  # An op has a fixed number, so empty tensors make up for those not asked for.
# Plain lists, which the compiler can read while it traces.
_KINDS = (Request, MergeRequest, LogitsRequest, TopkRequest)
_SCHEMAS = {kind.__name__: {name: each.schema for name, each in fields_of(kind).items()} for kind in _KINDS}


def dispatch_compiled(request: Any) -> tuple[Any, ...]:
    """What `dispatch` does while it is being traced."""
    needs_grad, arguments, scalars = "", [], {}
    for name, schema in _SCHEMAS[type(request).__name__].items():
        value = getattr(request, name)
        if schema is None:
            if value is not None:
                raise UnsupportedError(f"{name} can't be part of a torch.compile graph: expected None")
            continue
        if name in ("head_dim_v", "page_size") and value is not None and not isinstance(value, PLAIN_SCALARS):
            value = torch.as_tensor(value).item()  # A result's shape rests on it, or its op takes no such tensor.
        elif schema in ("float", "SymInt", "bool") and value is not None and not isinstance(value, PLAIN_SCALARS):
            # The compiler holds a NumPy scalar as a tensor, whose value is known only when the graph runs.
            scalars[name], value = torch.as_tensor(value), False if schema == "bool" else 0
        elif isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled():
            # The op refuses when it runs: an error raised while tracing would reach the caller as the compiler's own.
            needs_grad, value = needs_grad or name, value.detach()
        arguments.append(value.name if name == "op" else value)
    ops = torch.ops.attn_hal
    if isinstance(request, MergeRequest):
        v, s, _ = ops.merge(needs_grad, *arguments)
        return request.v_merged.copy_(v), request.s_merged.copy_(s)
    if isinstance(request, LogitsRequest):
        ops.fill_logits(needs_grad, *arguments)
        return (request.logits,)
    if isinstance(request, TopkRequest):
        return tuple(map(Tensor.copy_, request.results, ops.topk(needs_grad, *arguments)))
    attend = ops.attend if request.v_new is None else ops.append_and_attend
    out, first, second = attend(needs_grad, *arguments, " ".join([*scalars]), list(scalars.values()))
    out = out if request.out is None else request.out.copy_(out)
    return (out, first, second) if request.op is Op.SPARSE_PREFILL else (out, first)


def _request(kind: Any, arguments: Sequence[Any]) -> Any:
    fields = dict(zip((name for name, schema in _SCHEMAS[kind.__name__].items() if schema), arguments, strict=False))
    return kind(**fields | ({"op": Op[fields["op"]]} if "op" in fields else {}))


def _padded(results: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return *results, *(results[0].new_empty(0, dtype=torch.float32) for _ in range(_MOST_RESULTS - len(results)))


def _shapes(kind: Any, needs_grad: str, *arguments: Any) -> tuple[Tensor, ...] | None:
    request, like = _request(kind, arguments), next(each for each in arguments if isinstance(each, Tensor))
    if kind is LogitsRequest:
        return None
    results = OPERATIONS[request.op].results(request).values()
    return _padded([like.new_empty(shape, dtype=dtype) for shape, dtype in results])


def _run(kind: Any, needs_grad: str, *arguments: Any) -> tuple[Tensor, ...] | None:
    from attn_hal.hal.dispatch import serve  # It imports this module.

    request = _request(kind, arguments)
    operation, changes = OPERATIONS[request.op], {}
    if needs_grad:
        Check(operation, request).refuse_gradient(needs_grad)
    if kind is Request:
        changes = {name: scalar.item() for name, scalar in zip(arguments[-2].split(), arguments[-1], strict=True)}
    # The graph copies the results into the caller's tensors, which keeps this op free of side effects.
    for name in _RESULTS[kind]:
        if (given := getattr(request, name)) is not None:
            changes[name] = given.new_empty(given.shape)
    results = serve(request._replace(**changes) if changes else request)
    if kind is LogitsRequest:  # They are too large to copy, so this op writes them where they lie.
        if results[0] is not request.logits:
            request.logits.copy_(results[0])
        return None
    return _padded([result.contiguous() for result in results[: len(operation.results(request))]])


def _define(name: str, kind: Any, written: Sequence[str] = (), more: Sequence[str] = ()) -> None:
    parameters = ["str needs_grad"]
    for field, schema in _SCHEMAS[kind.__name__].items():
        optional = schema == "Tensor" or kind._field_defaults.get(field, "") is None
        alias = f"({'ab'[written.index(field)]}!)" if field in written else ""
        parameters += [f"{schema}{alias}{'?' * optional} {field}"] * bool(schema)
    # A compiler must not lay a cache out afresh: that would copy it, and lose the width of a narrow page table.
    keep_strides = getattr(torch.Tag, "needs_exact_strides", torch.Tag.needs_fixed_stride_order)
    results = ", ".join(["Tensor"] * _MOST_RESULTS * (kind is not LogitsRequest))
    _library.define(f"{name}({', '.join([*parameters, *more])}) -> ({results})", tags=(keep_strides,))
    _library.impl(name, functools.partial(_run, kind), "CompositeExplicitAutograd")
    torch.library.register_fake(f"attn_hal::{name}", functools.partial(_shapes, kind), lib=_library)


_RESULTS = {
    kind: [name for name, field in fields_of(kind).items() if isinstance(field, Array) and field.result]
    for kind in _KINDS
}
_SCALARS = ("str scalar_names", "Tensor[] scalars")
_define("attend", Request, more=_SCALARS)
_define("append_and_attend", Request, written=("k", "v"), more=_SCALARS)
_define("merge", MergeRequest)
_define("fill_logits", LogitsRequest, written=("logits",))
_define("topk", TopkRequest)
