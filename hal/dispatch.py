"""The path of every call: describe the request, find its kernel, run it.

Checking and choosing depend only on a request's geometry (its options, and its tensors' shapes, strides, types,
devices and alignment), so both are done once for each geometry. A model repeats one in every layer.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from attn_hal.hal.indices import check_indices
from attn_hal.hal.policy import Policy, current, in_force
from attn_hal.hal.provider import Kernel, Planner
from attn_hal.hal.request import REQUEST_TENSORS, MergeRequest, Request
from attn_hal.hal.resolver import Explanation, choose, resolve
from attn_hal.hal.signature import signature_of
from attn_hal.hal.validate import has_unit_rows, validate

_MAX_GEOMETRIES = 1024
# These are used with whatever strides they have.
_ANY_STRIDES = frozenset({"q_descale", "k_descale", "v_descale", "out"})


class _Explained(Exception):
    """Unwinds a public function at the point where it would run a kernel."""


def dispatch(request: Request | MergeRequest, tensors: int = REQUEST_TENSORS) -> tuple[Any, ...]:
    """Serve a request whose first `tensors` fields are its tensors."""
    policy = current.get()
    grad = torch.is_grad_enabled()
    fields: Any = request
    geometry: Hashable
    try:
        geometry = (
            fields[tensors:],
            *[
                t
                if t is None
                else (t.shape, t.stride(), t.dtype, t.device, t.data_ptr() & 15, grad and t.requires_grad)
                for t in fields[:tensors]
            ],
        )
        kernel = policy.kernels.get(geometry)
    except (AttributeError, TypeError, RuntimeError):
        geometry = kernel = None  # Something is no tensor, or can't be hashed: validation will name it.
    return (kernel or _prepare(request, policy, geometry))(request)


def _prepare(request: Request | MergeRequest, policy: Policy, geometry: Hashable) -> Kernel:
    validate(request)
    if isinstance(request, Request) and _strided_rows(request):
        return _dispatch_compacted
    signature = signature_of(request, policy.batch_invariant)
    if policy.explaining:
        raise _Explained(resolve(signature, policy))
    provider, bound = choose(signature, policy)
    kernel = bound.plan(request) if isinstance(bound, Planner) else bound
    if isinstance(request, Request):
        if signature.device.type == "cpu" and not provider.checks_indices:
            kernel = _checking_indices(kernel)
        if request.out is not None:
            kernel = _filling_out(kernel)
        if request.score_mod or request.mask_mod or request.aux_tensors:
            return kernel  # Remembering these would keep the caller's tensors alive.
    if geometry is not None:
        if len(policy.kernels) >= _MAX_GEOMETRIES:
            policy.kernels.clear()
        policy.kernels[geometry] = kernel
    return kernel


def _strided_rows(request: Request) -> dict[str, Tensor]:
    """Inputs whose last stride is not 1. Validation has turned away such caches and tables."""
    fields = zip(Request._fields, request, strict=True)
    return {
        name: value
        for name, value in fields
        if isinstance(value, Tensor) and name not in _ANY_STRIDES and not has_unit_rows(value)
    }


def _dispatch_compacted(request: Request) -> tuple[Any, ...]:
    compact: dict[str, Any] = {name: tensor.contiguous() for name, tensor in _strided_rows(request).items()}
    return dispatch(request._replace(**compact))


def _checking_indices(kernel: Kernel) -> Kernel:
    def checked(request: Request) -> tuple[Any, ...]:
        check_indices(request)
        return kernel(request)

    return checked


def _filling_out(kernel: Kernel) -> Kernel:
    def filled(request: Request) -> tuple[Any, ...]:
        result = kernel(request)
        assert request.out is not None
        return result if result[0] is request.out else (request.out.copy_(result[0]), *result[1:])

    return filled


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Say which provider would serve `function(*args, **kwargs)`, and why those before it would not. Runs no kernel."""
    if not getattr(getattr(function, "func", function), "__module__", "").startswith("attn_hal."):
        raise TypeError(f"function is {function!r}, expected one of attn_hal's attention or merge functions")
    policy = current.get()
    try:
        with in_force(Policy(policy.names, policy.batch_invariant_override, explaining=True)):
            function(*args, **kwargs)
    except _Explained as explained:
        explanation: Explanation = explained.args[0]
        return explanation
    raise TypeError(f"function is {function!r}, which runs no kernel: expected an attention or merge function")
