// What the kernels read and write, and the table of them that each instruction set fills.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "matrix.h"
#include "memory.h"

namespace berth {

// A matmul advances in steps of four bytes of each input row: one float, or four int8 values.
// A chunk is a cache line of steps.
constexpr Index kChunkSteps = 16;
constexpr Index kChunkBytes = 4 * kChunkSteps;

// A matmul's input as `[tile][chunk][row][step]`, so that a tile reads it front to back.
struct Packed {
  Index rows, chunks;
  Index tile_stride;  // The most rows in a tile.
  Index tiles;
  float* data;

  Packed(Index rows, Index chunks, Index tile_stride, float* data = nullptr)
      : rows(rows),
        chunks(chunks),
        tile_stride(tile_stride),
        tiles(divide_up(rows, tile_stride)),
        data(data) {}

  // Tiles share the rows evenly, since one of very few would wait on its own sums.
  Range rows_of(Index tile) const { return Range{0, rows}.part(tile, tiles); }
  float* at(Index tile, Index chunk = 0, Index row = 0) const {
    return data + ((tile * chunks + chunk) * tile_stride + row) * kChunkSteps;
  }
  // In int8, each row's scale follows the tiles.
  float* scales() const { return at(tiles); }
  Index floats() const { return tiles * chunks * tile_stride * kChunkSteps + rows; }
};

// How an int8 layer's input is rounded: `(x - centre) * damping / scale + zero`.
struct Rounding {
  std::vector<float> centre, damping;  // Padded to whole chunks.
  int zero;
  float least_scale;
  // The largest L2 norm of the 32 weights that add up in one 16-bit lane.
  float weight_norm;
};

enum class Activation { none, gelu, gelu_tanh, relu, silu, tanh };

// A linear layer, packed as `[panel][chunk][step][column]`. Vectors are padded to whole panels.
struct Weights {
  Index inputs, outputs, chunks;
  Index chunk_floats;  // Of one panel. With 16-bit sums, a chunk begins with their first values.
  Buffer panels;
  std::vector<float> bias;
  Activation activation;
  bool is_int8;
  std::vector<float> scales;
  std::vector<int32_t> first_sums;  // They take the input's zero point out again.
  Rounding rounding;

  float* at(Index panel, Index chunk = 0) const {
    return panels.data() + (panel * chunks + chunk) * chunk_floats;
  }
};

struct Norm {
  std::vector<float> weight, bias;  // Padded to whole panels.
  Index size;                       // Of a row, or of each of its heads.
  float epsilon;
  bool rms;
};

// How attention knows position. A distance is a query's position less a key's, and indexes
// `bias` and `buckets` from their middle.
struct Position {
  Index window = -1;  // None if negative.
  bool causal = false;
  Table<float> bias;                         // `[heads, distances]`
  Table<int32_t> buckets;                    // `[1, distances]`
  Table<float> bucket_keys, bucket_queries;  // `[heads * buckets, head_size]`
};

// One head's attention within one row. `q` and `out` may hold a group of heads, side by side.
struct Head {
  Matrix q, k, v, out;
  Index seen_keys;              // The first ones. The others are hidden.
  const int32_t* position_ids;  // The queries', if there is a position.
  Position position;            // Only this head's part.
  bool may_round = false;       // Whether the products may be in 16-bit integers.
};

// How an instruction set wants an int8 layer.
struct Int8Layout {
  bool has_16_bit_sums = false;
  int input_offset = 0;      // It is taken from each input byte.
  Index steps_together = 1;  // So many of a column's steps lie side by side in a panel.
};

struct Kernels {
  Index panel;  // Columns in a tile.
  Index tile_rows;
  Int8Layout int8;

  // Fills one tile from its rows, in int8 if there is a `rounding`.
  void (*pack)(Matrix x, const Rounding* rounding, const Packed& packed, Index tile);
  // `out = activation(x @ weights + bias) * gate + residual`, on some panels of its columns.
  // `gate` and `residual` may be empty.
  void (*matmul)(const Packed& x, const Weights& weights, Range panels, Matrix gate,
                 Matrix residual, Matrix out);
  void (*norm)(Matrix x, const Norm& norm, Matrix out);
  void (*attend)(const Head& head);
  // One step of an LSTM: from the four gates' sums, it updates the cell and writes the state.
  void (*lstm_cell)(const float* gates, Index size, float* cell, float* state);
  void (*add_halves)(const uint16_t* halves, Index count, float* sums);
};

// Those that this CPU runs, fastest first.
std::vector<std::string> instruction_sets();
bool has_amx();
const Kernels& kernels_for(const std::string& instruction_set);

}  // namespace berth
