"""What each kernel honours, by name. A new feature is refused until it is listed for a kernel that implements it."""

from attn_hal.hal.ops import Feature

# What the device code in common/ does for every kernel that goes through it.
_COMMON = frozenset(
    {
        Feature.VARLEN_Q,
        Feature.VARLEN_KV,
        Feature.PAGED,
        Feature.SEQUSED_Q,
        Feature.SEQUSED_K,
        Feature.BATCH_IDX,
        Feature.LEFTPAD,
        Feature.CAUSAL,
        Feature.WINDOW,
        Feature.CHUNK,
        Feature.SOFTCAP,
        Feature.SINKS,
        Feature.ALIBI,
        Feature.MM_PREFIX,
        Feature.Q_DESCALE,
        Feature.K_DESCALE,
        Feature.V_DESCALE,
        Feature.LSE,
        Feature.LOG2,
        Feature.BATCH_INVARIANT,
    }
)
_FP8 = frozenset({Feature.FP8_Q, Feature.FP8_KV})
_SPARSE = frozenset({Feature.PACKED_FP8_KV, Feature.TOPK_LENGTH})

# The append kernel runs first, and leaves none of these to the attention kernel.
APPEND = frozenset({Feature.APPEND, Feature.VARLEN_APPEND, Feature.ROTARY, Feature.ROTARY_SEQLENS})
PORTABLE = _COMMON | _FP8 | _SPARSE | {Feature.QV, Feature.ONLY_QV}
SM90_DECODE = _COMMON | _FP8 | {Feature.QV}
SM90_MLA = _COMMON | _FP8 | _SPARSE | {Feature.QV, Feature.V4_KV, Feature.EXTRA_CACHE, Feature.EXTRA_TOPK_LENGTH}
SM90_PREFILL = _COMMON | _FP8
