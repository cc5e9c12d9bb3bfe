"""The engines that are run, and their options."""

from dataclasses import dataclass
from pathlib import Path

RELEASES = ("0.5.4", "1.0.1")
_MLA = "fa3", "attn_hal_mla"
OURS, OWN, REAL_FA3 = (*_MLA, "dsa"), "triton", "real_fa3"
TIMED_MODEL = "llama8b"
WAVES = "checked", "timed", "sampled"  # The engines of one wave run side by side, and fit in 80 GB.


@dataclass(frozen=True)
class Job:
    """`task` is check, speculate, deterministic, speed, or start (from an empty Triton cache), also unwarmed.

    It may also be samples (of one long prompt), and shared (the same, with its prefix read once).
    A layer job has no engine, and its `model` is the cache's type.
    """

    release: str
    model: str
    backend: str
    task: str = "check"

    def __str__(self) -> str:
        return f"{self.release}-{self.model}-{self.backend}-{self.task}"

    @property
    def wave(self) -> str:
        if self.task in ("samples", "shared"):
            return "sampled"
        return "timed" if self.task in ("speed", "start", "unwarmed") else "checked"

    def options(self, models: Path, number: int) -> dict[str, object]:
        """For SGLang's `Engine`. `number` keeps its ports apart from those of the engines beside it."""
        speed, old = self.model == TIMED_MODEL, self.release == "0.5.4"
        options = {
            "model_path": str(models / self.model),
            "attention_backend": "fa3" if self.backend == REAL_FA3 else self.backend,
            "host": "127.0.0.1",
            "port": 21000 + number,
            "nccl_port": 22000 + number,
            "dtype": "bfloat16",
            "skip_tokenizer_init": True,
            "grammar_backend": "none",
            "sampling_backend": "pytorch",
            "log_level": "info",
            "random_seed": 0,
            "sleep_on_idle": not speed,
            "mem_fraction_static": 0.95,  # Of what is free. `max_total_tokens` is the real limit.
            "max_total_tokens": 76800 if self.task == "speed" else 32768,
            "max_running_requests": 64,
            "chunked_prefill_size": 8192 if speed else 1024,
            "cuda_graph_max_bs" if old else "cuda_graph_max_bs_decode": 64 if speed else 16,
            "disable_shared_experts_fusion": True,  # 0.5.4 fails on an unquantized DeepSeek-V3 without this.
            "enable_deterministic_inference": self.task == "deterministic",
        }
        if not old:
            options["cuda_graph_max_bs_prefill"] = 64
        if speed:
            options["load_format"] = "dummy"
        if self.task == "speculate":
            options |= {
                "speculative_algorithm": "STANDALONE",
                "speculative_draft_model_path": str(models / "draft"),
                "speculative_num_steps": 3,
                "speculative_eagle_topk": 2,
                "speculative_num_draft_tokens": 6,
            }
        return options


def _on(release: str, model: str, *backends: str, task: str = "check") -> list[Job]:
    return [Job(release, model, backend, task) for backend in backends]


JOBS = [
    *(job for release in RELEASES for job in _on(release, "llama", "fa3", OWN) + _on(release, "deepseek", *_MLA, OWN)),
    *_on("0.5.4", "gemma2", "fa3", OWN),
    *_on("1.0.1", "granite", "fa3", OWN),
    *_on("1.0.1", "llama", "fa3", OWN, task="speculate"),
    *(Job(release, "llama", "fa3", "deterministic") for release in RELEASES),
    *_on("1.0.1", "deepseek", *_MLA, task="deterministic"),
    *(Job("1.0.1", cache, "dsa", "layer") for cache in ("bf16", "fp8")),
    *(Job("1.0.1", model, "fa3", task) for model in ("llama", "deepseek") for task in ("start", "unwarmed")),
    *_on("1.0.1", TIMED_MODEL, "fa3", REAL_FA3, OWN, task="speed"),
    *(Job("1.0.1", TIMED_MODEL, "fa3", task) for task in ("samples", "shared")),
]
