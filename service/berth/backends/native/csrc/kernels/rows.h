// Kernels that take a row at a time: normalising, and packing a matmul's input.

// `Count` floats of a row from column `first`, with zeros past its end.
template <Index Count>
class Piece {
 public:
  BERTH_INLINE Piece(const float* row, Index first, Index width) : from_(row + first) {
    if (first + Count <= width) return;
    std::memset(padded_, 0, sizeof padded_);
    std::memcpy(padded_, from_, (width - first) * sizeof(float));
    from_ = padded_;
  }
  BERTH_INLINE Floats operator[](Index vector) const { return load(from_ + vector * kLanes); }

 private:
  const float* from_;
  float padded_[Count];
};

void norm(Matrix x, const Norm& norm, Matrix out) {
  const Index whole = x.width / kPanel * kPanel;
  const float *weight = norm.weight.data(), *bias = norm.bias.data();
  for (Index row = 0; row < x.rows; ++row) {
    const float* from = x[row];
    Floats left = {}, right = {};
    for (Index at = 0; at < whole; at += kPanel) {
      left += load(from + at);
      right += load(from + at + kLanes);
    }
    float total = sum(left + right);
    for (Index at = whole; at < x.width; ++at) total += from[at];
    const float mean = total / x.width;

    left = right = Floats{};
    for (Index at = 0; at < whole; at += kPanel) {
      Floats a = load(from + at) - mean, b = load(from + at + kLanes) - mean;
      left = fma(a, a, left);
      right = fma(b, b, right);
    }
    float squares = sum(left + right);
    for (Index at = whole; at < x.width; ++at) squares += (from[at] - mean) * (from[at] - mean);
    const float scale = 1 / std::sqrt(squares / x.width + norm.epsilon);

    float* to = out[row];
    for (Index at = 0; at < x.width; at += kLanes) {
      store(to + at, fma((load(from + at) - mean) * scale, load(weight + at), load(bias + at)));
    }
  }
}

constexpr Index kChunkToNext = kTileRows * kChunkSteps;

void pack_floats(const float* row, Index width, float* to) {
  for (Index first = 0; first < width; first += kChunkSteps, to += kChunkToNext) {
    Piece<kChunkSteps> piece(row, first, width);
    for (Index v = 0; v < kChunkVectors; ++v) store(to + v * kLanes, piece[v]);
  }
}

// The least scale at which no value is clamped and no 16-bit sum of the matmul overflows.
//
// Such a sum takes 32 values of a chunk: the first two of every step, or the last two. By
// Cauchy-Schwarz it is at most their L2 norm times the weights'. Rounding adds under 2.9 to theirs.
float scale_for(const float* row, Index width, const Rounding& rounding) {
  const Ints sign_kept = Ints{} + (rounding.zero == 128 ? 0x7fffffff : -1);
  Floats peak = {}, most_squares = {}, all_squares = {};
  for (Index first = 0; first < width; first += kChunkBytes) {
    Piece<kChunkBytes> piece(row, first, width);
    Floats squares = {}, chunk_peak = {};
    for (Index v = 0; v < kChunkBytes / kLanes; ++v) {
      Floats x = piece[v];
      squares = fma(x, x, squares);
      chunk_peak = at_least(chunk_peak, Floats(Ints(x) & sign_kept));
    }
    peak = at_least(peak, chunk_peak);
    most_squares = at_least(most_squares, sum_alternate_pairs(squares));
    all_squares += squares;
  }
  float for_sums = std::sqrt(largest(most_squares)) / (32767 / rounding.weight_norm - 2.9f);
  float for_peak = largest(peak) * (1.0f / (255 - rounding.zero));
  float nan_if_not_finite = sum(all_squares) * 0;
  return std::max({for_sums, for_peak, rounding.least_scale}) + nan_if_not_finite;
}

// Returns the row's scale.
float pack_bytes(const float* row, Index width, const Rounding& rounding, float* to) {
  const float scale = scale_for(row, width, rounding);
  const Floats inverse = splat(1 / scale), rounder = splat(kRounder + rounding.zero);
  for (Index first = 0; first < width; first += kChunkBytes, to += kChunkToNext) {
    Piece<kChunkBytes> piece(row, first, width);
    for (Index v = 0; v < kChunkVectors; ++v) {
      Raw parts[4];
      for (Index part = 0; part < 4; ++part) {
        Floats rounded = fma(piece[4 * v + part], inverse, rounder);
        parts[part] = Raw(Words(rounded) - Words(splat(kRounder)));
      }
      store(to + v * kLanes, to_bytes(parts[0], parts[1], parts[2], parts[3]));
    }
  }
  return scale;
}

void smooth(const float* row, Index width, const Rounding& rounding, float* to) {
  const float *centre = rounding.centre.data(), *damping = rounding.damping.data();
  for (Index at = 0; at < width; at += kLanes) {
    store(to + at, (load(row + at) - load(centre + at)) * load(damping + at));
  }
}

void pack(Matrix x, const Rounding* rounding, const Packed& packed, Index tile) {
  if (!rounding) {
    for (Index row = 0; row < x.rows; ++row) pack_floats(x[row], x.width, packed.at(tile, 0, row));
    return;
  }
  const bool is_smoothed = !rounding->damping.empty();
  ScratchMatrix smoothed(is_smoothed, x.width);
  float* scales = packed.scales() + packed.rows_of(tile).begin;
  for (Index row = 0; row < x.rows; ++row) {
    if (is_smoothed) smooth(x[row], x.width, *rounding, smoothed[0]);
    const float* from = is_smoothed ? smoothed[0] : x[row];
    scales[row] = pack_bytes(from, x.width, *rounding, packed.at(tile, 0, row));
  }
}

void add_halves(const uint16_t* halves, Index count, float* sums) {
  for (Index at = 0; at < count; at += 8) {
    __m128i eight = {};
    if (at + 8 <= count) {
      eight = load<__m128i>(halves + at);
    } else {
      std::memcpy(&eight, halves + at, (count - at) * sizeof *halves);
    }
    store(sums + at, _mm256_add_ps(load<__m256>(sums + at), _mm256_cvtph_ps(eight)));
  }
}
