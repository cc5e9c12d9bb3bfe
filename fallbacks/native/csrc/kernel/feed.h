// Gives one thread its tasks and their tiles, and prefetches what comes next: another tile, or another task's start.
#pragma once

#include "lookahead.h"
#include "tiles.h"

class Feed {
 public:
  Feed(const Call& call, Queue& queue) : call_(call), queue_(queue), reader_(call) {}

  Lookahead lookahead;

  // Null once they have run out.
  const Task* next_task() {
    if (!ahead_ && take_ahead()) {
      lookahead.start(0);
      lookahead.finish();
    }
    at_start_ = true;
    return task_ = std::exchange(ahead_, nullptr);
  }

  // Every task has at least one, which may be empty.
  const Tile& next_tile() {
    Tile &tile = tiles_[turn_], &next = tiles_[turn_ ^= 1];
    reader_.read(next);
    tile.first = std::exchange(at_start_, false);
    tile.last = next.count == 0;
    tile.ends_segment = !tile.last && next.starts_segment;
    if (!tile.last) {
      reader_.announce(next, lookahead);
      if (reader_.has_run_out()) announce_results(*task_);
    } else if (!tile.first || queue_.has_tasks_to_spare()) {
      take_ahead();
    }
    return tile;
  }

 private:
  bool take_ahead() {
    if (!(ahead_ = queue_.take_task())) return false;
    reader_.begin(*ahead_);
    reader_.read(tiles_[turn_]);
    const Rows& rows = ahead_->rows;
    if (call_.dim > 0) announce(rows, call_.q, call_.q_strides, row_bytes(call_.q_format, call_.dim), rows_[0]);
    if (call_.dim_qv > 0) announce(rows, call_.qv, call_.qv_strides, row_bytes(call_.q_format, call_.dim_qv), rows_[1]);
    reader_.announce(tiles_[turn_], lookahead);
    if (reader_.has_run_out()) announce_results(*ahead_);
    return true;
  }

  // With the last tile. A store to a line that is not in the cache stalls as a load does.
  void announce_results(const Task& task) {
    if (task.split >= 0) return;
    announce(task.rows, call_.out, call_.out_strides, row_bytes(call_.out_format, call_.dim_v), rows_[2]);
  }

  void announce(const Rows rows, const char* tensor, const Strides strides, int64_t bytes, const char** addresses) {
    const int64_t group = call_.group();
    Row row = Row::at(call_, rows.sequence, rows.first);
    for (int64_t i = 0; i < rows.count; ++i, row.advance(group)) {
      const char* const first = tensor + row.offset(strides, rows.first_head * group);
      for (int64_t head = 0; head < rows.heads; ++head) {
        addresses[head * rows.count + i] = first + head * group * strides.head;
      }
    }
    const int64_t count = rows.heads * rows.count;
    std::fill(addresses + count, addresses + round_up(count, Lookahead::kStreams), addresses[0]);
    lookahead.add(addresses, count, 0, bytes);
  }

  const Call& call_;
  Queue& queue_;
  TileReader reader_;
  const Task* task_ = nullptr;
  const Task* ahead_ = nullptr;  // Taken from the queue, with its first tile read.
  bool at_start_ = false;
  int turn_ = 0;
  Tile tiles_[2];
  const char* rows_[3][kMaxRows];
};
