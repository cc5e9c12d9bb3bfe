"""Chooses the first provider with nothing against a signature."""

import logging
import warnings
from dataclasses import dataclass

import torch

from attn_hal.hal import registry
from attn_hal.hal.errors import UnsupportedError, format_refusals
from attn_hal.hal.policy import Policy
from attn_hal.hal.provider import Kernel, Planner, Provider
from attn_hal.hal.settings import settings
from attn_hal.hal.signature import Signature

_logger = logging.getLogger("attn_hal")
_warned_devices: set[torch.device] = set()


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


def refusals_of(name: str, signature: Signature, named: bool = True) -> list[str]:
    """Every reason why one provider won't serve a signature."""
    provider = registry.load(name)
    if isinstance(provider, str):
        return [provider]
    try:
        if signature.op not in provider.ops:
            return [f"has no {signature.op.value}"]
        device = signature.device
        obstacle = (None if named else provider.only_when_named(device)) or provider.unavailable(device)
        if obstacle:
            return [obstacle]
        undeclared = sorted(f"does not support {feature.value}" for feature in signature.features - provider.features)
        return undeclared + list(provider.refusals(signature))
    except (Exception, SystemExit) as error:
        return [f"failed when asked: {type(error).__name__}: {error}"]


def resolve(signature: Signature, policy: Policy) -> Explanation:
    named = policy.named(signature.op)
    refusals = {}
    for name in named or registry.default_order():
        disabled = name in policy.disabled
        reasons = ["disabled by ATTN_HAL_DISABLE"] if disabled else refusals_of(name, signature, bool(named))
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
        _announce(explanation)
        policy.choices[signature] = provider, provider.bind(signature)
    return policy.choices[signature]


def _announce(explanation: Explanation) -> None:
    device = explanation.signature.device
    if settings().log:
        _logger.setLevel(logging.INFO)
        if not _logger.hasHandlers():
            _logger.addHandler(logging.StreamHandler())
        _logger.info("attn_hal: %s serves %s", explanation.provider, explanation.signature)
    fell_to_torch = explanation.provider == "torch" and explanation.refusals and device.type not in ("cpu", "meta")
    if fell_to_torch and device not in _warned_devices:
        _warned_devices.add(device)
        advice = "Install the Triton that matches your torch, or a vendor kernel package; `attn-hal doctor` lists them."
        warnings.warn(f"attn_hal fell back to plain torch, which is slow: {explanation}\n{advice}", stacklevel=2)
