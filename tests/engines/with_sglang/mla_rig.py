"""Our MLA backend among SGLang's real pools, layer and batch classes, with no model or scheduler around them."""

from types import SimpleNamespace

import torch
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache.memory_pool import MLATokenToKVPool, ReqToTokenPool
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.speculative.draft_utils import DraftBackendFactory

LATENT, ROPE, HEADS, DRAFTS, REQUESTS = 512, 64, 16, 4, 5
WIDTH = LATENT + ROPE


class Rig:
    """Requests own shuffled pages, and every slot that nothing has written holds NaN. Row 0 is SGLang's padding."""

    def __init__(self, device="cpu", dtype=torch.float32, cache_dtype=None, page=64, scale=None, context=256, **layer):
        deterministic = layer.pop("deterministic", False)
        torch.manual_seed(0)
        self.device, self.dtype, self.cache_dtype, self.scale = device, dtype, cache_dtype or dtype, scale or 1.0
        slots = REQUESTS * context
        self.requests = ReqToTokenPool(REQUESTS + 1, context, device, False)
        self.pool = MLATokenToKVPool(slots, page, self.cache_dtype, LATENT, ROPE, 1, device, False)
        pages = torch.randperm(slots // page) + 1
        self.requests.req_to_token[1:] = (pages[:, None] * page + torch.arange(page)).view(REQUESTS, context)
        self.pool.get_key_buffer(0)[page:] = torch.tensor(torch.nan).to(self.cache_dtype)
        self.layer = RadixAttention(HEADS, WIDTH, 0.07, 1, 0, v_head_dim=LATENT, **layer)
        if scale:
            self.layer.k_scale, self.layer.k_scale_float = torch.tensor(scale, device=device), scale
        self.arguments = SimpleNamespace(
            attention_backend="dcu_mla",
            decode_attention_backend=None,
            prefill_attention_backend=None,
            enable_deterministic_inference=deterministic,
            speculative_attention_mode="prefill",
            speculative_eagle_topk=1,
            speculative_num_draft_tokens=DRAFTS,
        )
        self.runner = SimpleNamespace(
            use_mla_backend=True,
            model=torch.nn.Sequential(self.layer),
            dtype=dtype,
            server_args=self.arguments,
            model_config=SimpleNamespace(kv_lora_rank=LATENT, qk_rope_head_dim=ROPE),
            page_size=page,
            kv_cache_dtype=self.cache_dtype,
            req_to_token_pool=self.requests,
            token_to_kv_pool=self.pool,
        )
        self.backend = ATTENTION_BACKENDS["attn_hal_mla"](self.runner)
        self.drafts = DraftBackendFactory(self.arguments, self.runner, 1, DRAFTS - 1)
        # Every token's latent, by request and position.
        self.latents = torch.randn(REQUESTS + 1, context, 1, WIDTH).to(device, dtype)

    def stored(self, latents):
        limit = torch.finfo(self.cache_dtype).max
        return (latents / self.scale).clamp(-limit, limit).to(self.cache_dtype)

    def step(self, mode, cached, new, uncounted=0):
        """Put `cached` tokens of each request in the cache, and make the batch and inputs that add `new` more."""
        rows = list(range(REQUESTS, REQUESTS - len(cached), -1))
        cache, slots = self.pool.get_key_buffer(0), self.requests.req_to_token.long()
        for row, count in zip(rows, cached, strict=True):
            cache.view(torch.uint8)[slots[row, :count]] = self.stored(self.latents[row, :count]).view(torch.uint8)
        spans = [(row, slice(start, start + count)) for row, start, count in zip(rows, cached, new, strict=True)]
        lengths = torch.tensor([span.stop - uncounted for _, span in spans])
        batch = ForwardBatch(
            forward_mode=ForwardMode[mode],
            batch_size=len(rows),
            input_ids=None,
            req_pool_indices=torch.tensor(rows, device=self.device),
            seq_lens=lengths.to(self.device),
            seq_lens_cpu=lengths,
            seq_lens_sum=int(lengths.sum()),
            out_cache_loc=torch.cat([slots[span] for span in spans]),
            extend_seq_lens=torch.tensor(new, dtype=torch.int32, device=self.device),
            extend_seq_lens_cpu=new,
            req_to_token_pool=self.requests,
            token_to_kv_pool=self.pool,
        )
        q = torch.randn(sum(new), HEADS, WIDTH).to(self.device, self.dtype)
        return SimpleNamespace(batch=batch, q=q, k=torch.cat([self.latents[span] for span in spans]), spans=spans)

    def forward(self, backend, step, **keywords):
        step.batch.attn_backend = backend
        return self.layer(step.q, step.k, step.k[..., :LATENT], step.batch, **keywords)

    def eager(self, backend, step, **keywords):
        backend.init_forward_metadata(step.batch)
        return self.forward(backend, step, **keywords)

    def expected(self, step, sinks=None):
        """Float64 attention over the values that the cache can hold."""
        queries, results = iter(step.q.double()), []
        window, cap = self.layer.sliding_window_size, self.layer.logit_cap
        for row, span in step.spans:
            keys = self.stored(self.latents[row, : span.stop, 0]).double() * self.scale
            for position, q in zip(range(span.start, span.stop), queries, strict=False):
                seen = keys[max(0, position - window) if window >= 0 else 0 : position + 1]
                scores = q @ seen.T * self.layer.scaling
                scores = cap * (scores / cap).tanh() if cap else scores
                scores = scores if sinks is None else torch.cat([scores, sinks[:, None]], dim=1)
                results.append(scores.softmax(-1)[:, : len(seen)] @ seen[:, :LATENT])
        return torch.stack(results).flatten(1)

    def check(self, out, step, sinks=None):
        expected = self.expected(step, sinks)
        assert out.shape == expected.shape and out.dtype == self.dtype
        error = (out - expected).norm(dim=1) / expected.norm(dim=1)
        assert error.max() < (1e-4 if self.dtype == torch.float32 else 1e-2)
