// The two products for a few rows on AMX. Panels of a whole tile would overflow L1 and cost more than they do, so
// each small piece is multiplied as soon as it is ready. The scores are computed transposed, with the keys as rows,
// which is how the cache has them. Terms are added in the order of PanelProducts, which invariant calls rely on.
#pragma once

#include "product.h"
#include "rows.h"

// PanelProducts says what each public function does.
class StreamedProducts {
 public:
  static constexpr bool kScoresByGroups = false;

  static bool serves(const Call& call) { return call.dim % kStep == 0 && call.dim_v % kStep == 0; }

  // Tiles 0 and 1 hold sums of values, and 2 holds p. The rest have 16 rows, and serve both products.
  StreamedProducts(const Call& call, const Task& task, const Workspace& workspace, Lookahead& lookahead)
      : call_(call), rows_(task.rows.count), space_(workspace), lookahead_(lookahead), tiles_(rows_, 3) {
    lookahead.keeps_tiles_awake = true;
  }

  ~StreamedProducts() { lookahead_.keeps_tiles_awake = false; }

  void take(const Tile& tile, int64_t head) {
    keys_ = {call_.kv_format, tile.k, head * call_.k_strides.head};
    values_ = {call_.kv_format, tile.v, head * call_.v_strides.head};
    query_panel_ = space_.query_panels + head * space_.depth * kLanes;
    head_ = head;
  }

  void score(const float* queries, int64_t, int64_t begin, int64_t count, bool two_parts) {
    if (head_ == heads_transposed_) transpose_queries(queries), ++heads_transposed_;
    alignas(kCacheLine) float by_key[2][kNarrowTileKeys * kLanes];
    add_scores(keys_, {begin, begin + count}, {0, space_.q_words}, by_key[0], false);
    add_scores(values_, {begin, begin + count}, {space_.q_words, space_.depth}, by_key[two_parts],
               space_.q_words > 0 && !two_parts);
    transpose_scores(by_key[0], count, space_.scores);
    if (two_parts) transpose_scores(by_key[1], count, space_.qv_scores);
  }

  void add_values(const Product& product, int64_t begin) {
    const char* const* const tokens = values_.tokens + begin;
    switch (values_.format) {
      case Format::e4m3fn: return add_fp8_values<Format::e4m3fn>(product, tokens);
      case Format::e4m3fnuz: return add_fp8_values<Format::e4m3fnuz>(product, tokens);
      case Format::e5m2: return add_fp8_values<Format::e5m2>(product, tokens);
      case Format::e5m2fnuz: return add_fp8_values<Format::e5m2fnuz>(product, tokens);
      default:
        add_pieces<Format::bf16>(product, tokens, [](auto two, int64_t offset, Floats* pair) ATTN_HAL_INLINE_LAMBDA {
          load_value_word(Format::bf16, two, offset, pair);
        });
    }
  }

 private:
  // A piece fits L1, and is otherwise large: each change from vector work to the tiles stalls.
  static constexpr int64_t kKeyWords = 64, kKeyStride = padded_stride(kKeyWords);
  static constexpr int64_t kValueBytes = 128, kPanelStride = padded_stride(kNarrowTileKeys / kPerWord * kLanes);

  void transpose_queries(const float* queries) const {
    for (int64_t word = 0; word < space_.depth; word += kLanes) {
      Floats block[kLanes] = {};
      for (int64_t row = 0; row < rows_; ++row) block[row] = load(queries + row * space_.query_stride + word);
      transpose(block);
      std::memcpy(query_panel_ + word * kLanes, block, sizeof block);
    }
  }

  void transpose_scores(const float* by_key, int64_t count, float* scores) const {
    const int64_t rows = rows_, stride = space_.score_stride;
    for (int64_t key = 0; key < count; key += kLanes) {
      Floats block[kLanes];
      ATTN_HAL_UNROLL
      for (int i = 0; i < kLanes; ++i) block[i] = load(by_key + (key + i) * kLanes);
      transpose(block);
      ATTN_HAL_UNROLL
      for (int row = 0; row < kLanes; ++row) {
        if (row < rows) store(scores + row * stride + key, block[row]);
      }
      lookahead_.spend(6 * kLanes);
    }
  }

  // Sixteen rows that one tile load can take.
  struct Strided {
    const float* first;
    int64_t stride;
  };

  // False unless each sixteen are bfloat16 and evenly spaced, as within a page.
  static bool find_in_place(const RowList& rows, Span keys, Strided* groups) {
    if (rows.format != Format::bf16) return false;
    for (int64_t key = keys.begin; key < keys.end; key += kLanes) {
      const auto address = [&](int i) { return reinterpret_cast<intptr_t>(rows.tokens[key + i]); };
      const int64_t step = address(1) - address(0);
      int64_t uneven = step % 4;
      for (int i = 2; i < kLanes; ++i) uneven |= address(i) - address(i - 1) - step;
      if (uneven) return false;
      *groups++ = {reinterpret_cast<const float*>(rows.tokens[key] + rows.offset), step / 4};
    }
    return true;
  }

  // Of these keys against these words of the queries' depth, as [key][row].
  void add_scores(const RowList& rows, Span keys, Span words, float* by_key, bool accumulate) {
    if (words.size() == 0) return;
    Strided groups[kNarrowTileKeys / kLanes];
    if (find_in_place(rows, keys, groups)) return multiply_keys(groups, keys.size(), words, by_key, accumulate);
    for (int64_t i = 0; i < keys.size() / kLanes; ++i) groups[i] = {piece_ + i * kLanes * kKeyStride, kKeyStride};
    for (int64_t word = words.begin; word < words.end; word += kKeyWords, accumulate = true) {
      const Span some{word, std::min(word + kKeyWords, words.end)};
      const int64_t offset = rows.offset + row_bytes(rows.format, (word - words.begin) * kPerWord);
      const RowCopy copy{rows.tokens + keys.begin, offset, keys.size(), some.size() * kPerWord, piece_, kKeyStride};
      stage_rows(rows.format, copy, lookahead_);
      multiply_keys(groups, keys.size(), some, by_key, accumulate);
    }
  }

  void multiply_keys(const Strided* groups, int64_t count, Span words, float* by_key, bool accumulate) const {
    const float* const queries = query_panel_ + words.begin * kLanes;
    for (; count > 0; count -= kStep, groups += 2, by_key += kStep * kLanes) {
      const Strided upper = groups[0], lower = groups[1];
      accumulate ? tile_load<3>(by_key, kLanes) : tile_zero<3>();
      accumulate ? tile_load<4>(by_key + kLanes * kLanes, kLanes) : tile_zero<4>();
      for (int64_t word = 0; word < words.size(); word += kLanes) {
        tile_load<7>(queries + word * kLanes, kLanes);
        tile_load<5>(upper.first + word, upper.stride);
        tile_multiply_add<3, 5, 7>();
        tile_load<6>(lower.first + word, lower.stride);
        tile_multiply_add<4, 6, 7>();
        lookahead_.spend_on_tiles(80);
      }
      tile_store<3>(by_key, kLanes);
      tile_store<4>(by_key + kLanes * kLanes, kLanes);
    }
  }

  template <Format Stored>
  void add_fp8_values(const Product& product, const char* const* tokens) {
    const auto widener = fp8_widener<Stored>();
    Bytes in_turns;  // Takes a byte from each half of a vector in turn.
    for (int i = 0; i < kVectorBytes; ++i) in_turns[i] = i / 2 + i % 2 * kStep;
    add_pieces<Stored>(product, tokens, [&](auto two, int64_t offset, Floats* pair) ATTN_HAL_INLINE_LAMBDA {
      const __m512i both =
          _mm512_inserti64x4(_mm512_castsi256_si512(load<__m256i>(two[0] + offset)), load<__m256i>(two[1] + offset), 1);
      widener.widen((Bytes)_mm512_permutexvar_epi8((__m512i)in_turns, both), pair);
    });
  }

  // `load_word` is as `load_value_word`.
  template <Format Stored, class LoadWord>
  ATTN_HAL_INLINE void add_pieces(const Product product, const char* const* tokens, const LoadWord& load_word) {
    constexpr int64_t kValueColumns = kValueBytes / element_bytes(Stored);
    for (int64_t column = 0; column < product.columns; column += kValueColumns) {
      const int64_t columns = std::min(kValueColumns, product.columns - column);
      const int64_t offset = values_.offset + column * element_bytes(Stored);
      for (int64_t word = 0; word < product.depth; ++word) {
        const char* const two[] = {tokens[kPerWord * word], tokens[kPerWord * word + 1]};
        ATTN_HAL_UNROLL
        for (int64_t at = 0; at < kValueColumns; at += kStep) {
          if (at >= columns) break;
          Floats pair[2];
          load_word(two, offset + at * element_bytes(Stored), pair);
          store(piece_ + at / kLanes * kPanelStride + word * kLanes, pair[0]);
          store(piece_ + (at / kLanes + 1) * kPanelStride + word * kLanes, pair[1]);
        }
        if (word % 4 == 3) lookahead_.spend(columns * (Stored == Format::bf16 ? 3 : 5) / 4);
      }
      multiply_values(product, column, columns);
    }
  }

  void multiply_values(const Product product, int64_t first_column, int64_t columns) const {
    for (int64_t column = 0; column < columns; column += kStep) {
      float* const sums = product.result + first_column + column;
      const float* const panel = piece_ + column / kLanes * kPanelStride;
      product.accumulate ? tile_load<0>(sums, product.result_stride) : tile_zero<0>();
      product.accumulate ? tile_load<1>(sums + kLanes, product.result_stride) : tile_zero<1>();
      for (int64_t word = 0; word < product.depth; word += kLanes) {
        tile_load<2>(product.left + word, product.left_stride);
        tile_load<5>(panel + word * kLanes, kLanes);
        tile_multiply_add<0, 2, 5>();
        tile_load<6>(panel + kPanelStride + word * kLanes, kLanes);
        tile_multiply_add<1, 2, 6>();
        lookahead_.spend_on_tiles(80);
      }
      tile_store<0>(sums, product.result_stride);
      tile_store<1>(sums + kLanes, product.result_stride);
    }
  }

  const Call& call_;
  const int64_t rows_;
  const Workspace& space_;
  Lookahead& lookahead_;
  const Tiles tiles_;
  RowList keys_{}, values_{};
  float* query_panel_ = nullptr;
  int64_t head_ = 0, heads_transposed_ = 0;
  alignas(kCacheLine) float piece_[std::max(kNarrowTileKeys * kKeyStride, kValueBytes / kLanes * kPanelStride)];
};
