"""The path of every call: find the request's kernel, and run it.

Three things change at three rates. Validation and the choice of a provider are done once for a layer. Sizes are
compared, and a kernel is planned, once for a geometry. A repeated call only brings new addresses.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_compiling

from attn_hal.hal import guards
from attn_hal.hal.compiled import dispatch_compiled
from attn_hal.hal.geometry import Geometry, geometry_of, size_test
from attn_hal.hal.ops import OPERATIONS, AnyRequest, Signature, signature_of
from attn_hal.hal.ops.declaration import Array, Check, fields_of
from attn_hal.hal.policy import Layer, Policy, current, in_force
from attn_hal.hal.provider import Kernel
from attn_hal.hal.resolver import Explanation, choose, resolve
from attn_hal.hal.tensors import has_unit_rows

_MAX_LAYERS, _MAX_ALIKE = 256, 16


class _Stopped(Exception):
    """Unwinds a public function at the point where it would run a kernel."""


def dispatch(request: AnyRequest) -> tuple[Any, ...]:
    """Serve a request that a dialect has made."""
    if is_compiling():
        return dispatch_compiled(request)
    guards.refuse_tracers(request)
    return serve(request)


def serve(request: AnyRequest) -> tuple[Any, ...]:
    policy = current.get()
    return policy.fastpath.serve(request) or _kernel_for(request, policy)(request)


def _kernel_for(request: AnyRequest, policy: Policy) -> Kernel:
    operation = OPERATIONS[request.op]
    check = Check(operation, request)
    try:
        geometry = policy.fastpath.describe(request) or geometry_of(check)
        if kernel := policy.fastpath.find(geometry):
            return kernel
        alike = policy.layers.get(geometry.layer, ())
    except (AttributeError, TypeError, ValueError, RuntimeError):
        try:
            operation.validate(request)
        except Exception as named:
            raise named from None
        raise
    for layer in alike:
        if layer.takes(geometry.sizes) and layer.layout == operation.layout(request):
            operation.limits(check, request)
            break
    else:
        layer = _new_layer(request, geometry, policy)
    kernel = layer.plan(request)
    policy.fastpath.remember(request, geometry, kernel)
    return kernel


def _new_layer(request: AnyRequest, geometry: Geometry, policy: Policy) -> Layer:
    operation = OPERATIONS[request.op]
    check = operation.validate(request)
    plan: guards.Plan = lambda request: _serve_converted  # noqa: E731
    if not _conversions(request):
        signature = signature_of(request, policy.batch_invariant)
        if policy.explaining:
            raise _Stopped(request, signature)
        plan = guards.planner(choose(signature, policy), signature, check, serve)
    layer = Layer(size_test(check, geometry.sizes), operation.layout(request), plan)
    if layer.takes(geometry.sizes):  # Some rules are waived for an empty tensor, so it vouches for no other.
        policy.layers[geometry.layer] = layer, *policy.layers.get(geometry.layer, ())[: _MAX_ALIKE - 1]
        if len(policy.layers) > _MAX_LAYERS:
            policy.layers.popitem(last=False)
    return layer


def _conversions(request: AnyRequest) -> dict[str, torch.dtype]:
    """The inputs that a provider gets a copy of, and in what type. Validation has turned away such caches."""
    return {
        name: torch.float32 if tensor.dtype in field.widens else tensor.dtype
        for name, field in fields_of(type(request)).items()
        if isinstance(field, Array) and (tensor := getattr(request, name)) is not None
        if tensor.dtype in field.widens or not (field.any_strides or has_unit_rows(tensor))
    }


def _serve_converted(request: Any) -> tuple[Any, ...]:
    copies = {name: getattr(request, name).to(dtype).contiguous() for name, dtype in _conversions(request).items()}
    return serve(request._replace(**copies))


def request_of(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[AnyRequest, Signature]:
    """What a public function would ask of a provider, checked but not run."""
    if not getattr(getattr(function, "func", function), "__module__", "").startswith("attn_hal."):
        raise TypeError(f"function is {function!r}, expected one of attn_hal's attention or merge functions")
    policy = current.get()
    try:
        promise = policy.ordinary_inputs_override
        with in_force(Policy(policy.names, policy.batch_invariant_override, True, ordinary_inputs_override=promise)):
            function(*args, **kwargs)
    except _Stopped as stopped:
        request, signature = stopped.args
        return request, signature
    raise TypeError(f"function is {function!r}, which runs no kernel: expected an attention or merge function")


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Say which provider would serve `function(*args, **kwargs)`, and why those before it would not. Runs no kernel."""
    return resolve(request_of(function, *args, **kwargs)[1], current.get())
