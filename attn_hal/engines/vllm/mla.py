"""vLLM's backends for dense MLA: absorbed decode on the latent cache, and prefill on the expanded keys."""

from typing import Any

from torch import Tensor
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonImpl,
    MLACommonMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport, AttentionType
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend

from attn_hal.cache import write_cache
from attn_hal.engines.vllm.common import DTYPES, PLAIN_CACHES, fp8_type, mode, num_splits
from attn_hal.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache

_CACHES = [*PLAIN_CACHES, "fp8", "fp8_e4m3"]


class Builder(MLACommonMetadataBuilder[MLACommonMetadata]):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.UNIFORM


class Impl(MLACommonImpl[MLACommonMetadata]):
    def __init__(
        self, num_heads: int, head_size: int, scale: float, num_kv_heads: int, alibi_slopes: list[float] | None,
        sliding_window: int | None, kv_cache_dtype: str, logits_soft_cap: float | None, attn_type: str,
        kv_sharing_target_layer_name: str | None, **mla_args: Any,
    ) -> None:  # fmt: skip
        # vLLM hands none of these to a prefill backend.
        others = {"alibi_slopes": alibi_slopes, "sliding_window": sliding_window, "logits_soft_cap": logits_soft_cap}
        for name, value in (others | {"attn_type": attn_type != AttentionType.DECODER}).items():
            if value:
                raise NotImplementedError(f"ATTN_HAL_MLA does not support this layer's {name}")
        self._fp8 = fp8_type(kv_cache_dtype, _CACHES)
        super().__init__(
            num_heads, head_size, scale, num_kv_heads, None, None, kv_cache_dtype, None, attn_type,
            kv_sharing_target_layer_name, **mla_args,
        )  # fmt: skip
        self.supports_quant_query_input = False

    def _halves(self, kv_cache: Tensor) -> tuple[Tensor, Tensor]:
        """Views of (blocks, P, latent + rotary) as our K and V: the rotary part and the latent."""
        tokens = (kv_cache if self._fp8 is None else kv_cache.view(self._fp8))[:, :, None]
        return tokens[..., self.kv_lora_rank :], tokens[..., : self.kv_lora_rank]

    def do_kv_cache_update(
        self, kv_c_normed: Tensor, k_pe: Tensor, kv_cache: Tensor, slot_mapping: Tensor, kv_cache_dtype: str,
        k_scale: Tensor, *more: Any, **named: Any,
    ) -> None:  # fmt: skip
        if not kv_cache.is_cpu or not kv_cache.numel():
            super().do_kv_cache_update(
                kv_c_normed, k_pe, kv_cache, slot_mapping, kv_cache_dtype, k_scale, *more, **named
            )
            return
        slots = slot_mapping.flatten()
        write_cache(
            k_pe[: len(slots)], kv_c_normed[: len(slots), None], *self._halves(kv_cache), slots, k_scale, k_scale
        )

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, None]:
        step, descale = attn_metadata.decode, None if self._fp8 is None else layer._k_scale
        parts = q if isinstance(q, tuple) else (q[..., : self.kv_lora_rank], q[..., self.kv_lora_rank :])
        latent, rotary = (part.unflatten(0, (len(step.seq_lens), -1)) for part in parts)
        with mode():
            out = flash_attn_with_kvcache(
                rotary, *self._halves(kv_c_and_k_pe_cache), qv=latent, only_qv=not rotary.shape[-1],
                page_table=step.block_table, cache_seqlens=step.seq_lens, softmax_scale=self.scale, causal=True,
                k_descale=descale, v_descale=descale, num_splits=num_splits(),
            )  # fmt: skip
        return out.flatten(0, 1), None


class Backend(MLACommonBackend):
    supported_dtypes, supported_kv_cache_dtypes = DTYPES, _CACHES

    get_name = staticmethod(lambda: "ATTN_HAL_MLA")
    get_impl_cls = staticmethod(lambda: Impl)
    get_builder_cls = staticmethod(lambda: Builder)
    get_supported_head_sizes = staticmethod(list[int])  # Any.
    supports_batch_invariance = staticmethod(lambda: True)


class Prefill(MLAPrefillBackend):
    supported_dtypes = DTYPES

    get_name = staticmethod(lambda: "ATTN_HAL")

    def supports_out(self) -> bool:
        return True

    def run_prefill_new_tokens(
        self, q: Tensor, k: Tensor, v: Tensor, return_softmax_lse: bool, out: Tensor | None = None,
        output_scale: Tensor | None = None,
    ) -> Any:  # fmt: skip
        if output_scale is not None:
            raise NotImplementedError("output_scale was given, but attn_hal does not quantise its output")
        step = self._prefill_metadata
        return self._attend(q, k, v, step, step.query_start_loc, True, return_softmax_lse, out)

    def run_prefill_context_chunk(self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None) -> Any:
        return self._attend(q, k, v, chunk, chunk.cu_seq_lens, False, True, out)

    def _attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        step: Any,
        key_offsets: Tensor,
        causal: bool,
        lse: bool,
        out: Tensor | None,
    ) -> Any:
        with mode():
            return flash_attn_varlen_func(
                q, k, v, step.query_start_loc, key_offsets, step.max_query_len, softmax_scale=self.scale, causal=causal,
                return_softmax_lse=lse, out=out,
            )  # fmt: skip
