// Cuts a call into tasks of about equal cost.
#pragma once

#include <cstdint>
#include <vector>

#include "call.h"
#include "formats.h"
#include "sequences.h"

namespace attn_hal {

constexpr int64_t kBlockRows = 32;    // Rows that go through scores, softmax and values together.
constexpr int64_t kNarrowTileKeys = 64;
constexpr int64_t kMaxTileKeys = 256;  // Keys copied into panels at a time.
// In an invariant call each row starts its softmax afresh at every multiple of this, and merges the parts in order.
constexpr int64_t kSegmentKeys = 1024;

// Some rows of some KV heads. Row r of a head is query token r / group and query head r % group of that head's group,
// so a key is read once for all the heads and tokens that share it.
struct Rows {
  const Sequence* sequence;
  int64_t first_head, heads;
  int64_t first, count;
};

struct Task {
  Rows rows;
  Span keys;
  int64_t tile_keys;
  int64_t split_group;     // -1 if the task has all its rows' keys, and so writes the output itself.
  int64_t partial_offset;  // Otherwise it leaves a record for each row here.
  double cost;
};

// Merges records [records.begin, records.end) of each task of a split group.
struct Combine {
  Rows rows;
  Span records;
  int64_t split_group, splits, partial_offset;
};

struct Schedule {
  std::vector<Task> tasks;  // Dearest first.
  std::vector<Combine> combines;
  int64_t split_groups = 0;
  int64_t partial_bytes = 0;
  int64_t max_rows = 0, max_heads = 0, max_tile_keys = 0;  // Over all tasks; rows as `stored_rows` counts them.
};

// A record is a cache line of softmax state, then the row's weighted sum of values.
inline int64_t record_bytes(const Call& call) { return kCacheLine + round_up(call.dim_v, 32) * 4; }

// The keys from `begin` to the next multiple of `kSegmentKeys`, or to the end of `keys`.
inline Span segment_from(int64_t begin, Span keys) {
  return {begin, std::min(round_up(begin + 1, kSegmentKeys), keys.end)};
}

// AMX works on whole tiles of 16 rows, unless there is only one.
inline int64_t stored_rows(int64_t rows) { return rows <= 16 ? rows : round_up(rows, 16); }

Schedule make_schedule(const Call& call, const std::vector<Sequence>& sequences);

}  // namespace attn_hal
