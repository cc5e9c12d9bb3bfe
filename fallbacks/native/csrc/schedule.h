// Cuts a call into tasks that keep every thread busy to the end.
#pragma once

#include <cstdint>
#include <vector>

#include "call.h"
#include "formats.h"
#include "prefixes.h"
#include "sequences.h"

namespace attn_hal {

constexpr int64_t kBlockRows = 32;  // Rows that go through scores, softmax and values together.
constexpr int64_t kMaxRows = 512;   // In a task, over all its heads.
constexpr int64_t kNarrowTileKeys = 64;
constexpr int64_t kMaxTileKeys = 256;  // Keys copied into panels at a time.
// In an invariant call each row takes the softmax in steps that begin at multiples of the first of these, whatever the
// tile. It starts afresh at every multiple of the second, and merges the parts in order.
constexpr int64_t kInvariantStepKeys = 64, kSegmentKeys = 1024;
// Records that would grow with the batch or the length stop here, and so much is kept from one call to the next.
constexpr int64_t kMaxPartialBytes = 64 << 20;

// Some rows of some KV heads. Row r of a head is query token r / group and query head r % group of that head's group,
// so a key is read once for all the heads and tokens that share it. On a shared prefix the rows run on through the
// sequences that follow.
struct Rows {
  const Sequence* sequence;
  int64_t first_head, heads;
  int64_t first, count;
};

// Rows whose keys are taken in several parts. Each part leaves a record for each KV head and row.
struct Split {
  int64_t first_record, parts, rows;
  int64_t tasks;
};

struct Task {
  Rows rows;
  Span keys;
  int64_t tile_keys;
  int64_t split, part;  // `split` is -1 if the task has all its rows' keys, and so writes the output itself.
  double cost;
};

// Where some rows begin within a split.
struct Source {
  int64_t split, first_row;
};

// Merges the records of one sequence's rows from every part of every source. `records` counts by head, then by row.
struct Combine {
  Rows rows;
  Span records, sources;
};

struct Schedule {
  std::vector<Task> tasks;  // Dearest first.
  std::vector<Split> splits;
  std::vector<Source> sources;
  std::vector<Combine> combines;
  int64_t records = 0;
  int64_t max_rows = 0, max_heads = 0, max_tile_keys = 0;  // Over all tasks; rows as `stored_rows` counts them.
};

// A record is a cache line of softmax state, then the row's weighted sum of values.
inline int64_t record_bytes(const Call& call) { return kCacheLine + round_up(call.dim_v, 32) * 4; }

inline int64_t record_offset(const Call& call, const Split& split, int64_t part, int64_t kv_head, int64_t row) {
  return (split.first_record + (part * call.kv_heads + kv_head) * split.rows + row) * record_bytes(call);
}

// The keys from `begin` to the next multiple of `kSegmentKeys`, or to the end of `keys`.
inline Span segment_from(int64_t begin, Span keys) {
  return {begin, std::min(round_up(begin + 1, kSegmentKeys), keys.end)};
}

// AMX works on whole tiles of 16 rows, unless there is only one.
inline int64_t stored_rows(int64_t rows) { return rows <= 16 ? rows : round_up(rows, 16); }

// One row of a KV head.
struct Row {
  const Sequence* sequence;
  int64_t token;   // Within the sequence.
  int64_t member;  // Of the KV head's group of query heads.

  static Row at(const Call& call, const Sequence* sequence, int64_t row) {
    return {sequence, row / call.group(), row % call.group()};
  }

  void advance(int64_t group) {
    if (++member < group) return;
    member = 0;
    if (++token == sequence->queries) token = 0, ++sequence;
  }

  // Into a tensor that is laid out by query. `first_member` is the group's first query head.
  int64_t offset(const Strides& strides, int64_t first_member) const {
    return strides.offset(sequence->batch, sequence->first_query + token, first_member + member);
  }
};

Schedule make_schedule(const Call& call, const std::vector<Sequence>& sequences, const std::vector<Prefix>& prefixes);

}  // namespace attn_hal
