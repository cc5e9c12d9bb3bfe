"""Gives SGLang's indexer our logits and top-k. Real kernels keep their plans, which SGLang's other kernels read too."""

import functools
import importlib
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

from attn_hal.adapters.packages import is_installed
from attn_hal.engines.dropin.rebind import rebind_in_sglang

_LOGITS = "fp8_mqa_logits", "fp8_paged_mqa_logits"
_JIT_TOPK = "topk_transform_paged_v2", "topk_transform_packed_v2", "topk_transform_ragged_v2", "plan_topk_v2"


def supply_logits(module: ModuleType, _: object) -> None:
    """No module can stand in for `deep_gemm`: SGLang would take its import to mean that DeepGEMM's products exist."""
    from attn_hal import indexer
    from attn_hal.engines.dropin.standby import in_place_of

    if module._use_torch_mqa_logits():
        return
    resolved = {f"resolve_{name}_fn": in_place_of("deep_gemm", name, getattr(indexer, name)) for name in _LOGITS}
    if not is_installed("deep_gemm"):
        resolved["resolve_paged_mqa_logits_metadata_fn"] = indexer.get_paged_mqa_logits_metadata
        rebind_in_sglang(module.resolve_num_sms, indexer.get_num_sms)
    for resolver, function in resolved.items():
        rebind_in_sglang(getattr(module, resolver), lambda function=function: function)


def supply_topk(module: ModuleType, _: object) -> None:
    """A function whose parameters are not those that we know is left alone."""
    from attn_hal.engines.dropin.standby import in_place_of

    spellings = importlib.import_module("attn_hal.engines.dropin.topk")
    for name in filter(vars(module).__contains__, _JIT_TOPK):
        ours, theirs = getattr(spellings, name), getattr(module, name)
        known, given = (list(inspect.signature(each).parameters) for each in (ours, theirs))
        if given == known[: len(given)]:
            is_plan = name == "plan_topk_v2"
            rebind_in_sglang(
                theirs, _on_cpu(ours, theirs) if is_plan else in_place_of(module.__name__, name, ours, theirs)
            )


def _on_cpu(ours: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(theirs)
    def plan(seq_lens: Any, *args: Any, **kwargs: Any) -> Any:
        return (ours if seq_lens.is_cpu else theirs)(seq_lens, *args, **kwargs)

    return plan
