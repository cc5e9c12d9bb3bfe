"""Chooses the first provider with nothing against a signature."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from attn_hal.hal import profile, registry
from attn_hal.hal.api_versions import version_of
from attn_hal.hal.errors import UnsupportedError, format_refusals, warn_caller
from attn_hal.hal.ops import Feature, Op, Signature
from attn_hal.hal.policy import Choice, Policy
from attn_hal.hal.provider import Kernel, Planner, Provider, unsupported
from attn_hal.hal.settings import device_info, settings

DISABLED = "disabled by ATTN_HAL_DISABLE"
_logger = logging.getLogger("attn_hal")
_warned_devices: set[torch.device] = set()
_FASTER = {
    "cuda": "the Triton that matches your torch (pip install triton), or flashinfer, flash-attn, sgl-kernel or vllm",
    "rocm": "the Triton that matches your torch (pytorch-triton-rocm), aiter, or ROCm's build of flash-attn",
    "dcu": "Hygon's DTK builds of triton, flash_attn and flash_mla",
    "xpu": "the Triton that matches your torch (pytorch-triton-xpu), sgl-kernel-xpu or vllm-xpu-kernels",
}


@dataclass(frozen=True)
class Explanation:
    """Who would serve a call (None if nobody), and the reasons of each provider asked before."""

    signature: Signature
    provider: str | None
    refusals: dict[str, list[str]]

    def __str__(self) -> str:
        verdict = f"served by {self.provider}" if self.provider else "no provider can serve it"
        passed_over = ", after:" * bool(self.provider and self.refusals)
        return f"{self.signature}\n{verdict}{passed_over}{format_refusals(self.refusals)}"

    __repr__ = __str__


def obstacle_of(name: str, device: torch.device, named: bool = True) -> str | None:
    """Why one provider serves nothing on a device."""
    provider = registry.load(name)
    if isinstance(provider, str):
        return provider
    try:
        obstacle = (None if named else provider.only_when_named(device)) or provider.unavailable(device)
        return str(obstacle) if obstacle else None
    except (Exception, SystemExit) as error:
        return _failure(error)


def _failure(error: BaseException) -> str:
    return f"failed when asked: {type(error).__name__}: {error}"


def refusals_of(name: str, signature: Signature, named: bool = True) -> list[str]:
    """Every reason why one provider won't serve a signature."""
    provider = registry.load(name)
    if isinstance(provider, str):
        return [provider]
    if signature.op not in provider.ops:
        return [f"has no {signature.op.value}"]
    if obstacle := obstacle_of(name, signature.device, named):
        return [obstacle]
    if registry.is_plug_in(name) and (later := _too_new(provider, signature)):
        return later
    undeclared = unsupported(signature.features - provider.features)
    try:
        given: Any = provider.refusals(signature)
        return undeclared + [str(reason) for reason in ([given] if given and isinstance(given, str) else given)]
    except (Exception, SystemExit) as error:
        return [_failure(error)]


def _too_new(provider: Provider, signature: Signature) -> list[str]:
    """What a plug-in claims of this call but can't have known of. It is not asked about such a call."""
    claimed: list[Op | Feature] = [signature.op, *(signature.features & provider.features)]
    return sorted(
        f"lists {each.value}, which needs api_version = {version_of(each)}"
        for each in claimed
        if version_of(each) > provider.api_version
    )


def _as_promised(signature: Signature, policy: Policy) -> Signature:
    return replace(signature, ordinary_inputs=True) if policy.ordinary_inputs else signature


def _order(signature: Signature) -> list[str]:
    order = list(registry.default_order())
    if device_info(signature.device).family == "sm90":  # Our kernels are tuned there.
        for name in ("flashinfer", "deep_gemm"):
            order.remove(name)
            order.insert(order.index("triton") + 1, name)
    fastest = profile.for_layer(signature).providers.get(profile.phase_of(signature), ())
    if unknown := [name for name in fastest if name not in order]:  # A plug-in may have been removed since.
        warn_caller(f"attn_hal's profile names {unknown[0]!r}, which is no provider here")
    return list(dict.fromkeys([*(name for name in fastest if name in order), *order]))


def _bind(name: str, signature: Signature) -> Kernel | Planner:
    provider = registry.load(name)
    assert isinstance(provider, Provider)
    bound = provider.bind(signature)
    if not callable(bound) and not isinstance(bound, Planner):
        raise TypeError(f"bind returned {bound!r}, expected a kernel or a Planner")
    return bound


def _answers(signature: Signature, policy: Policy) -> Iterator[tuple[str, list[str], Kernel | Planner | None]]:
    """Each provider in order, with its refusals. A plug-in is bound here, so that it is passed over if that fails."""
    profile.of_device(signature.device)  # A damaged one is an error whoever serves.
    named = policy.named(signature.op)
    for name in named or _order(signature):
        reasons, bound = [DISABLED] if name in policy.disabled else refusals_of(name, signature, bool(named)), None
        if not reasons and registry.is_plug_in(name):
            try:
                bound = _bind(name, signature)
            except (Exception, SystemExit) as error:
                reasons = [_failure(error)]
        yield name, reasons, bound


def takers(signature: Signature, policy: Policy) -> Iterator[Kernel | Planner]:
    """What each provider that would serve a signature has bound for it."""
    signature = _as_promised(signature, policy)
    return (bound or _bind(name, signature) for name, reasons, bound in _answers(signature, policy) if not reasons)


def _search(signature: Signature, policy: Policy) -> tuple[Explanation, Kernel | Planner | None]:
    refusals: dict[str, list[str]] = {}
    for name, reasons, bound in _answers(signature, policy):
        if not reasons:
            return Explanation(signature, name, refusals), bound
        refusals[name] = reasons
    return Explanation(signature, None, refusals), None


def resolve(signature: Signature, policy: Policy) -> Explanation:
    return _search(_as_promised(signature, policy), policy)[0]


def choose(signature: Signature, policy: Policy) -> Choice:
    """The provider for a signature and its bound kernel, remembered under the policy."""
    if signature not in policy.choices:
        policy.choices[signature] = _choose(_as_promised(signature, policy), policy)
    return policy.choices[signature]


def _choose(signature: Signature, policy: Policy) -> Choice:
    explanation, bound = _search(signature, policy)
    name, refusals, problem = explanation.provider, explanation.refusals, f"No provider can serve {signature}:"
    slow = name == "torch" and device_info(signature.device).kind not in ("cpu", "amx", "meta")
    if policy.declines and (name is None or slow):
        problem = f"Only plain torch can serve {signature}:" if slow else problem

        def decline(request: Any) -> tuple[Any, ...]:
            raise UnsupportedError(problem, refusals)

        return "torch", decline  # It is remembered as any kernel is, so declining again is cheap.
    if name is None:
        raise UnsupportedError(problem, refusals)
    if settings().log:
        _log(explanation)
    if slow:
        _warn_of_slow_path(explanation)
    return name, _bind(name, signature) if bound is None else bound


def _log(explanation: Explanation) -> None:
    _logger.setLevel(logging.INFO)
    if not _logger.hasHandlers():
        _logger.addHandler(logging.StreamHandler())
    _logger.info("attn_hal: %s serves %s", explanation.provider, explanation.signature)


def _warn_of_slow_path(explanation: Explanation) -> None:
    """Once for each accelerator, and not for a user who put `torch` first."""
    device = explanation.signature.device
    kind = device_info(device).kind
    if not explanation.refusals or device in _warned_devices:
        return
    _warned_devices.add(device)
    advice = (
        f"Install {_FASTER[kind]}, and use bf16 or fp16."
        if kind in _FASTER
        else f"Only a plug-in can do better on {kind}."
    )
    warn_caller(
        f"attn_hal fell back to plain torch, which is slow and can't be captured in a graph: {explanation}\n"
        f"{advice} `attn-hal doctor` shows each provider's state."
    )
