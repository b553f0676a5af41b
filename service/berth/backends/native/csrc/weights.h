// Checks a layer's arrays, and packs them for the kernels.
#pragma once

#include <optional>
#include <span>

#include "kernels.h"

namespace berth {

using Floats = std::span<const float>;

// `[outputs, inputs]`, with any strides.
template <class T>
struct Strided {
  const T* data;
  Index outputs, inputs, output_stride, input_stride;

  T operator()(Index output, Index input) const {
    return data[output * output_stride + input * input_stride];
  }
};

// Empty vectors are absent ones.
struct Int8 {
  Floats scales, centre, damping;
  std::optional<float> input_floor;
};

Weights pack_weights(const Kernels& kernels, Strided<float> weight, Floats bias,
                     Activation activation);
Weights pack_weights(const Kernels& kernels, Strided<int8_t> weight, Floats bias,
                     Activation activation, const Int8& int8);
Norm pack_norm(Floats weight, Floats bias, float epsilon, bool rms);

// `out = x @ weights + bias`, in fp32, where `x` and `out` may be columns of wider rows.
void apply(const Kernels& kernels, Matrix x, const Weights& weights, Matrix out);

}  // namespace berth
