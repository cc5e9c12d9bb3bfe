"""What stands between a caller and a provider's kernel, on a repeated call as on a first one."""

from collections.abc import Callable
from typing import Any

import torch
from torch._C import (
    _are_functorch_transforms_active,
    _is_tracing,
    _len_torch_dispatch_stack,
    _len_torch_function_stack,
)

from attn_hal.hal import registry
from attn_hal.hal.errors import UnsupportedError
from attn_hal.hal.indices import check_indices
from attn_hal.hal.ops import OPERATIONS, AnyRequest, MergeRequest, Op, Request, Signature
from attn_hal.hal.ops.declaration import Array, Check, Number, Operation, fields_of
from attn_hal.hal.policy import Choice
from attn_hal.hal.provider import Kernel, Planner, Provider
from attn_hal.hal.settings import settings
from attn_hal.hal.tensors import span

Plan = Callable[[Any], Kernel]
_MODES = torch._C._TorchDispatchModeKey


def active_tracer() -> str | None:
    """These see only torch's own ops: a graph would return uninitialised memory, and a result would have none."""
    # Most calls are under no mode at all, which is quick to ask.
    before_dispatch = _len_torch_function_stack() and torch._ops._get_dispatch_mode_pre_dispatch(_MODES.PROXY)
    if not (before_dispatch or _is_tracing() or _len_torch_dispatch_stack() or _are_functorch_transforms_active()):
        return None
    transforms = {each.key().name for each in torch._C._functorch.get_interpreter_stack() or ()} - {"Vmap"}
    tracers = {
        "torch.jit.trace": _is_tracing(),
        "make_fx": before_dispatch or torch._C._get_dispatch_mode(_MODES.PROXY),
        "FakeTensorMode": torch._C._get_dispatch_mode(_MODES.FAKE),
        "functionalize": torch._C._get_dispatch_mode(_MODES.FUNCTIONAL) or "Functionalize" in transforms,
        "torch.func": transforms,
    }
    return next((name for name, active in tracers.items() if active), None)


def refuse_tracers(request: AnyRequest) -> None:
    if tracer := active_tracer():
        problem = f"is passed under {tracer}, which can't see attn_hal's kernels: use torch.compile or torch.export"
        Check(OPERATIONS[request.op], request).fail(request._fields[0], problem, UnsupportedError)


def planner(choice: Choice, signature: Signature, check: Check, serve: Kernel) -> Plan:
    """What makes a guarded kernel for each geometry of the layer that `check` has passed. It keeps no tensor."""
    name, bound = choice
    provider = registry.load(name)
    assert isinstance(provider, Provider)
    plan: Plan = bound.plan if isinstance(bound, Planner) else lambda request: bound
    wrappers: list[Callable[[Kernel], Kernel]] = []
    if registry.is_plug_in(name):
        operation = check.operation
        wrappers.append(lambda kernel: _checking_results(kernel, name, operation))
        if isinstance(bound, Planner):
            plan = _replanning(plan, operation)
    if signature.op is not Op.MERGE and signature.device.type == "cpu" and not provider.checks_indices:
        wrappers.append(_checking_indices)
    if settings().check:
        from attn_hal.hal.live_check import checking  # It imports the torch provider.

        wrappers.append(lambda kernel: checking(kernel, name, signature))
    writes = _Writes(check, serve)

    def guarded(request: AnyRequest) -> Kernel:
        kernel = plan(request)
        for wrap in wrappers:
            kernel = wrap(kernel)
        return writes.guarding(kernel, request) if writes.pairs else kernel

    return guarded


def _checking_indices(kernel: Kernel) -> Kernel:
    def checked(request: Request) -> tuple[Any, ...]:
        check_indices(request)
        return kernel(request)

    return checked


def _checking_results(kernel: Kernel, provider: str, operation: Operation) -> Kernel:
    def checked(request: AnyRequest) -> tuple[Any, ...]:
        results, wanted = kernel(request), operation.results(request)
        if results is None and isinstance(request, MergeRequest):  # It has written its outputs.
            return request.v_merged, request.s_merged
        found = [getattr(each, "shape", each) for each in results] if isinstance(results, tuple | list) else None
        if found is None or found[: len(wanted)] != [shape for shape, _ in wanted.values()]:
            expected = ", ".join(f"{name} of shape {tuple(shape)}" for name, (shape, _) in wanted.items())
            raise RuntimeError(
                f"The plug-in {provider} returned {found or type(results).__name__} for "
                f"{operation.op.value}, expected a tuple that begins with {expected}"
            )
        return tuple(results)

    return checked


def _replanning(plan: Plan, operation: Operation) -> Plan:
    """A plug-in's plan may rest on a hint that is in no key, so it is made again when that hint changes."""
    hints = [name for name, field in fields_of(operation.request).items() if isinstance(field, Number) and field.unread]

    def planned(request: AnyRequest) -> Kernel:
        last = [getattr(request, name) for name in hints], plan(request)

        def kernel(request: AnyRequest) -> tuple[Any, ...]:
            nonlocal last
            known, given = last, [getattr(request, name) for name in hints]
            if known[0] != given:
                known = last = given, plan(request)
            return known[1](request)

        return kernel

    return planned


class _Writes:
    """The caller's tensors that a layer's calls write to. No kernel is given one that may overlap what it reads."""

    def __init__(self, check: Check, serve: Kernel) -> None:
        request, fields = check.request, fields_of(check.operation.request)
        results = [name for name in check.tensors if isinstance(field := fields[name], Array) and field.result]
        caches = [name for name in check.operation.updates(request) if name in check.tensors]
        tokens = [name for name in check.tensors if len(check.shapes[name]) > 2 and name not in (*caches, *results)]
        pairs = [(written, read) for written in results for read in check.tensors if read not in results]
        pairs += [(written, read) for written in caches for read in tokens]
        self.pairs = [(check.tensors.index(written), check.tensors.index(read)) for written, read in pairs]
        self._results, self._copied, self._serve = results, tokens if caches else [], serve
        self._positions = [request._fields.index(name) for name in check.tensors]

    def guarding(self, kernel: Kernel, request: AnyRequest) -> Kernel:
        positions, given = self._positions, [request._fields.index(name) for name in self._results]
        tensors: list[Any] = [request[position] for position in positions]
        lengths = [0 if tensor.is_meta else span(tensor) * tensor.itemsize for tensor in tensors]
        # A merge may write each element over the one that it has just read.
        layouts = [(each.shape, each.stride(), each.dtype) for each in tensors] if request.op is Op.MERGE else None
        pairs = [(w, r, bool(layouts and layouts[w] == layouts[r])) for w, r in self.pairs if lengths[w] and lengths[r]]

        def guarded(request: Any) -> tuple[Any, ...]:
            starts = [request[position].data_ptr() for position in positions]
            for written, read, may_coincide in pairs:
                distance = starts[read] - starts[written]
                if -lengths[read] < distance < lengths[written] and (distance or not may_coincide):
                    return self._through_copies(request)
            results = kernel(request)
            for index, position in enumerate(given):
                if results[index] is not request[position]:
                    return self._filled(request, results)
            return results

        return guarded

    def _through_copies(self, request: Any) -> tuple[Any, ...]:
        apart = {name: (like := getattr(request, name)).new_empty(like.shape) for name in self._results}
        apart |= {name: getattr(request, name).clone() for name in self._copied}
        return self._filled(request, self._serve(request._replace(**apart)))

    def _filled(self, request: Any, results: tuple[Any, ...]) -> tuple[Any, ...]:
        filled = [getattr(request, name).copy_(result) for name, result in zip(self._results, results, strict=False)]
        return *filled, *results[len(filled) :]
