"""Chooses the first provider with nothing against a signature."""

import inspect
import itertools
import logging
import traceback
import warnings
from dataclasses import dataclass

import torch

from attn_hal.hal import registry
from attn_hal.hal.errors import UnsupportedError, format_refusals
from attn_hal.hal.policy import Policy
from attn_hal.hal.provider import Kernel, Planner, Provider
from attn_hal.hal.settings import device_info, settings
from attn_hal.hal.signature import Signature

DISABLED = "disabled by ATTN_HAL_DISABLE"
_logger = logging.getLogger("attn_hal")
_warned_devices: set[torch.device] = set()
_FASTER = {
    "cuda": "the Triton that matches your torch (pip install triton), or flash-attn, sgl-kernel or vllm",
    "rocm": "the Triton that matches your torch (pytorch-triton-rocm), or ROCm's build of flash-attn",
    "dcu": "Hygon's DTK builds of triton, flash_attn and flash_mla",
    "xpu": "the Triton that matches your torch (pytorch-triton-xpu), or intel-extension-for-pytorch",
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
        return (None if named else provider.only_when_named(device)) or provider.unavailable(device)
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
    undeclared = sorted(f"does not support {feature.value}" for feature in signature.features - provider.features)
    try:
        return undeclared + list(provider.refusals(signature))
    except (Exception, SystemExit) as error:
        return [_failure(error)]


def resolve(signature: Signature, policy: Policy) -> Explanation:
    named = policy.named(signature.op)
    refusals: dict[str, list[str]] = {}
    for name in named or registry.default_order():
        disabled = name in policy.disabled
        reasons = [DISABLED] if disabled else refusals_of(name, signature, bool(named))
        if not reasons:
            return Explanation(signature, name, refusals)
        refusals[name] = reasons
    return Explanation(signature, None, refusals)


def choose(signature: Signature, policy: Policy) -> tuple[Provider, Kernel | Planner]:
    """The provider for a signature and its bound kernel, remembered under the policy."""
    if signature not in policy.choices:
        explanation = resolve(signature, policy)
        if explanation.provider is None:
            raise UnsupportedError(f"No provider can serve {signature}:", explanation.refusals)
        provider = registry.load(explanation.provider)
        assert isinstance(provider, Provider)
        if settings().log:
            _log(explanation)
        if explanation.provider == "torch":
            _warn_of_slow_path(explanation)
        policy.choices[signature] = provider, provider.bind(signature)
    return policy.choices[signature]


def _log(explanation: Explanation) -> None:
    _logger.setLevel(logging.INFO)
    if not _logger.hasHandlers():
        _logger.addHandler(logging.StreamHandler())
    _logger.info("attn_hal: %s serves %s", explanation.provider, explanation.signature)


def _warn_of_slow_path(explanation: Explanation) -> None:
    """Once for each accelerator, and not for a user who put `torch` first."""
    device = explanation.signature.device
    kind = device_info(device).kind
    if kind in ("cpu", "amx", "meta") or not explanation.refusals or device in _warned_devices:
        return
    _warned_devices.add(device)
    advice = (
        f"Install {_FASTER[kind]}, and use bf16 or fp16."
        if kind in _FASTER
        else f"Only a plug-in can do better on {kind}."
    )
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    ours = itertools.takewhile(lambda frame: frame.f_globals.get("__name__", "").startswith("attn_hal."), frames)
    warnings.warn(
        f"attn_hal fell back to plain torch, which is slow and can't be captured in a graph: {explanation}\n"
        f"{advice} `attn-hal doctor` shows each provider's state.",
        stacklevel=len(list(ours)) + 1,
    )
