"""Finds and imports vendor packages, which may be broken, or hidden behind our own aliases."""

import functools
import importlib
import importlib.metadata
import importlib.util
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.version import Version

_TRIAL_SECONDS = 180
# Prints the mark unless the import ends the process: what it merely raises, it can raise here too.
_TRIAL = """
import importlib, os, sys
sys.path[:] = sys.argv[2:]
try:
    importlib.import_module(sys.argv[1])
except BaseException:
    pass
os.write(1, b"\\nsurvived")
os._exit(0)
"""
# These ask for a recent torch, but their binaries use only its stable ABI.
_STABLE_ABI = frozenset({"sgl-flash-mla"})
_FA3_ROOTS = "flash_attn_3", "flash_attn_interface"  # One package, of which each name imports the other.

_lock = threading.RLock()
_behind_aliases: dict[str, ModuleType] = {}


class Unusable(Exception):
    """A package, or one of its kernels, can't be used here. The message is a refusal."""


def is_alias(thing: object) -> bool:
    """Whether a module or finder is one that `attn_hal.install()` put in a vendor's place."""
    marked = (getattr(owner, "__dict__", {}).get("__attn_hal_alias__") for owner in (thing, type(thing)))
    return any(mark is True for mark in marked)


def _place(name: str, module: ModuleType | None) -> None:
    """Put a module where imports look for it, or with None take it out."""
    parent, _, child = name.rpartition(".")
    namespace = getattr(sys.modules.get(parent), "__dict__", {})
    if module is None:
        if namespace.get(child) is sys.modules.pop(name):
            del namespace[child]
    else:
        sys.modules[name] = namespace[child] = module


def _family(modules: Mapping[str, ModuleType], root: str) -> dict[str, ModuleType]:
    """A top-level package and its modules, parents first."""
    roots = _FA3_ROOTS if root in _FA3_ROOTS else (root,)
    return {name: modules[name] for name in sorted(modules) if name.partition(".")[0] in roots}


@contextmanager
def _aliases_lifted(name: str) -> Iterator[None]:
    """Vendor packages import themselves by absolute names, so the real ones must be in place while they load."""
    root = name.partition(".")[0]
    with _lock:
        aliases = {key: module for key, module in _family(sys.modules, root).items() if is_alias(module)}
        finders: list[tuple[int, Any]] = [(i, finder) for i, finder in enumerate(sys.meta_path) if is_alias(finder)]
        if not aliases and not finders:
            yield
            return
        for key, alias in aliases.items():
            _place(key, None)
            if displaced := vars(alias).get("__attn_hal_real__"):
                _behind_aliases[key] = displaced
        for _, finder in finders:
            sys.meta_path.remove(finder)
        for key, real in _family(_behind_aliases, root).items():
            _place(key, real)
        try:
            yield
        finally:
            # Left in place, a real module would also be found ahead of an alias that has yet to be imported.
            hidden = {
                key: module
                for key, module in _family(sys.modules, root).items()
                if key in aliases or any(each.claims(key) for _, each in finders)
            }
            _behind_aliases.update(hidden)
            for key in hidden:
                _place(key, None)
            for index, finder in finders:
                sys.meta_path.insert(index, finder)
            for key, alias in aliases.items():
                _place(key, alias)


def import_real(name: str) -> ModuleType:
    """`importlib.import_module`, past our aliases."""
    with _aliases_lifted(name):
        return importlib.import_module(name)


def _locate(package: str) -> tuple[bool, bool, Path | None]:
    """Whether the real package is there, whether it is imported, and the folder on the path that holds it."""
    with _aliases_lifted(package):
        module = sys.modules.get(package)
        spec = vars(module).get("__spec__") if module else importlib.util.find_spec(package)
    places = [*(spec.submodule_search_locations or ()), spec.origin] if spec else []
    return bool(module or spec), bool(module), Path(places[0]).parent if places and places[0] else None


def is_installed(package: str) -> bool:
    """Whether a real top-level package is there. Imports nothing."""
    return _locate(package)[0]


def files(package: str, pattern: str) -> list[Path]:
    """Files installed with a top-level package. The pattern starts beside it."""
    folder = _locate(package)[2]
    return sorted(folder.glob(pattern)) if folder else []


def distribution(*names: str) -> importlib.metadata.Distribution | None:
    """The first of these distributions that is really installed."""
    found = (each for name in names for each in importlib.metadata.distributions(name=name))
    return next((each for each in found if not is_alias(each)), None)


def torch_mismatch(installed: importlib.metadata.Distribution, torch_version: str) -> str | None:
    """What a distribution's metadata has against this torch. Patch releases share an ABI."""
    name = installed.metadata["Name"].lower().replace("_", "-")
    series = ".".join(torch_version.split(".")[:2])
    needs = [] if name in _STABLE_ABI else list(installed.requires or ())
    if name == "intel-extension-for-pytorch":  # It declares nothing, and enforces its own series at import.
        needs.append("torch=={}.{}.*".format(*Version(installed.version).release))
    for text in needs:
        try:
            need = Requirement(text)
        except InvalidRequirement:
            continue
        if need.name.lower() != "torch" or (need.marker and not need.marker.evaluate({"extra": ""})):
            continue
        candidates = [f"{series}.{patch}" for patch in range(10)]
        candidates += [each.version for each in need.specifier if each.version.startswith(f"{series}.")]
        if not any(need.specifier.contains(each, prereleases=True) for each in candidates if "*" not in each):
            return f"{name} {installed.version} is built for torch{need.specifier}, and this is {torch_version}"
    return None


def _trial_import(name: str) -> None:
    """Import in a process of its own first: nothing can catch an abort, a bad instruction or `os._exit`."""
    if not sys.executable or getattr(sys, "frozen", False):
        return
    command = [sys.executable, "-S", "-c", _TRIAL, name, *map(str, sys.path)]
    try:
        trial = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TRIAL_SECONDS)
    except subprocess.TimeoutExpired:
        raise Unusable(f"import {name} did not finish in {_TRIAL_SECONDS} s") from None
    except OSError:
        return  # No process can be started here, which is no evidence against the package.
    if not trial.stdout.endswith(b"survived"):
        last_words = (trial.stderr or trial.stdout).decode(errors="replace").strip().splitlines()[-1:]
        raise Unusable(": ".join([f"import {name} ends the process (status {trial.returncode})", *last_words]))


@functools.cache
def _load(name: str, distributions: tuple[str, ...]) -> ModuleType | str:
    import torch  # Not at the top: the aliases use this module before anything needs torch.

    installed, imported, _ = _locate(name.partition(".")[0])
    if not installed:
        return "not installed"
    try:
        if not imported:
            metadata = distribution(*distributions)
            if metadata and (mismatch := torch_mismatch(metadata, str(torch.__version__))):
                return mismatch
            _trial_import(name)
        return import_real(name)
    except Unusable as error:
        return str(error)
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            return "not installed"
        return f"import {name} raised {type(error).__name__}: {error}"


def load(*names: str, distributions: tuple[str, ...] = ()) -> ModuleType:
    """The first of these modules that exists. Raises Unusable, with the reason, if that fails to import."""
    for name in names:
        module = _load(name, distributions)
        if not isinstance(module, str):
            return module
        if module != "not installed":
            raise Unusable(module)
    raise Unusable(f"{names[0]} is not installed")
