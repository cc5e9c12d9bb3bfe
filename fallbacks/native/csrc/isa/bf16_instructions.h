// The instructions of AVX-512 BF16 and AMX. GCC's intrinsics for AMX don't declare the memory that they touch.
#pragma once

ATTN_HAL_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}

ATTN_HAL_INLINE Floats round_to_bf16(Floats first, Floats second) { return (Floats)_mm512_cvtne2ps_pbh(second, first); }

inline void tile_configure(const TileConfig& config) { __asm__ volatile("ldtilecfg %0" : : "m"(config)); }

inline void tile_release() { __asm__ volatile("tilerelease"); }

template <int Tile>
ATTN_HAL_INLINE void tile_zero() {
  __asm__ volatile("tilezero %%tmm%c0" : : "i"(Tile));
}

template <int Tile>
ATTN_HAL_INLINE void tile_load(const float* from, int64_t stride) {
  __asm__ volatile("tileloadd (%0,%1,4), %%tmm%c2" : : "r"(from), "r"(stride), "i"(Tile) : "memory");
}

template <int Tile>
ATTN_HAL_INLINE void tile_store(float* to, int64_t stride) {
  __asm__ volatile("tilestored %%tmm%c2, (%0,%1,4)" : : "r"(to), "r"(stride), "i"(Tile) : "memory");
}

template <int Sum, int Left, int Right>
ATTN_HAL_INLINE void tile_multiply_add() {
  __asm__ volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sum), "i"(Left), "i"(Right));
}

// Left idle through a spell of vector work, the tile multiplier is slow to start again. This spoils tile 0.
ATTN_HAL_INLINE void keep_tiles_awake() { tile_multiply_add<0, 2, 7>(); }
