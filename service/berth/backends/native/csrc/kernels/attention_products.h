// Attention's two products, in fp32 or in 16-bit integers.
//
// A panel of queries lies across the lanes, and keys run down the rows. So softmax needs no sum
// across lanes, and keys and values are read as they lie, with no transposing.

// A tile has one, two or three units of rows.
constexpr Index kUnit = kTileRows / 3;
constexpr Index kBlockKeys = 120;

// In 16 bits, these bound each operand so that no 32-bit sum can overflow.
constexpr float kMaxKey = 16383, kMaxQuery = 32767, kMaxQueryL1 = 130000, kMaxValue = 2047;
constexpr int kWeightBits = 13;
static_assert(int64_t(kMaxKey) * int64_t(kMaxQueryL1) < INT32_MAX);
static_assert(kBlockKeys * (int64_t(kMaxValue + 1) << kWeightBits) < INT32_MAX);

// A step of a product is one float, or two 16-bit integers.
template <class Products>
constexpr bool kInShorts = std::is_same_v<Products, ShortProducts>;
template <class Products>
constexpr Index kPerStep = kInShorts<Products> ? 2 : 1;

BERTH_INLINE Floats as_floats(Floats sums) { return sums; }
[[maybe_unused]] BERTH_INLINE Floats as_floats(Raw sums) {
  return __builtin_convertvector(Ints(sums), Floats);
}

// Both times `factor`, rounded, as the two halves of each lane.
BERTH_INLINE Words as_shorts(Floats low, Floats high, Floats factor) {
  const Floats rounder = splat(kRounder);
  return (Words(fma(low, factor, rounder)) & 0xffff) | Words(fma(high, factor, rounder)) << 16;
}

// The largest magnitude in each of a vector of columns. It is NaN where a value is not finite.
template <class Rows>
BERTH_INLINE Floats column_peaks(const Rows& rows, Index first) {
  Floats peak = splat(1e-20f), total = {};
  for (Index row = 0; row < rows.rows; ++row) {
    const Floats x = load_within(rows[row], first, rows.width);
    peak = at_least(peak, abs(x));
    total += x;
  }
  return peak + total * 0;
}

template <class Rows>
float peak_of(const Rows& rows) {
  Floats peak = {}, total = {};
  for (Index first = 0; first < rows.width; first += kLanes) {
    const Floats own = column_peaks(rows, first);
    peak = at_least(peak, own);
    total += own;
  }
  return largest(peak) + sum(total) * 0;
}

// As `[chunk][key][step]`, padded with zeros. In 16 bits, a step pairs two vectors' lanes.
template <class Products>
struct Keys {
  Index chunks, chunk_floats;
  Scratch memory;
  float scale = 1;

  template <class Rows>
  explicit Keys(const Rows& rows)
      : chunks(divide_up(rows.width, kChunkSteps * kPerStep<Products>)),
        chunk_floats(round_up(rows.rows, kUnit) * kChunkSteps),
        memory(chunks * chunk_floats) {
    if constexpr (kInShorts<Products>) scale = peak_of(rows) / kMaxKey;
    const Floats inverse = splat(1 / scale);
    for (Index chunk = 0; chunk < chunks; ++chunk) {
      float* to = memory.data() + chunk * chunk_floats;
      for (Index key = 0; key < rows.rows; ++key) {
        for (Index v = 0; v < kChunkVectors; ++v, to += kLanes) {
          const Index first = (chunk * kChunkSteps + v * kLanes) * kPerStep<Products>;
          const Floats x = load_within(rows[key], first, rows.width);
          if constexpr (kInShorts<Products>) {
            store(to, as_shorts(x, load_within(rows[key], first + kLanes, rows.width), inverse));
          } else {
            store(to, x);
          }
        }
      }
      std::fill(to, memory.data() + (chunk + 1) * chunk_floats, 0.0f);
    }
  }
};

// As `[key][channel]`, padded with zeros. In 16 bits, a step pairs two keys, and each channel has
// a scale of its own, so that an outlier coarsens no other channel.
template <class Products>
struct Values {
  Index stride;
  Scratch memory;
  float* scales;

  explicit Values(Matrix rows)
      : stride(round_up(rows.width + kUnit - 1, kLanes)),
        memory((divide_up(rows.rows, kPerStep<Products>) + 1) * stride),
        scales(memory.data() + divide_up(rows.rows, kPerStep<Products>) * stride) {
    for (Index at = 0; at < round_up(rows.width, kUnit); at += kLanes) {
      const Floats scale = kInShorts<Products> ? column_peaks(rows, at) / kMaxValue : splat(1);
      const Floats inverse = 1 / scale;
      store(scales + at, scale);
      float* to = memory.data() + at;
      for (Index key = 0; key < rows.rows; key += kPerStep<Products>, to += stride) {
        const Floats x = load_within(rows[key], at, rows.width);
        if constexpr (kInShorts<Products>) {
          const bool has_next = key + 1 < rows.rows;
          const Floats next = has_next ? load_within(rows[key + 1], at, rows.width) : Floats{};
          store(to, as_shorts(x, next, inverse));
        } else {
          store(to, x);
        }
      }
    }
  }
};

// Up to a panel of queries, as `[step][query]`. They are scaled so that scores are in base 2.
template <class Products>
struct Queries {
  Index channels, vectors = 0;
  Scratch memory;
  Floats scales[2];

  explicit Queries(Index width)
      : channels(round_up(width, kChunkSteps * kPerStep<Products>)), memory(channels * kPanel) {}

  template <class Rows>
  void fill(const Rows& rows) {
    vectors = divide_up(rows.rows, kLanes);
    for (Index v = 0; v < vectors; ++v) {
      float* own = memory.data() + v * kLanes;
      for (Index first = 0; first < channels; first += kLanes) {
        Floats square[kLanes];
        BERTH_UNROLL
        for (Index lane = 0; lane < kLanes; ++lane) {
          const Index row = v * kLanes + lane;
          square[lane] = row < rows.rows ? load_within(rows[row], first, rows.width) : Floats{};
        }
        transpose(square, kEachLane);
        BERTH_UNROLL
        for (Index at = 0; at < kLanes; ++at) store(own + (first + at) * kPanel, square[at]);
      }
      scales[v] = splat(kLog2E);
      if constexpr (kInShorts<Products>) scales[v] *= round_in_place(own);
    }
  }

 private:
  // Returns each query's scale.
  Floats round_in_place(float* own) const {
    Floats peak = splat(1e-20f), norms[2] = {};
    for (Index at = 0; at < channels; at += 2) {
      const Floats a = abs(load(own + at * kPanel)), b = abs(load(own + (at + 1) * kPanel));
      peak = at_least(peak, at_least(a, b));
      norms[0] += a;
      norms[1] += b;
    }
    // Rounding adds at most a half for each channel.
    const Floats scale =
        at_least((norms[0] + norms[1]) / (kMaxQueryL1 - channels / 2), peak / kMaxQuery);
    const Floats inverse = 1 / scale;
    for (Index at = 0; at < channels / 2; ++at) {
      // As in `Keys`, a step pairs a channel with the one that lies a vector later.
      const float* from = own + (at + at / kLanes * kLanes) * kPanel;
      store(own + at * kPanel, as_shorts(load(from), load(from + kLanes * kPanel), inverse));
    }
    return scale;
  }
};

// `sums[row] += rows[row][step] * panel[step]`, over the steps.
template <class Products, Index RowStride, int Rows, int Vectors, class Vector>
BERTH_INLINE void add_steps(const float* rows, Index step_stride, const float* panel, Index steps,
                            Vector (&sums)[Rows][Vectors]) {
  _Pragma("GCC unroll 1") for (const float* end = panel + steps * kPanel; panel < end;
                               panel += kPanel, rows += step_stride) {
    Vector lanes[Vectors];
    BERTH_UNROLL
    for (int v = 0; v < Vectors; ++v) lanes[v] = load<Vector>(panel + v * kLanes);
    BERTH_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const auto one = Products::load_step(rows + row * RowStride);
      BERTH_UNROLL
      for (int v = 0; v < Vectors; ++v) Products::add(one, lanes[v], sums[row][v]);
    }
  }
}

template <class Products>
struct ScoreTile {
  const Queries<Products>& queries;
  const Keys<Products>& keys;
  Index first_key;
  Matrix scores;

  template <int Rows, int Vectors>
  __attribute__((noinline)) void run(Index first) const {
    typename Products::Vector sums[Rows][Vectors] = {};
    const float* rows = keys.memory.data() + (first_key + first) * kChunkSteps;
    for (Index chunk = 0; chunk < keys.chunks; ++chunk) {
      const float* panel = queries.memory.data() + chunk * kChunkSteps * kPanel;
      add_steps<Products, kChunkSteps>(rows + chunk * keys.chunk_floats, 1, panel, kChunkSteps,
                                       sums);
    }
    float* to = scores[first];
    const Index stride = scores.stride;
    BERTH_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const Floats scale = queries.scales[v] * keys.scale;
      BERTH_UNROLL
      for (int row = 0; row < Rows; ++row) {
        store(to + row * stride + v * kLanes, as_floats(sums[row][v]) * scale);
      }
    }
  }
};

// `mixed = mixed * old_scale + weights @ values * block_scale`, as `[channel][query]`.
template <class Products>
struct MixTile {
  const Values<Products>& values;
  const float* weights;
  Range keys;
  const Floats *old_scale, *block_scale;
  float* mixed;

  template <int Rows, int Vectors>
  __attribute__((noinline)) void run(Index first) const {
    constexpr Index kKeys = kPerStep<Products>;
    typename Products::Vector sums[Rows][Vectors] = {};
    const float* rows = values.memory.data() + keys.begin / kKeys * values.stride + first;
    add_steps<Products, 1>(rows, values.stride, weights, divide_up(keys.size(), kKeys), sums);
    float* to = mixed + first * kPanel;
    BERTH_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const Floats old = old_scale[v], own = block_scale[v];
      BERTH_UNROLL
      for (int row = 0; row < Rows; ++row) {
        float* at = to + row * kPanel + v * kLanes;
        store(at, fma(as_floats(sums[row][v]), own, load(at) * old));
      }
    }
  }
};

// Covers `rows`, rounded up to whole units. A tile of one unit would wait on its own sums.
template <int Vectors, class Tile>
void run_tiles(const Tile& tile, Index rows) {
  for (Index first = 0, left = divide_up(rows, kUnit); left > 0;) {
    const Index units = left == 4 ? 2 : std::min<Index>(left, 3);
    if (units == 3) tile.template run<3 * kUnit, Vectors>(first);
    if (units == 2) tile.template run<2 * kUnit, Vectors>(first);
    if (units == 1) tile.template run<kUnit, Vectors>(first);
    first += units * kUnit;
    left -= units;
  }
}

// `scores` is `[key][query]`, with room for whole units. `range` starts on a unit.
template <class Products>
void score(const Queries<Products>& queries, const Keys<Products>& keys, Range range,
           Matrix scores) {
  const ScoreTile<Products> tile{queries, keys, range.begin, scores};
  queries.vectors == 1 ? run_tiles<1>(tile, range.size()) : run_tiles<2>(tile, range.size());
}
