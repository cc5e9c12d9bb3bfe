// Copies one head of a tile from the caller's cache into the panels that products take.
#pragma once

#include "lookahead.h"
#include "tiles.h"
#include "workspace.h"

// `kLanes` rows of keys or values, in a format that `load_operands` takes, in whole vectors.
struct RowGroup {
  Format format;
  const char* rows[kLanes];
};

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

template <Format Stored>
void transpose_into_panel(const RowGroup& group, int64_t words, float* panel, Lookahead& lookahead) {
  for (int64_t word = 0; word < words; word += kLanes, panel += kLanes * kLanes) {
    Floats block[kLanes];
    ATTN_HAL_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      block[i] = load_operands(Stored, group.rows[i] + word * kPerWord * element_bytes(Stored));
    }
    transpose(block);
    ATTN_HAL_UNROLL
    for (int i = 0; i < kLanes; ++i) store(panel + i * kLanes, block[i]);
    lookahead.spend(6 * kLanes);
  }
}

template <Format Stored>
void spread_over_panels(const RowGroup& group, int64_t columns, float* panel, int64_t stride, Lookahead& lookahead) {
  for (int64_t column = 0; column < columns; column += kStep, panel += 2 * stride) {
    ATTN_HAL_UNROLL
    for (int word = 0; word < kLanes / kPerWord; ++word) {
      float* const first = panel + word * kLanes;
      pack_value_word(Stored, group.rows + word * kPerWord, column * element_bytes(Stored), first, first + stride);
    }
    lookahead.spend(3 * kLanes);
  }
}

class Packer {
 public:
  Packer(const Call& call, const Workspace& workspace, Lookahead& lookahead)
      : call_(call), space_(workspace), lookahead_(lookahead) {
    std::memset(space_.zeros, 0, space_.zero_bytes);
  }

  // `head` counts from the task's first.
  void pack(const Tile& tile, int64_t head) {
    for (int64_t key = 0; key < round_up(tile.count, kStep); key += kLanes) {
      float* const key_panel = space_.key_panels + key / kLanes * space_.key_panel_stride;
      RowGroup group;
      bool staged = false;
      if (call_.dim > 0) {
        gather(tile.k + key, tile.count - key, head * call_.k_strides.head, group);
        staged = stage(group, call_.dim, kLanes * kPerWord, space_.staged_keys);
        pack_keys(group, space_.q_words, key_panel);
      }
      // FlashMLA's V is the start of K, which has just been converted.
      if (!(staged && call_.flash_mla)) {
        gather(tile.v + key, tile.count - key, head * call_.v_strides.head, group);
        stage(group, call_.dim_v, kStep, space_.staged_values);
      }
      if (call_.dim_qv > 0) pack_keys(group, space_.qv_words, key_panel + space_.q_words * kLanes);
      pack_values(group, space_.value_panels + key / kPerWord * kLanes);
    }
  }

 private:
  ATTN_HAL_INLINE void gather(const char* const* tokens, int64_t count, int64_t offset, RowGroup& group) const {
    group.format = call_.kv_format;
    if (count >= kLanes) {
      for (int i = 0; i < kLanes; ++i) group.rows[i] = tokens[i] + offset;
    } else {
      for (int i = 0; i < kLanes; ++i) group.rows[i] = i < count ? tokens[i] + offset : space_.zeros;
    }
  }

  // Converts FP8 rows, and pads rows that whole loads would overrun. False if they can be read where they lie.
  bool stage(RowGroup& group, int64_t dim, int64_t load_width, float* staged) const {
    if (element_bytes(group.format) > 1 && dim % load_width == 0) return false;
    for (int i = 0; i < kLanes; ++i, staged += space_.staged_stride) {
      if (group.format == Format::packed656) {
        convert_packed_token(group.rows[i], staged);
      } else {
        convert(group.format, group.rows[i], dim, staged);
      }
      group.rows[i] = reinterpret_cast<const char*>(staged);
      lookahead_.spend(2 * dim / kLanes);
    }
    group.format = kOperandFormat;
    return true;
  }

  void pack_keys(const RowGroup& group, int64_t words, float* panel) const {
    if constexpr (kOperandFormat == Format::f32) {
      if (group.format == Format::bf16) return transpose_into_panel<Format::bf16>(group, words, panel, lookahead_);
      if (group.format == Format::f16) return transpose_into_panel<Format::f16>(group, words, panel, lookahead_);
    }
    transpose_into_panel<kOperandFormat>(group, words, panel, lookahead_);
  }

  void pack_values(const RowGroup& group, float* panel) const {
    const int64_t columns = space_.columns, stride = space_.value_panel_stride;
    if constexpr (kOperandFormat == Format::f32) {
      if (group.format == Format::bf16) return spread_over_panels<Format::bf16>(group, columns, panel, stride, lookahead_);
      if (group.format == Format::f16) return spread_over_panels<Format::f16>(group, columns, panel, stride, lookahead_);
    }
    spread_over_panels<kOperandFormat>(group, columns, panel, stride, lookahead_);
  }

  const Call& call_;
  const Workspace& space_;
  Lookahead& lookahead_;
};
