// Panel products on vector registers, which need no setting up.
#pragma once

#include "../kernel/vector_product.h"

struct Multiplier {
  static constexpr bool kAddsInOrder = false;

  explicit Multiplier(int64_t /*rows*/) {}

  static void multiply(const Product& product, Panels right, Lookahead& lookahead) {
    multiply_on_vectors(product, right, lookahead);
  }
};
