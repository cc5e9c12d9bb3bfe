"""Hugging Face transformers on attn_hal: call `register()`, then load a model with `attn_implementation="attn_hal"`."""

import inspect

__all__ = ["register"]


def register(*, strict: bool = False) -> None:
    """Make `attn_implementation="attn_hal"` valid in this process.

    What our kernels can't express goes to torch's SDPA with one log line, or with `strict` raises UnsupportedError.
    The latest call decides that for all models.
    """
    if not isinstance(strict, bool):
        raise TypeError(f"strict is {strict!r}, expected True or False")
    try:
        from transformers import AttentionInterface, AttentionMaskInterface, masking_utils
    except ImportError as error:
        raise ImportError(f"attn_hal.transformers needs transformers 5.17 or newer: {error}") from error
    if "q_offset" not in inspect.signature(masking_utils.sdpa_mask).parameters:
        raise ImportError("attn_hal.transformers needs transformers 5.17 or newer: pip install -U transformers")

    from attn_hal.engines.transformers import fallback, hooks
    from attn_hal.engines.transformers.attention import attend
    from attn_hal.engines.transformers.rules import make_mask

    fallback.strict = strict
    AttentionInterface.register(hooks.NAME, attend)
    # Without a mask function of its own, an implementation is never told of padding.
    AttentionMaskInterface.register(hooks.NAME, make_mask)
    hooks.install()
