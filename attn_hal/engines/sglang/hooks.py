"""Where SGLang is patched. A hook runs when a module that has its name is imported, whatever the release."""

import functools
import importlib
import operator
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from attn_hal.engines.sglang import patches, sparse

_CHECKED_RELEASES = "0.5.4 to 1.0.1"


@dataclass(frozen=True)
class Hook:
    """`patch` takes one of `modules` and what `name` is in it.

    A release that has the name nowhere is reported, unless the hook is optional: then only some releases need it.
    `unless` is a module and a name in it, by which a release that needs no such hook is known.
    """

    name: str
    modules: tuple[str, ...]
    patch: Callable[[Any, Any], None]
    purpose: str
    optional: bool = False
    unless: tuple[str, str] | None = None

    def is_missing(self, source_of: Callable[[str], str]) -> bool:
        """`source_of` gives the text of one of SGLang's modules, or "". Nothing is imported."""

        def has(module: str, name: str) -> bool:
            return re.search(rf"\b{re.escape(name)}\b", source_of(module)) is not None

        if self.optional or (self.unless and has(*self.unless)):
            return False
        return not any(has(module, self.name.rpartition(".")[2]) for module in self.modules)


_ATTENTION, _RUNNER, _ARGUMENTS = "srt.layers.attention", "srt.model_executor.model_runner", "srt.server_args"
_LISTS = "srt.arg_groups.choices", _ARGUMENTS, _RUNNER
_DEEPSEEK, _DEEPSEEK_PARTS = "srt.models.deepseek_v2", "srt.models.deepseek_common"
_FA3_WRAPPERS = "kernels.ops.attention.flash_attention_v3", "jit_kernel.flash_attention_v3"
_FA3, _MLA, _CPU, _MERGE = "fa3 on every device", "attn_hal_mla", "running on a CPU", "long MLA prefixes off CUDA"
_DRAFTS, _DETERMINISM = f"speculation on {_MLA}", "deterministic inference with MLA"
_INDEXER, _JIT_TOPK = "the indexer of sparse models", "kernels.ops.attention.dsv4.topk"
_listed = functools.partial(Hook, modules=_LISTS, patch=patches.list_mla_backends)
# fmt: off
HOOKS = (
    Hook("ATTENTION_BACKENDS", (f"{_ATTENTION}.attention_registry",), patches.register_backends, f"{_FA3}, {_MLA}"),
    Hook("_is_fa3_supported", _FA3_WRAPPERS, patches.support_fa3_everywhere, _FA3,
         unless=(f"{_ATTENTION}.flashattention_backend", "from sgl_kernel.flash_attn import")),
    Hook("_flashmla", ("srt.hardware_backend.sail.attention.flash_mla",), patches.return_flash_mla,
         "SAIL's own backend", optional=True),
    Hook("is_hcu", ("srt.utils.common",), patches.keep_hygons_cache_token_major, "fa3 in Hygon's port", optional=True),

    _listed("ATTENTION_BACKEND_CHOICES", purpose=_MLA),
    _listed("MLA_ATTENTION_BACKENDS", purpose=_MLA, optional=True),
    _listed("CHUNKED_PREFIX_CACHE_SUPPORTED_ATTENTION_BACKENDS", purpose=f"long prefixes on {_MLA}"),
    Hook("AttentionBackendRegistry", (f"{_DEEPSEEK_PARTS}.attention_backend_handler", _DEEPSEEK),
         patches.route_deepseek, _MLA),

    Hook("DraftBackendFactory", ("srt.speculative.draft_utils",), patches.offer_draft_backends, _DRAFTS),
    _listed("DRAFT_ATTENTION_BACKEND_CHOICES", purpose=_DRAFTS, optional=True),

    _listed("DETERMINISTIC_ATTENTION_BACKEND_CHOICES", purpose=_DETERMINISM),
    _listed("RADIX_SUPPORTED_DETERMINISTIC_ATTENTION_BACKEND", purpose=_DETERMINISM, optional=True),
    Hook("ServerArgs._handle_deterministic_inference", (_ARGUMENTS,), patches.allow_deterministic_mla, _DETERMINISM,
         optional=True),
    Hook("handle_attention_fa3", (_DEEPSEEK,), patches.absorb_when_deterministic, _DETERMINISM,
         unless=(f"{_DEEPSEEK_PARTS}.attention_backend_handler", "enable_deterministic_inference")),

    Hook("merge_state_triton", (f"{_ATTENTION}.merge_state",), patches.replace_merge, _MERGE),
    Hook("DeepseekV2AttentionMLA", (_DEEPSEEK,), patches.supply_merge, _MERGE, optional=True),
    Hook("DeepseekMHAForwardMixin", (f"{_DEEPSEEK_PARTS}.attention_forward_methods.forward_mha",),
         patches.supply_merge, _MERGE, optional=True),

    Hook("resolve_fp8_mqa_logits_fn", (f"{_ATTENTION}.dsa.utils",), sparse.supply_logits, _INDEXER, optional=True),
    Hook("topk_transform_paged_v2", (_JIT_TOPK,), sparse.supply_topk, _INDEXER, optional=True),

    Hook("ModelRunner.model_specific_adjustment", (_RUNNER,), patches.allow_mla_on_cpu, _CPU, optional=True),
    Hook("support_triton", ("srt.utils.common",), patches.avoid_triton_on_cpu, _CPU, optional=True),
    Hook("cached_triton_kernel", ("srt.utils.common",), patches.skip_kernel_cache_on_cpu, _CPU, optional=True),
)
# fmt: on


def callbacks() -> Iterator[tuple[str, Callable[[ModuleType], None]]]:
    """Each module to watch, with what to do once it is imported."""
    yield "sglang", _report_missing
    for hook in HOOKS:
        for module in hook.modules:
            yield f"sglang.{module}", functools.partial(_apply, hook)


def _apply(hook: Hook, module: ModuleType) -> None:
    try:
        target = operator.attrgetter(hook.name)(module)
    except AttributeError:
        return  # It is in another module in this release, or `_report_missing` has said so.
    try:
        hook.patch(module, target)
    except (AttributeError, KeyError, TypeError) as error:
        _report(hook, f"{module.__name__}.{hook.name} has changed ({type(error).__name__}: {error})")


def _report_missing(package: ModuleType) -> None:
    """A hook on a module that is gone would never run, so look for each in the source."""

    def source_of(module: str) -> str:
        stems = [Path(folder, *module.split(".")) for folder in package.__path__]
        files = [file for stem in stems for file in (stem.with_suffix(".py"), stem / "__init__.py")]
        return "".join(file.read_text(encoding="utf-8") for file in files if file.exists())

    for hook in HOOKS:
        if hook.is_missing(source_of):
            _report(hook, f"{hook.name} is not in {' or '.join(f'sglang.{module}' for module in hook.modules)}")


def _report(hook: Hook, problem: str) -> None:
    version = getattr(importlib.import_module("sglang"), "__version__", "of unknown version")
    message = (
        f"attn_hal cannot hook SGLang {version}: {problem}. "
        f"It is needed for: {hook.purpose}. The checked releases are {_CHECKED_RELEASES}."
    )
    if hook.purpose == _MLA:
        patches.mla_obstacles.append(message)
    warnings.warn(message, RuntimeWarning, stacklevel=2)
