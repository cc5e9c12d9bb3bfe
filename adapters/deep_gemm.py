"""DeepGEMM's logits for the indexer, from the `deep_gemm` package or from the copy inside vLLM."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from attn_hal.adapters.base import Adapter, Route
from attn_hal.adapters.functions import entry_point
from attn_hal.detect import DeviceInfo
from attn_hal.hal.devices import on_own_device
from attn_hal.hal.ops import Feature, LogitsRequest, Op, Signature
from attn_hal.hal.provider import Kernel
from attn_hal.hal.tensors import last_row_capacity

_PAGE, _MOST_TOKENS = 64, 2  # What every release takes.


class _Logits(Route):
    label = "DeepGEMM"
    ops = frozenset({Op.LOGITS, Op.PAGED_LOGITS})
    features = frozenset({Feature.MXFP4})
    families = ("sm90", "sm100")
    modules = ("deep_gemm", "vllm.third_party.deep_gemm")
    distributions = ("sgl-deep-gemm", "deep-gemm", "vllm")

    def __init__(self, device: DeviceInfo) -> None:
        super().__init__(device)
        # A release with both spellings may have `clean_logits` in either, so the earlier one comes first.
        self._earlier = hasattr(self.module, "fp8_mqa_logits")
        prefix = "fp8" if self._earlier else "fp8_fp4"
        names = f"{prefix}_mqa_logits", f"{prefix}_paged_mqa_logits", "get_paged_mqa_logits_metadata", "get_num_sms"
        self._packed, self._paged, self._schedule, self._num_sms = (entry_point(self.module, name) for name in names)

    def refusals(self, signature: Signature) -> Iterator[str]:
        if signature.heads not in (32, 64) or signature.dim not in (32, 64, 128):
            yield "takes 32 or 64 heads of size 32, 64 or 128"
        if signature.page_size not in (None, _PAGE):
            yield f"takes pages of {_PAGE}"
        if signature.page_size and not signature.aligned:
            yield "needs q and each page aligned to 16 bytes"
        if Feature.MXFP4 in signature.features and (self._earlier or self.device.family == "sm90"):
            yield "takes MXFP4 only on SM100, in a release that has only the later spelling"

    def plan(self, request: Any) -> Kernel:
        return on_own_device(self.launcher(request), request.q.device)

    def launcher(self, request: Any) -> Kernel:
        if not request.logits.numel():
            return lambda each: (each.logits,)
        compute: Callable[[LogitsRequest], Tensor] = self._of_packed if request.op is Op.LOGITS else self._of_pages
        if request.clean:
            return lambda each: (torch.where(_in_range(each), compute(each), each.logits, out=each.logits),)
        if request.logits.dtype != torch.float32:
            return lambda each: (each.logits.copy_(compute(each)),)
        return lambda each: (compute(each),)

    def _query(self, request: LogitsRequest, *leading: int) -> Any:
        q = _codes(request, request.q).view(*leading, *request.q.shape[-2:])
        scales = None if request.q_scales is None else _plain(request.q_scales).view(q.shape[:-1])
        return q if self._earlier else (q, scales)

    def _of_packed(self, request: LogitsRequest) -> Tensor:
        assert request.starts is not None and request.k_scales is not None
        starts, width = _plain(request.starts), request.logits.shape[1]
        # Its kernel writes past a row that ends after the last key, and never finishes rows that end before they start.
        ends = torch.maximum(request.ends.clamp(max=len(request.k)), starts)
        keys = _codes(request, request.k), _plain(request.k_scales)
        operands = self._query(request, len(ends)), keys, _plain(request.weights)
        logits: Tensor
        if self._earlier:
            logits = self._packed(*operands, starts, ends, False, *[width] * request.relative)
        elif request.relative:
            logits = self._packed(*operands, starts, ends, width)
        else:  # The later spelling puts key j in column j only for a row that starts at 0.
            logits = self._packed(*operands, torch.zeros_like(starts), ends.clamp(max=width), width)
        return logits

    def _of_pages(self, request: LogitsRequest) -> Tensor:
        table, ends, width = request.page_table, request.ends, request.logits.shape[1]
        assert table is not None
        table = table.as_strided(table.shape, (table.stride(0), 1))
        if ends.shape[1] > _MOST_TOKENS:  # Each token becomes a sequence.
            whole_rows = table.as_strided((len(table), last_row_capacity(table)), table.stride())
            table, ends = whole_rows.repeat_interleave(ends.shape[1], 0), ends.reshape(-1, 1)
        elif ends.shape[1] > 1:  # It reads only the last token's length.
            ends = ends.amax(1, keepdim=True).expand_as(ends)
        ends = ends.clamp(1, width).contiguous()  # Some releases read outside their plan if every sequence is empty.
        operands = self._query(request, *ends.shape), request.k.view(torch.uint8), _plain(request.weights), ends, table
        logits: Tensor = self._paged(*operands, self._schedule(ends, _PAGE, self._num_sms()), width)
        return logits


def _plain(tensor: Tensor) -> Tensor:
    """As TMA wants it: contiguous from a multiple of 16 bytes, with regular strides even where a size is 1."""
    if not tensor.is_contiguous() or tensor.data_ptr() % 16:
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    return tensor.as_strided([tensor.numel()], [1]).view(tensor.shape)


def _codes(request: LogitsRequest, tensor: Tensor) -> Tensor:
    return _plain(tensor) if request.q_scales is None else _plain(tensor).view(torch.int8)


def _in_range(request: LogitsRequest) -> Tensor:
    keys = torch.arange(request.logits.shape[1], dtype=torch.int32, device=request.q.device)
    before_end = keys < request.ends.reshape(-1, 1)
    return before_end if request.starts is None else before_end & (keys >= request.starts[:, None])


class DeepGemmProvider(Adapter):
    name = "deep_gemm"
    routes = (_Logits,)
