// One head's keys and values for part of a tile, as rows that vector loads can take.
#pragma once

#include "lookahead.h"
#include "tiles.h"
#include "workspace.h"

// In a format that `load_operands` takes, and in whole vectors.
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

template <class... Arguments>
void convert_rows(Format format, Arguments... arguments) {
  if constexpr (kOperandFormat == Format::f32) {
    if (format == Format::f32) return convert_rows_of<Format::f32>(arguments...);
    if (format == Format::f16) return convert_rows_of<Format::f16>(arguments...);
  }
  switch (format) {
    case Format::e4m3fn: return convert_rows_of<Format::e4m3fn>(arguments...);
    case Format::e4m3fnuz: return convert_rows_of<Format::e4m3fnuz>(arguments...);
    case Format::e5m2: return convert_rows_of<Format::e5m2>(arguments...);
    case Format::e5m2fnuz: return convert_rows_of<Format::e5m2fnuz>(arguments...);
    default: return convert_rows_of<Format::bf16>(arguments...);
  }
}

inline void convert(Format format, const char* from, int64_t dim, float* to) {
  convert_rows(format, &from, 0, 1, dim, to, 0);
}

inline void convert_packed_token(const char* token, float* to) {
  convert(Format::e4m3fn, token, kPackedLatent, to);
  for (int64_t group = 0; group < kPackedLatent / kPackedScaleGroup; ++group) {
    const float scale = load<float>(token + kPackedLatent + group * sizeof(float));
    for (const float* end = to + kPackedScaleGroup / kPerWord; to < end; to += kLanes) {
      store(to, scale_operands(load(to), scale));
    }
  }
  convert(Format::bf16, token + kPackedRopeOffset, kPackedRope, to);
}

// Rows are read where they lie, unless they are FP8 or whole loads would overrun them. Those are converted first.
class RowReader {
 public:
  RowReader(const Call& call, const Workspace& workspace, Lookahead& lookahead)
      : call_(call), space_(workspace), lookahead_(lookahead) {
    for (int64_t i = 0; i < kNarrowTileKeys; ++i) {
      staged_keys_[i] = reinterpret_cast<const char*>(space_.staged_keys + i * space_.staged_stride);
      staged_values_[i] = reinterpret_cast<const char*>(space_.staged_values + i * space_.staged_stride);
    }
  }

  // `head` counts from the task's first. `count` is at most `kNarrowTileKeys`.
  ATTN_HAL_INLINE void read(const Tile& tile, int64_t head, int64_t first, int64_t count) {
    keys = {call_.kv_format, tile.k + first, head * call_.k_strides.head};
    values = {call_.kv_format, tile.v + first, head * call_.v_strides.head};
    const bool fp8 = element_bytes(call_.kv_format) == 1;
    if (call_.dim > 0 && (fp8 || call_.dim % (kLanes * kPerWord) != 0)) {
      keys = stage(keys, count, call_.dim, space_.staged_keys, staged_keys_);
      if (call_.flash_mla) {  // Its V is the start of K.
        values = keys;
        return;
      }
    }
    if (fp8 || call_.dim_v % kStep != 0) values = stage(values, count, call_.dim_v, space_.staged_values, staged_values_);
  }

  RowList keys{}, values{};

 private:
  RowList stage(const RowList rows, int64_t count, int64_t dim, float* to, const char* const* staged) const {
    const int64_t stride = space_.staged_stride;
    for (int64_t first = 0; first < count; first += 4, to += 4 * stride) {
      if (rows.format == Format::packed656) {
        for (int i = 0; i < 4; ++i) convert_packed_token(rows.tokens[first + i], to + i * stride);
      } else {
        convert_rows(rows.format, rows.tokens + first, rows.offset, 4, dim, to, stride);
      }
      lookahead_.spend(dim / 2);
    }
    return {kOperandFormat, staged, 0};
  }

  const Call& call_;
  const Workspace& space_;
  Lookahead& lookahead_;
  const char *staged_keys_[kNarrowTileKeys], *staged_values_[kNarrowTileKeys];
};
