// Products on vector registers.
#pragma once

#include "../kernel/product.h"

// Vector registers need no setting up.
struct Multiplier {
  explicit Multiplier(int64_t /*rows*/) {}

  static void multiply(const Product& product, Lookahead& lookahead) {
    for (int64_t done = 0; done < product.depth; done += kDepthChunk) {
      Product chunk = product;
      chunk.left += done;
      chunk.right += done * kLanes;
      chunk.depth = std::min(kDepthChunk, product.depth - done);
      chunk.accumulate |= done > 0;
      int64_t column = 0;
      for (; column + 2 * kStep <= chunk.columns; column += 2 * kStep) strip<4>(chunk, column, lookahead);
      if (column < chunk.columns) strip<2>(chunk, column, lookahead);
    }
  }

 private:
  // It keeps a strip of `right` in L1, and each running sum short enough for float32's tolerance.
  static constexpr int64_t kDepthChunk = 64;

  template <int Rows, int Vectors>
  static ATTN_HAL_INLINE void block(const Product& product, int64_t row, int64_t column, Lookahead& lookahead) {
    const int64_t left_stride = product.left_stride, panel_stride = product.panel_stride;
    const float* left = product.left + row * left_stride;
    const float* right = product.right + column / kLanes * panel_stride;
    Floats sums[Rows][Vectors] = {};
    for (const float* const end = left + product.depth; left < end;) {
      lookahead.spend(kLanes * Rows * Vectors);
      ATTN_HAL_PRAGMA(GCC unroll 2)
      for (int step = 0; step < kLanes; ++step, ++left, right += kLanes) {
        Floats across[Vectors];
        ATTN_HAL_UNROLL
        for (int v = 0; v < Vectors; ++v) across[v] = load(right + v * panel_stride);
        ATTN_HAL_UNROLL
        for (int r = 0; r < Rows; ++r) {
          const Floats down = broadcast_word(left + r * left_stride);
          ATTN_HAL_UNROLL
          for (int v = 0; v < Vectors; ++v) sums[r][v] = multiply_add(down, across[v], sums[r][v]);
        }
      }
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

  template <int Vectors>
  static void strip(const Product& product, int64_t column, Lookahead& lookahead) {
    int64_t row = 0;
    if constexpr (kRegisters == 32) {
      for (; row + 4 <= product.rows; row += 4) block<4, Vectors>(product, row, column, lookahead);
    } else {
      for (int64_t half = column; half < column + Vectors * kLanes; half += kStep) {
        for (row = 0; row + 6 <= product.rows; row += 6) block<6, 2>(product, row, half, lookahead);
        for (; row + 4 <= product.rows; row += 4) block<4, 2>(product, row, half, lookahead);
      }
    }
    for (; row + 2 <= product.rows; row += 2) block<2, Vectors>(product, row, column, lookahead);
    if (row < product.rows) block<1, Vectors>(product, row, column, lookahead);
  }
};
