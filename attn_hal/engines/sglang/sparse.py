"""Gives SGLang's indexer our logits and top-k where it would have none. A real kernel keeps all of its calls."""

import functools
import importlib
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

from attn_hal.adapters.packages import is_installed
from attn_hal.engines.dropin.rebind import rebind_in_sglang

# What each of SGLang's functions would fetch from DeepGEMM.
_RESOLVED: dict[str, Callable[[Any], Any]] = {
    "resolve_fp8_mqa_logits_fn": lambda indexer: indexer.fp8_mqa_logits,
    "resolve_fp8_paged_mqa_logits_fn": lambda indexer: indexer.fp8_paged_mqa_logits,
    "resolve_paged_mqa_logits_metadata_fn": lambda indexer: indexer.get_paged_mqa_logits_metadata,
    "resolve_num_sms": lambda indexer: indexer.get_num_sms(),
}
_JIT_TOPK = "plan_topk_v2", "topk_transform_paged_v2", "topk_transform_packed_v2", "topk_transform_ragged_v2"


def supply_logits(module: ModuleType, _: object) -> None:
    """No module can stand in for `deep_gemm`: SGLang would take its import to mean that DeepGEMM's products exist."""
    if is_installed("deep_gemm") or module._use_torch_mqa_logits():
        return
    indexer = importlib.import_module("attn_hal.indexer")
    for name, fetch in _RESOLVED.items():
        rebind_in_sglang(getattr(module, name), functools.partial(fetch, indexer))


def supply_topk_on_cpu(module: ModuleType, _: object) -> None:
    """A function whose parameters are not those that we know is left alone."""
    spellings = importlib.import_module("attn_hal.engines.dropin.topk")
    for name in _JIT_TOPK:
        if (theirs := getattr(module, name, None)) is not None:
            known, given = (list(inspect.signature(each).parameters) for each in (getattr(spellings, name), theirs))
            if given == known[: len(given)]:
                rebind_in_sglang(theirs, _by_device(getattr(spellings, name), theirs, given[0]))


def _by_device(ours: Callable[..., Any], theirs: Callable[..., Any], first: str) -> Callable[..., Any]:
    @functools.wraps(theirs)
    def call(*args: Any, **kwargs: Any) -> Any:
        on_cpu = getattr(args[0] if args else kwargs.get(first), "is_cpu", False)
        return (ours if on_cpu else theirs)(*args, **kwargs)

    return call
