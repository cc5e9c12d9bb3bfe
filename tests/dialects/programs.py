"""The calls that programs make of `flash_attn`. Importing this runs them, so it needs the aliases."""

import torch
from flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
from flash_attn.bert_padding import pad_input, unpad_input

from tests.dialects.plain import assert_same, offsets, plain, plain_varlen, randn


@torch.inference_mode()
def a_small_engine():
    """As nano-vllm: a prefill on a cached prefix, and a decode, with every argument by name."""
    q, k, v = randn((13, 4, 16), (27, 2, 16), (27, 2, 16))
    table = torch.tensor([[2, 0], [3, -1]], dtype=torch.int32)
    caches = torch.full((2, 4, 16, 2, 16), torch.nan)
    caches.flatten(1, 2)[:, [*range(32, 48), *range(4), *range(48, 55)]] = torch.stack([k, v])
    expected = plain_varlen(q, k, v, [6, 7], [20, 7], causal=True, softmax_scale=0.2)[0]
    options = {"softmax_scale": 0.2, "causal": True, "block_table": table}
    lengths = {"max_seqlen_q": 7, "cu_seqlens_q": offsets([6, 7]), "max_seqlen_k": 20, "cu_seqlens_k": offsets([20, 7])}
    assert_same(flash_attn_varlen_func(q, *caches, **lengths, **options), expected)
    out = flash_attn_with_kvcache(q[[5, 12], None], *caches, cache_seqlens=offsets([20, 7]).diff(), **options)
    assert_same(out[:, 0], expected[[5, 12]])


def a_step_of_fine_tuning():
    x, weight = randn((2, 9, 24), (24, 3 * 24))
    mask = torch.arange(9) >= torch.tensor([[0], [4]])
    qkv = (x @ weight * 0.2).unflatten(-1, (3, 2, 12))
    rows, indices, cuts, longest, _ = unpad_input(qkv, mask)
    out = pad_input(flash_attn_varlen_func(*rows.unbind(1), cuts, cuts, longest, longest, causal=True), indices, 2, 9)
    first, second = (plain(*each.unbind(2), causal=True)[0] for each in (qkv[:1], qkv[1:, 4:]))
    assert_same(out, torch.cat([first, torch.cat([torch.zeros(1, 4, 2, 12), second], 1)]), [x, weight])


a_small_engine()
a_step_of_fine_tuning()
