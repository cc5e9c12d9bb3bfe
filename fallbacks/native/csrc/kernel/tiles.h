// Finds a task's keys in the cache, a tile at a time. Past this point every layout is a list of addresses.
#pragma once

#include "lookahead.h"
#include "numbers.h"

struct Tile {
  int64_t first_key, count;
  bool first, last;  // Of its task.
  bool starts_segment, ends_segment;
  const char *k[kMaxTileKeys], *v[kMaxTileKeys];  // Of the task's first head.
};

class TileReader {
 public:
  explicit TileReader(const Call& call) : call_(call) {}

  void begin(const Task& task) { task_ = task, next_key_ = task.keys.begin; }

  bool has_run_out() const { return next_key_ >= task_.keys.end; }

  // Its count is 0 once the keys have run out.
  void read(Tile& tile) {
    tile.first_key = tile.count = 0;
    tile.starts_segment = false;
    while (tile.count == 0 && next_key_ < task_.keys.end) {
      const Span keys = call_.invariant ? segment_from(next_key_, task_.keys) : task_.keys;
      tile.first_key = next_key_;
      tile.starts_segment |= call_.invariant && next_key_ % kSegmentKeys == 0;
      call_.sparse() ? read_indexed(tile, keys.end) : read_consecutive(tile, keys.end);
    }
    // Repeats of the last key pad the tile. They are masked, and unlike the slots after it they hold no NaN.
    for (int64_t i = tile.count; i < round_up(tile.count, kStep); ++i) {
      tile.k[i] = tile.k[i - 1];
      tile.v[i] = tile.v[i - 1];
    }
  }

  void announce(const Tile& tile, Lookahead& lookahead) const {
    if (tile.count == 0) return;
    const auto bytes_of = [&](const char* token, const Strides& strides, int64_t dim) {
      const int64_t bytes = (task_.rows.heads - 1) * strides.head + row_bytes(call_.kv_format, dim);
      // Unless all rows lie alike within a cache line, assume the worst.
      const bool alike = (strides.batch | strides.token) % kCacheLine == 0;
      return bytes + (alike ? static_cast<int64_t>(reinterpret_cast<uintptr_t>(token) % kCacheLine) : kCacheLine - 1);
    };
    const int64_t v_bytes = bytes_of(tile.v[0], call_.v_strides, call_.dim_v);
    if (call_.dim > 0) {
      const int64_t k_bytes = bytes_of(tile.k[0], call_.k_strides, call_.dim);
      // MLA's K and V overlap or adjoin, and are then fetched as one.
      const int64_t gap = reinterpret_cast<intptr_t>(tile.v[0]) - reinterpret_cast<intptr_t>(tile.k[0]);
      if (-v_bytes <= gap && gap <= k_bytes && call_.k_strides.token == call_.v_strides.token &&
          call_.k_strides.batch == call_.v_strides.batch) {
        return lookahead.add(tile.k, tile.count, std::min<int64_t>(gap, 0), std::max(k_bytes, gap + v_bytes));
      }
      lookahead.add(tile.k, tile.count, 0, k_bytes);
    }
    lookahead.add(tile.v, tile.count, 0, v_bytes);
  }

 private:
  // Consecutive slots of one page.
  ATTN_HAL_INLINE void add(Tile& tile, int64_t page, int64_t slot, int64_t slots = 1) const {
    const char* k = call_.k + call_.k_strides.offset(page, slot, task_.rows.first_head);
    const char* v = call_.v + call_.v_strides.offset(page, slot, task_.rows.first_head);
    const int64_t k_step = call_.k_strides.token, v_step = call_.v_strides.token, first = tile.count;
    for (int64_t i = 0; i < slots; ++i) tile.k[first + i] = k + i * k_step, tile.v[first + i] = v + i * v_step;
    tile.count = first + slots;
  }

  void read_consecutive(Tile& tile, int64_t end) {
    const Sequence& sequence = *task_.rows.sequence;
    // An invariant call's tiles begin at whole steps, wherever the task's keys begin.
    const int64_t lead = call_.invariant ? next_key_ % kInvariantStepKeys : 0, first = sequence.first_key + next_key_;
    tile.first_key -= lead;
    tile.count = lead;
    const int64_t count = std::min(task_.tile_keys, end - tile.first_key);
    if (call_.page_size == 0) {
      add(tile, sequence.cache_row, first, count - lead);
    } else {
      for (int64_t entry = first / call_.page_size, slot = first % call_.page_size; tile.count < count; slot = 0) {
        add(tile, sequence.lookup[entry++], slot, std::min(call_.page_size - slot, count - tile.count));
      }
    }
    std::fill_n(tile.k, lead, tile.k[lead]);  // Masked, as the padding is: the pages behind a window may be gone.
    std::fill_n(tile.v, lead, tile.v[lead]);
    next_key_ = tile.first_key + count;
  }

  // Indices that name no slot are left out, so nothing needs masking.
  void read_indexed(Tile& tile, int64_t end) {
    const int64_t slots = call_.pages * call_.page_size;
    for (; next_key_ < end && tile.count < task_.tile_keys; ++next_key_) {
      const int64_t slot = task_.rows.sequence->lookup[next_key_];
      if (0 <= slot && slot < slots) add(tile, slot / call_.page_size, slot % call_.page_size);
    }
  }

  const Call& call_;
  Task task_{};
  int64_t next_key_ = 0;
};
