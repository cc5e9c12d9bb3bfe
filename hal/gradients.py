"""Dispatch for the dialects whose inputs may need gradients."""

from typing import Any

import torch
from torch import Tensor

from attn_hal.hal.compiled import PLAIN_SCALARS
from attn_hal.hal.dispatch import dispatch
from attn_hal.hal.errors import UnsupportedError
from attn_hal.hal.ops import OPERATIONS, Op, Request
from attn_hal.hal.ops.declaration import Array, fields_of
from attn_hal.hal.tensors import FP8_DTYPES

_DIFFERENTIABLE = ("q", "k", "v", "qv")
_OPTIONS = ("softmax_scale", "window_left", "window_right", "attention_chunk", "softcap")
_FIELDS = Request._fields
_TENSORS = tuple(name for name, field in fields_of(Request).items() if isinstance(field, Array))
_POSITIONS = tuple(Request._fields.index(name) for name in _TENSORS)


def needs_gradients(request: Request) -> bool:
    if torch.is_grad_enabled():
        for position in _POSITIONS:
            if (value := request[position]) is not None and isinstance(value, Tensor) and value.requires_grad:
                return True
    return False


def dispatch_with_gradients(request: Request) -> tuple[Tensor, Tensor]:
    """(out, lse), through which gradients flow. Where there are none to give, it is the backward pass that says so.

    Many models run with no `no_grad`, and never go backward.
    """
    given = {name: getattr(request, name) for name in _TENSORS if getattr(request, name) is not None}
    bare = _with(request, {"return_lse": True, **{name: None for name in given}})
    # The compiler refuses one tensor in two places, as self-attention's offsets are.
    tensors = [each.view_as(each) if torch.compiler.is_compiling() else each for each in given.values()]
    return _Attention.apply(bare, " ".join([*given]), _obstacle(request, given), *tensors)


def _with(request: Request, changes: dict[str, Any]) -> Request:
    """`_replace`, which torch 2.4 can't trace."""
    return Request(*[changes.get(name, getattr(request, name)) for name in _FIELDS])


def _obstacle(request: Request, given: dict[str, Any]) -> str:
    if request.op is Op.KVCACHE:
        return "flash_attn_with_kvcache has no backward pass: use flash_attn_func or flash_attn_varlen_func"
    if request.page_table is not None:
        return "block_table was given, and a paged cache has no backward pass"
    if isinstance(request.k, Tensor) and request.k.dtype in FP8_DTYPES:
        return "k is FP8, which has no backward pass"
    for name, tensor in given.items():
        if name not in _DIFFERENTIABLE and isinstance(tensor, Tensor) and tensor.requires_grad:
            return f"{name} requires grad, but only q, k, v and qv have gradients"
    return ""


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, bare: Request, names: str, obstacle: str, *tensors: Any) -> tuple[Tensor, Tensor]:
        out, lse = dispatch(_with(bare, dict(zip(names.split(), [each.detach() for each in tensors], strict=True))))
        ctx.bare, ctx.names, ctx.obstacle = bare, names, obstacle
        if not obstacle:
            ctx.save_for_backward(out, lse, *tensors)
        return out, lse

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.obstacle:
            raise UnsupportedError(ctx.obstacle)
        if torch.is_grad_enabled():
            raise UnsupportedError("create_graph is True, but attention has no second derivative here")
        out, lse, *tensors = ctx.saved_tensors
        request = _with(ctx.bare, dict(zip(ctx.names.split(), tensors, strict=True)))
        found = {_DIFFERENTIABLE[index]: each for index, each in enumerate(gradients(request, out, lse, d_out, d_lse))}
        return None, None, None, *(found.get(name) for name in ctx.names.split())


def gradients(request: Request, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None = None) -> list[Tensor]:
    """Those of q, k, v and any qv. It is one op to torch.compile."""
    given = {name: getattr(request, name) for name in _TENSORS if getattr(request, name) is not None}
    options = []
    for name in _OPTIONS:
        value = getattr(request, name)
        if value is not None and not isinstance(value, PLAIN_SCALARS):  # The compiler holds a NumPy scalar as a tensor.
            given[name], value = torch.as_tensor(value), 0
        options.append(value)
    return _backward(" ".join([*given]), list(given.values()), bool(request.causal), *options, out, lse, d_out, d_lse)


# torch 2.4 can't infer it from the annotations.
_SCHEMA = (
    "(str names, Tensor[] tensors, bool causal, float? scale, SymInt left, SymInt right, SymInt chunk, float softcap, "
    "Tensor out, Tensor lse, Tensor d_out, Tensor? d_lse) -> Tensor[]"
)


@torch.library.custom_op("attn_hal::backward", mutates_args=(), schema=_SCHEMA)
def _backward(
    names: str, tensors: list[Tensor], causal: bool, scale: float | None, left: int, right: int, chunk: int,
    softcap: float, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None,
) -> list[Tensor]:  # fmt: skip
    from attn_hal.fallbacks.reference import backward  # A provider is imported only when it is used.

    given: dict[str, Any] = dict(zip(names.split(), tensors, strict=True))
    for name, value in zip(_OPTIONS, (scale, left, right, chunk, softcap), strict=True):
        given[name] = given[name].item() if name in given else value
    request = Request(**given, op=Op.VARLEN, causal=causal)
    OPERATIONS[Op.VARLEN].validate(request)
    shapes = request.out_shape, request.lse_shape, request.out_shape
    for name, tensor, shape in zip(("out", "softmax_lse", "dout"), (out, lse, d_out), shapes, strict=True):
        if tensor.shape != shape:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}, expected {shape} to match q and v")
    return backward.gradients(request, out, lse, d_out, d_lse)


@_backward.register_fake
def _(names: str, tensors: list[Tensor], *others: Any) -> list[Tensor]:
    given = dict(zip(names.split(), tensors, strict=True))
    return [given[name].new_empty(given[name].shape) for name in _DIFFERENTIABLE if name in given]
