"""Serves several prompts at once from a paged KV cache, as an inference engine does.

    python examples/generate.py ["a prompt" "another" ...] [--check]

transformers supplies the weights and the layers. Each step packs every running prompt's new tokens into one row, and
one attn_hal call in each layer writes their keys and values to the pages and attends to them.
"""

import itertools
import math
import time
from dataclasses import dataclass, field
from enum import Enum
from typing import Annotated, Any

import torch
import typer
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel
from transformers.utils import logging

import attn_hal
from attn_hal.flash_attn import flash_attn_with_kvcache

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "What is the capital of France?",
    "Write a short poem about the sea.",
    "I have flour, eggs, milk and a little sugar in my kitchen, and twenty minutes to spare. What can I cook?",
    "Explain gravity to a five-year-old in two sentences.",
]
# These have plain causal attention, but for a window that they pass by keyword. `attn_hal.transformers` takes others.
ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3")


@dataclass
class Sequence:
    prompt: list[int]
    generated: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    cached: int = 0

    @property
    def new_tokens(self) -> list[int]:
        return (self.prompt + self.generated)[self.cached :]


@dataclass
class Step:
    """The inputs of one forward pass."""

    tokens: Tensor
    positions: Tensor
    cu_seqlens: Tensor
    cached: Tensor
    page_table: Tensor
    longest: int


class Engine:
    """Greedy decoding, with pages handed out as sequences grow and taken back when they end."""

    def __init__(self, model: PreTrainedModel, pages: int, page_size: int) -> None:
        config = model.config
        if config.model_type not in ARCHITECTURES:
            raise ValueError(f"the model is a {config.model_type}, expected one of: {', '.join(ARCHITECTURES)}")
        head_size = model.model.layers[0].self_attn.head_dim
        shape = (config.num_hidden_layers, 2, pages, page_size, config.num_key_value_heads, head_size)
        self.cache = torch.empty(shape, dtype=model.dtype, device=model.device)
        self.model, self.page_size, self.free_pages = model, page_size, list(range(pages))
        self.providers: dict[str, str | None] = {}
        AttentionInterface.register("paged_attn_hal", attend)
        model.set_attn_implementation("paged_attn_hal")

    def schedule(self, running: list[Sequence]) -> Step:
        def ints(values: list[Any]) -> Tensor:
            return torch.tensor(values, dtype=torch.int32, device=self.cache.device)

        counts = [len(s.new_tokens) for s in running]
        for sequence, count in zip(running, counts, strict=True):
            while len(sequence.pages) * self.page_size < sequence.cached + count:
                sequence.pages.append(self.free_pages.pop())
        width = max(len(s.pages) for s in running)
        return Step(
            tokens=ints([[token for s in running for token in s.new_tokens]]),
            positions=ints([[s.cached + i for s in running for i in range(len(s.new_tokens))]]),
            cu_seqlens=ints([0, *itertools.accumulate(counts)]),
            cached=ints([s.cached for s in running]),
            page_table=ints([s.pages + [-1] * (width - len(s.pages)) for s in running]),
            longest=max(counts),
        )

    def forward(self, step: Step) -> Tensor:
        """Each sequence's next token. Nothing here waits for the device, so it can be captured in a CUDA graph."""
        inputs = {"input_ids": step.tokens, "position_ids": step.positions, "logits_to_keep": step.cu_seqlens[1:] - 1}
        return self.model(**inputs, use_cache=False, engine=self, step=step).logits[0].argmax(-1)

    @torch.inference_mode()
    def generate(self, prompts: list[list[int]], max_new_tokens: int, stop: list[int]) -> list[list[int]]:
        running = sequences = [Sequence(prompt) for prompt in prompts]
        while running:
            for sequence, token in zip(running, self.forward(self.schedule(running)).tolist(), strict=True):
                sequence.cached += len(sequence.new_tokens)
                sequence.generated.append(token)
                if token in stop or len(sequence.generated) == max_new_tokens:
                    self.free_pages += sequence.pages
                    sequence.pages = []
            running = [sequence for sequence in running if sequence.pages]
        return [sequence.generated for sequence in sequences]


def attend(
    layer: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, *, engine: Engine, step: Step, **options: Any
) -> tuple[Tensor, None]:
    """Called by every layer, with q, k and v as (1, heads, tokens, head size)."""
    q, k, v = (states[0].transpose(0, 1) for states in (q, k, v))
    tensors = q, *engine.cache[layer.layer_idx], k, v
    arguments = {
        "cache_seqlens": step.cached,
        "page_table": step.page_table,
        "cu_seqlens_q": step.cu_seqlens,
        "cu_seqlens_k_new": step.cu_seqlens,
        "max_seqlen_q": step.longest,
        "softmax_scale": options["scaling"],
        "causal": True,
        "window_size": ((options.get("sliding_window") or 0) - 1, -1),
    }
    phase = "decode" if step.longest == 1 else "prefill"
    if phase not in engine.providers:
        engine.providers[phase] = attn_hal.explain(flash_attn_with_kvcache, *tensors, **arguments).provider
    return flash_attn_with_kvcache(*tensors, **arguments)[None], None


def eager_tokens(model: PreTrainedModel, prompt: list[int], max_new_tokens: int) -> list[int]:
    """What transformers' own attention generates for one prompt alone."""
    model.set_attn_implementation("eager")
    ids = torch.tensor([prompt], device=model.device)
    greedy = {"do_sample": False, "repetition_penalty": 1.0, "max_new_tokens": max_new_tokens}
    return model.generate(ids, attention_mask=torch.ones_like(ids), **greedy)[0, len(prompt) :].tolist()


class Dtype(str, Enum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


def main(
    prompts: Annotated[list[str] | None, typer.Argument(help="Default: four of different lengths.")] = None,
    model: Annotated[str, typer.Option(help="A name on the Hugging Face hub, or a folder.")] = MODEL,
    device: Annotated[str | None, typer.Option(help="Default: a GPU if there is one.")] = None,
    dtype: Annotated[Dtype | None, typer.Option(help="Default: bfloat16 on a GPU, else float32.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 48,
    page_size: Annotated[int, typer.Option(min=1)] = 16,
    check: Annotated[bool, typer.Option("--check", help="Compare with eager attention, in float32.")] = False,
) -> None:
    """Generate from several prompts at once through a paged cache."""
    prompts = prompts or PROMPTS
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    dtype = dtype or (Dtype.float32 if check or device == "cpu" else Dtype.bfloat16)
    if check and dtype is not Dtype.float32:
        raise typer.BadParameter("--check needs float32: in 16 bits, rounding alone changes the tokens")
    logging.disable_progress_bar()
    try:
        tokenizer = AutoTokenizer.from_pretrained(model)
        network = AutoModelForCausalLM.from_pretrained(model, dtype=dtype.value).to(device)
        texts = prompts
        if tokenizer.chat_template:
            chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
            texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
        encoded = tokenizer(texts, add_special_tokens=not tokenizer.chat_template).input_ids
        if not all(encoded):
            raise ValueError("a prompt is empty")
        engine = Engine(network, sum(math.ceil((len(ids) + max_new_tokens) / page_size) for ids in encoded), page_size)
    except (AssertionError, OSError, RuntimeError, ValueError) as error:
        raise SystemExit(f"Error: can't run {model} on {device}: {error}") from None
    eos = network.generation_config.eos_token_id
    stop = eos if isinstance(eos, list) else [eos]

    engine.generate(encoded, 2, stop)  # A GPU compiles its kernels here, outside the timing.
    start = time.perf_counter()
    generated = engine.generate(encoded, max_new_tokens, stop)
    seconds = time.perf_counter() - start

    for prompt, tokens in zip(prompts, generated, strict=True):
        print(f"> {prompt}\n{tokenizer.decode(tokens, skip_special_tokens=True)}\n")
    providers = ", ".join(f"{name} ({phase})" for phase, name in engine.providers.items())
    count = sum(map(len, generated))
    print(f"provider: {providers}; {device}, {dtype.value}, pages of {page_size}")
    print(f"{count} tokens in {seconds:.2f} s: {count / seconds:.1f} tokens per second")
    if check:
        if generated != [eager_tokens(network, ids, max_new_tokens) for ids in encoded]:
            raise SystemExit("The tokens differ from those of transformers' eager attention.")
        print("The tokens equal those of transformers' eager attention.")


if __name__ == "__main__":
    typer.run(main)
