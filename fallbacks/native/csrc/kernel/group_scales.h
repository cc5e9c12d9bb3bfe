// Scores over 656-byte tokens where operands are bfloat16. Rounding each scaled key would show in the LSE, so the keys
// stay unscaled, which is exact, and each group's scale multiplies its part of the score.
#pragma once

#include "tiles.h"
#include "workspace.h"

// `product(first_word, words, scores)` multiplies the queries by a span of the unscaled keys.
template <class SpanProduct>
void score_by_groups(const Workspace& space, const char* const* tokens, int64_t rows, int64_t count,
                     const SpanProduct& product) {
  constexpr int64_t kLatentWords = kPackedLatent / kPerWord, kGroupWords = kPackedScaleGroup / kPerWord;
  product(kLatentWords, space.q_words - kLatentWords, space.scores);
  for (int64_t group = 0; group < kPackedLatent / kPackedScaleGroup; ++group) {
    float scales[kMaxTileKeys];
    for (int64_t key = 0; key < count; ++key) {
      scales[key] = load<float>(tokens[key] + kPackedLatent + group * sizeof(float));
    }
    product(group * kGroupWords, kGroupWords, space.qv_scores);
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t key = 0, at = row * space.score_stride; key < count; key += kLanes, at += kLanes) {
        store(space.scores + at, load(space.scores + at) + load(space.qv_scores + at) * load(scales + key));
      }
    }
  }
}
