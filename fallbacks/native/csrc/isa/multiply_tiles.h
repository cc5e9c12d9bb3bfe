// Products on AMX tiles. Tiles 0 to 3 hold sums, 4 and 5 the left operand, 6 and 7 the right.
#pragma once

#include "../kernel/product.h"

// Owns the thread's tiles for one task. The first `short_tiles` have the task's rows, if those are fewer than 16.
struct Tiles {
  Tiles(int64_t rows, int short_tiles) {
    TileConfig config;
    for (int tile = 0; tile < 8; ++tile) {
      config.row_bytes[tile] = 64;
      config.rows[tile] = tile < short_tiles ? std::min<int64_t>(rows, 16) : 16;
    }
    tile_configure(config);
  }

  ~Tiles() { tile_release(); }
};

struct Multiplier : Tiles {
  // Whether one deep product gives the bits of several shallow ones that add to its result in turn.
  static constexpr bool kAddsInOrder = true;

  explicit Multiplier(int64_t rows) : Tiles(rows, 6) {}

  static void multiply(const Product& product, Panels panels, Lookahead& lookahead) {
    int64_t column = 0;
    if (product.rows > 16) {
      for (; column < product.columns; column += 32) square(product, column, panels, lookahead);
    } else {
      for (; column + 64 <= product.columns; column += 64) strip<true>(product, column, panels, lookahead);
      if (column < product.columns) strip<false>(product, column, panels, lookahead);
    }
  }

 private:
  template <int Tile>
  static ATTN_HAL_INLINE void begin_sum(const Product& product, const float* sum) {
    product.accumulate ? tile_load<Tile>(sum, product.result_stride) : tile_zero<Tile>();
  }

  // 32 rows by 32 columns.
  static ATTN_HAL_INLINE void square(const Product product, int64_t column, Panels panels, Lookahead& lookahead) {
    float *const upper = product.result + column, *const lower = upper + 16 * product.result_stride;
    begin_sum<0>(product, upper);
    begin_sum<1>(product, upper + 16);
    begin_sum<2>(product, lower);
    begin_sum<3>(product, lower + 16);
    const float* right = panels.at(0, column).words;
    for (int64_t done = 0; done < product.depth; done += 16, right += 16 * 16) {
      tile_load<4>(product.left + done, product.left_stride);
      tile_load<6>(right, 16);
      tile_multiply_add<0, 4, 6>();
      tile_load<7>(right + panels.stride, 16);
      tile_multiply_add<1, 4, 7>();
      tile_load<5>(product.left + 16 * product.left_stride + done, product.left_stride);
      tile_multiply_add<2, 5, 6>();
      tile_multiply_add<3, 5, 7>();
      lookahead.spend_on_tiles(96);
    }
    tile_store<0>(upper, product.result_stride);
    tile_store<1>(upper + 16, product.result_stride);
    tile_store<2>(lower, product.result_stride);
    tile_store<3>(lower + 16, product.result_stride);
  }

  // Up to 16 rows by 64 columns, or by 32.
  template <bool Long>
  static ATTN_HAL_INLINE void strip(const Product product, int64_t column, Panels panels, Lookahead& lookahead) {
    float* const sums = product.result + column;
    begin_sum<0>(product, sums);
    begin_sum<1>(product, sums + 16);
    if constexpr (Long) {
      begin_sum<2>(product, sums + 32);
      begin_sum<3>(product, sums + 48);
    }
    const float* right = panels.at(0, column).words;
    for (int64_t done = 0; done < product.depth; done += 16, right += 16 * 16) {
      tile_load<4>(product.left + done, product.left_stride);
      tile_load<6>(right, 16);
      tile_multiply_add<0, 4, 6>();
      tile_load<7>(right + panels.stride, 16);
      tile_multiply_add<1, 4, 7>();
      if constexpr (Long) {
        tile_load<6>(right + 2 * panels.stride, 16);
        tile_multiply_add<2, 4, 6>();
        tile_load<7>(right + 3 * panels.stride, 16);
        tile_multiply_add<3, 4, 7>();
      }
      lookahead.spend_on_tiles(Long ? 128 : 64);
    }
    tile_store<0>(sums, product.result_stride);
    tile_store<1>(sums + 16, product.result_stride);
    if constexpr (Long) {
      tile_store<2>(sums + 32, product.result_stride);
      tile_store<3>(sums + 48, product.result_stride);
    }
  }
};
