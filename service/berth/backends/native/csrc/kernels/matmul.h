// A linear layer on a block of rows. Scales, bias, activation, gate and residual are applied to
// each tile as it ends.

// A longer input is taken in slices, so that the block and two panels stay in the L2 cache.
constexpr Index kSliceChunks = 48;

struct Ending {
  const Weights& weights;
  const float* row_scales;
  Matrix gate, residual, out;
};

template <Activation kind>
void end_tile(const Ending& ending, Matrix sums, Range rows, Index first_column) {
  const Weights& weights = ending.weights;
  const Matrix gate = ending.gate, residual = ending.residual, out = ending.out;
  const bool is_int8 = weights.is_int8;
  for (Index side = 0; side < kPanel; side += kLanes) {
    const Index column = first_column + side;
    const Floats bias = load(&weights.bias[column]);
    const Floats scales = is_int8 ? load(&weights.scales[column]) : Floats{};
    for (Index row = rows.begin; row < rows.end; ++row) {
      Floats y = load(sums[row - rows.begin] + side);
      if (is_int8) {
        y = fma(__builtin_convertvector(Ints(y), Floats), scales * ending.row_scales[row], bias);
      } else {
        y += bias;
      }
      y = activate<kind>(y);
      if (gate.data) y *= load(gate[row] + column);
      if (residual.data) y += load(residual[row] + column);
      store(out[row] + column, y);
    }
  }
}

// In the order of `Activation`.
constexpr std::array kEndings = {end_tile<Activation::none>,      end_tile<Activation::gelu>,
                                 end_tile<Activation::gelu_tanh>, end_tile<Activation::relu>,
                                 end_tile<Activation::silu>,      end_tile<Activation::tanh>};

void matmul(const Packed& x, const Weights& weights, Range panels, Matrix gate, Matrix residual,
            Matrix out) {
  const auto& tile_kernels = weights.is_int8 ? kInt8Tiles : kFloatTiles;
  const auto end = kEndings[static_cast<int>(weights.activation)];
  const Ending ending{weights, x.scales(), gate, residual, out};
  alignas(kLineBytes) float finished[kTileRows * kPanel], first_sums[kPanel] = {};
  const Index slices = divide_up(weights.chunks, kSliceChunks);
  const Index ahead_bytes = divide_up(weights.chunk_floats * sizeof(float), kChunkSteps * x.tiles);

  for (Index slice = 0; slice < slices; ++slice) {
    const Range chunks = Range{0, weights.chunks}.part(slice, slices);
    const bool is_last = slice + 1 == slices;
    for (Index panel = panels.begin; panel < panels.end; ++panel) {
      const float* ahead = panel + 1 < panels.end ? weights.at(panel + 1, chunks.begin)
                           : is_last              ? weights.at(panel, chunks.begin)
                                                  : weights.at(panels.begin, chunks.end);
      if (weights.is_int8) {
        std::memcpy(first_sums, &weights.first_sums[panel * kPanel], sizeof first_sums);
        // The next panel's: they are read once in a run, so they have left the cache.
        for (Index at = panel * kPanel; at < (panel + 1) * kPanel; at += kChunkSteps) {
          __builtin_prefetch(weights.first_sums.data() + at + kPanel);
          __builtin_prefetch(weights.scales.data() + at + kPanel);
          __builtin_prefetch(weights.bias.data() + at + kPanel);
        }
      }
      for (Index tile = 0; tile < x.tiles; ++tile) {
        const Range rows = x.rows_of(tile);
        const Matrix so_far = out.slice(rows).columns(panel * kPanel, kPanel);
        const Matrix from = slice == 0 ? Matrix{first_sums, rows.size(), kPanel, 0} : so_far;
        const Matrix to = is_last ? Matrix{finished, rows.size(), kPanel, kPanel} : so_far;
        // What the tile's ending touches arrives while the tile is multiplied.
        if (is_last) prefetch(so_far, 0, kPanel);
        if (is_last && residual.data) prefetch(residual.slice(rows), panel * kPanel, kPanel);
        tile_kernels[rows.size()](
            {x.at(tile, chunks.begin), weights.at(panel, chunks.begin), chunks.size(), from, to,
             ahead + chunks.size() * weights.chunk_floats * tile / x.tiles, ahead_bytes});
        if (is_last) end(ending, to, rows, panel * kPanel);
      }
    }
  }
}
