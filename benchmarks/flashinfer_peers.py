"""FlashInfer's decode and MLA wrappers and its XQA kernel as peers, as version 0.6.12 spells them."""

import functools
from typing import Any

import flashinfer
import torch
from torch import Tensor

from attn_hal.bench import Contender, Inputs, NotApplicable, Workload
from attn_hal.bench.contenders import Call
from attn_hal.bench.workload import DTYPES

_WORKSPACE_BYTES = 512 << 20
_XQA_PAGES = (16, 32, 64, 128)


@functools.cache
def _workspace(user: str, device: torch.device) -> Tensor:
    """XQA keeps semaphores in its own, which must start at 0."""
    return torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=device)


def _page_lists(w: Workload, table: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The table in CSR form: offsets, pages, and each sequence's keys."""
    lengths = table.new_tensor(w.kv_lengths)
    counts = (lengths + w.page - 1) // w.page
    offsets = torch.nn.functional.pad(counts.cumsum(0, dtype=torch.int32), (1, 0))
    return offsets, table[torch.arange(table.shape[1], device=table.device) < counts[:, None]], lengths


def _decode_query(x: Inputs) -> Tensor:
    """Both decode kernels take a 16-bit q beside an FP8 cache. It holds the same numbers."""
    w = x.workload
    if w.call != "kvcache" or x.max_q > 1 or w.dim != w.dim_v or DTYPES[w.dtype].itemsize != 2:
        raise NotApplicable("takes only 16-bit decode and MLA")
    return x.q.to(DTYPES[w.dtype])


# A row's copies share their table, and so one plan, as a model's layers do.
@functools.lru_cache(maxsize=1)
def _decode_plan(w: Workload, table: Tensor, cache_dtype: torch.dtype) -> Any:
    offsets, pages, lengths = _page_lists(w, table)
    workspace = _workspace("wrappers", table.device)
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, use_tensor_cores=True, backend="fa2")
    wrapper.plan(
        offsets, pages, (lengths - 1) % w.page + 1, w.heads, w.kv_heads, w.dim, w.page,
        window_left=w.window, logits_soft_cap=w.softcap, q_data_type=DTYPES[w.dtype], kv_data_type=cache_dtype,
    )  # fmt: skip
    return wrapper


def decode_wrapper(x: Inputs) -> Call:
    q, w = _decode_query(x), x.workload
    if w.sinks or w.dim not in (64, 128, 256):
        raise NotApplicable("has no sinks, and only head sizes 64, 128 and 256")
    return functools.partial(_decode_plan(w, x.page_table, x.k.dtype).run, q, (x.k, x.v))


def xqa(x: Inputs) -> Call:
    q, w = _decode_query(x), x.workload
    if w.page not in _XQA_PAGES or w.dim % 16 or w.dim > 256 or w.softcap:
        raise NotApplicable("takes only pages of 16 to 128 and head sizes in 16s up to 256, and has no softcap")
    return functools.partial(
        flashinfer.decode.xqa_batch_decode_with_kv_cache,
        q, (x.k, x.v), _workspace("xqa", q.device), x.page_table, x.kv_lengths.view(torch.uint32), x.max_kv,
        bmm1_scale=x.scale, window_left=w.window, sinks=None if x.sinks is None else x.sinks.float(),
    )  # fmt: skip


@functools.lru_cache(maxsize=1)
def _mla_plan(w: Workload, table: Tensor, cu_seqlens_q: Tensor, scale: float) -> Any:
    wrapper = flashinfer.BatchMLAPagedAttentionWrapper(_workspace("wrappers", table.device), backend="fa3")
    sizes, dtype = (w.heads, w.dim_v, w.dim - w.dim_v, w.page), DTYPES[w.dtype]
    wrapper.plan(cu_seqlens_q, *_page_lists(w, table), *sizes, w.causal, scale, dtype, dtype)
    return wrapper


def mla_wrapper(x: Inputs) -> Call:
    w = x.workload
    if w.call != "mla" or x.k.element_size() != 2 or (w.dim, w.dim_v) != (576, 512):
        raise NotApplicable("takes only 16-bit decode and MLA")
    q_rope, k_rope, latent, q_latent = x.split_latent()
    wrapper = _mla_plan(w, x.page_table, x.cu_seqlens_q, x.scale)
    return functools.partial(wrapper.run, q_latent, q_rope, latent[:, :, 0], k_rope[:, :, 0])


PEERS = [
    Contender("FlashInfer", decode_wrapper, variant="decode wrapper"),
    Contender("FlashInfer", xqa, variant="XQA"),
    Contender("FlashInfer", mla_wrapper, variant="MLA wrapper"),
]
