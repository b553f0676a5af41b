// Attention's two products, in fp32 or in 16-bit integers.
//
// A panel of queries lies across the lanes, and keys run down the rows. So softmax needs no sum
// across lanes, and keys and values are read as they lie, with no transposing.

// A tile has one, two or three units of rows.
constexpr Index kUnit = kTileRows / 3;
constexpr Index kBlockKeys = 120;

// In 16 bits, these bound each operand so that no 32-bit sum can overflow.
constexpr float kKeySteps = 16383, kQuerySteps = 32767, kQueryL1Steps = 130000;
constexpr float kValueSteps = 2047;
constexpr int kWeightBits = 13;
static_assert(kBlockKeys * (int64_t(kValueSteps + 1) << kWeightBits) < INT32_MAX);

// A step of a product is one float, or two 16-bit integers.
template <class Products>
constexpr bool kInShorts = std::is_same_v<Products, ShortProducts>;
template <class Products>
constexpr Index kPerStep = kInShorts<Products> ? 2 : 1;

BERTH_INLINE Floats as_floats(Floats sums) { return sums; }
[[maybe_unused]] BERTH_INLINE Floats as_floats(Raw sums) {
  return __builtin_convertvector(Ints(sums), Floats);
}

// Both times `scale`, rounded, as the two halves of each lane.
BERTH_INLINE Words as_shorts(Floats low, Floats high, Floats scale) {
  const Floats rounder = splat(kRounder);
  return (Words(fma(low, scale, rounder)) & 0xffff) | Words(fma(high, scale, rounder)) << 16;
}

// What one step of 16-bit integers is worth. It is NaN if any value is not finite.
template <class Rows>
float step_of(const Rows& rows, float steps) {
  Floats peak = splat(1e-20f), zero_or_nan = {};
  for (Index row = 0; row < rows.rows; ++row) {
    Floats own = {}, total = {};
    for (Index at = 0; at < rows.width; at += kLanes) {
      const Floats x = load_within(rows[row], at, rows.width);
      own = at_least(own, abs(x));
      total += x;
    }
    peak = at_least(peak, own);
    zero_or_nan += total * 0;
  }
  return largest(peak) / steps + sum(zero_or_nan);
}

// As `[chunk][key][step]`, padded with zeros. In 16 bits, a step pairs two vectors' lanes.
template <class Products>
struct Keys {
  Index chunks, chunk_floats;
  Scratch memory;
  float step = 1;

  template <class Rows>
  explicit Keys(const Rows& rows)
      : chunks(divide_up(rows.width, kChunkSteps * kPerStep<Products>)),
        chunk_floats(round_up(rows.rows, kUnit) * kChunkSteps),
        memory(chunks * chunk_floats) {
    if constexpr (kInShorts<Products>) step = step_of(rows, kKeySteps);
    const Floats scale = splat(1 / step);
    for (Index chunk = 0; chunk < chunks; ++chunk) {
      float* to = memory.data() + chunk * chunk_floats;
      for (Index key = 0; key < rows.rows; ++key) {
        for (Index v = 0; v < kChunkVectors; ++v, to += kLanes) {
          const Index first = (chunk * kChunkSteps + v * kLanes) * kPerStep<Products>;
          const Floats x = load_within(rows[key], first, rows.width);
          if constexpr (kInShorts<Products>) {
            store(to, as_shorts(x, load_within(rows[key], first + kLanes, rows.width), scale));
          } else {
            store(to, x);
          }
        }
      }
      std::fill(to, memory.data() + (chunk + 1) * chunk_floats, 0.0f);
    }
  }
};

// As `[key][channel]`, padded with zeros. In 16 bits, a step pairs two keys.
template <class Products>
struct Values {
  Index stride;
  Scratch memory;
  float step = 1;

  explicit Values(Matrix rows)
      : stride(round_up(rows.width + kUnit - 1, kLanes)),
        memory(divide_up(rows.rows, kPerStep<Products>) * stride) {
    if constexpr (kInShorts<Products>) step = step_of(rows, kValueSteps);
    const Floats scale = splat(1 / step);
    const Index width = round_up(rows.width, kUnit);
    for (Index key = 0; key < rows.rows; key += kPerStep<Products>) {
      float* to = memory.data() + key / kPerStep<Products> * stride;
      for (Index at = 0; at < width; at += kLanes) {
        const Floats x = load_within(rows[key], at, rows.width);
        if constexpr (kInShorts<Products>) {
          const bool has_next = key + 1 < rows.rows;
          const Floats next = has_next ? load_within(rows[key + 1], at, rows.width) : Floats{};
          store(to + at, as_shorts(x, next, scale));
        } else {
          store(to + at, x);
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
  Floats steps[2];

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
      steps[v] = splat(kLog2E);
      if constexpr (kInShorts<Products>) steps[v] *= round_in_place(own);
    }
  }

 private:
  // Returns what a step is worth.
  Floats round_in_place(float* own) const {
    Floats peak = splat(1e-20f), norms[2] = {};
    for (Index at = 0; at < channels; at += 2) {
      const Floats a = abs(load(own + at * kPanel)), b = abs(load(own + (at + 1) * kPanel));
      peak = at_least(peak, at_least(a, b));
      norms[0] += a;
      norms[1] += b;
    }
    // Rounding adds at most half a step for each channel.
    const Floats step =
        at_least((norms[0] + norms[1]) / (kQueryL1Steps - channels / 2), peak / kQuerySteps);
    const Floats scale = 1 / step;
    for (Index at = 0; at < channels / 2; ++at) {
      const float* from = own + (at + at / kLanes * kLanes) * kPanel;
      store(own + at * kPanel, as_shorts(load(from), load(from + kLanes * kPanel), scale));
    }
    return step;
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
      const Floats step = queries.steps[v] * keys.step;
      BERTH_UNROLL
      for (int row = 0; row < Rows; ++row) {
        store(to + row * stride + v * kLanes, as_floats(sums[row][v]) * step);
      }
    }
  }
};

// `mixed = mixed * fade + weights @ values * gain`, as `[channel][query]`.
template <class Products>
struct MixTile {
  const Values<Products>& values;
  const float* weights;
  Range keys;
  const Floats *fade, *gain;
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
      const Floats old = fade[v], own = gain[v];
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
