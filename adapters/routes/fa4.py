"""FlashAttention 4, the CuTe kernels for SM100, which also run on SM90."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from torch import Tensor

from attn_hal.adapters import operands
from attn_hal.adapters.base import dtype_refusals
from attn_hal.adapters.functions import entry_point, parameters
from attn_hal.adapters.routes.flash_attention import (
    COMMON_FEATURES,
    FlashAttention,
    half_varlen_refusals,
    score_options,
    varlen_keys,
)
from attn_hal.detect import DeviceInfo
from attn_hal.hal.ops import Feature, Request, Signature
from attn_hal.hal.provider import Kernel

_CALLBACKS = frozenset({Feature.SCORE_MOD, Feature.MASK_MOD, Feature.AUX_TENSORS})
# Larger pages may hold a whole tile of keys, which is then loaded past the length.
_LARGEST_PAGE = {"sm90": 32, "sm100": 64}


class Fa4(FlashAttention):
    label = "FA4"
    features = COMMON_FEATURES | _CALLBACKS
    takes_num_splits = True
    lse_keyword: ClassVar[str]
    fixed_options: ClassVar[dict[str, Any]] = {}

    def __init__(self, device: DeviceInfo) -> None:
        super().__init__(device)
        self._varlen: Callable[..., Any] = entry_point(
            self.module, "flash_attn_varlen_func", "q", "k", "v", "cu_seqlens_q", "cu_seqlens_k", "seqused_k",
            "page_table", "softmax_scale", "causal", "softcap", "num_splits", self.lse_keyword, *self.fixed_options,
        )  # fmt: skip

    def kernel_refusals(self, signature: Signature) -> Iterator[str]:
        yield from dtype_refusals(signature)
        yield from half_varlen_refusals(signature)
        features, dim, family = signature.features, signature.dim, self.device.family
        largest = 256 if family == "sm90" else 128
        if (dim, signature.dim_v) != (192, 128) and (dim != signature.dim_v or dim > largest or dim % 16):
            yield f"head sizes {dim}/{signature.dim_v} are neither 192/128 nor one multiple of 16 up to {largest}"
        if (signature.page_size or 0) > _LARGEST_PAGE[family]:
            yield f"would read past a length in pages of more than {_LARGEST_PAGE[family]}"
        if signature.page_size is None and not varlen_keys(signature) and Feature.SEQUSED_K in features:
            yield "would read past a length in a dense cache"
        for feature in sorted(features & _CALLBACKS):
            if feature.value not in parameters(self._varlen):
                yield f"this release takes no {feature.value}"
        if {Feature.SCORE_MOD, Feature.SOFTCAP} <= features:
            yield "takes score_mod only without softcap"
        if {Feature.MASK_MOD, Feature.CAUSAL} <= features:
            yield "would drop causal beside mask_mod"

    def attention(self, request: Request) -> Kernel:
        options = score_options(request) | self.fixed_options | {self.lse_keyword: operands.needs_lse(request)}
        paged = request.page_table is not None
        # Only the SM100 kernel splits, and only it may be left to choose.
        splits = paged and self.device.family == "sm100" and request.dim <= 128 and not request.single_split
        options["num_splits"] = 0 if splits else 1
        if "max_seqlen_q" in parameters(self._varlen):
            options["max_seqlen_q"] = operands.longest_query(request)
        # The dispatcher keeps no kernel that was planned with these.
        callbacks = {name: getattr(request, name) for name in ("score_mod", "mask_mod")}
        options |= {name: callback for name, callback in callbacks.items() if callback is not None}
        if request.aux_tensors:
            options["aux_tensors"] = list(request.aux_tensors)
        varlen = functools.partial(self._varlen, **options)
        table, lengths = operands.whole_rows(request), operands.key_lengths(request) if paged else None

        def launch(each: Request) -> tuple[Any, ...]:
            keys = {"cu_seqlens_k": each.cu_seqlens_k}
            if lengths is not None:
                keys = {"cu_seqlens_k": None, "page_table": table(each), "seqused_k": lengths(each)}
            result = varlen(q=each.q, k=each.k, v=each.v, cu_seqlens_q=each.cu_seqlens_q, **keys)
            return (result, None) if isinstance(result, Tensor) else tuple(result[:2])

        return launch
