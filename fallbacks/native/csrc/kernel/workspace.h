// One thread's scratch memory. Its size depends on head sizes and tile sizes, never on a length.
#pragma once

#include "numbers.h"
#include "staging.h"

// An odd number of cache lines, so that the rows of a matrix fall in different cache sets.
constexpr int64_t padded_stride(int64_t words) { return (ceil_div(words, 16) | 1) * 16; }

constexpr int kStepVectors = 2 / kPerWord;

// Words that hold `count` operands in whole steps.
constexpr int64_t words_for(int64_t count) { return round_up(count, kStep) / kPerWord; }

struct Workspace {
  int64_t q_words, qv_words, depth;  // A score's depth: q's part, then qv's.
  int64_t columns;                   // Of values, padded.
  int64_t query_stride, acc_stride, score_stride, p_stride, key_panel_stride, value_panel_stride, staged_stride;

  float *queries, *acc;  // For each row: its operands, and its weighted sum of values.
  Floats* row_sums;      // For each row: its p, summed lane by lane.
  float* row_maxes;      // For each row: the score whose p is 1.
  bool* has_acc;         // At the first row of each block: whether its `acc` holds anything yet.
  Row* rows;             // These two are for the rows of one head.
  Span* visible;
  char* records;                     // For each row of an invariant call: its finished segments.
  float *key_panels, *value_panels;  // One tile of one head.
  float *scores, *qv_scores, *p;     // One block of rows against that tile.
  float* staged;                     // Rows that had to be converted.
  float* query_panels = nullptr;     // For each head: up to 16 rows' operands, transposed.
  int64_t bytes = 0;

  // With null `memory` it only counts the bytes.
  Workspace(const Call& call, const Schedule& schedule, int64_t tile_keys, char* memory) : memory_(memory) {
    const int64_t slots = schedule.max_rows;
    q_words = words_for(call.dim);
    qv_words = words_for(call.dim_qv);
    depth = q_words + qv_words;
    columns = round_up(call.dim_v, kStep);
    query_stride = padded_stride(depth);
    acc_stride = padded_stride(columns);
    score_stride = padded_stride(tile_keys);
    p_stride = padded_stride(tile_keys / kPerWord);
    key_panel_stride = padded_stride(depth * kLanes);
    value_panel_stride = padded_stride(tile_keys / kPerWord * kLanes);
    staged_stride = padded_stride(row_bytes(staged_format(call.kv_format), std::max(q_words * kPerWord, columns)) / 4);

    take(key_panels, tile_keys / kLanes * key_panel_stride);
    take(value_panels, columns / kLanes * value_panel_stride);
    take(scores, kBlockRows * score_stride);
    take(p, kBlockRows * p_stride);
    take(qv_scores, call.dim_qv || scores_by_groups(call.kv_format) ? kBlockRows * score_stride : 0);
    take(staged, kNarrowTileKeys * staged_stride);
#ifdef ATTN_HAL_HAS_TILES
    take(query_panels, schedule.max_heads * depth * kLanes);
#endif
    take(queries, slots * query_stride);
    take(acc, slots * acc_stride);
    take(row_sums, slots);
    take(row_maxes, slots);
    take(has_acc, slots);
    take(rows, slots);
    take(visible, slots);
    take(records, call.invariant ? slots * record_bytes(call) : 0);
  }

 private:
  template <class Element>
  void take(Element*& array, int64_t count) {
    array = memory_ ? reinterpret_cast<Element*>(memory_ + bytes) : nullptr;
    bytes += round_up(count * sizeof(Element), kCacheLine);
#ifdef __SANITIZE_ADDRESS__  // Fence each array off from the next.
    bytes += 4096;
    if (memory_) {
      ASAN_POISON_MEMORY_REGION(array, memory_ + bytes - reinterpret_cast<char*>(array));
      ASAN_UNPOISON_MEMORY_REGION(array, count * sizeof(Element));
    }
#endif
  }

  char* memory_;
};

inline int64_t workspace_bytes(const Call& call, const Schedule& schedule) {
  return Workspace(call, schedule, schedule.max_tile_keys, nullptr).bytes;
}
