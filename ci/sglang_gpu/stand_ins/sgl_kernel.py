"""Stands in for sgl-kernel, which is left out for its size, with plain torch. No attention is done here."""

import sys
from types import SimpleNamespace

import torch

from tests.engines.with_sglang import absent_packages

__version__, __path__ = "0", []


def rmsnorm(x, weight, eps=1e-6, **_):
    return torch.nn.functional.rms_norm(x, weight.shape, weight, eps)


def fused_add_rmsnorm(x, residual, weight, eps=1e-6, **_):
    x.copy_(rmsnorm(residual.add_(x), weight, eps))


def concat_mla_k(k, k_nope, k_rope):
    torch.cat([k_nope, k_rope.expand(-1, k.shape[1], -1)], dim=-1, out=k)


def dsv3_fused_a_gemm(a, b):
    return a @ b


def weak_ref_tensor(tensor):
    return tensor.detach()


def __getattr__(name):
    if name.startswith("__") or name in ("attention", "flash_attn", "flash_mla", "scalar_type"):
        raise AttributeError(name)

    def missing(*args, **kwargs):
        raise NotImplementedError(f"sgl_kernel.{name} has no stand-in")

    return missing


sys.modules["sgl_kernel.utils"] = SimpleNamespace(is_arch_support_pdl=lambda: torch.cuda.get_device_capability()[0] > 8)
_IMPORTED = "allreduce gemm kvcacheio mamba moe quantization sparse_flash_attn speculative top_k"
absent_packages.make_inert(*(f"sgl_kernel.{name}" for name in _IMPORTED.split()))
absent_packages.describe_no_missing_ops(torch)
