"""An unmodified vLLM on this CPU, in this process and on loopback."""

import contextlib

VARIABLES = {
    "VLLM_PLUGINS": "attn_hal",
    "VLLM_HOST_IP": "127.0.0.1",  # Otherwise it opens a socket toward a public address to learn its own.
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_USE_V2_MODEL_RUNNER": "0",  # It needs triton-cpu.
}


@contextlib.contextmanager
def engine(folder, **options):
    import vllm
    from vllm.distributed import cleanup_dist_env_and_memory

    defaults = {"dtype": "float32", "max_model_len": 256, "kv_cache_memory_bytes": 256 << 20, "max_num_seqs": 8}
    try:
        yield vllm.LLM(folder, enforce_eager=True, skip_tokenizer_init=True, **defaults | options)
    finally:
        cleanup_dist_env_and_memory()


def generate(llm, prompts, count):
    import vllm

    greedy = vllm.SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, logprobs=0, detokenize=False)
    return llm.generate([{"prompt_token_ids": each} for each in prompts], greedy, use_tqdm=False)
