// A software model of the instructions of AVX-512 BF16 and AMX, so that their kernels can be tested on any CPU with
// AVX-512 (for AMX's, also VBMI and GFNI), and under the sanitizers, which can't see into the real tiles. It traps
// wherever the hardware would fault.
#pragma once

ATTN_HAL_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
  sum += (Floats)((Words)a & 0xffff0000) * (Floats)((Words)b & 0xffff0000);
  return sum + (Floats)((Words)a << 16) * (Floats)((Words)b << 16);
}

ATTN_HAL_INLINE Floats round_to_bf16(Floats first, Floats second) {
  char pairs[sizeof(Floats)];
  store_floats(Format::bf16, pairs, first, kLanes);
  store_floats(Format::bf16, pairs + 2 * kLanes, second, kLanes);
  return load(pairs);
}

struct TileFile {
  bool configured = false;
  TileConfig config;
  float words[8][16][16];
};

inline TileFile& tile_file() {
  static thread_local TileFile file;
  return file;
}

inline int tile_rows(int tile) {
  const TileFile& file = tile_file();
  if (!file.configured || file.config.rows[tile] == 0) __builtin_trap();
  return file.config.rows[tile];
}

inline void tile_configure(const TileConfig& config) {
  for (int tile = 0; tile < 16; ++tile) {
    const bool used = config.rows[tile] > 0;
    if (config.rows[tile] > (tile < 8 ? 16 : 0) || config.row_bytes[tile] != (used ? 64 : 0)) __builtin_trap();
  }
  tile_file() = {config.palette == 1, config, {}};
}

inline void tile_release() { tile_file().configured = false; }

template <int Tile>
void tile_zero() {
  std::memset(tile_file().words[Tile], 0, tile_rows(Tile) * 64);
}

template <int Tile>
void tile_load(const float* from, int64_t stride) {
  for (int row = 0; row < tile_rows(Tile); ++row) std::memcpy(tile_file().words[Tile][row], from + row * stride, 64);
}

template <int Tile>
void tile_store(float* to, int64_t stride) {
  for (int row = 0; row < tile_rows(Tile); ++row) std::memcpy(to + row * stride, tile_file().words[Tile][row], 64);
}

template <int Sum, int Left, int Right>
void tile_multiply_add() {
  if (tile_rows(Sum) != tile_rows(Left) || tile_rows(Right) != 16) __builtin_trap();
  auto& words = tile_file().words;
  for (int row = 0; row < tile_rows(Sum); ++row) {
    Floats sums = load(words[Sum][row]);
    for (int k = 0; k < 16; ++k) sums = multiply_add((Floats)(Words{} + load<uint32_t>(&words[Left][row][k])), load(words[Right][k]), sums);
    store(words[Sum][row], sums);
  }
}

inline void keep_tiles_awake() {
  if (tile_rows(0) != tile_rows(2) || tile_rows(7) != 16) __builtin_trap();
  std::memset(tile_file().words[0], 0xff, sizeof tile_file().words[0]);
}
