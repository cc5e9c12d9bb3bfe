// Copies rows that vector loads can't take where they lie: FP8 becomes bfloat16, and a row is padded with zeros to
// whole steps.
#pragma once

#include "fp8.h"
#include "lookahead.h"
#include "numbers.h"

// Strides count words.
struct RowCopy {
  const char* const* tokens;
  int64_t offset, rows, dim;
  float* to;
  int64_t stride;
  bool unscaled = false;  // 656-byte tokens only
};

constexpr bool scores_by_groups(Format stored) { return stored == Format::packed656 && kOperandFormat == Format::bf16; }

template <class StageRow>
ATTN_HAL_INLINE void for_each_row(const RowCopy& given, Lookahead& lookahead, const StageRow& stage_row) {
  const RowCopy copy = given;  // The stores below could alias the original.
  for (int64_t row = 0; row < copy.rows; ++row) {
    stage_row(copy.tokens[row] + copy.offset, copy.dim, copy.to + row * copy.stride);
    if (row % 4 == 3) lookahead.spend(copy.dim * 8 / kLanes);
  }
}

template <Format Stored>
void widen_rows(const RowCopy& copy, Lookahead& lookahead) {
  const auto widener = fp8_widener<Stored>();
  for_each_row(copy, lookahead, [&](const char* from, int64_t left, float* to) ATTN_HAL_INLINE_LAMBDA {
    ATTN_HAL_PRAGMA(GCC unroll 2)
    for (; left >= kVectorBytes; left -= kVectorBytes, from += kVectorBytes, to += 2 * kLanes) {
      widener.widen(in_interleaving_order(load<Bytes>(from)), to);
    }
    if (left == 0) return;
    Floats pair[2];
    widener.widen(in_interleaving_order((Bytes)load_first_bytes(from, left)), pair);
    store(to, pair[0]);
    if (left > kStep) store(to + kLanes, pair[1]);
  });
}

inline void pad_rows(const RowCopy& copy, int64_t element, Lookahead& lookahead) {
  for_each_row(copy, lookahead, [&](const char* from, int64_t dim, float* to) ATTN_HAL_INLINE_LAMBDA {
    const int64_t bytes = dim * element, padded = round_up(dim, kStep) * element;
    int64_t at = 0;
    for (; at + kVectorBytes <= bytes; at += kVectorBytes, to += kLanes) store(to, load(from + at));
    for (; at < padded; at += kVectorBytes, to += kLanes) {
      store(to, at < bytes ? load_first_bytes(from + at, bytes - at) : Floats{});
    }
  });
}

// The scaled values need not fit a bfloat16, so they are staged as operands.
inline void unpack_tokens(const RowCopy& copy, Lookahead& lookahead) {
  const auto widener = fp8_widener<Format::e4m3fn>();
  for_each_row(copy, lookahead, [&](const char* token, int64_t, float* to) ATTN_HAL_INLINE_LAMBDA {
    const auto put = [&](const char* step, float scale) ATTN_HAL_INLINE_LAMBDA {
      store_operands(to, load_floats(Format::bf16, step) * scale, load_floats(Format::bf16, step + kStep) * scale);
      to += kStep / kPerWord;
    };
    for (int64_t at = 0; at < kPackedLatent; at += kVectorBytes) {
      const float scale =
          copy.unscaled ? 1 : load<float>(token + kPackedLatent + at / kPackedScaleGroup * sizeof(float));
      Floats pair[2];
      widener.widen(in_interleaving_order(load<Bytes>(token + at)), pair);
      put(reinterpret_cast<const char*>(pair), scale);
      put(reinterpret_cast<const char*>(pair + 1), scale);
    }
    for (int64_t at = kPackedRopeOffset; at < kPackedTokenBytes; at += kVectorBytes) put(token + at, 1);
  });
}

constexpr Format staged_format(Format stored) {
  return stored == Format::packed656 ? kOperandFormat : element_bytes(stored) == 1 ? Format::bf16 : stored;
}

inline void stage_rows(Format stored, const RowCopy& copy, Lookahead& lookahead) {
  switch (stored) {
    case Format::e4m3fn: return widen_rows<Format::e4m3fn>(copy, lookahead);
    case Format::e4m3fnuz: return widen_rows<Format::e4m3fnuz>(copy, lookahead);
    case Format::e5m2: return widen_rows<Format::e5m2>(copy, lookahead);
    case Format::e5m2fnuz: return widen_rows<Format::e5m2fnuz>(copy, lookahead);
    case Format::packed656: return unpack_tokens(copy, lookahead);
    default: return pad_rows(copy, element_bytes(stored), lookahead);
  }
}

// Queries' operands, in the order in which `load_step` gives those of keys in the format `keys`.
inline void stage_queries(Format stored, const RowCopy& copy, Format keys, Lookahead& lookahead) {
  if constexpr (kOperandFormat == Format::bf16) return stage_rows(stored, copy, lookahead);
  for_each_row(copy, lookahead, [&](const char* from, int64_t dim, float* to) ATTN_HAL_INLINE_LAMBDA {
    for (int64_t i = 0; i < dim; i += kStep) {
      const char* const second = from + (i + kLanes) * element_bytes(stored);
      store(to + i, load_floats(stored, from + i * element_bytes(stored), dim - i));
      store(to + i + kLanes, i + kLanes < dim ? load_floats(stored, second, dim - i - kLanes) : Floats{});
      reorder_depth(keys, to + i);
    }
  });
}
