// The shapes of AMX's tiles, as `ldtilecfg` reads them.
#pragma once

struct alignas(64) TileConfig {
  uint8_t palette = 1, start_row = 0, reserved[14] = {};
  uint16_t row_bytes[16] = {};
  uint8_t rows[16] = {};
};
