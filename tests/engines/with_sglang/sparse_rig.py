"""SGLang 1's real `dsa` indexer, attention backend and pools run a prefill and decodes, which float64 then checks.

Usage: attn-hal run -- python -m tests.engines.with_sglang.sparse_rig DEVICE CACHE, where CACHE is bf16 or fp8.
It is a process of its own because, on a CPU, SGLang's Triton kernels need TRITON_INTERPRET=1 from the start.
"""

import importlib
import sys
import time
from types import SimpleNamespace
from unittest import mock

import torch
from sglang.kernels.ops.attention import utils as attention_utils
from sglang.kernels.ops.attention.dsv4 import topk as jit_topk
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.layers.attention.dsa import dsa_indexer
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache.memory_pool import DSATokenToKVPool, ReqToTokenPool
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.model_executor.forward_context import ForwardContext, set_forward_context
from sglang.srt.runtime_context import get_context, get_parallel

from attn_hal.engines.dropin.topk import plan_topk_v2
from attn_hal.hal.formats import V32

LATENT, ROPE, HEADS, INDEX_HEADS, INDEX_DIM, HIDDEN = 512, 64, 64, 32, 128, 64
PAGE, CONTEXT, REQUESTS, TOPK, FP8 = 64, 256, 3, 64, torch.float8_e4m3fn


class _OnDeviceZero(torch.Tensor):
    """A CPU tensor whose device has an index. Its slices are plain tensors."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    device = torch.device("cpu", 0)


def let_the_indexer_run_on_a_cpu():
    """It refuses every device but CUDA, ROCm and XPU, and asks CUDA about memory. These are all of the obstacles."""
    dsa_indexer._is_cuda = True
    dsa_indexer.Indexer._project_head_gates = lambda self, x: self.weights_proj(x)[0].float()
    dsa_indexer.Indexer._get_mqa_logits_budget_bytes = lambda *_: 1 << 30
    ragged = dsa_indexer.Indexer._get_topk_ragged
    dsa_indexer.Indexer._get_topk_ragged = lambda self, batch, layer, q, *rest, **named: ragged(
        self, batch, layer, q.as_subclass(_OnDeviceZero), *rest, **named
    )
    torch.cuda.get_device_capability = lambda *_: (9, 0)


class Rig:
    """One layer of DeepSeek V3.2. The indexer has no rotation and no Hadamard transform, which nvcc would build."""

    def __init__(self, device, fp8):
        self.device, self.fp8 = device, fp8
        prefill, decode = ("flashmla_kv", "flashmla_kv") if fp8 else ("flashmla_sparse", "fa3")  # Hopper's defaults.
        get_context().override_server_args(
            device=device, page_size=PAGE, dsa_prefill_backend=prefill, dsa_decode_backend=decode
        ).install()
        get_parallel().override_permanently(attn_dcp_rank=0, attn_tp_rank=0)
        config = SimpleNamespace(
            architectures=["DeepseekV32ForCausalLM"], index_topk=TOPK, index_rope_dim=0, index_apply_hadamard=False
        )
        dtype, width = (FP8, V32.token_bytes) if fp8 else (torch.bfloat16, LATENT + ROPE)
        self.requests = ReqToTokenPool(REQUESTS + 1, CONTEXT, device, False)
        self.pool = DSATokenToKVPool(REQUESTS * CONTEXT, PAGE, LATENT, dtype, ROPE, 1, device, INDEX_DIM, False, width)
        pages = torch.randperm(REQUESTS * CONTEXT // PAGE) + 1
        self.slots = self.requests.req_to_token
        self.slots[1 : REQUESTS + 1, :CONTEXT] = (pages[:, None] * PAGE + torch.arange(PAGE)).view(REQUESTS, CONTEXT)
        model = SimpleNamespace(
            hf_config=config,
            num_attention_heads=HEADS,
            qk_nope_head_dim=128,
            kv_lora_rank=LATENT,
            qk_rope_head_dim=ROPE,
        )
        self.layer = RadixAttention(HEADS, LATENT + ROPE, 0.07, 1, 0, v_head_dim=LATENT)
        self.indexer = dsa_indexer.Indexer(
            HIDDEN, INDEX_HEADS, INDEX_DIM, 0, TOPK, HIDDEN, CONTEXT, 10000.0, 0, "ue8m0", config=config
        )
        self.indexer.k_norm = torch.nn.LayerNorm(INDEX_DIM)  # SGLang's needs FlashInfer.
        self.indexer.to(device, torch.bfloat16)
        for weight in self.indexer.parameters():
            weight.normal_()
        runner = SimpleNamespace(
            device=device, page_size=PAGE, model_config=model, kv_cache_dtype=dtype, req_to_token_pool=self.requests,
            token_to_kv_pool=self.pool, is_draft_worker=False, hisparse_coordinator=None, runner_ids=None,
            model=torch.nn.Sequential(self.indexer, self.layer), dtype=torch.bfloat16, use_mla_backend=True,
        )  # fmt: skip
        self.backend = ATTENTION_BACKENDS["dsa"](runner)
        self.backend.supports_mha_one_shot = False  # It would serve so short a prompt densely.
        set_forward_context(ForwardContext(self.backend))

    def batch(self, mode, cached, new):
        rows = list(range(REQUESTS, REQUESTS - len(cached), -1))
        lengths = torch.tensor(cached) + torch.tensor(new)
        positions = torch.cat([torch.arange(start, end) for start, end in zip(cached, lengths, strict=True)])
        owners = torch.tensor(rows).repeat_interleave(torch.tensor(new))
        return ForwardBatch(
            forward_mode=ForwardMode[mode], batch_size=len(rows), input_ids=None,
            req_pool_indices=torch.tensor(rows, device=self.device), positions=positions.to(self.device),
            seq_lens=lengths.to(self.device), seq_lens_cpu=lengths, seq_lens_sum=int(lengths.sum()),
            out_cache_loc=self.slots[owners, positions].long(), extend_num_tokens=sum(new),
            extend_seq_lens=torch.tensor(new, dtype=torch.int32, device=self.device), extend_seq_lens_cpu=new,
            extend_prefix_lens_cpu=cached,
        )  # fmt: skip

    def inputs(self, tokens):
        shapes = (HIDDEN,), (HIDDEN,), (HEADS, LATENT), (HEADS, ROPE), (1, LATENT), (1, ROPE)
        return [torch.randn(tokens, *shape).to(self.device, torch.bfloat16) for shape in shapes]

    def forward(self, batch, inputs):
        """The output and the picked slots, with the FP8 queries and head weights that the indexer scored by.

        It scores nothing where every key is picked.
        """
        x, q_lora, q, q_rope, k, k_rope = inputs
        name = "_get_topk_paged" if batch.forward_mode.is_decode() else "_get_topk_ragged"
        with mock.patch.object(self.indexer, name, wraps=getattr(self.indexer, name)) as scoring:
            picked = self.indexer.forward_cuda(x, q_lora, batch.positions, batch, 0)
        out = self.backend.forward(q, k, k, self.layer, batch, q_rope=q_rope, k_rope=k_rope, topk_indices=picked)
        return out, picked, *(scoring.call_args.args[2:4] if scoring.called else (x, x))

    def check(self, batch, inputs, out, picked, index_q, weights):
        """Keys are read from the pools as they lie, so SGLang's own rounding of them plays no part."""
        values, scales = self.pool.get_index_k_with_scale_buffer(0).cpu().tensor_split([PAGE * INDEX_DIM], 1)
        index_k = values.view(FP8).double().view(-1, INDEX_DIM) * scales.view(torch.float32).reshape(-1, 1)
        cache = self.pool.get_key_buffer(0).cpu()[:, 0]
        cache = V32.decode(cache.view(torch.uint8), torch.float64) if self.fp8 else cache.double()
        new = torch.cat(inputs[4:], -1)[:, 0].cpu()
        assert (cache[batch.out_cache_loc.cpu()] - new).norm() < 0.06 * new.norm()
        owners = batch.req_pool_indices.repeat_interleave(batch.extend_seq_lens)
        tensors = owners, batch.positions, torch.cat(inputs[2:4], -1), out, picked, index_q, weights
        for owner, position, q, found, slots, query, weight in zip(*(each.cpu() for each in tensors), strict=True):
            seen = self.slots[owner, : position + 1].cpu()
            chosen = torch.isin(seen, slots)
            assert chosen.sum() == (slots >= 0).sum() == min(TOPK, len(seen))
            if not chosen.all():
                logits = weight.double().flatten() @ (query.double() @ index_k[seen].T).relu()
                assert logits[chosen].min() > logits[~chosen].max() - 1e-3 * logits.abs().max()
            keys = cache[seen[chosen]]
            right = (q.double() @ keys.T * self.layer.scaling).softmax(-1) @ keys[:, :LATENT]
            assert (found.view_as(right) - right).norm() < 0.01 * right.norm()

    def eager(self, mode, cached, new):
        batch, inputs = self.batch(mode, cached, new), self.inputs(sum(new))
        self.backend.init_forward_metadata(batch)
        self.check(batch, inputs, *self.forward(batch, inputs))
        print(f"{mode} of {new} tokens on {cached} agrees with float64", flush=True)

    def replays(self, steps):
        """Captured on sequences of one token, as SGLang captures."""
        self.backend.init_cuda_graph_state(REQUESTS, REQUESTS)
        captured, inputs = self.batch("DECODE", [0] * REQUESTS, [1] * REQUESTS), self.inputs(REQUESTS)
        captured.out_cache_loc.zero_()
        self.backend.init_forward_metadata_out_graph(captured, in_capture=True)
        self.forward(captured, inputs)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            results = self.forward(captured, inputs)
        for cached in steps:
            batch = self.batch("DECODE", cached, [1] * REQUESTS)
            captured.out_cache_loc.copy_(batch.out_cache_loc)
            for each in inputs:
                each.normal_()
            self.backend.init_forward_metadata_out_graph(batch)
            graph.replay()
            self.check(batch, inputs, *results)
            print(f"A replay on {cached} agrees with float64", flush=True)


@torch.no_grad()
def main(device, cache):
    """Returns when the backend was ready."""
    torch.manual_seed(0)
    store = importlib.import_module("sglang.kernels.ops.kvcache.set_mla_kv_buffer")
    # SGLang then takes its Triton kernels and plain torch, and not those that nvcc builds.
    dsa_indexer.can_use_dsa_fused_store = store.can_use_set_mla_kv_buffer = lambda *_: False
    attention_utils._is_cuda = False
    jit_topk.plan_topk_v2 = plan_topk_v2
    if device == "cpu":
        let_the_indexer_run_on_a_cpu()
    rig = Rig(device, cache == "fp8")
    ready_at = time.time()
    rig.eager("EXTEND", [0, 0], [9, 3])
    rig.eager("EXTEND", [9, 3, 0], [91, 60, 5])
    rig.eager("EXTEND", [100, 63], [27, 3])
    rig.eager("DECODE", [127, 66, 5], [1, 1, 1])
    if device == "cuda":
        rig.replays([[128, 67, 6], [129, 68, 7]])
    return ready_at


if __name__ == "__main__":
    main(*sys.argv[1:])
