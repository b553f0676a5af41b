// Kernels that take a row at a time: normalising, and packing a matmul's input.

__attribute__((noinline, cold)) Floats load_last(const float* row, Index first, Index width) {
  Floats vector = {};
  for (Index at = first; at < width; ++at) vector[at - first] = row[at];
  return vector;
}

// A vector of a row from column `first`, with zeros past its end.
BERTH_INLINE Floats load_within(const float* row, Index first, Index width) {
  return first + kLanes <= width ? load(row + first) : load_last(row, first, width);
}

__attribute__((noinline, cold)) void store_last(float* row, Index first, Index width, Floats x) {
  for (Index at = first; at < width; ++at) row[at] = x[at - first];
}

BERTH_INLINE void store_within(float* row, Index first, Index width, Floats x) {
  first + kLanes <= width ? store(row + first, x) : store_last(row, first, width, x);
}

void norm_columns(Matrix x, const Norm& norm, Matrix out) {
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
    const float mean = norm.rms ? 0 : total / x.width;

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

// From left to right, since each head's last vector may spill into the next head.
void norm(Matrix x, const Norm& norm, Matrix out) {
  for (Index first = 0; first < x.width; first += norm.size) {
    norm_columns(x.columns(first, norm.size), norm, out.columns(first, norm.size));
  }
}

// The gates are input, output, forget and cell. Whole vectors are read and written.
void lstm_cell(const float* gates, Index size, float* cell, float* state) {
  for (Index at = 0; at < size; at += kLanes) {
    Floats gate[4];
    for (Index one = 0; one < 4; ++one) gate[one] = load_within(gates + one * size, at, size);
    const Floats next = times_sigmoid(load(cell + at), gate[2]) +
                        times_sigmoid(activate<Activation::tanh>(gate[3]), gate[0]);
    store(cell + at, next);
    store(state + at, times_sigmoid(activate<Activation::tanh>(next), gate[1]));
  }
}

constexpr Index kChunkToNext = kTileRows * kChunkSteps;

void pack_floats(const float* row, Index width, float* to) {
  for (Index first = 0; first < width; first += kChunkSteps, to += kChunkToNext) {
    for (Index at = 0; at < kChunkSteps; at += kLanes)
      store(to + at, load_within(row, first + at, width));
  }
}

// Smooths a row into whole chunks. Returns the least scale at which none of it is clamped, and no
// 16-bit sum of the matmul overflows.
//
// Such a sum takes 32 values of a chunk: the first two of every step, or the last two. By
// Cauchy-Schwarz it is at most their L2 norm times the weights'. Rounding adds under 2.9 to theirs.
float smooth(const float* row, Index width, const Rounding& rounding, float* to) {
  const float *centre = rounding.centre.data(), *damping = rounding.damping.data();
  const Ints sign_kept = Ints{} + (rounding.zero == 128 ? 0x7fffffff : -1);
  Floats peak = {}, most_squares = {}, all_squares = {};
  for (Index first = 0; first < width; first += kChunkBytes) {
    Floats squares = {}, chunk_peak = {};
    BERTH_UNROLL
    for (Index at = first; at < first + kChunkBytes; at += kLanes) {
      const Floats x = (load_within(row, at, width) - load(centre + at)) * load(damping + at);
      store(to + at, x);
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

void pack_bytes(const float* row, Index chunks, float scale, int zero, float* to) {
  const Floats inverse = splat(1 / scale), rounder = splat(kRounder + zero);
  for (Index chunk = 0; chunk < chunks; ++chunk, to += kChunkToNext) {
    for (Index v = 0; v < kChunkVectors; ++v) {
      Raw parts[4];
      for (Raw& part : parts) {
        part = Raw(Words(fma(load(row), inverse, rounder)) - Words(splat(kRounder)));
        row += kLanes;
      }
      store(to + v * kLanes, to_bytes(parts[0], parts[1], parts[2], parts[3]));
    }
  }
}

void pack(Matrix x, const Rounding* rounding, const Packed& packed, Index tile) {
  if (!rounding) {
    for (Index row = 0; row < x.rows; ++row) pack_floats(x[row], x.width, packed.at(tile, 0, row));
    return;
  }
  Scratch smoothed(packed.chunks * kChunkBytes);
  float* scales = packed.scales() + packed.rows_of(tile).begin;
  for (Index row = 0; row < x.rows; ++row) {
    scales[row] = smooth(x[row], x.width, *rounding, smoothed.data());
    pack_bytes(smoothed.data(), packed.chunks, scales[row], rounding->zero,
               packed.at(tile, 0, row));
  }
}

void add_halves(const uint16_t* halves, Index count, float* sums) {
  const Index whole = count / 8 * 8;
  for (Index at = 0; at < whole; at += 8) add_eight_halves(halves + at, sums + at);
  if (whole == count) return;
  uint16_t last[8] = {};
  std::copy(halves + whole, halves + count, last);
  add_eight_halves(last, sums + whole);
}
