"""Describes all that a program can rely on. Run it in a release's checkout to write that release's JSON file."""

import dataclasses
import enum
import importlib
import inspect
import json

import typer

MODULES = {
    "attn_hal": None,
    "attn_hal.bench": None,
    "attn_hal.cli": ["main"],
    "attn_hal.conformance": None,
    "attn_hal.distributed": ["merge_across_ranks"],
    "attn_hal.dropin": ["install", "sglang_plugin"],
    "attn_hal.flash_attn": None,
    "attn_hal.flash_mla": None,
    "attn_hal.merge": ["merge_state", "merge_state_v2"],
    "attn_hal.plugin": None,
    "attn_hal.sglang": [],
    "attn_hal.transformers": None,
    "attn_hal.warming": ["warmup"],
}


def _parameters(prefix, function):
    """One fact for each parameter, and one that lists those without a default."""
    parameters = inspect.signature(function).parameters.values()
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    yield f"{prefix} requires {[each.name for each in named if each.default is each.empty]}"
    for position, each in enumerate(parameters):
        if each not in named:
            yield f"{prefix} takes {'*' if each.kind is each.VAR_POSITIONAL else '**'}"
            continue
        default = "" if each.default is each.empty or callable(each.default) else f"={each.default!r}"
        yield f"{prefix} {'' if each.kind is each.KEYWORD_ONLY else f'[{position}] '}{each.name}{default}"


def _members(prefix, kind):
    if issubclass(kind, enum.Enum):
        yield from (f"{prefix}.{member.name} = {member.value!r}" for member in kind)
        return
    yield f"{prefix} leaves abstract {sorted(getattr(kind, '__abstractmethods__', ()))}"
    if dataclasses.is_dataclass(kind) or issubclass(kind, tuple) or "__init__" in vars(kind):
        yield from _parameters(prefix, kind)
    for name, member in vars(kind).items():
        if not name.startswith("_"):
            yield f"{prefix}.{name}"
            if inspect.isfunction(member):
                yield from _parameters(f"{prefix}.{name}", member)


def _commands():
    for name in ("doctor", "check", "bench", "run"):
        app = typer.Typer(add_completion=False)
        app.command()(getattr(importlib.import_module(f"attn_hal.cli.{name}"), name))
        for parameter in typer.main.get_command(app).params:
            yield from (f"attn-hal {name} {flag}" for flag in parameter.opts)


def surface():
    from attn_hal.hal import registry
    from attn_hal.hal.settings import CPU_ISAS, KINDS, VARIABLES

    facts = [*VARIABLES, *_commands(), f"entry points in {registry.ENTRY_POINT_GROUP}"]
    facts += [f"ATTN_HAL_CPU_ISA={isa}" for isa in CPU_ISAS] + [f"ATTN_HAL_DEVICE={kind}" for kind in KINDS]
    facts += [f"provider {name}" for name in registry.names()]
    for path, names in MODULES.items():
        module = importlib.import_module(path)
        facts.append(path)
        for name in module.__all__ if names is None else names:
            value, prefix = getattr(module, name), f"{path.removeprefix('attn_hal.')}.{name}"
            facts.append(prefix)
            if inspect.isfunction(value):
                facts += _parameters(prefix, value)
            elif type(value) is not type(list[int]) and inspect.isclass(value) and value.__module__.startswith("attn_"):
                facts += _members(prefix, value)
    return list(dict.fromkeys(facts))


if __name__ == "__main__":
    print(json.dumps(surface(), indent=0))
