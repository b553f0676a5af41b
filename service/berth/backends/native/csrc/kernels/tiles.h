// The innermost loops: a few rows by one panel, with the sums in registers.
//
// Each sum adds its products in the order of the inputs, whatever the tile's height. So a row's
// result does not depend on its neighbours.

struct Tile {
  const float* x;  // Packed.
  const float* weights;
  Index chunks;
  Matrix first_sums, sums;  // In int8, their bits are those of int32.
  // Each step prefetches a little of the next panel, which would otherwise wait on memory.
  const float* ahead;
  Index ahead_bytes;
};

using TileKernel = void (*)(const Tile&);

BERTH_INLINE void prefetch(uintptr_t& address, Index bytes) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
  address += bytes;
}

template <class Products, int Rows, class Vector>
BERTH_INLINE void add_chunk(const float* x, const float* weights, Vector (&sums)[Rows][2],
                            uintptr_t& ahead, Index ahead_bytes) {
  _Pragma("GCC unroll 1") for (const float* end = x + kChunkSteps; x < end;
                               ++x, weights += kPanel) {
    prefetch(ahead, ahead_bytes);
    const Vector left = load<Vector>(weights), right = load<Vector>(weights + kLanes);
    BERTH_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const auto step = Products::load_step(x + row * kChunkSteps);
      Products::add(step, left, sums[row][0]);
      Products::add(step, right, sums[row][1]);
    }
  }
}

template <class Products, int Rows>
void tile_with_32_bit_sums(const Tile& tile) {
  using Vector = typename Products::Vector;
  Vector sums[Rows][2];
  const Matrix from = tile.first_sums, to = tile.sums;
  BERTH_UNROLL
  for (int row = 0; row < Rows; ++row) {
    sums[row][0] = load<Vector>(from[row]);
    sums[row][1] = load<Vector>(from[row] + kLanes);
  }
  auto ahead = reinterpret_cast<uintptr_t>(tile.ahead);
  for (Index chunk = 0; chunk < tile.chunks; ++chunk) {
    add_chunk<Products>(tile.x + chunk * kChunkToNext, tile.weights + chunk * kChunkSteps * kPanel,
                        sums, ahead, tile.ahead_bytes);
  }
  BERTH_UNROLL
  for (int row = 0; row < Rows; ++row) {
    store(to[row], sums[row][0]);
    store(to[row] + kLanes, sums[row][1]);
  }
}

#if defined(__x86_64__) && !BERTH_VNNI
// Without VNNI, widening each vector of products would take a third instruction. So a chunk's
// add up in 16 bits. They may wrap on the way, and `smooth` sees that the total fits.
template <int Rows>
void int8_tile(const Tile& tile) {
  const float *x = tile.x, *weights = tile.weights;
  const Index chunks = tile.chunks, ahead_bytes = tile.ahead_bytes;
  const Raw ones = SIMD(set1_epi16)(1);
  Matrix from = tile.first_sums;
  const Matrix to = tile.sums;
  auto ahead = reinterpret_cast<uintptr_t>(tile.ahead);
  for (Index chunk = 0; chunk < chunks; ++chunk) {
    Raw sums[Rows][2];
    BERTH_UNROLL
    for (int row = 0; row < Rows; ++row) {
      sums[row][0] = load<Raw>(weights);
      sums[row][1] = load<Raw>(weights + kLanes);
    }
    add_chunk<ByteProducts>(x, weights + kPanel, sums, ahead, ahead_bytes);
    BERTH_UNROLL
    for (int row = 0; row < Rows; ++row) {
      for (int side = 0; side < 2; ++side) {
        const Words widened = Words(SIMD(madd_epi16)(sums[row][side], ones));
        store(to[row] + side * kLanes, load<Words>(from[row] + side * kLanes) + widened);
      }
    }
    from = to;
    x += kChunkToNext;
    weights += (kChunkSteps + 1) * kPanel;
  }
}

#elif defined(__aarch64__) && BERTH_I8MM
// One instruction multiplies two steps of two rows by those of two columns, whose sums share a
// vector. With an odd number of rows, the last is paired with whatever follows it in the tile.
template <int Rows>
void int8_tile(const Tile& tile) {
  constexpr int kPairs = (Rows + 1) / 2;
  Raw sums[kPairs][kPanel / 2] = {};
  auto ahead = reinterpret_cast<uintptr_t>(tile.ahead);
  const float* weights = tile.weights;
  for (Index chunk = 0; chunk < tile.chunks; ++chunk) {
    const float* x = tile.x + chunk * kChunkToNext;
    _Pragma("GCC unroll 1") for (const float* end = x + kChunkSteps; x < end;
                                 x += 2, weights += 2 * kPanel) {
      prefetch(ahead, 2 * tile.ahead_bytes);
      const int8x16x4_t columns = vld1q_s8_x4(reinterpret_cast<const int8_t*>(weights));
      BERTH_UNROLL
      for (int pair = 0; pair < kPairs; ++pair) {
        keep_in_order();
        const float* first = x + 2 * pair * kChunkSteps;
        const int8x16_t rows =
            vcombine_s8(load<int8x8_t>(first), load<int8x8_t>(first + kChunkSteps));
        BERTH_UNROLL
        for (int two = 0; two < kPanel / 2; ++two) {
          sums[pair][two] = vmmlaq_s32(sums[pair][two], rows, columns.val[two]);
        }
      }
    }
  }
  BERTH_UNROLL
  for (int row = 0; row < Rows; ++row) {
    BERTH_UNROLL
    for (int side = 0; side < 2; ++side) {
      const int64x2_t a = vreinterpretq_s64_s32(sums[row / 2][2 * side]);
      const int64x2_t b = vreinterpretq_s64_s32(sums[row / 2][2 * side + 1]);
      const Words own = Words(row % 2 ? vzip2q_s64(a, b) : vzip1q_s64(a, b));
      store(tile.sums[row] + side * kLanes,
            load<Words>(tile.first_sums[row] + side * kLanes) + own);
    }
  }
}
#else
template <int Rows>
constexpr TileKernel int8_tile = tile_with_32_bit_sums<ByteProducts, Rows>;
#endif

template <int... Index>
constexpr auto tiles_by_rows(std::integer_sequence<int, Index...>) {
  return std::pair{std::array<TileKernel, kTileRows + 1>{
                       nullptr, tile_with_32_bit_sums<FloatProducts, Index + 1>...},
                   std::array<TileKernel, kTileRows + 1>{nullptr, int8_tile<Index + 1>...}};
}

constexpr auto kTiles = tiles_by_rows(std::make_integer_sequence<int, kTileRows>());
constexpr auto kFloatTiles = kTiles.first, kInt8Tiles = kTiles.second;
