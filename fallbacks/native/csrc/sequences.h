// Where each sequence's queries and keys lie, and which keys each query sees.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "call.h"
#include "sparse_calls.h"

namespace attn_hal {

struct Span {
  int64_t begin, end;

  int64_t size() const { return std::max<int64_t>(end - begin, 0); }
};

// In a sparse call every query token is a sequence of its own, and its keys are the entries of its indices.
struct Sequence {
  int64_t batch;
  int64_t first_query, queries;
  int64_t padding;  // Query rows after the used ones.
  int64_t first_key, keys;
  int64_t cache_row;
  const int32_t* lookup;    // Its row of the page table, or its indices.
  int64_t shared_keys = 0;  // The leading keys that it reads together with other sequences.
};

// False if a length, offset or page number is out of range. After true, no kernel need check anything.
bool read_sequences(const Call& call, std::vector<Sequence>& sequences);

inline int64_t position_of(const Sequence& sequence, int64_t query) { return query + sequence.keys - sequence.queries; }

// Neither end ever falls from one query to the next. A query is inside both its usual keys and any two-way range that
// it belongs to, so together they are still one span.
inline Span visible_keys(const Call& call, const Sequence& sequence, int64_t query) {
  const int64_t position = position_of(sequence, query);
  int64_t begin = 0, end = sequence.keys;
  if (call.window_left >= 0) begin = std::max(begin, position - call.window_left);
  if (call.window_right >= 0) end = std::min(end, position + call.window_right + 1);
  if (call.chunk > 0) {
    if (position < 0) return {0, 0};
    const int64_t chunk_begin = position - position % call.chunk;
    begin = std::max(begin, chunk_begin);
    end = std::min(end, chunk_begin + call.chunk);
  }
  for (int64_t i = 0; i < call.ranges && position >= 0; ++i) {
    const char* const at = call.mm_prefix_range + call.mm_prefix_range_strides.offset(sequence.batch, i, 0);
    const int64_t first = reinterpret_cast<const int32_t*>(at)[0], last = reinterpret_cast<const int32_t*>(at)[1];
    if (position < first || position > last) continue;
    begin = std::min(begin, std::max<int64_t>({first, 0, call.span_left >= 0 ? position - call.span_left : 0}));
    end = std::max(end, std::min(last + 1, sequence.keys));
  }
  return {begin, std::max<int64_t>(end, 0)};
}

// The keys for which a token of the indexer has logits.
inline Span key_range(const LogitsCall& call, int64_t sequence, int64_t query) {
  const int64_t end = *reinterpret_cast<const int32_t*>(call.ends + call.ends_strides.offset(sequence, query, 0));
  return {call.starts ? call.starts[query] : 0, std::min(end, call.keys)};
}

}  // namespace attn_hal
