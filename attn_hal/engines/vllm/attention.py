"""vLLM's backend for every layer but MLA: decoders, encoders and cross-attention."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
)
from vllm.v1.attention.ops.triton_reshape_and_cache_flash import triton_reshape_and_cache_flash

from attn_hal.cache import write_cache
from attn_hal.engines.vllm.common import DTYPES, PLAIN_CACHES, fp8_type, mode, num_splits
from attn_hal.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache

_CACHES = [*PLAIN_CACHES, "fp8", "fp8_e4m3", "fp8_e5m2"]


@dataclass
class Metadata:
    """vLLM's own buffers, which keep their addresses under a graph. Other parts of vLLM read these by name."""

    num_actual_tokens: int
    max_query_len: int
    max_seq_len: int
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    causal: bool
    mm_prefix_range: Tensor | None


class Builder(AttentionMetadataBuilder[Metadata]):
    _cudagraph_support = AttentionCGSupport.ALWAYS  # The kernels plan on the device.

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._no_ranges = None
        if envs.VLLM_BATCH_INVARIANT and vllm_config.model_config.is_mm_prefix_lm:
            # Calls with ranges may get another kernel, so a neighbour's image must not decide that.
            most = vllm_config.scheduler_config.max_num_batched_tokens
            self._no_ranges = torch.zeros(most, 1, 2, dtype=torch.int32, device=device)

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> AttentionCGSupport:
        """Ranges are a new tensor in each step, so a step that may hold an image stays out of a full graph."""
        has_ranges = vllm_config.model_config.is_mm_prefix_lm
        return AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE if has_ranges else cls._cudagraph_support

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Metadata:
        step = common_attn_metadata
        if isinstance(step.causal, Tensor):
            raise NotImplementedError("causal is a tensor, expected one bool for the whole batch")
        if step.rswa_prefix_lens is not None:
            raise NotImplementedError("rswa_prefix_lens was given, but attn_hal has no R-SWA")
        return Metadata(
            step.num_actual_tokens, step.max_query_len, step.max_seq_len, step.query_start_loc, step.seq_lens,
            step.block_table_tensor, step.slot_mapping, step.causal,
            self._ranges(step.mm_req_doc_ranges or {}, len(step.seq_lens)),
        )  # fmt: skip

    def _ranges(self, by_request: dict[int, list[tuple[int, int]]], batch: int) -> Tensor | None:
        most = max(map(len, by_request.values()), default=0)
        if not most:
            return None if self._no_ranges is None else self._no_ranges[:batch]
        padded = [[*by_request.get(index, ()), *[(0, 0)] * most][:most] for index in range(batch)]
        return torch.tensor(padded, dtype=torch.int32, device="cpu").to(self.device, non_blocking=True)


class Impl(AttentionImpl[Metadata]):
    def __init__(
        self, num_heads: int, head_size: int, scale: float, num_kv_heads: int, alibi_slopes: list[float] | None,
        sliding_window: int | None, kv_cache_dtype: str, logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER, kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:  # fmt: skip
        self.num_heads, self.num_kv_heads, self.head_size, self.scale = num_heads, num_kv_heads, head_size, float(scale)
        self.kv_cache_dtype, self.attn_type, self.sinks = kv_cache_dtype, attn_type, sinks
        self.kv_sharing_target_layer_name, self.logits_soft_cap = kv_sharing_target_layer_name, logits_soft_cap or 0.0
        self.alibi_slopes = None if alibi_slopes is None else torch.as_tensor(alibi_slopes, dtype=torch.float32)
        self.sliding_window = (-1, -1) if sliding_window is None else (sliding_window - 1,) * 2  # `causal` cuts it.
        self._fp8 = fp8_type(kv_cache_dtype, _CACHES)
        self._has_cache = attn_type not in (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)

    def _halves(self, kv_cache: Tensor) -> tuple[Tensor, Tensor]:
        """Views of (blocks, Hk, P, D + Dv) as our K and V."""
        tokens = (kv_cache if self._fp8 is None else kv_cache.view(self._fp8)).transpose(1, 2)
        return tokens[..., : self.head_size], tokens[..., self.head_size :]

    def _descales(self, layer: Any) -> dict[str, Any]:
        return {} if self._fp8 is None else {"k_descale": layer._k_scale, "v_descale": layer._v_scale}

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if not self._has_cache:
            return
        caches, count = self._halves(kv_cache), len(slot_mapping)
        # vLLM's kernel is one launch where ours is several. It takes every FP8 cache for e4m3.
        if key.is_cpu or self._fp8 == torch.float8_e5m2:
            write_cache(key[:count], value[:count], *caches, slot_mapping, **self._descales(layer))
        else:
            scales = layer._k_scale, layer._v_scale
            triton_reshape_and_cache_flash(key, value, *caches, slot_mapping, self.kv_cache_dtype, *scales)

    def forward(
        self, layer: Any, query: Tensor, key: Tensor, value: Tensor, kv_cache: Tensor, attn_metadata: Metadata | None,
        output: Tensor, output_scale: Tensor | None = None, output_block_scale: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError("output_scale was given, but attn_hal does not quantise its output")
        step = attn_metadata
        if step is None:  # vLLM is measuring memory.
            return output.zero_()
        if self.alibi_slopes is not None:
            self.alibi_slopes = self.alibi_slopes.to(query.device)
        count, offsets = step.num_actual_tokens, step.query_start_loc
        shared: dict[str, Any] = {
            "softmax_scale": self.scale, "causal": step.causal, "window_size": self.sliding_window,
            "softcap": self.logits_soft_cap, "sinks": self.sinks, "alibi_slopes": self.alibi_slopes,
            "cu_seqlens_q": offsets, "max_seqlen_q": step.max_query_len, "out": output[:count],
        }  # fmt: skip
        with mode():
            if self._has_cache:
                k_cache, v_cache = self._halves(kv_cache)
                flash_attn_with_kvcache(
                    query[:count], k_cache, v_cache, page_table=step.block_table, cache_seqlens=step.seq_lens,
                    num_splits=num_splits(), mm_prefix_range=step.mm_prefix_range,
                    mm_prefix_clamp_sliding_window=getattr(layer, "mm_prefix_clamp_sliding_window", False),
                    **self._descales(layer), **shared,
                )  # fmt: skip
            else:
                flash_attn_varlen_func(query[:count], key[:count], value[:count], cu_seqlens_k=offsets, **shared)
        return output


class Backend(AttentionBackend):
    supported_dtypes, supported_kv_cache_dtypes = DTYPES, _CACHES
    forward_includes_kv_cache_update = False

    get_name = staticmethod(lambda: "ATTN_HAL")
    get_impl_cls = staticmethod(lambda: Impl)
    get_builder_cls = staticmethod(lambda: Builder)
    supports_sliding_window = supports_sink = supports_mm_prefix = staticmethod(lambda: True)
    supports_non_causal = supports_batch_invariance = staticmethod(lambda: True)
    supports_attn_type = staticmethod(lambda attn_type: True)
