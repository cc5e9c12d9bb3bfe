// Products on vector registers. `Right` is Panels, or anything with its `at` and `next`.
#pragma once

#include "product.h"

#ifdef ATTN_HAL_HAS_LANE_PRODUCTS
constexpr int kStepsAtOnce = kLanes;

// An instruction takes its left operand from any lane, so one load serves several steps.
template <int Lane = 0, int Rows, int Vectors, class Right>
ATTN_HAL_INLINE void add_steps(const float* left, int64_t left_stride, Right& right, Floats (&sums)[Rows][Vectors]) {
  Floats across[Vectors];
  right.next(across);
  ATTN_HAL_UNROLL
  for (int r = 0; r < Rows; ++r) {
    const Floats down = load(left + r * left_stride);
    ATTN_HAL_UNROLL
    for (int v = 0; v < Vectors; ++v) sums[r][v] = multiply_add_lane<Lane>(down, across[v], sums[r][v]);
  }
  if constexpr (Lane + 1 < kStepsAtOnce) add_steps<Lane + 1>(left, left_stride, right, sums);
}
#else
constexpr int kStepsAtOnce = kLanes == 16 ? 8 : kLanes;

template <int Rows, int Vectors, class Right>
ATTN_HAL_INLINE void add_steps(const float* left, int64_t left_stride, Right& right, Floats (&sums)[Rows][Vectors]) {
  ATTN_HAL_PRAGMA(GCC unroll 2)
  for (int step = 0; step < kStepsAtOnce; ++step) {
    Floats across[Vectors];
    right.next(across);
    ATTN_HAL_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Floats down = broadcast_word(left + r * left_stride + step);
      ATTN_HAL_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[r][v] = multiply_add(down, across[v], sums[r][v]);
    }
  }
}
#endif

template <int Rows, int Vectors, class Right>
ATTN_HAL_INLINE void multiply_block(const Product& product, int64_t row, int64_t column, Right right,
                                    Lookahead& lookahead) {
  const int64_t left_stride = product.left_stride;
  const float* left = product.left + row * left_stride;
  right = right.at(0, column);
  Floats sums[Rows][Vectors] = {};
  for (const float* const end = left + product.depth; left < end; left += kStepsAtOnce) {
    lookahead.spend(kStepsAtOnce * Rows * Vectors);
    add_steps(left, left_stride, right, sums);
  }
  const int64_t result_stride = product.result_stride;
  float* const result = product.result + row * result_stride + column;
  const bool accumulate = product.accumulate;
  ATTN_HAL_UNROLL
  for (int r = 0; r < Rows; ++r) {
    ATTN_HAL_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      float* const to = result + r * result_stride + v * kLanes;
      store(to, accumulate ? load(to) + sums[r][v] : sums[r][v]);
    }
  }
}

template <int Vectors, class Right>
void multiply_strip(const Product& product, int64_t column, Right right, Lookahead& lookahead) {
  int64_t row = 0;
  if constexpr (kRegisters == 32) {
    for (; row + 4 <= product.rows; row += 4) multiply_block<4, Vectors>(product, row, column, right, lookahead);
  } else {
    for (int64_t half = column; half < column + Vectors * kLanes; half += kStep) {
      for (row = 0; row + 6 <= product.rows; row += 6) multiply_block<6, 2>(product, row, half, right, lookahead);
      for (; row + 4 <= product.rows; row += 4) multiply_block<4, 2>(product, row, half, right, lookahead);
    }
  }
  for (; row + 2 <= product.rows; row += 2) multiply_block<2, Vectors>(product, row, column, right, lookahead);
  if (row < product.rows) multiply_block<1, Vectors>(product, row, column, right, lookahead);
}

template <class Right>
void multiply_on_vectors(const Product& product, Right right, Lookahead& lookahead) {
  // It keeps a strip of `right` in L1, and each running sum short enough for float32's tolerance.
  constexpr int64_t kDepthChunk = 64;
  for (int64_t done = 0; done < product.depth; done += kDepthChunk) {
    Product chunk = product;
    chunk.left += done;
    chunk.depth = std::min(kDepthChunk, product.depth - done);
    chunk.accumulate |= done > 0;
    int64_t column = 0;
    for (; column + 2 * kStep <= chunk.columns; column += 2 * kStep) {
      multiply_strip<4>(chunk, column, right.at(done, 0), lookahead);
    }
    if (column < chunk.columns) multiply_strip<2>(chunk, column, right.at(done, 0), lookahead);
  }
}
