"""Every environment variable that the library reads, parsed in one place."""

import functools
import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path

import torch

from attn_hal.detect import KINDS, DeviceInfo, probe

CPU_ISAS = ("amx", "avx512", "avx2", "neon", "generic")
_SWITCHES = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)


@dataclass(frozen=True)
class Settings:
    """Provider names are only spelled here. The resolver, which knows the plug-ins, checks them."""

    providers: tuple[str, ...] = ()
    mla_providers: tuple[str, ...] = ()
    disable: tuple[str, ...] = ()
    device: str | None = None
    cpu_isa: str | None = None
    log: bool = False
    check: bool = False
    batch_invariant: bool = False
    no_shortcut: bool = False
    profile: Path | None = None
    ordinary_inputs: bool | None = None  # None leaves it to the engine.
    shared_prefix: bool | None = None  # None leaves it to the provider.


VARIABLES = tuple(f"ATTN_HAL_{field.name.upper()}" for field in fields(Settings))


def split_names(texts: Iterable[str]) -> tuple[str, ...]:
    """Names in their one spelling, in order, without repeats. Commas or spaces separate them."""
    words = (word for text in texts for word in text.lower().replace("-", "_").replace(",", " ").split())
    return tuple(dict.fromkeys(words))


def require_known(source: str, names: Iterable[str], valid: Collection[str]) -> None:
    for name in names:
        if name not in valid:
            raise ValueError(f"{source} has {name!r}, expected one of: {', '.join(valid)}")


def parse(environment: Mapping[str, str]) -> Settings:
    def names(variable: str) -> tuple[str, ...]:
        return split_names([environment.get(variable, "")])

    def choice(variable: str, valid: Collection[str]) -> str | None:
        given = names(variable)
        if not given:
            return None
        require_known(variable, [",".join(given)], valid)
        return given[0]

    def switch(variable: str) -> bool:
        return _SWITCHES[choice(variable, _SWITCHES) or "0"]

    def switch_if_set(variable: str) -> bool | None:
        return switch(variable) if names(variable) else None

    profile = environment.get("ATTN_HAL_PROFILE", "").strip(", ")
    return Settings(
        providers=names("ATTN_HAL_PROVIDERS"),
        mla_providers=names("ATTN_HAL_MLA_PROVIDERS"),
        disable=names("ATTN_HAL_DISABLE"),
        device=choice("ATTN_HAL_DEVICE", KINDS),
        cpu_isa=choice("ATTN_HAL_CPU_ISA", CPU_ISAS),
        log=switch("ATTN_HAL_LOG"),
        check=switch("ATTN_HAL_CHECK"),
        batch_invariant=switch("ATTN_HAL_BATCH_INVARIANT"),
        no_shortcut=switch("ATTN_HAL_NO_SHORTCUT"),
        profile=Path(profile).expanduser().absolute() if profile else None,
        ordinary_inputs=switch_if_set("ATTN_HAL_ORDINARY_INPUTS"),
        shared_prefix=switch_if_set("ATTN_HAL_SHARED_PREFIX"),
    )


@functools.cache
def settings() -> Settings:
    """The process's settings, read at the first call."""
    return parse(os.environ)


def device_info(device: torch.device) -> DeviceInfo:
    """What the probe says of a device, corrected by ATTN_HAL_DEVICE."""
    return probe(device, settings().device)
