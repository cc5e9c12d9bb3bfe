// The two products for many rows: a tile is first copied into panels, a cost that the rows then share.
#pragma once

#include "product.h"
#include "rows.h"

template <Format Stored>
void transpose_into_panel(const RowList rows, int64_t words, float* panel, Lookahead& lookahead) {
  // bfloat16 is transposed in pairs, before it is widened.
  constexpr int kVectors = Stored == Format::bf16 ? kStepVectors : 1;
  for (int64_t word = 0; word < words; word += kVectors * kLanes, panel += kVectors * kLanes * kLanes) {
    const int64_t offset = rows.offset + word * kPerWord * element_bytes(Stored);
    Floats block[kLanes];
    ATTN_HAL_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      block[i] = load_floats(Stored == Format::bf16 ? Format::f32 : Stored, rows.tokens[i] + offset);
    }
    transpose(block);
    ATTN_HAL_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      Floats operands[2] = {block[i]};
      if constexpr (Stored == Format::bf16) split_words(block[i], operands);
      ATTN_HAL_UNROLL
      for (int v = 0; v < kVectors; ++v) store(panel + (v * kLanes + i) * kLanes, operands[v]);
    }
    lookahead.spend(6 * kLanes);
  }
}

template <Format Stored>
void spread_over_panels(const RowList rows, int64_t columns, float* panel, int64_t stride, Lookahead& lookahead) {
  for (int64_t column = 0; column < columns; column += kStep, panel += 2 * stride) {
    ATTN_HAL_UNROLL
    for (int word = 0; word < kLanes / kPerWord; ++word) {
      Floats pair[2];
      load_value_word(Stored, rows.tokens + word * kPerWord, rows.offset + column * element_bytes(Stored), pair);
      store(panel + word * kLanes, pair[0]);
      store(panel + word * kLanes + stride, pair[1]);
    }
    lookahead.spend(3 * kLanes);
  }
}

class PanelProducts {
 public:
  static constexpr bool kScoresByGroups = true;  // Whether it has `span_product`.

  PanelProducts(const Call& call, const Task& task, const Workspace& workspace, Lookahead& lookahead)
      : space_(workspace), lookahead_(lookahead), reader_(call, workspace, lookahead), multiplier_(task.rows.count) {}

  void take(const Tile& tile, int64_t head, bool with_values = true) {
    for (int64_t key = 0; key < round_up(tile.count, kStep); key += kLanes) {
      reader_.select(tile, head, key, kLanes);
      float* const key_panel = space_.key_panels + key / kLanes * space_.key_panel_stride;
      if (space_.q_words > 0) transpose_keys(reader_.keys(), space_.q_words, key_panel);
      if (space_.qv_words > 0) transpose_keys(reader_.values(), space_.qv_words, key_panel + space_.q_words * kLanes);
      if (with_values) spread_values(reader_.values(), space_.value_panels + key / kPerWord * kLanes);
    }
  }

  // A function that multiplies a span of the queries' depth by `count` of the tile's keys from `begin`.
  auto span_product(const float* queries, int64_t rows, int64_t begin, int64_t count) {
    const float* const keys = space_.key_panels + begin / kLanes * space_.key_panel_stride;
    return [=](int64_t first_word, int64_t words, float* scores) {
      multiplier_.multiply(
          {queries + first_word, space_.query_stride, scores, space_.score_stride, rows, count, words, false},
          {keys + first_word * kLanes, space_.key_panel_stride}, lookahead_);
    };
  }

  // Fills `scores` for those keys; with `two_parts`, qv·v goes to `qv_scores`.
  void score(const float* queries, int64_t rows, int64_t begin, int64_t count, bool two_parts) {
    const auto over_depth = span_product(queries, rows, begin, count);
    over_depth(0, two_parts ? space_.q_words : space_.depth, space_.scores);
    if (two_parts) over_depth(space_.q_words, space_.qv_words, space_.qv_scores);
  }

  void add_values(const Product& product, int64_t begin) {
    multiplier_.multiply(product, {space_.value_panels + begin / kPerWord * kLanes, space_.value_panel_stride},
                         lookahead_);
  }

 private:
  void transpose_keys(const RowList& rows, int64_t words, float* panel) const {
    with_format(rows,
                [&](auto format) { transpose_into_panel<decltype(format)::value>(rows, words, panel, lookahead_); });
  }

  void spread_values(const RowList& rows, float* panel) const {
    with_format(rows, [&](auto format) {
      spread_over_panels<decltype(format)::value>(rows, space_.columns, panel, space_.value_panel_stride, lookahead_);
    });
  }

  const Workspace& space_;
  Lookahead& lookahead_;
  RowReader reader_;
  Multiplier multiplier_;
};
