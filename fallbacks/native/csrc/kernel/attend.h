// One task: for each tile of keys, each head, each block of rows: scores, softmax, values.
#pragma once

#include "feed.h"
#include "group_scales.h"
#include "panels.h"
#include "results.h"
#include "softmax.h"
#include "workspace.h"

#ifdef ATTN_HAL_HAS_TILES
#include "streamed.h"
using NarrowProducts = StreamedProducts;
#else
#include "in_place.h"
using NarrowProducts = InPlaceProducts;
#endif

// Up to this many rows, copying a tile into panels costs more than the products do.
constexpr int64_t kNarrowProductRows = 16;

// `Products` is PanelProducts or NarrowProducts.
template <class Products>
class Attention {
 public:
  Attention(const Call& call, const Task& task, const Workspace& workspace, Feed& feed)
      : call_(call),
        task_(task),
        rows_(task.rows),
        group_(call.group()),
        space_(workspace),
        feed_(feed),
        lookahead_(feed.lookahead),
        products_(call, task, space_, lookahead_) {}

  // A block's queries are loaded at the first tile and its results written at the last, so that those reads and
  // writes overlap with other blocks' arithmetic.
  void run(const Schedule& schedule, char* partials) {
    locate_rows();
    for (bool last = false; !last;) {
      const Tile& tile = feed_.next_tile();
      last = tile.last;
      lookahead_.start(work_in(tile));
      for (int64_t head = 0; head < rows_.heads; ++head) {
        products_.take(tile, head);
        const Softmax softmax(call_, rows_.sequence->batch, rows_.first_head + head);
        for (int64_t row = 0; row < rows_.count; row += kBlockRows) {
          // With one tile no block outlives its turn, so all use the same memory and it stays in L1.
          const int64_t slot = tile.first && tile.last ? 0 : head * stored_rows(rows_.count) + row;
          const Block block{head, row, std::min(kBlockRows, rows_.count - row), slot};
          if (tile.first) load_queries(block), reset(block);
          attend_block(tile, softmax, block);
          if (tile.ends_segment) finish_segment(block, softmax), reset(block);
          if (tile.last) finish_block(block, softmax, schedule, partials);
        }
      }
      has_records_ |= tile.ends_segment;
      lookahead_.finish();
    }
  }

 private:
  struct Block {
    int64_t head, first_row, rows;
    int64_t slot;  // Its first row in the workspace.
  };

  int64_t first_member(const Block& block) const { return (rows_.first_head + block.head) * group_; }

  void locate_rows() {
    Row row = Row::at(call_, rows_.sequence, rows_.first);
    Span visible{};
    for (int64_t i = 0, count = rows_.count; i < count; ++i, row.advance(group_)) {
      if (i == 0 || row.member == 0) visible = visible_keys(call_, *row.sequence, row.token);
      space_.rows[i] = row, space_.visible[i] = visible;
    }
  }

  // The part of the tile that some row of a block sees.
  Span seen_in(const Tile& tile, int64_t first_row, int64_t rows) const {
    return {std::max<int64_t>(space_.visible[first_row].begin - tile.first_key, 0),
            std::min(space_.visible[first_row + rows - 1].end - tile.first_key, tile.count)};
  }

  // Roughly the cycles that this tile will report to the lookahead.
  int64_t work_in(const Tile& tile) const {
    int64_t pairs = 64 * tile.count + 32 * rows_.count * (tile.first + tile.last);
    for (int64_t row = 0; row < rows_.count; row += kBlockRows) {
      const int64_t rows = std::min(kBlockRows, rows_.count - row);
      pairs += rows * round_up(seen_in(tile, row, rows).size(), kStep);
    }
    return rows_.heads * pairs * (space_.depth + space_.columns) / 128;
  }

  void load_queries(const Block& block) {
    const auto load_part = [&](const char* tensor, const Strides strides, int64_t dim, int64_t first_word) {
      const char* from[kBlockRows];
      const Row* const rows = space_.rows + block.first_row;
      for (int64_t i = 0, first = first_member(block); i < block.rows; ++i)
        from[i] = tensor + rows[i].offset(strides, first);
      float* const to = space_.queries + block.slot * space_.query_stride + first_word;
      stage_queries(call_.q_format, {from, 0, block.rows, dim, to, space_.query_stride}, staged_format(call_.kv_format),
                    lookahead_);
    };
    if (call_.dim > 0) load_part(call_.q, call_.q_strides, call_.dim, 0);
    if (call_.dim_qv > 0) load_part(call_.qv, call_.qv_strides, call_.dim_qv, space_.q_words);
  }

  void reset(const Block& block) {
    std::fill_n(space_.row_sums + block.slot, block.rows, Floats{});
    std::fill_n(space_.row_maxes + block.slot, block.rows, -kInfinity);
    space_.has_acc[block.slot] = false;
  }

  void attend_block(const Tile& tile, const Softmax& softmax, const Block& block) {
    const int64_t rows = block.rows;
    const Span seen = seen_in(tile, block.first_row, rows);
    if (seen.size() == 0) return;
    // Where a step starts decides how its terms are grouped, and the block's first row must have no say in that.
    const bool fixed_steps = call_.invariant && !call_.sparse();
    const int64_t unit = fixed_steps ? kInvariantStepKeys : kStep;
    const int64_t begin = seen.begin & -unit, count = round_up(seen.end, kStep) - begin;

    const float* const queries = space_.queries + block.slot * space_.query_stride;
    if (!scores_by_groups(call_.kv_format)) {
      products_.score(queries, rows, begin, count, softmax.two_parts());
    } else if constexpr (Products::kScoresByGroups) {
      score_by_groups(space_, tile.k + begin, rows, count, products_.span_product(queries, rows, begin, count));
    }
    if (softmax.rewrites()) rewrite_scores(softmax, block, tile.first_key + begin, count);
    mask_scores(block, tile.first_key + begin, seen.end - begin, count);

    int64_t added = 0;
    const auto add_values_before = [&](int64_t end) {
      if (end == added) return;
      const bool accumulate = std::exchange(space_.has_acc[block.slot], true);
      products_.add_values({space_.p + added / kPerWord, space_.p_stride, space_.acc + block.slot * space_.acc_stride,
                            space_.acc_stride, rows, space_.columns, (end - added) / kPerWord, accumulate},
                           begin + added);
      added = end;
    };
    for (int64_t at = 0, end; at < count; at = end) {
      end = fixed_steps ? std::min(at + kInvariantStepKeys, count) : count;
      softmax.online_softmax(space_, block.slot, rows, {at, end}, lookahead_, [&] { add_values_before(at); });
      if (end == count || !Multiplier::kAddsInOrder) add_values_before(end);
    }
  }

  void rewrite_scores(const Softmax& softmax, const Block& block, int64_t first_key, int64_t count) {
    for (int64_t i = 0; i < block.rows; ++i) {
      float* const scores = space_.scores + i * space_.score_stride;
      softmax.rewrite(scores, space_.qv_scores + (softmax.two_parts() ? i * space_.score_stride : 0), count);
      lookahead_.spend(10 * count / kLanes);
      if (!call_.alibi_slopes) continue;
      const Row& row = space_.rows[block.first_row + i];
      const int64_t slope = call_.alibi_slopes_strides.offset(row.sequence->batch, 0, first_member(block) + row.member);
      Softmax::add_alibi(scores, count, load<float>(call_.alibi_slopes + slope),
                         position_of(*row.sequence, row.token) - first_key);
    }
  }

  // Of the `count` keys from `first_key`, those from `real` on are padding.
  void mask_scores(const Block& block, int64_t first_key, int64_t real, int64_t count) const {
    const Span* const visible = space_.visible + block.first_row;
    const auto seen_by = [=](int64_t row) {
      return Span{visible[row].begin - first_key, std::min(visible[row].end - first_key, real)};
    };
    const Span by_all{seen_by(block.rows - 1).begin, seen_by(0).end};
    if (by_all.begin <= 0 && by_all.end >= count) return;
    float* scores = space_.scores;
    for (int64_t row = 0, rows = block.rows, stride = space_.score_stride; row < rows; ++row, scores += stride) {
      Softmax::apply_mask(scores, count, seen_by(row), by_all);
    }
  }

  char* own_record(int64_t slot) const { return space_.records + slot * record_bytes(call_); }

  // Calls `use(row, summary, acc)` with each row's state over all its keys so far.
  template <class Use>
  void for_each_result(const Block& block, const Softmax& softmax, const Use& use) const {
    const int64_t stride = space_.acc_stride, columns = space_.columns;
    float* acc = space_.acc + block.slot * stride;
    if (!space_.has_acc[block.slot]) std::memset(acc, 0, block.rows * stride * sizeof(float));
    for (int64_t row = 0, slot = block.slot; row < block.rows; ++row, ++slot, acc += stride) {
      const RowSummary summary{space_.row_maxes[slot] * softmax.unit(), lane_sum(space_.row_sums[slot])};
      if (has_records_) {
        char* const record = own_record(slot);
        merge_record(call_, record, summary, acc);
        use(row, load<RowSummary>(record), record_acc(record));
      } else {
        use(row, summary, acc);
      }
      lookahead_.spend(4 * columns / kLanes + 8);
    }
  }

  void store_record(char* record, RowSummary summary, const float* acc) const {
    store(record, summary);
    for (int64_t i = 0, columns = space_.columns; i < columns; i += kLanes)
      store(record_acc(record) + i, load(acc + i));
  }

  void finish_segment(const Block& block, const Softmax& softmax) const {
    for_each_result(block, softmax, [&](int64_t row, RowSummary summary, const float* acc) {
      if (!has_records_) store_record(own_record(block.slot + row), summary, acc);
    });
  }

  void finish_block(const Block& block, const Softmax& softmax, const Schedule& schedule, char* partials) const {
    const int64_t kv_head = rows_.first_head + block.head;
    if (task_.split >= 0) partials += record_offset(call_, schedule.splits[task_.split], task_.part, kv_head, 0);
    for_each_result(block, softmax, [&](int64_t row, RowSummary summary, const float* acc) {
      row += block.first_row;
      if (task_.split < 0) return write_row(call_, space_.rows[row], kv_head, kv_head * group_, summary, acc);
      store_record(partials + row * record_bytes(call_), summary, acc);
    });
  }

  const Call& call_;
  const Task& task_;
  const Rows rows_;
  const int64_t group_;
  const Workspace space_;
  Feed& feed_;
  Lookahead& lookahead_;
  bool has_records_ = false;
  Products products_;
};

// Runs tasks until the queue has no more.
inline void attend(const Call& call, const Schedule& schedule, Queue& queue, char* memory, char* partials) {
  Feed feed(call, queue);
  const bool takes_format = NarrowProducts::kScoresByGroups || !scores_by_groups(call.kv_format);
  while (const Task* const task = feed.next_task()) {
    const Workspace workspace(call, schedule, task->tile_keys, memory);
    const bool narrow = task->rows.count <= kNarrowProductRows && task->tile_keys <= kNarrowTileKeys;
    if (narrow && takes_format && NarrowProducts::serves(call)) {
      Attention<NarrowProducts>(call, *task, workspace, feed).run(schedule, partials);
    } else {
      Attention<PanelProducts>(call, *task, workspace, feed).run(schedule, partials);
    }
    queue.finish(*task);
  }
}
