"""A Llama-shaped model decodes inside one CUDA graph, replayed as its sequences grow."""

import copy

import pytest
import torch
from transformers import StaticCache

import attn_hal
from examples.generate import Engine, Sequence
from tests.models.tiny import padded_batch, tiny_model

STEPS = 40


@pytest.fixture
def llama(gpu_target):
    shape = {"hidden_size": 256, "num_attention_heads": 8, "head_dim": 64, "initializer_range": 0.08}
    with torch.no_grad(), attn_hal.use(gpu_target.provider, "triton"):  # No vendor appends.
        yield tiny_model("llama", **shape).to(gpu_target.device, torch.float16)


def run_steps(step, captured):
    """A step reads and updates the same tensors each time. The first runs uncaptured, to compile the kernels."""
    results = [step().clone()]
    if not captured:
        return torch.stack(results + [step().clone() for _ in range(STEPS - 1)], 1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step()
    for _ in range(STEPS - 1):
        graph.replay()
        results.append(result.clone())
    return torch.stack(results, 1)


def eager_logits(model, ids, mask=None):
    """Of transformers' own attention in float32, over the whole text at once."""
    reference = copy.deepcopy(model).float()
    reference.set_attn_implementation("eager")
    return reference(ids, attention_mask=mask).logits[:, -STEPS:]


def test_paged_tokens_equal_the_uncaptured_run(llama):
    prompts = [[3], [1 + i % 90 for i in range(150)], [7, 8, 9, 10, 11]]

    def generate(captured):
        engine, sequences = Engine(llama, 48, 16), [Sequence(prompt) for prompt in prompts]
        for sequence in sequences:
            sequence.pages = [engine.free_pages.pop() for _ in range(16)]
        first = engine.forward(engine.schedule(sequences))
        for sequence, token in zip(sequences, first.tolist(), strict=True):
            sequence.cached, sequence.generated = len(sequence.prompt), [token]
        inputs = engine.schedule(sequences)

        def step():
            tokens = engine.forward(inputs)
            inputs.tokens.copy_(tokens)
            inputs.positions += 1
            inputs.cached += 1
            return tokens

        return torch.cat([first[:, None], run_steps(step, captured)], 1)

    tokens = generate(captured=True)
    assert torch.equal(tokens, generate(captured=False))
    for prompt, row in zip(prompts, tokens, strict=True):
        logits = eager_logits(llama, torch.cat([row.new_tensor(prompt), row[:-1]])[None])[0]
        # Rounding may only settle a near tie.
        assert (logits.amax(-1) - logits.gather(1, row[1:, None])[:, 0]).max() < 0.05


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@pytest.mark.parametrize("side", ["none", "left"])
def test_static_cache_logits_match_eager(llama, side):
    text, mask = (t.to(llama.device) for t in padded_batch(side, (STEPS + 30, STEPS + 3)).values())
    mask = mask if side == "left" else None
    llama.set_attn_implementation("attn_hal")
    options = {"past_key_values": StaticCache(llama.config, max_cache_len=text.shape[1]), "attention_mask": mask}
    llama(text[:, :-STEPS], **options)
    position = torch.full((2, 1), text.shape[1] - STEPS, device=llama.device)

    def step():
        logits = llama(text.gather(1, position), position_ids=position, **options).logits[:, 0]
        position.add_(1)
        return logits

    expected = eager_logits(llama, text, mask)
    error = (run_steps(step, captured=True) - expected).norm(dim=-1)
    assert (error < 0.02 * expected.norm(dim=-1)).all()
