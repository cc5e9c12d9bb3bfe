"""`sgl_fa3` on vLLM's build of FlashAttention 3, as far as a Llama needs it. REAL_FA3 is the binary's path."""

import os

import torch

torch.ops.load_library(os.environ["REAL_FA3"])


def flash_attn_with_kvcache(q, k_cache, v_cache, *rest, out=None, **_):
    """SGLang passes FA3's arguments by position, up to `pack_gqa`."""
    lengths, table, offsets, max_queries = (rest[index] for index in (5, 8, 9, 11))
    scale, causal, window, softcap, splits = (rest[index] for index in (16, 17, 18, 20, 23))
    return torch.ops._vllm_fa3_C.fwd(
        q, k_cache, v_cache, None, None, None, out, offsets, None, None, None, lengths, max_queries, None, table,
        *[None] * 8, scale, causal, *window, softcap, True, None, splits, None, 0, None, 1, 0, None,
    )[0]  # fmt: skip


def get_scheduler_metadata(**_):
    """FA3 then plans inside each call."""


flash_attn_varlen_func = None
