// Packed products on vector registers, which need no setting up.
#pragma once

#include "../kernel/vector_product.h"

struct Multiplier {
  // Up to this many rows, reading the cache in place beats packing it.
  static int64_t in_place_rows() { return 16; }

  explicit Multiplier(int64_t /*rows*/) {}

  static void multiply(const Product& product, Panels right, Lookahead& lookahead) {
    multiply_on_vectors(product, right, lookahead);
  }
};
