"""Hugging Face transformers on attn_hal: call `register()`, then load a model with `attn_implementation="attn_hal"`."""

import inspect

__all__ = ["register"]


def register() -> None:
    """Make `attn_implementation="attn_hal"` valid in this process. Calling it again does nothing more."""
    try:
        from transformers import AttentionInterface, AttentionMaskInterface, masking_utils
    except ImportError as error:
        raise ImportError(f"attn_hal.transformers needs transformers 5.17 or newer: {error}") from error
    if "q_offset" not in inspect.signature(masking_utils.sdpa_mask).parameters:
        raise ImportError("attn_hal.transformers needs transformers 5.17 or newer: pip install -U transformers")

    from attn_hal.engines.transformers.attention import attend
    from attn_hal.engines.transformers.masks import make_mask

    AttentionInterface.register("attn_hal", attend)
    # Without a mask function of its own, an implementation is never told of padding.
    AttentionMaskInterface.register("attn_hal", make_mask)
