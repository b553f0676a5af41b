#include "weights.h"

#include <cmath>
#include <cstring>

namespace berth {
namespace {

// Up to this many products of 255 and 128 fit in a 32-bit sum.
constexpr Index kMostInt8Inputs = 1 << 16;
// As in the ONNX graph. An activation's output is hardly ever negative, so its zero lies low.
constexpr int kSymmetricZero = 128, kOneSidedZero = 32;
constexpr float kLeastScale = 1e-6f;

std::vector<float> padded(Floats values, Index size, Index step, float if_absent) {
  require(values.empty() || std::ssize(values) == size, "a vector does not fit its layer");
  std::vector<float> result(round_up(size, step), if_absent);
  std::copy(values.begin(), values.end(), result.begin());
  return result;
}

template <class T>
Weights zeroed(const Kernels& kernels, Strided<T> weight, Floats bias, Activation activation) {
  require(weight.outputs > 0 && weight.inputs > 0, "a layer has no weights");
  Weights packed{};
  packed.inputs = weight.inputs;
  packed.outputs = weight.outputs;
  packed.is_int8 = sizeof(T) == 1;
  packed.chunks = divide_up(weight.inputs * sizeof(T), kChunkBytes);
  packed.chunk_floats =
      (kChunkSteps + (packed.is_int8 && kernels.int8.has_16_bit_sums)) * kernels.panel;
  packed.panels =
      Buffer(divide_up(weight.outputs, kernels.panel) * packed.chunks * packed.chunk_floats);
  std::fill_n(packed.panels.data(), packed.panels.size(), 0.0f);
  packed.bias = padded(bias, weight.outputs, kWidestPanel, 0);
  packed.activation = activation;
  return packed;
}

Rounding rounding_for(const Int8& int8, Index inputs) {
  Rounding rounding{};
  rounding.centre = padded(int8.centre, inputs, kChunkBytes, 0);
  rounding.damping = padded(int8.damping, inputs, kChunkBytes, 1);
  rounding.zero = int8.input_floor ? kOneSidedZero : kSymmetricZero;
  rounding.least_scale = std::max(kLeastScale, -int8.input_floor.value_or(0) / rounding.zero);
  return rounding;
}

}  // namespace

Weights pack_weights(const Kernels& kernels, Strided<float> weight, Floats bias,
                     Activation activation) {
  Weights packed = zeroed(kernels, weight, bias, activation);
  const Index panel = kernels.panel;
  for (Index first = 0; first < weight.outputs; first += panel) {
    const Index columns = std::min(panel, weight.outputs - first);
    float* to = packed.at(first / panel);
    for (Index chunk = 0; chunk < weight.inputs; chunk += kChunkSteps) {
      const Index end = std::min(chunk + kChunkSteps, weight.inputs);
      for (Index column = 0; column < columns; ++column) {
        for (Index input = chunk; input < end; ++input) {
          to[input * panel + column] = weight(first + column, input);
        }
      }
    }
  }
  return packed;
}

Weights pack_weights(const Kernels& kernels, Strided<int8_t> weight, Floats bias,
                     Activation activation, const Int8& int8) {
  require(weight.inputs <= kMostInt8Inputs, "an int8 layer has more than 65,536 inputs");
  require(!int8.scales.empty(), "an int8 layer has no scales");
  Weights packed = zeroed(kernels, weight, bias, activation);
  packed.scales = padded(int8.scales, weight.outputs, kWidestPanel, 0);
  packed.first_sums.resize(packed.scales.size());
  packed.rounding = rounding_for(int8, weight.inputs);
  const Index panel = kernels.panel, together = kernels.int8.steps_together;
  const int zero = packed.rounding.zero - kernels.int8.input_offset;
  int most_squares = 1, largest_pair = 0;

  for (Index chunk = 0; chunk < packed.chunks; ++chunk) {
    const Index first = chunk * kChunkBytes, count = std::min(kChunkBytes, weight.inputs - first);
    for (Index output = 0; output < weight.outputs; ++output) {
      int8_t values[kChunkBytes] = {};
      for (Index at = 0; at < count; ++at) values[at] = weight(output, first + at);
      int sums[2] = {}, squares[2] = {};
      for (Index pair = 0; pair < kChunkBytes / 2; ++pair) {
        const int a = values[2 * pair], b = values[2 * pair + 1];
        sums[pair % 2] += a + b;
        squares[pair % 2] += a * a + b * b;
        largest_pair = std::max(largest_pair, std::abs(a) + std::abs(b));
      }
      most_squares = std::max({most_squares, squares[0], squares[1]});

      float* to = packed.at(output / panel, chunk) + output % panel * together;
      if (kernels.int8.has_16_bit_sums) {
        const uint16_t first_sums[2] = {uint16_t(-zero * sums[0]), uint16_t(-zero * sums[1])};
        std::memcpy(to, first_sums, 4);
        to += panel;
      } else {
        packed.first_sums[output] -= zero * (sums[0] + sums[1]);
      }
      for (Index step = 0; step < kChunkSteps; ++step) {
        const Index within = step & (together - 1);
        std::memcpy(to + (step - within) * panel + within, values + 4 * step, 4);
      }
    }
  }
  // vpmaddubsw saturates where two products pass 16 bits.
  require(largest_pair <= 128, "an int8 layer's weights are outside -64 to 64");
  packed.rounding.weight_norm = std::sqrt(static_cast<float>(most_squares));
  return packed;
}

Norm pack_norm(Floats weight, Floats bias, float epsilon, bool rms) {
  const Index size = std::ssize(weight);
  return {padded(weight, size, kWidestPanel, 0), padded(bias, size, kWidestPanel, 0), size, epsilon,
          rms};
}

void apply(const Kernels& kernels, Matrix x, const Weights& weights, Matrix out) {
  Packed packed(x.rows, weights.chunks, kernels.tile_rows);
  Scratch memory(packed.floats());
  packed.data = memory.data();
  for (Index tile = 0; tile < packed.tiles; ++tile) {
    kernels.pack(x.slice(packed.rows_of(tile)), nullptr, packed, tile);
  }
  ScratchMatrix y(x.rows, weights.outputs);
  kernels.matmul(packed, weights, {0, divide_up(weights.outputs, kernels.panel)}, {}, {}, y);
  for (Index row = 0; row < x.rows; ++row) std::copy_n(y[row], y.width, out[row]);
}

}  // namespace berth
