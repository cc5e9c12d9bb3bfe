// The C boundary of the indexer, and of gathering tokens for sparse attention. It is versioned with call.h.
#pragma once

#include "call.h"

namespace attn_hal {

// Packed keys are one sequence with no table. Every range and page number has been checked. Strides are in bytes.
struct LogitsCall {
  int64_t threads;
  Pool pool;
  Isa isa;
  const char *q, *k, *k_scales, *weights, *ends;
  const int32_t *starts, *page_table;
  char* logits;
  Strides q_strides, ends_strides;
  int64_t k_stride, weights_stride, table_stride, logits_stride;  // From one key or page, or one row, to the next.
  Format logits_format;
  int64_t batch, queries, heads, dim, keys, page_size, relative;
};

// Some tokens of one sequence, against a span of its keys.
struct LogitsTask {
  int64_t sequence, first_query, queries, first_key, end_key;
};

// Every range and page number has been checked. Strides are in elements.
struct TopkCall {
  int64_t threads;
  Pool pool;
  const int32_t *scores, *lengths, *row_starts, *page_table, *row_to_batch, *offsets;
  int32_t* out;
  int64_t scores_stride, table_stride, out_stride, out_step;
  int64_t rows, k, page_size;
};

enum class Scale : int64_t { none, float32, e8m0, e4m3 };

// A cache, and the slots that each query token names in it. hal/formats.py has the meaning of the rest.
struct TokenSource {
  const char *cache, *indices;
  const int32_t* lengths;
  Strides indices_strides;
  int64_t topk, slots, page_size, page_stride, data_step, first_scale, scale_step;
  int64_t latent, group, rope, rope_offset, is_e2m1;
  Format value_format, rope_format;
  Scale scale;
};

// fallbacks/reference/gathering.py says what it writes.
struct GatherCall {
  int64_t threads;
  Pool pool;
  Isa isa;
  char* keys;
  int32_t *slots, *lengths;
  Format keys_format;
  int64_t batch, queries, dim;
  TokenSource sources[2];  // The second has a `topk` of 0 if there is none.
};

}  // namespace attn_hal
