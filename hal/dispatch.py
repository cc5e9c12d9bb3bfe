"""The path of every call: describe the request, find its kernel, run it.

Checking and choosing depend only on a request's geometry (its options, and its tensors' shapes, strides, types,
devices and alignment), so both are done once for each geometry. A model repeats one in every layer.
"""

from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling

from attn_hal.hal.compiled import dispatch_compiled
from attn_hal.hal.geometry import matcher
from attn_hal.hal.indices import check_indices
from attn_hal.hal.policy import Policy, current, in_force
from attn_hal.hal.provider import Kernel, Planner
from attn_hal.hal.request import MERGE_TENSORS, REQUEST_TENSORS, MergeRequest, Request
from attn_hal.hal.resolver import Explanation, choose, resolve
from attn_hal.hal.settings import settings
from attn_hal.hal.signature import FA4_FEATURES, Signature, signature_of
from attn_hal.hal.validate import has_unit_rows, validate

_MAX_KEYS, _MAX_PER_KEY = 256, 16
# These are used with whatever strides they have.
_ANY_STRIDES = frozenset({"q_descale", "k_descale", "v_descale", "out"})


class _Stopped(Exception):
    """Unwinds a public function at the point where it would run a kernel."""


def dispatch(
    fields: tuple[Any, ...], kind: type[Request] | type[MergeRequest] = Request, traceable: bool = True
) -> tuple[Any, ...]:
    """Serve a request, or a plain tuple of all its fields, which is cheaper to make."""
    if traceable and is_compiling():
        return dispatch_compiled(kind(*fields))
    policy = current.get()
    return policy.fastpath.serve(fields) or _serve_in_python(tuple.__new__(kind, fields), policy)


def _serve_in_python(request: Request | MergeRequest, policy: Policy) -> tuple[Any, ...]:
    fields: Any = request
    tensors = REQUEST_TENSORS if type(request) is Request else MERGE_TENSORS
    key: Hashable = None
    kernel: Kernel | None = None
    try:
        key = fields[tensors:], is_grad_enabled(), None if fields[0] is None else fields[0].shape
        for matches, remembered in policy.kernels.get(key, ()):
            if matches(request):
                kernel = remembered
                break
    except (AttributeError, TypeError, ValueError, RuntimeError):
        key = None  # Something is no tensor, or can't be hashed: validation will name it.
    return (kernel or _prepare(request, tensors, policy, key))(request)


def _prepare(request: Request | MergeRequest, tensors: int, policy: Policy, key: Hashable) -> Kernel:
    validate(request)
    if isinstance(request, Request) and _strided_rows(request):
        return _dispatch_compacted
    signature = signature_of(request, policy.batch_invariant)
    if policy.explaining:
        raise _Stopped(request, signature)
    provider, bound = choose(signature, policy)
    kernel = bound.plan(request) if isinstance(bound, Planner) else bound
    if isinstance(request, Request) and signature.device.type == "cpu" and not provider.checks_indices:
        kernel = _checking_indices(kernel)
    if settings().check:
        from attn_hal.hal.live_check import checking  # It imports the torch provider.

        kernel = checking(kernel, provider.name, signature)
    if isinstance(request, Request) and request.out is not None:
        kernel = _filling_out(kernel)
    # Remembering FA4's callbacks would keep the caller's tensors alive.
    if key is not None and not signature.features & FA4_FEATURES and not policy.fastpath.remember(request, kernel):
        if len(policy.kernels) >= _MAX_KEYS:
            policy.kernels.clear()
        policy.kernels[key] = (matcher(request, tensors), kernel), *policy.kernels.get(key, ())[: _MAX_PER_KEY - 1]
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
    return dispatch(request._replace(**compact), traceable=False)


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


def request_of(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[Request | MergeRequest, Signature]:
    """What a public function would ask of a provider, checked but not run."""
    if not getattr(getattr(function, "func", function), "__module__", "").startswith("attn_hal."):
        raise TypeError(f"function is {function!r}, expected one of attn_hal's attention or merge functions")
    policy = current.get()
    try:
        with in_force(Policy(policy.names, policy.batch_invariant_override, explaining=True)):
            function(*args, **kwargs)
    except _Stopped as stopped:
        request, signature = stopped.args
        return request, signature
    raise TypeError(f"function is {function!r}, which runs no kernel: expected an attention or merge function")


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Say which provider would serve `function(*args, **kwargs)`, and why those before it would not. Runs no kernel."""
    return resolve(request_of(function, *args, **kwargs)[1], current.get())
