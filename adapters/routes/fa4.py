"""FlashAttention 4, the CuTe kernels for SM100 and SM110, which also run on SM90 and SM120."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from torch import Tensor

from attn_hal.adapters import operands
from attn_hal.adapters.base import dtype_refusals, unless_ordinary
from attn_hal.adapters.functions import entry_point, parameters
from attn_hal.adapters.routes.flash_attention import (
    COMMON_FEATURES,
    FlashAttention,
    half_varlen_refusals,
    score_options,
    varlen_keys,
    window_refusals,
)
from attn_hal.detect import DeviceInfo
from attn_hal.hal.ops import Feature, Request, Signature
from attn_hal.hal.provider import Kernel

_CALLBACKS = frozenset({Feature.SCORE_MOD, Feature.MASK_MOD, Feature.AUX_TENSORS})
# Larger pages may hold a whole tile of keys, which is then loaded past the length.
_LARGEST_PAGE = {"sm90": 32, "sm100": 64, "sm110": 64, "sm120": 0}
BLACKWELL = ("sm100", "sm110")
_LATENT_SIZES = (64, 512)


def fa4_refusals(signature: Signature, family: str) -> Iterator[str]:
    yield from dtype_refusals(signature)
    yield from half_varlen_refusals(signature)
    yield from window_refusals(signature)
    features, dim, sizes = signature.features, signature.dim, (signature.dim, signature.dim_v)
    largest = 256 if family == "sm90" else 128
    if Feature.QV in features:
        yield from unless_ordinary(signature)
        if family not in BLACKWELL or sizes != _LATENT_SIZES or signature.kv_heads > 1 or signature.heads > 128:
            yield "takes qv only on SM100 and SM110, with head sizes 64/512 and up to 128 heads on one KV head"
        if features & {Feature.WINDOW, Feature.SOFTCAP, Feature.SINKS, Feature.LSE, *_CALLBACKS}:
            yield f"takes qv with no other option, such as {Feature.LSE.value}"
    elif sizes != (192, 128) and (dim != signature.dim_v or dim > largest or dim % 16):
        yield f"head sizes {dim}/{signature.dim_v} are neither 192/128 nor one multiple of 16 up to {largest}"
    if family == "sm90" and Feature.WINDOW in features:
        yield f"takes no {Feature.WINDOW.value} on SM90"
    if (signature.page_size or 0) > _LARGEST_PAGE[family]:
        habit = f"would read past a length in pages of {signature.page_size}"
        yield from [habit] if family == "sm90" else unless_ordinary(signature, habit)
    if signature.page_size is None and not varlen_keys(signature) and Feature.SEQUSED_K in features:
        yield "would read past a length in a dense cache"


def fa4_splits(request: Request, family: str) -> int:
    """Only Blackwell's kernel splits, and only it may be left to choose."""
    plain = request.page_table is not None and request.dim <= 128 and request.qv is None
    return 0 if plain and family in BLACKWELL and not request.single_split else 1


class Fa4(FlashAttention):
    label = "FA4"
    features = COMMON_FEATURES | _CALLBACKS | {Feature.WINDOW, Feature.QV}
    takes_num_splits = True
    lse_keyword: ClassVar[str]
    fixed_options: ClassVar[dict[str, Any]] = {}

    def __init__(self, device: DeviceInfo) -> None:
        super().__init__(device)
        self._varlen: Callable[..., Any] = entry_point(
            self.module, "flash_attn_varlen_func", "q", "k", "v", "cu_seqlens_q", "cu_seqlens_k", "seqused_k",
            "page_table", "softmax_scale", "causal", "softcap", "num_splits", self.lse_keyword, *self.fixed_options,
        )  # fmt: skip
        if device.family in BLACKWELL and "learnable_sink" in parameters(self._varlen):
            self.sinks_keyword = "learnable_sink"

    def kernel_refusals(self, signature: Signature) -> Iterator[str]:
        yield from fa4_refusals(signature, self.device.family)
        features = signature.features
        # These two arguments tell the releases that have such kernels.
        if self.device.family == "sm120" and "config" not in parameters(self._varlen):
            yield "this release is not known to run on SM120"
        if Feature.QV in features and "gather_kv_indices" not in parameters(self._varlen):
            yield "this release has no kernel for qv"
        for feature in sorted(features & {*_CALLBACKS, Feature.WINDOW}):
            if feature.value not in parameters(self._varlen):
                yield f"this release takes no {feature.value}"
        if {Feature.SCORE_MOD, Feature.SOFTCAP} <= features:
            yield "takes score_mod only without softcap"
        if {Feature.MASK_MOD, Feature.CAUSAL} <= features:
            yield "would drop causal beside mask_mod"

    def attention(self, request: Request) -> Kernel:
        options = score_options(request) | self.fixed_options | {self.lse_keyword: operands.needs_lse(request)}
        paged = request.page_table is not None
        options["num_splits"] = fa4_splits(request, self.device.family)
        if request.window[0] >= 0:
            options["window_size"] = request.window
        if "max_seqlen_q" in parameters(self._varlen):
            options["max_seqlen_q"] = operands.longest_query(request)
        # The dispatcher keeps no kernel that was planned with these.
        callbacks = {name: getattr(request, name) for name in ("score_mod", "mask_mod")}
        options |= {name: callback for name, callback in callbacks.items() if callback is not None}
        if request.aux_tensors:
            options["aux_tensors"] = list(request.aux_tensors)
        varlen, sinks = functools.partial(self._varlen, **options), self.own_sinks(request)
        table, lengths = operands.whole_rows(request), operands.key_lengths(request) if paged else None

        def launch(each: Request) -> tuple[Any, ...]:
            keys = {"cu_seqlens_k": each.cu_seqlens_k}
            if lengths is not None:
                keys = {"cu_seqlens_k": None, "page_table": table(each), "seqused_k": lengths(each)}
            if each.qv is not None:
                keys["qv"] = each.qv
            result = varlen(
                q=each.q, k=each.k, v=each.v, cu_seqlens_q=each.cu_seqlens_q, **keys, **dict.fromkeys(sinks, each.sinks)
            )
            return (result, None) if isinstance(result, Tensor) else tuple(result[:2])

        return launch
