"""Checks the wheel of each SGLang release for every hook, and for every argument that it passes to our aliases.

It reads the wheels' source, and imports none of it.
"""

import argparse
import ast
import inspect
import operator
import re
import subprocess
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path
from pkgutil import resolve_name

from attn_hal.engines.dropin.aliases import ALIASES
from attn_hal.engines.sglang.hooks import HOOKS

ROOT = Path(__file__).resolve().parents[1]
_POSTS = {4: 3, 5: 3, 6: 2, 8: 1, 10: 1, 12: 1, 13: 1, 15: 1}
RELEASES = [f"0.5.{n}" + f".post{post}" * (post > 0) for n in range(4, 24) for post in range(_POSTS.get(n, 0) + 1)]
RELEASES.append("1.0.1")

# What a hook's patch uses beside its name, in the module that defines that.
USES = {
    "AttentionBackendRegistry": ("_handlers", "def register", "AttnForwardMethod", '"fa3"'),
    "DraftBackendFactory": ("def _create_backend", "def _create_fa3_decode_backend", "self.draft_model_runner"),
    "handle_attention_fa3": ("AttnForwardMethod", "AttentionBackendRegistry"),
    "_flashmla": ("FlashMLASchedMeta",),
}
# A hooked name that is defined in a module with this ending needs no hook there.
ELSEWHERE = {
    "AttentionBackendRegistry": "sarvam_moe",  # That model's own.
    "handle_attention_fa3": "attention_backend_handler",  # There it minds deterministic mode itself.
    "merge_state_triton": "merge_state",  # It is replaced where it is used.
    "support_triton": "triton_utils",  # There both know of CPUs.
    "cached_triton_kernel": "triton_utils",
}
# We refuse these, so the real package gets the call. They are for FlashMLA, FA4, and Intel's builds of sgl-kernel.
PASSED_ON = {"heads_per_group", "rel_bias", "rel_bias_prep_cache", "bidirectional_block_ids", "sm_scale"}


def sources_of(release: str, folder: Path) -> dict[str, str]:
    """The text of each module of the serving runtime, by its name below `sglang`."""
    if not any(folder.glob(f"sglang-{release}-*.whl")):
        pip = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--only-binary=:all:"]
        subprocess.run([*pip, "-d", folder, f"sglang=={release}"], check=True)
    with zipfile.ZipFile(next(folder.glob(f"sglang-{release}-*.whl"))) as wheel:
        paths = (re.fullmatch(r"sglang/((?:srt|kernels|jit_kernel)/.*?)(/__init__)?\.py", p) for p in wheel.namelist())
        served = (path for path in paths if path and not re.search(r"/(tests?|benchmarks?|aot)/", path[0]))
        return {path[1].replace("/", "."): wheel.read(path[0]).decode() for path in served}


def hook_faults(sources: dict[str, str]) -> Iterator[str]:
    for hook in HOOKS:
        if hook.is_missing(lambda module: sources.get(module, "")):
            yield f"{hook.name} is in none of {', '.join(hook.modules)}"
        owner, _, name = hook.name.rpartition(".")
        definition = re.compile(rf"^{'    ' * bool(owner)}((def|class) {name}\b|{name}\b[^=\n(]* = )", re.MULTILINE)
        for module, text in sources.items():
            if name not in text or not definition.search(text) or module.endswith(ELSEWHERE.get(name, ())):
                continue
            if module in hook.modules:
                yield from (f"{module} has no {used}" for used in USES.get(name, ()) if used not in text)
            else:
                yield f"{hook.name} is defined in {module}, where no hook looks"


def calls_to_us(tree: ast.Module) -> Iterator[tuple[str, list[ast.expr], set[str]]]:
    """Our function, and the positional arguments and keywords of each call of it."""
    ours = {f"{module}.{name}": home for module, names in ALIASES.items() for name, home in names.items()}
    imported = {}
    for node in ast.walk(tree):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            package = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            found = {each.asname or each.name: package + each.name for each in node.names}
            imported |= {name: path for name, path in found.items() if path in ours or path in ALIASES}
    for function in (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)):
        for call in (node for node in ast.walk(function) if isinstance(node, ast.Call)):
            callee, arguments = ast.unparse(call.func), call.args
            if callee == "_call_fa3_kernel":  # It is given the function, out of a table.
                callee, arguments = ast.unparse(arguments[0]), arguments[1:]
            first, dot, rest = re.sub(r"_load_fa3_kernels\(\)\['(\w+)'\]", r"\1", callee).partition(".")
            if home := ours.get(imported.get(first, "") + dot + rest):
                spread = {ast.unparse(keyword.value) for keyword in call.keywords if not keyword.arg}
                yield home, arguments, {each.arg for each in call.keywords if each.arg} | _keys(function, spread)


def _keys(function: ast.FunctionDef, dictionaries: set[str]) -> set[str]:
    """The keys that a function puts into the dictionaries of these names."""
    keys: list[object] = []
    for node in (node for node in ast.walk(function) if isinstance(node, ast.Assign)):
        target, value = node.targets[0], node.value
        if isinstance(target, ast.Subscript) and ast.unparse(target.value) in dictionaries:
            keys.append(getattr(target.slice, "value", None))
        elif ast.unparse(target) in dictionaries:
            keys += [getattr(key, "value", None) for key in getattr(value, "keys", ())]
            keys += map(operator.attrgetter("arg"), getattr(value, "keywords", ()))
    return {key for key in keys if isinstance(key, str)}


def argument_faults(module: str, home: str, arguments: list[ast.expr], keywords: set[str]) -> Iterator[str]:
    parameters, function = inspect.signature(resolve_name(home)).parameters, home.partition(":")[2]
    if "kwargs" in parameters:  # It only makes metadata, and takes anything.
        return
    for keyword in keywords - parameters.keys() - PASSED_ON:
        if not ("extra" in parameters and keyword.startswith(("extra_", "use_legacy"))):
            yield f"{module} passes {keyword} to {function}"
    for given, name in zip(map(ast.unparse, arguments), parameters, strict=False):
        if given in parameters and given != name:
            yield f"{module} passes {given} where {function} takes {name}"


def check(sources: dict[str, str]) -> tuple[int, list[str]]:
    """How many calls of our functions were read, and the faults."""
    callers = {module: text for module, text in sources.items() if re.search("flash_attn|flash_mla|merge_state", text)}
    calls = [(module, *call) for module, text in callers.items() for call in calls_to_us(ast.parse(text))]
    faults = {*hook_faults(sources), *(fault for call in calls for fault in argument_faults(*call))}
    if not any(home.endswith(":flash_attn_with_kvcache") for _, home, *_ in calls):
        faults.add("no call of flash_attn_with_kvcache was found")
    return len(calls), sorted(faults)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("releases", nargs="*", default=RELEASES, help=f"{RELEASES[0]} to {RELEASES[-1]} by default")
    parser.add_argument("--wheels", type=Path, default=ROOT / ".venv-sglang" / "wheels", help="where they are kept")
    options, failed = parser.parse_args(), False
    for release in options.releases:
        calls, faults = check(sources_of(release, options.wheels))
        print(f"SGLang {release}: {calls} calls, {len(faults)} faults", *faults, sep="\n  ", flush=True)
        failed |= bool(faults)
    return failed


if __name__ == "__main__":
    sys.exit(main())
