"""`attn-hal doctor`."""

import json
import os
import platform
from dataclasses import asdict, replace
from typing import Any

import torch
import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

import attn_hal
from attn_hal.bench.model import model_cases
from attn_hal.cli.options import AsJson, Devices, Model, PageSize, Ranks, pick_devices, require_model, usage_errors
from attn_hal.conformance import Merge, Topk, cases
from attn_hal.detect import visible_devices
from attn_hal.hal import registry
from attn_hal.hal.dispatch import explain
from attn_hal.hal.fastpath.extension import load as load_fastpath
from attn_hal.hal.resolver import DISABLED, obstacle_of
from attn_hal.hal.settings import VARIABLES, device_info, settings

# As SGLang calls them for a Llama-shaped or a DeepSeek-shaped model.
_DECODE = replace(cases.DECODE, heads=32, kv_heads=8, dim=128, k_lens=(9, 1, 20), page_size=1, lse=False)
_EXTEND = replace(_DECODE, q_lens=(5, 1, 9))
_TYPICAL_CALLS: dict[str, cases.Spec] = {
    "decode, page 1": _DECODE,
    "decode, page 64": replace(_DECODE, page_size=64, packed_q=False),
    "decode, window and sinks": replace(_DECODE, dim=64, window=(127, 0), sinks=torch.bfloat16),
    "decode, FP8 cache": replace(_DECODE, cache_dtype=torch.float8_e4m3fn, descales="kv"),
    "extend": _EXTEND,
    "varlen prefill": replace(cases.PREFILL, heads=32, kv_heads=8, dim=128, lse=False),
    "MLA through qv": replace(cases.ABSORBED, lse=False),
    "MLA decode": cases.LATENT,
    "MLA decode, FP8 cache": replace(cases.LATENT, cache_dtype=torch.float8_e4m3fn, descales="k"),
    "sparse decode": cases.SPARSE_DECODE,
    "sparse prefill": cases.SPARSE_PREFILL,
    "sparse decode, V4": cases.V4_DECODE,
    "indexer logits": cases.PAGED_LOGITS,
    "top-k": Topk(),
    "merge": Merge(),
}
_READY = "ready"


def doctor(
    devices: Devices = None,
    as_json: AsJson = False,
    model: Model = None,
    ranks: Ranks = None,
    page_size: PageSize = None,
) -> None:
    """Show the devices, each provider's version and state, who serves each typical call, and why the others don't."""
    with usage_errors():
        examined, specs = pick_devices(devices), _TYPICAL_CALLS
        require_model(model, ranks, page_size)
        if model:
            specs = {case.name: case.spec for case in model_cases(model, ranks or 1, page_size or 1)}
    report = {
        "versions": {
            "attn_hal": attn_hal.__version__,
            "torch": str(torch.__version__),
            "python": platform.python_version(),
        },
        "settings": {name: value for name, value in sorted(os.environ.items()) if name.startswith("ATTN_HAL_")},
        "notes": _notes(),
        "shortcut": reason if isinstance(reason := load_fastpath(), str) else _READY,
        "devices": [_describe(device) | _examine(device, specs) if device in examined else _describe(device)
                    for device in (examined if devices else visible_devices())],
    }  # fmt: skip
    if as_json:
        typer.echo(json.dumps(report, indent=2))
    else:
        _print(report)


def _notes() -> list[str]:
    strangers = sorted(name for name in os.environ if name.startswith("ATTN_HAL_") and name not in VARIABLES)
    notes = [f"{name} is not one of the library's settings" for name in strangers]
    kind = settings().device
    if kind and all(device_info(device).kind != kind for device in visible_devices()):
        notes.append(f"ATTN_HAL_DEVICE={kind} fits no device that torch sees")
    return notes


def _describe(device: torch.device) -> dict[str, Any]:
    info = device_info(device)
    fp8 = [str(dtype).removeprefix("torch.") for dtype in info.fp8_dtypes]
    return {"device": str(device), **asdict(replace(info, fp8_dtypes=())), "fp8_dtypes": fp8, "family": info.family}


def _examine(device: torch.device, specs: dict[str, cases.Spec]) -> dict[str, Any]:
    calls = {}
    for label, spec in specs.items():
        call = spec.build(device)
        explanation = explain(call.callable, **call.arguments)
        calls[label] = {"provider": explanation.provider, "refusals": explanation.refusals}
    providers = {name: _state(name, device) for name in registry.default_order()}
    kernels = _triton_kernels(device) if providers["triton"]["state"] == _READY else None
    return {"providers": providers, "triton_kernels": kernels, "calls": calls}


def _triton_kernels(device: torch.device) -> str:
    from attn_hal.fallbacks.triton.target import kernels_in_use  # It imports Triton.

    return kernels_in_use(device)


def _state(name: str, device: torch.device) -> dict[str, str | None]:
    if name in settings().disable:
        return {"version": None, "state": DISABLED}
    named, provider = name in (*settings().providers, *settings().mla_providers), registry.load(name)
    try:
        version = None if isinstance(provider, str) else provider.version()
    except Exception as error:
        version = f"unknown ({type(error).__name__})"
    return {"version": version and str(version), "state": obstacle_of(name, device, named) or _READY}


def _print(report: dict[str, Any]) -> None:
    console = Console(highlight=False, markup=False)
    console.print(", ".join(f"{name} {version}" for name, version in report["versions"].items()))
    for line in [*(f"{name}={value}" for name, value in report["settings"].items()), *report["notes"]]:
        console.print(line, soft_wrap=True)
    console.print(f"C++ fast path for repeated calls: {report['shortcut']}", soft_wrap=True)
    for device in report["devices"]:
        facts = [device["kind"], device["arch"], f"{device['cores']} cores"]
        facts += [f"{device['shared_memory'] // 1024} KiB shared memory"] * bool(device["shared_memory"])
        console.print(f"\n{device['device']}: {device['name']}", style="bold")
        console.print("\n".join([", ".join(facts + device["fp8_dtypes"]), *device["notes"]]), soft_wrap=True)
        if device.get("triton_kernels"):
            console.print(f"triton uses {device['triton_kernels']}", soft_wrap=True)
        if "providers" in device:
            console.print(_providers_table(device["providers"]), _calls_table(device["calls"], device["providers"]))


def _providers_table(providers: dict[str, Any]) -> Table:
    table = Table("provider", "version")
    table.add_column("state", overflow="fold")
    for name, each in providers.items():
        table.add_row(name, Text(each["version"] or ""), Text(each["state"], "green" * (each["state"] == _READY)))
    return table


def _calls_table(calls: dict[str, Any], providers: dict[str, Any]) -> Table:
    table = Table("call", "served by")
    table.add_column("why not the ready providers before it", overflow="fold")
    for label, call in calls.items():
        refusals = {name: why for name, why in call["refusals"].items() if providers[name]["state"] == _READY}
        reasons = "\n".join(f"{name}: {'; '.join(why)}" for name, why in refusals.items())
        table.add_row(label, call["provider"] or Text("nobody", "bold red"), Text(reasons))
    return table
