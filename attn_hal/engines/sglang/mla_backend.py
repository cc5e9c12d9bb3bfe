"""SGLang's `attn_hal_mla` and `dcu_mla` attention backend: MLA on any device, with neither FlashInfer nor CUDA."""

from functools import partial
from typing import Any

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from torch import Tensor

from attn_hal import flash_attn, flash_mla
from attn_hal.engines.sglang.layers import options_of, scale_of
from attn_hal.engines.sglang.mla_layout import Layout, LayoutBuilder, Sequences, offsets_of
from attn_hal.engines.sglang.releases import LatentPool, is_deterministic, option, refuse_other_addressing
from attn_hal.hal.errors import UnsupportedError
from attn_hal.hal.tensors import FP8_DTYPES


class MlaBackend(AttentionBackend):
    """Serves one model runner. `draft_step` is its place in a chain of draft decodes, counted from 1."""

    # How much of the page table to refresh is decided on the host, so SGLang must not capture that in a graph.
    requires_eager_metadata = True

    def __init__(self, runner: Any, draft_step: int = 0) -> None:
        super().__init__()
        if not runner.use_mla_backend:
            raise UnsupportedError("attn_hal_mla serves MLA models only: use --attention-backend fa3 for this one")
        refuse_other_addressing(runner)
        _require_chain(option(runner, "spec", "speculative_eagle_topk"))
        self._drafts = option(runner, "spec", "speculative_num_draft_tokens")
        self._deterministic = is_deterministic(runner)
        self._pool = LatentPool(runner.token_to_kv_pool)
        self._draft_step = draft_step
        self._latent = runner.model_config.kv_lora_rank
        self._width = self._latent + runner.model_config.qk_rope_head_dim
        self._page_size = runner.page_size
        self._layouts = LayoutBuilder(runner.req_to_token_pool.req_to_token, runner.page_size)
        self.forward_metadata: Layout | None = None
        # SGLang reads these from its backends.
        self.req_to_token_pool, self.token_to_kv_pool = runner.req_to_token_pool, runner.token_to_kv_pool
        self.runner_ids = getattr(runner, "runner_ids", None)
        self.data_type = self.kv_cache_dtype = runner.kv_cache_dtype

    def init_forward_metadata(self, forward_batch: Any) -> None:
        self.forward_metadata = self._layouts.fresh(self._sequences_of(forward_batch))

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        self._layouts.reserve(max_bs)

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        """Before each capture and replay, from SGLang 0.5.13."""
        batch, size = forward_batch, forward_batch.batch_size
        if batch.forward_mode.is_extend() and not batch.forward_mode.is_target_verify():
            raise UnsupportedError("attn_hal_mla does not capture prefill in a full graph")
        _refuse_ragged_verify(batch)
        self.prepare_graph(
            batch.forward_mode, size, batch.req_pool_indices, batch.seq_lens, batch.seq_lens_cpu, batch.spec_info
        )

    def init_forward_metadata_capture_cuda_graph(
        self,
        bs: int,
        num_tokens: int,
        req_pool_indices: Tensor,
        seq_lens: Tensor,
        encoder_lens: Tensor | None,
        forward_mode: Any,
        spec_info: Any,
    ) -> None:
        """Before each capture, up to SGLang 0.5.12."""
        self.prepare_graph(forward_mode, bs, req_pool_indices, seq_lens, None, spec_info, num_tokens // bs)

    def init_forward_metadata_replay_cuda_graph(
        self,
        bs: int,
        req_pool_indices: Tensor,
        seq_lens: Tensor,
        seq_lens_sum: int,
        encoder_lens: Tensor | None,
        forward_mode: Any,
        spec_info: Any,
        seq_lens_cpu: Tensor | None,
    ) -> None:
        """Before each replay, up to SGLang 0.5.12."""
        self.prepare_graph(forward_mode, bs, req_pool_indices, seq_lens, seq_lens_cpu, spec_info)

    def prepare_graph(
        self,
        mode: Any,
        size: int,
        rows: Tensor,
        lengths: Tensor,
        host_lengths: Tensor | None,
        spec_info: Any,
        max_queries: int | None = None,
    ) -> None:
        where = rows[:size], lengths[:size], None if host_lengths is None else host_lengths[:size]
        if mode.name == "DRAFT_EXTEND":
            sequences = Sequences(*where, query_lengths=spec_info.accept_length[:size], max_queries=max_queries)
        else:
            sequences = self._uniform_sequences(mode, where, spec_info)
        self.forward_metadata = self._layouts.in_graph_buffers(sequences)

    def _sequences_of(self, batch: Any) -> Sequences:
        mode, where = batch.forward_mode, (batch.req_pool_indices, batch.seq_lens, batch.seq_lens_cpu)
        if mode.is_decode_or_idle() or mode.is_target_verify():
            _refuse_ragged_verify(batch)
            return self._uniform_sequences(mode, where, batch.spec_info)
        counts = batch.extend_seq_lens_cpu
        longest = None if counts is None else int(max(counts, default=0))
        if mode.is_draft_extend_v2() and longest and min(counts) == longest:
            return Sequences(*where, max_queries=longest)  # The decode kernels, as in its graph.
        return Sequences(*where, query_lengths=batch.extend_seq_lens, max_queries=longest)

    def _uniform_sequences(self, mode: Any, where: tuple[Tensor, Tensor, Tensor | None], spec_info: Any) -> Sequences:
        if mode.is_decode_or_idle():
            return Sequences(*where, uncounted=self._draft_step)
        drafts = getattr(spec_info, "draft_token_num", None) or self._drafts
        return Sequences(*where, uncounted=drafts if mode.is_target_verify() else 0, max_queries=drafts)

    def forward_extend(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        *,
        q_rope: Tensor | None = None,
        k_rope: Tensor | None = None,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> Any:
        for name, value in others.items():
            if value is not None:
                raise UnsupportedError(f"attn_hal_mla does not support {name}: expected None")
        if layer.is_cross_attention:
            raise UnsupportedError("attn_hal_mla does not support cross attention")
        heads = layer.tp_q_head_num
        if q_rope is not None:
            q = torch.cat([q.unflatten(-1, (heads, -1)) if q.dim() == 2 else q, q_rope.view(len(q), heads, -1)], dim=-1)
        q = q.reshape(-1, heads, layer.head_dim)
        if (layer.tp_k_head_num, layer.head_dim, layer.v_head_dim) != (1, self._width, self._latent):
            if save_kv_cache or k is None or v is None:
                raise UnsupportedError(f"layer {layer.layer_id} has heads of its own, but the cache holds only latents")
            return self._attend_to_heads(q, k, v, layer, forward_batch, sinks)
        cache = self._pool.cache(layer)
        scale = scale_of(layer, cache)
        if k is not None and save_kv_cache:
            latents = k if k_rope is None else torch.cat([k, k_rope.view(len(k), 1, -1)], dim=-1)
            self._pool.store(layer, forward_batch, _as_stored(latents, cache.dtype, scale))
        assert self.forward_metadata is not None
        pages = cache.unflatten(0, (-1, self._page_size))
        result = self.call_on_cache(q, pages, scale, self.forward_metadata, layer, sinks)()
        return (result[0] if isinstance(result, tuple) else result).view(len(q), heads * self._latent)

    forward_decode = forward_extend

    def call_on_cache(
        self, q: Tensor, cache: Tensor, scale: Tensor | None, layout: Layout, layer: Any, sinks: Tensor | None
    ) -> "partial[Any]":
        """The absorbed form: every head reads the cached latents, whose first columns are also V."""
        options, latent = options_of(layer, sinks), self._latent
        table, lengths, offsets = layout.page_table, layout.lengths, layout.query_offsets
        if offsets is None:
            q = q.unflatten(0, (len(lengths), layout.max_queries))
            # Only `flash_attn_with_kvcache` can promise a decoded token the bits of a prefilled one.
            if options.keys() == {"softmax_scale", "causal"} and not self._deterministic:
                decode = flash_mla.flash_mla_with_kvcache
                return partial(decode, q, cache, table, lengths, latent, None, descale_k=scale, **options)
        return partial(
            flash_attn.flash_attn_with_kvcache,
            q[..., latent:],
            cache[..., latent:],
            cache[..., :latent],
            qv=q[..., :latent],
            only_qv=latent == self._width,
            cache_seqlens=lengths,
            page_table=table,
            cu_seqlens_q=offsets,
            max_seqlen_q=layout.max_queries,
            k_descale=scale,
            v_descale=scale,
            num_splits=int(self._deterministic),
            **options,
        )

    def _attend_to_heads(self, q: Tensor, k: Tensor, v: Tensor, layer: Any, batch: Any, sinks: Tensor | None) -> Any:
        """Prefill on keys that the model has expanded: the new tokens, whole sequences, or one chunk of the prefix."""
        layout, options = self.forward_metadata, options_of(layer, sinks)
        assert layout is not None
        key_offsets, max_keys = layout.query_offsets, layout.max_queries
        if batch.attn_attend_prefix_cache:
            if "window_size" in options:
                raise UnsupportedError("sliding_window_size needs --disable-chunked-prefix-cache with attn_hal_mla")
            key_offsets = batch.prefix_chunk_cu_seq_lens[batch.prefix_chunk_idx]
            max_keys = batch.prefix_chunk_max_seq_lens[batch.prefix_chunk_idx]
            options |= {"causal": False, "sinks": None}  # The call on the new tokens has counted the sinks.
        elif getattr(batch, "mha_one_shot", False):
            key_offsets, max_keys = offsets_of(layout.lengths), layout.max_length
        with_lse = bool(batch.mha_return_lse)
        result = flash_attn.flash_attn_varlen_func(
            q,
            k.view(-1, layer.tp_k_head_num, layer.head_dim).to(q.dtype),
            v.view(-1, layer.tp_k_head_num, layer.v_head_dim).to(q.dtype),
            layout.query_offsets,
            key_offsets,
            layout.max_queries,
            max_keys,
            return_softmax_lse=with_lse,
            **options,
        )
        return (result[0], result[1].T.contiguous()) if with_lse else result


def _as_stored(latents: Tensor, dtype: torch.dtype, scale: Tensor | None) -> Tensor:
    if dtype not in FP8_DTYPES or latents.dtype == dtype:
        return latents
    # A plain cast turns a value out of range into NaN.
    limit = torch.finfo(dtype).max
    return (latents if scale is None else latents / scale).clamp(-limit, limit).to(dtype)


def _require_chain(topk: int | None) -> None:
    if topk is not None and topk > 1:
        raise UnsupportedError(
            f"speculative_eagle_topk is {topk}, expected 1 with attn_hal_mla: use --attention-backend fa3 for trees"
        )


def _refuse_ragged_verify(batch: Any) -> None:
    if getattr(batch, "ragged_verify_layout", None) is not None:
        raise UnsupportedError("attn_hal_mla does not support ragged_verify_layout: expected None")


class MlaDraftSteps:
    """The multi-step draft backend: one `MlaBackend` for each draft decode, each seeing one more token."""

    def __init__(self, runner: Any, topk: int, steps: int) -> None:
        _require_chain(topk)
        self.topk, self.speculative_num_steps = topk, steps
        self.runner_ids = getattr(runner, "runner_ids", None)
        # The last draft token needs no forward pass.
        self.attn_backends = [MlaBackend(runner, draft_step=step) for step in range(1, steps)]

    def init_forward_metadata(self, forward_batch: Any) -> None:
        for backend in self.attn_backends:
            backend.init_forward_metadata(forward_batch)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        for backend in self.attn_backends:
            backend.init_cuda_graph_state(max_bs, max_num_tokens)

    def init_forward_metadata_replay_cuda_graph(self, forward_batch: Any, bs: int) -> None:
        self._prepare_graph(forward_batch, bs, forward_batch.seq_lens_cpu)

    def init_forward_metadata_capture_cuda_graph(self, forward_batch: Any) -> None:
        self._prepare_graph(forward_batch, forward_batch.batch_size, None)

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        self._prepare_graph(forward_batch, forward_batch.batch_size, None if in_capture else forward_batch.seq_lens_cpu)

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        """Nothing to record: the buffers are filled before each replay."""

    def _prepare_graph(self, batch: Any, size: int, host_lengths: Tensor | None) -> None:
        decode = type(batch.forward_mode).DECODE
        for backend in self.attn_backends:
            backend.prepare_graph(decode, size, batch.req_pool_indices, batch.seq_lens, host_lengths, None)
