"""What all generations of FlashAttention share.

They weigh a masked value by 0 and still add it, so a NaN in any slot that they load reaches the output. Each route
therefore serves only the layouts in which its kernel loads nothing past a length or behind a window.
"""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor

from attn_hal.adapters.base import Route, unless_ordinary
from attn_hal.hal.ops import FLASH_ATTN_OPS, Feature, Request, Signature
from attn_hal.hal.provider import Kernel

COMMON_FEATURES = frozenset({
    Feature.VARLEN_Q, Feature.VARLEN_KV, Feature.PAGED, Feature.SEQUSED_K, Feature.CAUSAL, Feature.SOFTCAP,
    Feature.SINKS, Feature.LSE,
})  # fmt: skip
_MAX_SPLITS = 128


class FlashAttention(Route):
    ops = FLASH_ATTN_OPS
    wide_offsets: ClassVar[bool] = False  # whether it is known to address a cache with 64 bits
    sinks_keyword: str | None = None  # of a kernel whose own bfloat16 sinks serve a decode

    @abstractmethod
    def kernel_refusals(self, signature: Signature) -> Iterator[str]:
        """Those of this generation."""

    @abstractmethod
    def attention(self, request: Request) -> Kernel:
        """As `launcher`, but without the sinks. It must return the LSE where `needs_lse`."""

    def refusals(self, signature: Signature) -> Iterator[str]:
        features = signature.features
        if not signature.aligned:
            yield "needs q, k and v aligned to 16 bytes"
        if signature.huge_batch:
            yield "takes at most 65,535 sequences"
        if signature.wide_offsets and not self.wide_offsets:
            yield "is not known to be right on offsets past 2**31"
        if varlen_keys(signature) and Feature.SEQUSED_K in features:
            yield "would read the varlen keys that seqused_k leaves out"
        if {Feature.PAGED, Feature.BATCH_IDX} <= features:
            yield "takes cache_batch_idx only without a page_table"
        if Feature.SINKS in features and signature.single_query:
            yield from self.own_sinks_refusals(signature)
        yield from self.kernel_refusals(signature)

    def own_sinks_refusals(self, signature: Signature) -> Iterator[str]:
        """Against leaving the sinks to the kernel."""
        if not self.sinks_keyword or signature.sinks_dtype != torch.bfloat16:
            yield "sinks take launches of their own, which is too slow for decode"
        elif Feature.LSE in signature.features:
            yield f"takes these sinks only without {Feature.LSE.value}"
        else:
            yield from unless_ordinary(signature, "may overflow on sinks far above every score")

    def launcher(self, request: Request) -> Kernel:
        attend = self.attention(request)
        if request.sinks is None or self.own_sinks(request):
            return attend
        return lambda each: _join_sinks(each, *attend(each))

    def own_sinks(self, request: Request) -> tuple[str, ...]:
        """The keyword under which `attention` is to pass the sinks on, if it is to."""
        queries = request.query.shape[1] if request.cu_seqlens_q is None else request.max_seqlen_q
        decodes = queries is not None and queries <= 1
        return (self.sinks_keyword,) if self.sinks_keyword and decodes and request.sinks is not None else ()


def varlen_keys(signature: Signature) -> bool:
    return Feature.VARLEN_KV in signature.features and signature.page_size is None


def half_varlen_refusals(signature: Signature) -> Iterator[str]:
    if varlen_keys(signature) and Feature.VARLEN_Q not in signature.features:
        yield "takes cu_seqlens_k only with cu_seqlens_q"


def window_refusals(signature: Signature) -> Iterator[str]:
    """For the builds that load the whole tile in which a window begins."""
    if Feature.WINDOW in signature.features:
        yield from unless_ordinary(signature, f"loads the slots behind its {Feature.WINDOW.value}")
        if Feature.CAUSAL not in signature.features:
            yield f"takes {Feature.WINDOW.value} only with causal"


def split_hint(request: Request) -> int:
    return min(max(int(request.num_splits), 0), _MAX_SPLITS)


def score_options(request: Request) -> dict[str, Any]:
    """The keywords that every generation spells alike. The scale is always given, since their defaults differ."""
    return {"softmax_scale": request.scale, "causal": request.window[1] == 0, "softcap": float(request.softcap)}


def _join_sinks(request: Request, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor | None]:
    """FA3's own sinks are missing from an empty row's LSE, and overflow where they lie far above every score."""
    assert request.sinks is not None
    sinks = request.sinks.unsqueeze(1)
    out.mul_((lse - sinks).sigmoid_().nan_to_num_(0).transpose(-1, -2).unsqueeze(-1))
    return out, torch.logaddexp(lse, sinks.float()) if request.return_lse else None
