// One head's keys and values for part of a tile, as rows that vector loads can take.
#pragma once

#include "lookahead.h"
#include "tiles.h"
#include "workspace.h"

// In a format that `load_step` takes, and in whole steps.
struct RowList {
  Format format;
  const char* const* tokens;
  int64_t offset;  // From a token to its row.
};

template <Format Value>
struct FormatTag {
  static constexpr Format value = Value;
};

// Calls `use` with the rows' format as a constant.
template <class Use>
ATTN_HAL_INLINE void with_format(const RowList& rows, const Use& use) {
  if constexpr (kOperandFormat == Format::f32) {
    if (rows.format == Format::bf16) return use(FormatTag<Format::bf16>{});
    if (rows.format == Format::f16) return use(FormatTag<Format::f16>{});
  }
  use(FormatTag<kOperandFormat>{});
}

// Rows are read where they lie, unless they are FP8 or whole loads would overrun them. Those are staged first. Keys and
// values share one stage, so that it stays in L1: ask for the keys once, and be done with them before the values.
class RowReader {
 public:
  RowReader(const Call& call, const Workspace& workspace, Lookahead& lookahead)
      : call_(call),
        space_(workspace),
        lookahead_(lookahead),
        stages_keys_(call.dim > 0 && needs_staging(call.dim)),
        stages_values_(needs_staging(call.dim_v)) {
    for (int64_t i = 0; i < kNarrowTileKeys; ++i) {
      staged_[i] = reinterpret_cast<const char*>(space_.staged + i * space_.staged_stride);
    }
  }

  // `head` counts from the task's first. `count` is at most `kNarrowTileKeys`.
  ATTN_HAL_INLINE void select(const Tile& tile, int64_t head, int64_t first, int64_t count) {
    keys_ = {call_.kv_format, tile.k + first, head * call_.k_strides.head};
    values_ = {call_.kv_format, tile.v + first, head * call_.v_strides.head};
    count_ = count;
  }

  ATTN_HAL_INLINE RowList keys() {
    if (!stages_keys_) return keys_;
    const bool unscaled = scores_by_groups(call_.kv_format);
    const RowList keys = stage(keys_, call_.dim, unscaled);
    if (call_.v_in_k && !unscaled) values_ = keys;
    return keys;
  }

  ATTN_HAL_INLINE RowList values() {
    if (stages_values_ && values_.tokens != staged_) values_ = stage(values_, call_.dim_v);
    return values_;
  }

 private:
  bool needs_staging(int64_t dim) const { return element_bytes(call_.kv_format) == 1 || dim % kStep != 0; }

  RowList stage(const RowList& rows, int64_t dim, bool unscaled = false) const {
    const RowCopy copy{rows.tokens, rows.offset, count_, dim, space_.staged, space_.staged_stride, unscaled};
    stage_rows(rows.format, copy, lookahead_);
    return {staged_format(rows.format), staged_, 0};
  }

  const Call& call_;
  const Workspace& space_;
  Lookahead& lookahead_;
  const bool stages_keys_, stages_values_;
  RowList keys_{}, values_{};
  int64_t count_ = 0;
  const char* staged_[kNarrowTileKeys];
};
