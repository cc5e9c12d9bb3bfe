"""Compiles, while SGLang starts, the kernels for every form of call that its backend will make for the model's layers.

The calls are made of small tensors like the real ones, and never run.
"""

import itertools
import warnings
from collections.abc import Iterator
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from sglang.srt.layers.radix_attention import RadixAttention
from torch import Tensor

from attn_hal import flash_mla, indexer, warming
from attn_hal.engines.sglang.layers import has_scale, options_of, scale_of
from attn_hal.engines.sglang.mla_layout import Layout
from attn_hal.engines.sglang.releases import is_deterministic
from attn_hal.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
from attn_hal.hal.ops.signature import FEW_QUERIES
from attn_hal.hal.tensors import FP8_DTYPES
from attn_hal.merge import merge_state_v2

Calls = Iterator["partial[Any]"]
_BATCH, _QUERIES = 2, (1, 2, FEW_QUERIES + 1)  # Decode, verify and prefill may each have their own provider.
# SGLang quantizes q along with the cache only up to this head size. Some releases run larger heads on FA4.
_FA3_HEAD_SIZE = 256
_FEWEST_PACKED_HEADS = 32  # SGLang pads the indexer's heads to this in prefill.


def warm(runner: Any, calls: Calls) -> None:
    """A model that we misread must still be served, so a failure here only warns."""
    if runner.req_to_token_pool.req_to_token.device.type == "cpu":
        return
    try:
        warming.warm(list(calls))
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
        warnings.warn(f"attn_hal could not compile ahead ({problem}), so first requests may stall", stacklevel=2)


def calls_of_fa3(runner: Any, backend: Any) -> Calls:
    model = _Model(runner)
    yield from model.vision_calls()
    for layer, sinks in model.layers():
        if model.has_expanded_heads(layer):
            yield from model.expanded_calls(layer, {"softmax_scale": layer.scaling, "causal": True})
        elif not (getattr(backend, "fa3_upgrades_to_fa4", False) and layer.head_dim > _FA3_HEAD_SIZE):
            yield from model.fa3_calls(layer, sinks, backend)


def calls_of_mla(runner: Any, backend: Any) -> Calls:
    model = _Model(runner)
    yield from model.vision_calls()
    for layer, sinks in model.layers():
        if not model.has_expanded_heads(layer):
            yield from model.mla_calls(layer, sinks, backend)
        elif not has_scale(layer):
            yield from model.expanded_calls(layer, options_of(layer, sinks))


def calls_of_dsa(runner: Any, backend: Any) -> Calls:
    model = _Model(runner)
    yield from model.topk_calls(backend)
    if not (torch.version.hip or runner.device == "xpu"):  # There SGLang has other packages for the logits.
        yield from model.logits_calls()
    for layer, _ in model.layers():
        if not model.has_expanded_heads(layer):
            yield from model.sparse_calls(layer, backend)
        elif getattr(backend, "supports_mha_one_shot", True):  # Short prompts are attended to densely.
            yield from model.expanded_calls(layer, {"softmax_scale": layer.scaling, "causal": True}, merged=False)


class _Model:
    def __init__(self, runner: Any) -> None:
        self._runner = runner
        self._table = runner.req_to_token_pool.req_to_token
        self._ints = partial(self.empty, dtype=torch.int32)

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        empty: Tensor = self._table.new_empty(shape, dtype=dtype or self._runner.dtype)
        return empty

    def layers(self) -> Iterator[tuple[Any, Tensor | None]]:
        """One layer of each kind, with its sinks: the module that calls it holds them, one for each head."""
        kinds = {}
        for owner in self._runner.model.modules():
            for layer in (child for child in owner.children() if isinstance(child, RadixAttention)):
                sinks = next((p for p in owner.parameters(recurse=False) if p.shape == (layer.tp_q_head_num,)), None)
                sizes = layer.tp_q_head_num, layer.tp_k_head_num, layer.head_dim, layer.v_head_dim
                masks = layer.sliding_window_size, layer.logit_cap, layer.is_cross_attention, layer.attn_type
                kinds[sizes, masks, layer.k_scale_float in (None, 1), sinks is None] = layer, sinks
        return iter(kinds.values())

    def has_expanded_heads(self, layer: Any) -> bool:
        """An MLA model has two layers in each block: one reads the latents, and one takes heads made from them."""
        return bool(self._runner.use_mla_backend and layer.v_head_dim != self._runner.model_config.kv_lora_rank)

    def _layouts(self) -> Iterator[Layout]:
        """A page table is its own tensor, or the first columns of a wider one."""
        for queries, width in itertools.product(_QUERIES, (1, 2)):
            yield Layout(self._ints(_BATCH, 2)[:, :width], self._ints(_BATCH), self._ints(_BATCH + 1), queries)

    def fa3_calls(self, layer: Any, sinks: Tensor | None, backend: Any) -> Calls:
        runner, heads, trees = self._runner, layer.tp_q_head_num, backend.topk > 1
        casts_q = backend.kv_cache_dtype_str != "auto" and layer.head_dim <= _FA3_HEAD_SIZE
        dtype = runner.kv_cache_dtype if casts_q else runner.dtype
        own_splits = getattr(layer, "num_splits", None)
        options = options_of(layer, sinks) | {"num_splits": backend.num_splits if own_splits is None else own_splits}
        if layer.k_scale is not None and dtype in FP8_DTYPES:
            options |= dict.fromkeys(("k_descale", "v_descale"), layer.k_scale.expand(_BATCH, layer.tp_k_head_num))
        # A tree of drafts attends to the prefix and then to its own tokens, which may be listed one by one.
        cascade = options | {"causal": False, "return_softmax_lse": True}
        forms = [(runner.page_size, options)] + [(runner.page_size, cascade), (1, cascade)] * trees
        for (page_size, form), layout in itertools.product(forms, self._layouts()):
            q = self.empty(_BATCH, heads, layer.head_dim, dtype=dtype)
            k = self.empty(_BATCH, page_size, layer.tp_k_head_num, layer.head_dim, dtype=dtype)
            if runner.use_mla_backend:
                latent = layer.v_head_dim
                q, k, v, form = q[..., latent:], k[..., latent:], k[..., :latent], form | {"qv": q[..., :latent]}
            else:
                v = self.empty(*k.shape[:-1], layer.v_head_dim, dtype=dtype)
            places: dict[str, Any] = {"page_table": layout.page_table, "cache_seqlens": layout.lengths}
            queries: dict[str, Any] = {"cu_seqlens_q": layout.query_offsets, "max_seqlen_q": layout.max_queries}
            yield partial(flash_attn_with_kvcache, q, k, v, **places, **queries, **form)
        if trees:
            yield self._merge(layer)

    def mla_calls(self, layer: Any, sinks: Tensor | None, backend: Any) -> Calls:
        cache = self.empty(_BATCH, self._runner.page_size, 1, layer.head_dim, dtype=self._runner.kv_cache_dtype)
        for ragged in self._layouts():
            for layout in (ragged, Layout(ragged.page_table, ragged.lengths, None, ragged.max_queries)):
                q = self.empty(_BATCH * (layout.max_queries or 1), layer.tp_q_head_num, layer.head_dim)
                yield backend.call_on_cache(q, cache, scale_of(layer, cache), layout, layer, sinks)

    def expanded_calls(self, layer: Any, options: dict[str, Any], merged: bool = True) -> Calls:
        """Prefill of an MLA model: the new tokens, then a long prefix in chunks, which are merged."""
        if merged and is_deterministic(self._runner):
            return
        heads, offsets = layer.tp_q_head_num, self._ints(_BATCH + 1)
        q, v = self.empty(_BATCH, heads, layer.head_dim), self.empty(_BATCH, heads, 2 * layer.v_head_dim)
        with_lse = options | {"return_softmax_lse": True}
        forms = [options] + [with_lse, with_lse | {"causal": False, "sinks": None}] * merged
        for form, most in itertools.product(forms, _QUERIES):
            yield partial(flash_attn_varlen_func, q, q, v[..., layer.v_head_dim :], offsets, offsets, most, 2, **form)
        if merged:
            yield self._merge(layer)

    def logits_calls(self) -> Calls:
        page, rows, floats = self._runner.page_size, self._ints(_BATCH), partial(self.empty, dtype=torch.float32)
        indexers = (each for each in self._runner.model.modules() if type(each).__name__ == "Indexer")
        for heads, dim in {(each.n_heads, each.head_dim) for each in indexers}:
            fp8, padded = partial(self.empty, dtype=torch.float8_e4m3fn), max(heads, _FEWEST_PACKED_HEADS)
            q, keys = fp8(_BATCH, padded, dim), (fp8(_BATCH, dim), floats(_BATCH))
            yield partial(indexer.fp8_mqa_logits, q, keys, floats(_BATCH, padded), rows, rows, False)
            q, cache = fp8(_BATCH, 1, heads, dim), self.empty(1, page, 1, dim + 4, dtype=torch.uint8)
            table = self._ints(_BATCH, 1)
            yield partial(indexer.fp8_paged_mqa_logits, q, cache, floats(_BATCH, heads), table, table, None, page)

    def topk_calls(self, backend: Any) -> Calls:
        """The picks become slots by a table of pages, by a table of tokens, or by an offset."""
        page, k, rows = self._runner.page_size, backend.dsa_index_topk, self._ints(_BATCH)
        topk, table = partial(indexer.topk, self.empty(_BATCH, k, dtype=torch.float32), rows, k), self._ints(_BATCH, k)
        yield partial(topk, page_table=table, page_size=page)
        yield partial(topk, page_table=table, page_size=page, row_to_batch=rows, row_starts=rows)
        yield partial(topk, page_table=table, row_to_batch=rows)
        if backend.dsa_kv_cache_store_fp8 and backend.dsa_prefill_impl != "flashmla_kv":
            yield from (partial(topk, offsets=rows, row_starts=starts) for starts in (None, rows))

    def sparse_calls(self, layer: Any, backend: Any) -> Calls:
        """The `dsa` backend has a choice of kernels for prefill and for decode. Three of them reach us."""
        fp8, width, latent = backend.dsa_kv_cache_store_fp8, layer.head_dim, layer.v_head_dim
        automatic = {"flashmla_auto": "flashmla_kv" if fp8 else "flashmla_sparse"}
        chosen = {automatic.get(name, name) for name in (backend.dsa_prefill_impl, backend.dsa_decode_impl)}
        picks, rows = self._ints(_BATCH, 1, backend.dsa_index_topk), self._ints(_BATCH)
        kv = self.empty(_BATCH, 1, 1, width)
        if "flashmla_kv" in chosen:
            q = self.empty(_BATCH, 1, backend.flashmla_kv_num_q_heads, width)
            cache = self.empty(1, self._runner.page_size, 1, backend.kv_cache_dim, dtype=torch.float8_e4m3fn)
            named: dict[str, Any] = {"indices": picks, "kv_format": getattr(backend, "flashmla_kv_format", None)}
            yield partial(flash_mla.flash_mla_with_kvcache, q, cache, None, rows, latent, None, **named)
        if "flashmla_sparse" in chosen:
            q = self.empty(
                _BATCH, max(layer.tp_q_head_num, getattr(backend, "flashmla_sparse_head_padding", 64)), width
            )
            prefill = partial(flash_mla.flash_mla_sparse_fwd, q, kv[:, 0], picks, layer.scaling, latent)
            yield partial(prefill, topk_length=rows, return_log2_lse=True)
        if "fa3" in chosen:
            q = self.empty(_BATCH, layer.tp_q_head_num, width)
            yield partial(
                flash_attn_with_kvcache, q[..., latent:], kv[..., latent:], kv[..., :latent], qv=q[..., :latent],
                only_qv=width == latent, page_table=picks[:, 0], cache_seqlens=rows, causal=True,
                cu_seqlens_q=self._ints(_BATCH + 1), max_seqlen_q=1, num_splits=backend.num_splits,
            )  # fmt: skip

    def vision_calls(self) -> Calls:
        encoders = (m for m in self._runner.model.modules() if _runs_fa3(getattr(m, "qkv_backend", None)))
        sizes = attrgetter("num_attention_heads_per_partition", "num_attention_kv_heads_per_partition", "head_size")
        for heads, kv_heads, head_size in set(map(sizes, encoders)):
            q, k = self.empty(_BATCH, heads, head_size), self.empty(_BATCH, kv_heads, head_size)
            offsets = self._ints(_BATCH + 1)
            yield partial(flash_attn_varlen_func, q, k, k, offsets, offsets, _BATCH, _BATCH)

    def _merge(self, layer: Any) -> "partial[Any]":
        shape = _BATCH, layer.tp_q_head_num
        state = self.empty(*shape, layer.v_head_dim), self.empty(*shape, dtype=torch.float32)
        return partial(merge_state_v2, *state, *state)


def _runs_fa3(vision_backend: object) -> bool:
    return type(vision_backend).__name__ == "VisionFlash3Attention"
