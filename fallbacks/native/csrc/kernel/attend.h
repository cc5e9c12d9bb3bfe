// One task: for each tile of keys, each head, each block of rows: scores, softmax, values.
#pragma once

#include "group_scales.h"
#include "panels.h"
#include "results.h"
#include "softmax.h"
#include "tiles.h"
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
  Attention(const Call& call, const Task& task, const Workspace& workspace)
      : call_(call), task_(task), rows_(task.rows), space_(workspace), products_(call, task, space_, lookahead_) {}

  void run(char* partials) {
    TileReader reader(call_, task_);
    Tile tiles[2];
    reader.read(tiles[0]);
    reader.announce(tiles[0], lookahead_, 0);
    lookahead_.finish();
    load_queries();
    reset_rows();
    for (int turn = 0; tiles[turn].count > 0; turn ^= 1) {
      const Tile& tile = tiles[turn];
      reader.read(tiles[turn ^ 1]);
      reader.announce(tiles[turn ^ 1], lookahead_,
                      rows_.heads * tile.count * (space_.depth + space_.columns) * (rows_.count + 64) / 128 + 1);
      for (int64_t head = 0; head < rows_.heads; ++head) {
        products_.take(tile, head);
        const Softmax softmax = softmax_of(head);
        for (int64_t row = 0; row < rows_.count; row += kBlockRows) attend_block(tile, softmax, head, row);
      }
      lookahead_.finish();
      if (const Tile& next = tiles[turn ^ 1]; next.count > 0 && next.starts_segment) finish_segment();
    }
    finish_task(partials);
  }

 private:
  int64_t slot_of(int64_t head, int64_t row) const { return head * stored_rows(rows_.count) + row; }

  Softmax softmax_of(int64_t head) const { return Softmax(call_, rows_.sequence->batch, rows_.first_head + head); }

  void load_queries() {
    const Sequence& sequence = *rows_.sequence;
    const int64_t group = call_.group();
    for (int64_t row = 0; row < rows_.count; ++row) {
      const int64_t token = (rows_.first + row) / group, query = sequence.first_query + token;
      space_.visible[row] = visible_keys(call_, sequence, token);
      for (int64_t head = 0; head < rows_.heads; ++head) {
        const int64_t slot = slot_of(head, row), q_head = (rows_.first_head + head - token) * group + rows_.first + row;
        float* const operands = space_.queries + slot * space_.query_stride;
        if (call_.dim > 0) {
          const char* const q = call_.q + call_.q_strides.offset(sequence.batch, query, q_head);
          stage_query(call_.q_format, q, call_.dim, staged_format(call_.kv_format), operands);
        }
        if (call_.dim_qv > 0) {
          const char* const qv = call_.qv + call_.qv_strides.offset(sequence.batch, query, q_head);
          stage_query(call_.q_format, qv, call_.dim_qv, staged_format(call_.kv_format), operands + space_.q_words);
        }
      }
    }
  }

  void reset_rows() {
    const int64_t slots = slot_of(rows_.heads, 0);
    std::fill_n(space_.row_sums, slots, Floats{});
    std::fill_n(space_.row_maxes, slots, -kInfinity);
    std::memset(space_.acc, 0, slots * space_.acc_stride * sizeof(float));
  }

  void attend_block(const Tile& tile, const Softmax& softmax, int64_t head, int64_t first_row) {
    const int64_t rows = std::min(kBlockRows, rows_.count - first_row), slot = slot_of(head, first_row);
    const Span* const visible = space_.visible + first_row;
    // Only the part of the tile that some row sees.
    const int64_t seen_begin = std::max<int64_t>(visible[0].begin - tile.first_key, 0);
    const int64_t seen_end = std::min(visible[rows - 1].end - tile.first_key, tile.count);
    if (seen_begin >= seen_end) return;
    // Where a product starts decides how its terms are grouped, and the block's first row must have no say in that.
    const int64_t begin = call_.invariant ? 0 : seen_begin / kStep * kStep, count = round_up(seen_end, kStep) - begin;

    const float* const queries = space_.queries + slot * space_.query_stride;
    if (!scores_by_groups(call_.kv_format)) {
      products_.score(queries, rows, begin, count, softmax.two_parts());
    } else if constexpr (Products::kScoresByGroups) {
      score_by_groups(space_, tile.k + begin, rows, count, products_.span_product(queries, rows, begin, count));
    }

    const int64_t origin = tile.first_key + begin, score_stride = space_.score_stride;
    float* const acc = space_.acc + slot * space_.acc_stride;
    for (int64_t row = 0; row < rows; ++row) {
      float* const scores = space_.scores + row * score_stride;
      softmax.rewrite(scores, space_.qv_scores + (softmax.two_parts() ? row * score_stride : 0), count);
      if (call_.alibi_slopes) add_alibi(scores, count, head, first_row + row, origin);
      const Span seen{visible[row].begin - origin, std::min(visible[row].end - origin, seen_end - begin)};
      softmax.apply_mask(scores, count, seen);
      softmax.online_softmax(
          scores, count,
          {space_.row_maxes + slot + row, space_.row_sums + slot + row, acc + row * space_.acc_stride, space_.columns},
          space_.p + row * space_.p_stride);
      lookahead_.spend(10 * count / kLanes);
    }

    products_.add_values(
        {space_.p, space_.p_stride, acc, space_.acc_stride, rows, space_.columns, count / kPerWord, true},
        begin);
  }

  void add_alibi(float* scores, int64_t count, int64_t head, int64_t row, int64_t first_key) const {
    const int64_t group = call_.group(), q_head = (rows_.first_head + head) * group + (rows_.first + row) % group;
    const char* const slope = call_.alibi_slopes + call_.alibi_slopes_strides.offset(rows_.sequence->batch, 0, q_head);
    const int64_t position = position_of(*rows_.sequence, (rows_.first + row) / group);
    Softmax::add_alibi(scores, count, load<float>(slope), position - first_key);
  }

  char* own_record(int64_t head, int64_t row) const {
    return space_.records + slot_of(head, row) * record_bytes(call_);
  }

  // Calls `use(head, row, summary, acc)` with each row's state over all its keys so far.
  template <class Use>
  void for_each_result(const Use& use) const {
    for (int64_t head = 0; head < rows_.heads; ++head) {
      const double unit = softmax_of(head).unit();
      for (int64_t row = 0; row < rows_.count; ++row) {
        const int64_t slot = slot_of(head, row);
        float* const acc = space_.acc + slot * space_.acc_stride;
        for (int64_t i = 0; i < space_.columns; i += kStep) restore_columns(staged_format(call_.kv_format), acc + i);
        const RowSummary summary{space_.row_maxes[slot] * unit, lane_sum(space_.row_sums[slot])};
        if (has_records_) {
          char* const record = own_record(head, row);
          merge_record(call_, record, summary, acc);
          use(head, row, load<RowSummary>(record), record_acc(record));
        } else {
          use(head, row, summary, acc);
        }
      }
    }
  }

  void store_record(char* record, RowSummary summary, const float* acc) const {
    store(record, summary);
    for (int64_t i = 0; i < space_.columns; i += kLanes) store(record_acc(record) + i, load(acc + i));
  }

  void finish_segment() {
    for_each_result([&](int64_t head, int64_t row, RowSummary summary, const float* acc) {
      if (!has_records_) store_record(own_record(head, row), summary, acc);
    });
    has_records_ = true;
    reset_rows();
  }

  void finish_task(char* partials) const {
    for_each_result([&](int64_t head, int64_t row, RowSummary summary, const float* acc) {
      if (task_.split_group < 0) return write_row(call_, rows_, head, row, summary, acc);
      store_record(partials + task_.partial_offset + (head * rows_.count + row) * record_bytes(call_), summary, acc);
    });
  }

  const Call& call_;
  const Task& task_;
  const Rows& rows_;
  const Workspace space_;
  bool has_records_ = false;
  Lookahead lookahead_;
  Products products_;
};

inline void attend(const Call& call, const Schedule& schedule, const Task& task, char* memory, char* partials) {
  const Workspace workspace(call, schedule, task.tile_keys, memory);
  const bool narrow = task.rows.count <= kNarrowProductRows && task.tile_keys <= kNarrowTileKeys;
  const bool takes_format = NarrowProducts::kScoresByGroups || !scores_by_groups(call.kv_format);
  if (narrow && takes_format && NarrowProducts::serves(call)) {
    Attention<NarrowProducts>(call, task, workspace).run(partials);
  } else {
    Attention<PanelProducts>(call, task, workspace).run(partials);
  }
}
