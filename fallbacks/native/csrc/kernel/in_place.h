// The two products for a few rows, as in decode: panels would cost more than they do, so they read the cache itself.
#pragma once

#include "panels.h"
#include "product.h"
#include "rows.h"
#include "vector_product.h"

template <Format Stored>
struct ValueRows {
  const char* const* tokens;
  int64_t offset;

  ValueRows at(int64_t word, int64_t column) const {
    return {tokens + word * kPerWord, offset + column * element_bytes(Stored)};
  }

  template <int Vectors>
  ATTN_HAL_INLINE void next(Floats (&across)[Vectors]) {
    ATTN_HAL_UNROLL
    for (int v = 0; v < Vectors; v += 2) {
      load_value_word(Stored, tokens, offset + v * kLanes * element_bytes(Stored), across + v);
    }
    tokens += kPerWord;
  }
};

// Dot products of `Rows` rows of `left` with each key, `Keys` keys at a time.
template <Format Stored, int Rows, int Keys>
ATTN_HAL_INLINE void dot_rows(const Product product, int64_t row, const RowList keys, Lookahead& lookahead) {
  const float* const left = product.left + row * product.left_stride;
  float* const result = product.result + row * product.result_stride;
  for (int64_t key = 0; key < product.columns; key += Keys) {
    Floats sums[Rows * Keys] = {};
    for (int64_t word = 0; word < product.depth; word += kStepVectors * kLanes) {
      const int64_t offset = keys.offset + word * kPerWord * element_bytes(Stored);
      Floats across[Keys][kStepVectors];
      ATTN_HAL_UNROLL
      for (int k = 0; k < Keys; ++k) load_step(Stored, keys.tokens[key + k] + offset, across[k]);
      ATTN_HAL_UNROLL
      for (int i = 0; i < kStepVectors * Rows; ++i) {
        const int v = i / Rows, r = i % Rows;
        const Floats down = load(left + r * product.left_stride + word + v * kLanes);
        ATTN_HAL_UNROLL
        for (int k = 0; k < Keys; ++k) sums[r * Keys + k] = multiply_add(down, across[k][v], sums[r * Keys + k]);
      }
    }
    ATTN_HAL_UNROLL
    for (int i = 0; i < Rows * Keys; i += 4) {
      const Quad dots = lane_sums(sums[i], sums[i + 1], sums[i + 2], sums[i + 3]);
      float* const to = result + i / Keys * product.result_stride + key;
      if constexpr (Keys == 4) {
        store(to, dots);
      } else {
        typedef uint64_t Halves __attribute__((vector_size(16)));
        store(to, ((Halves)dots)[0]);
        store(to + product.result_stride, ((Halves)dots)[1]);
      }
    }
    lookahead.spend(Rows * Keys * (product.depth / kLanes + 2));
  }
}

template <Format Stored>
void dot_products(const Product& product, const RowList& keys, Lookahead& lookahead) {
  int64_t row = 0;
  for (; row + 4 <= product.rows; row += 4) dot_rows<Stored, 4, kRegisters / 8>(product, row, keys, lookahead);
  for (; row + 2 <= product.rows; row += 2) dot_rows<Stored, 2, 4>(product, row, keys, lookahead);
  if (row < product.rows) dot_rows<Stored, 1, 4>(product, row, keys, lookahead);
}

// PanelProducts says what each function does.
class InPlaceProducts {
 public:
  static constexpr bool kScoresByGroups = true;

  static bool serves(const Call&) { return true; }

  InPlaceProducts(const Call& call, const Task& task, const Workspace& workspace, Lookahead& lookahead)
      : space_(workspace),
        lookahead_(lookahead),
        reader_(call, workspace, lookahead),
        panels_(call, task, workspace, lookahead),
        scores_on_panels_(call.invariant && !call.sparse()) {}

  void take(const Tile& tile, int64_t head) {
    if (scores_on_panels_) panels_.take(tile, head, /*with_values=*/false);
    reader_.select(tile, head, 0, round_up(tile.count, kStep));
  }

  auto span_product(const float* queries, int64_t rows, int64_t begin, int64_t count) {
    const RowList keys = reader_.keys();
    return [=](int64_t first_word, int64_t words, float* scores) {
      const RowList span{keys.format, keys.tokens, keys.offset + row_bytes(keys.format, first_word * kPerWord)};
      multiply_keys(queries + first_word, rows, span, begin, count, words, scores);
    };
  }

  void score(const float* queries, int64_t rows, int64_t begin, int64_t count, bool two_parts) {
    if (scores_on_panels_) return panels_.score(queries, rows, begin, count, two_parts);
    const bool both = space_.q_words > 0 && space_.qv_words > 0;
    if (space_.q_words > 0) multiply_keys(queries, rows, reader_.keys(), begin, count, space_.q_words, space_.scores);
    if (space_.qv_words > 0) {
      multiply_keys(queries + space_.q_words, rows, reader_.values(), begin, count, space_.qv_words,
                    both ? space_.qv_scores : space_.scores);
    }
    for (int64_t row = 0; both && !two_parts && row < rows; ++row) {
      for (int64_t at = row * space_.score_stride, end = at + count; at < end; at += kLanes) {
        store(space_.scores + at, load(space_.scores + at) + load(space_.qv_scores + at));
      }
    }
  }

  void add_values(const Product& product, int64_t begin) {
    const RowList values = reader_.values();
    with_format(values, [&](auto format) {
      multiply_on_vectors(product, ValueRows<decltype(format)::value>{values.tokens + begin, values.offset},
                          lookahead_);
    });
  }

 private:
  // `words` of each query, by as many of each of `count` keys from `begin`.
  void multiply_keys(const float* queries, int64_t rows, RowList keys, int64_t begin, int64_t count, int64_t words,
                     float* scores) const {
    keys.tokens += begin;
    const Product product{queries, space_.query_stride, scores, space_.score_stride, rows, count, words, false};
    with_format(keys, [&](auto format) { dot_products<decltype(format)::value>(product, keys, lookahead_); });
  }

  const Workspace& space_;
  Lookahead& lookahead_;
  RowReader reader_;
  PanelProducts panels_;
  // A dot product groups its terms otherwise than a panel does, and an invariant row must get the same bits from
  // either. Sparse rows all take the same products anyway.
  const bool scores_on_panels_;
};
