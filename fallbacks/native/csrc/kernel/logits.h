// The indexer's logits. A tile of keys is put into panels once, and each token's heads are then multiplied by it.
#pragma once

#include "panels.h"
#include "staging.h"
#include "workspace.h"

constexpr int64_t kLogitsTileKeys = 64;

// Offsets and strides count words.
struct LogitsSpace {
  int64_t depth, query_stride, panel_stride, score_stride, rows_per_query;
  int64_t panels, staged, scores, queries, end;

  LogitsSpace(const LogitsCall& call, int64_t most_queries)
      : depth(words_for(call.dim)),
        query_stride(padded_stride(depth)),
        panel_stride(padded_stride(depth * kLanes)),
        score_stride(padded_stride(kLogitsTileKeys)),
        rows_per_query(round_up(call.heads, 16)),  // AMX loads whole tiles of rows.
        panels(0),
        staged(panels + kLogitsTileKeys / kLanes * panel_stride),
        scores(staged + kLanes * query_stride),
        queries(scores + kBlockRows * score_stride),
        end(queries + most_queries * rows_per_query * query_stride) {}
};

inline int64_t logits_workspace_bytes(const LogitsCall& call, int64_t most_queries) {
  return LogitsSpace(call, most_queries).end * sizeof(float);
}

// Repeats of the last key pad the tile.
inline void stage_key_tile(const LogitsCall& call, const LogitsSpace& space, int64_t sequence, Span keys, float* memory,
                           float* scales) {
  const char* tokens[kLogitsTileKeys];
  int64_t entry = call.page_table ? keys.begin / call.page_size : 0, slot = keys.begin - entry * call.page_size;
  for (int64_t i = 0; i < kLogitsTileKeys; ++i, ++slot) {
    if (i >= keys.size()) {
      tokens[i] = tokens[i - 1], scales[i] = 0;
    } else if (call.page_table) {
      if (slot == call.page_size) slot = 0, ++entry;
      const char* const page = call.k + call.page_table[sequence * call.table_stride / 4 + entry] * call.k_stride;
      tokens[i] = page + slot * call.dim, scales[i] = load<float>(page + call.page_size * call.dim + 4 * slot);
    } else {
      tokens[i] = call.k + slot * call.k_stride, scales[i] = load<float>(call.k_scales + 4 * slot);
    }
  }
  Lookahead idle;
  const char* staged[kLanes];
  for (int i = 0; i < kLanes; ++i) staged[i] = reinterpret_cast<char*>(memory + space.staged + i * space.query_stride);
  for (int64_t key = 0; key < kLogitsTileKeys; key += kLanes) {
    stage_rows(Format::e4m3fn, {tokens + key, 0, kLanes, call.dim, memory + space.staged, space.query_stride}, idle);
    float* const panel = memory + space.panels + key / kLanes * space.panel_stride;
    transpose_into_panel<Format::bf16>({Format::bf16, staged, 0}, space.depth, panel, idle);
  }
}

inline void fill_logits(const LogitsCall& call, const LogitsTask& task, char* workspace) {
  constexpr int kVectors = kLogitsTileKeys / kLanes;
  const LogitsSpace space(call, task.queries);
  float* const memory = reinterpret_cast<float*>(workspace);
  const auto operands = [&](int64_t query, int64_t head) {
    return memory + space.queries + (query * space.rows_per_query + head) * space.query_stride;
  };
  Lookahead idle;
  for (int64_t query = 0; query < task.queries; ++query) {
    for (int64_t head = 0; head < call.heads; ++head) {
      const char* const from = call.q + call.q_strides.offset(task.sequence, task.first_query + query, head);
      stage_queries(Format::e4m3fn, {&from, 0, 1, call.dim, operands(query, head), 0}, Format::bf16, idle);
    }
  }
  Multiplier multiplier(call.heads);
  for (int64_t first = task.first_key; first < task.end_key; first += kLogitsTileKeys) {
    const Span tile{first, std::min(first + kLogitsTileKeys, task.end_key)};
    float scales[kLogitsTileKeys];
    stage_key_tile(call, space, task.sequence, tile, memory, scales);
    for (int64_t query = 0; query < task.queries; ++query) {
      const int64_t row = task.sequence * call.queries + task.first_query + query;
      const Span range = key_range(call, task.sequence, task.first_query + query);
      const Span wanted{std::max(range.begin, tile.begin), std::min(range.end, tile.end)};
      if (wanted.size() == 0) continue;
      const char* const weights = call.weights + row * call.weights_stride;
      Floats sums[kVectors] = {};
      for (int64_t head = 0; head < call.heads; head += kBlockRows) {
        const int64_t heads = std::min(kBlockRows, call.heads - head);
        multiplier.multiply({operands(query, head), space.query_stride, memory + space.scores, space.score_stride,
                             heads, kLogitsTileKeys, space.depth, false},
                            {memory + space.panels, space.panel_stride}, idle);
        for (int64_t i = 0; i < heads; ++i) {
          const Floats weight = splat(load<float>(weights + 4 * (head + i)));
          const float* const scores = memory + space.scores + i * space.score_stride;
          ATTN_HAL_UNROLL
          for (int v = 0; v < kVectors; ++v) sums[v] += maximum(Floats{}, load(scores + v * kLanes)) * weight;
        }
      }
      const int64_t element = element_bytes(call.logits_format);
      char logits[kLogitsTileKeys * sizeof(float)];
      ATTN_HAL_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        store_floats(call.logits_format, logits + v * kLanes * element, sums[v] * load(scales + v * kLanes), kLanes);
      }
      std::memcpy(call.logits + row * call.logits_stride + (wanted.begin - range.begin * call.relative) * element,
                  logits + (wanted.begin - first) * element, wanted.size() * element);
    }
  }
}
