"""FlashAttention 3: its limits, and the two functions of the upstream package, which sgl-kernel shares."""

from collections.abc import Iterator
from operator import attrgetter
from typing import Any, ClassVar

import torch
from torch import Tensor

from attn_hal.adapters import operands
from attn_hal.adapters.base import HALF_DTYPES, dtype_refusals
from attn_hal.adapters.functions import entry_point, parameters, taking
from attn_hal.adapters.operands import Getter
from attn_hal.adapters.routes.flash_attention import (
    COMMON_FEATURES,
    FlashAttention,
    half_varlen_refusals,
    score_options,
    split_hint,
    varlen_keys,
)
from attn_hal.detect import DeviceInfo
from attn_hal.hal.ops import Feature, Request, Signature
from attn_hal.hal.provider import Kernel

_DESCALE_FEATURES = frozenset({Feature.Q_DESCALE, Feature.K_DESCALE, Feature.V_DESCALE})
FA3_FEATURES = COMMON_FEATURES | _DESCALE_FEATURES | {Feature.BATCH_IDX, Feature.QV, Feature.FP8_Q, Feature.FP8_KV}
_LATENT_SIZES = ((64, 256), (64, 512))
_KEY_TILES = (80, 96, 112, 128, 144, 160, 176, 192, 224)
_LATENT_KEY_TILES = (64, 96)
_SMALLEST_QUERY_TILE = 64
DESCALES = ("q_descale", "k_descale", "v_descale")
_SHARED = ("qv", *DESCALES, "softmax_scale", "causal", "softcap", "num_splits")


def fa3_refusals(signature: Signature, device: DeviceInfo) -> Iterator[str]:
    hopper, fp8 = device.family == "sm90", signature.q_dtype == torch.float8_e4m3fn
    yield from dtype_refusals(signature, (*HALF_DTYPES, torch.float8_e4m3fn) if hopper else HALF_DTYPES)
    if not fp8 and signature.features & _DESCALE_FEATURES:
        yield "ignores descales unless q is FP8"
    sizes, step = (signature.dim, signature.dim_v), 16 if fp8 else 8
    latent = hopper and not fp8 and sizes in _LATENT_SIZES
    if Feature.QV in signature.features:
        if not latent:
            yield "takes qv only on SM90, in 16 bits, with head sizes 64/256 or 64/512"
    elif signature.dim != signature.dim_v:
        if not (latent or (hopper and sizes == (192, 128))):
            yield f"has no kernel for head sizes {signature.dim}/{signature.dim_v}"
    elif signature.dim > 256 or signature.dim % step:
        yield f"head size {signature.dim} is not a multiple of {step} up to 256"


def may_load_whole_tiles(request: Request) -> bool:
    """Whether FA3 might fetch this cache by TMA, which also loads the slots past a length."""
    rows = operands.longest_query(request) * request.query.shape[-2] // request.cache.shape[-2]
    tiles = (
        _LATENT_KEY_TILES if (request.dim, request.dim_v) in _LATENT_SIZES else (64,) * (request.dim > 192) + _KEY_TILES
    )
    return rows > _SMALLEST_QUERY_TILE and any(request.cache.shape[1] % tile == 0 for tile in tiles)


def descales(request: Request) -> Getter:
    """The three descales, each None or of shape (B, Hk)."""
    shape, given = (request.batch, request.cache.shape[-2]), attrgetter(*DESCALES)
    if all(tensor is None or tensor.shape == shape for tensor in given(request)):
        return given
    return lambda each: [
        tensor if tensor is None or tensor.shape == shape else tensor.as_strided(shape, (0, 0))
        for tensor in given(each)
    ]


class Fa3(FlashAttention):
    label = "FA3"
    families = ("sm80", "sm90")
    # No window or chunk: it loads the whole tile in which one begins.
    features = FA3_FEATURES | {Feature.LEFTPAD}
    takes_num_splits = True
    varlen_lse_keyword: ClassVar[str]

    def __init__(self, device: DeviceInfo) -> None:
        super().__init__(device)
        self._with_kvcache = entry_point(
            self.module, "flash_attn_with_kvcache", "q", "k_cache", "v_cache", "cache_seqlens", "cache_leftpad",
            "page_table", "cu_seqlens_q", "max_seqlen_q", "return_softmax_lse", *_SHARED,
        )  # fmt: skip
        self._varlen = entry_point(
            self.module, "flash_attn_varlen_func", "q", "k", "v", "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q",
            "max_seqlen_k", *_SHARED,
        )  # fmt: skip

    def kernel_refusals(self, signature: Signature) -> Iterator[str]:
        yield from fa3_refusals(signature, self.device)
        yield from half_varlen_refusals(signature)
        wants_lse = varlen_keys(signature) and signature.features & {Feature.LSE, Feature.SINKS}
        if wants_lse and self.varlen_lse_keyword not in parameters(self._varlen):
            yield "this release returns no LSE from flash_attn_varlen_func"

    def attention(self, request: Request) -> Kernel:
        options = score_options(request) | {"num_splits": split_hint(request)}
        options["max_seqlen_q"] = operands.longest_query(request)
        return (self._varlen_kernel if operands.has_varlen_keys(request) else self._cached)(request, options)

    def _varlen_kernel(self, request: Request, options: dict[str, Any]) -> Kernel:
        scales, lse_option = descales(request), {self.varlen_lse_keyword: True} if operands.needs_lse(request) else {}
        tensors = ("q", "k", "v", "qv", "cu_seqlens_q", "cu_seqlens_k")
        varlen = taking(self._varlen, tensors + DESCALES, max_seqlen_k=request.cache.shape[0], **options, **lse_option)

        def launch(each: Request) -> tuple[Any, ...]:
            result = varlen(each.q, each.k, each.v, each.qv, each.cu_seqlens_q, each.cu_seqlens_k, *scales(each))
            return (result, None) if isinstance(result, Tensor) else tuple(result[:2])

        return launch

    def _cached(self, request: Request, options: dict[str, Any]) -> Kernel:
        """Also for paged varlen, since sgl-kernel's varlen function drops the table."""
        table, lengths, scales = operands.whole_rows(request), operands.key_lengths(request), descales(request)
        # Left padding, even of 0, makes it load key by key.
        guarded = request.cache_leftpad is None and may_load_whole_tiles(request)
        padding: Getter = operands.filled(request, 0) if guarded else attrgetter("cache_leftpad")
        tensors = ("q", "k_cache", "v_cache", "qv", "cache_seqlens", "page_table", "cache_leftpad", "cu_seqlens_q")
        with_kvcache = taking(self._with_kvcache, tensors + DESCALES, return_softmax_lse=True, **options)
        return lambda each: with_kvcache(
            each.q, each.k, each.v, each.qv, lengths(each), table(each), padding(each), each.cu_seqlens_q, *scales(each)
        )[:2]
