// A model's operations, recorded once. Each checks its shapes, so that no kernel needs to.
#pragma once

#include <memory>
#include <optional>

#include "schedule.h"
#include "weights.h"

namespace berth {

// Rows of fp32, or of fp16.
struct Embedding {
  Table<float> floats;
  Table<uint16_t> halves;

  Index rows() const { return floats.rows + halves.rows; }
  Index width() const { return floats.width + halves.width; }
};

enum class Pooling { cls, max, mean, mean_sqrt_len_tokens, weightedmean, lasttoken };

// Once recorded, it may be run by many threads at once.
class Plan {
 public:
  explicit Plan(const Kernels& kernels) : kernels(kernels), schedule_(kernels) {}

  // In layers.cpp.
  ValueId linear(ValueId x, Weights weights, std::optional<ValueId> gate,
                 std::optional<ValueId> residual);
  ValueId norm(ValueId x, Floats weight, Floats bias, float epsilon, bool rms);

  // In attend.cpp. `rope_cache` is `[positions, head_size]`: the cosines, and then the sines.
  ValueId rotate(ValueId x, Table<float> rope_cache);
  ValueId attend(ValueId q, ValueId k, ValueId v, Index heads, Position position, bool skips_marked,
                 bool may_round);
  ValueId attend_folded(ValueId q, ValueId x, Index heads, Strided<float> key, Strided<float> value,
                        Floats value_bias);

  // In sequences.cpp.
  ValueId embed(Embedding words, std::optional<Embedding> segments,
                std::optional<Embedding> positions, std::optional<int> pad_id);
  ValueId pick(ValueId x);
  ValueId pool(ValueId x, std::vector<Pooling> modes, bool skips_marked);
  ValueId add(ValueId x, ValueId residual);
  ValueId concat(std::vector<ValueId> parts);
  ValueId normalize(ValueId x);
  ValueId neighbours(ValueId x, Index size);

  // In lstm.cpp. `gates` has the inputs' share of the forward gates, and then of the backward.
  ValueId lstm(ValueId gates, Strided<float> forward, Strided<float> backward);

  // In splade.cpp. It takes each term's largest weight, unless it `sums`.
  ValueId splade(ValueId x, Weights decoder, bool sums, int logs);

  const Schedule& schedule() const { return schedule_; }

  const Kernels& kernels;

 private:
  // A norm of `x`, a packing for matmuls, or the one and then the other while a tile is in cache.
  struct Preparation {
    ValueId x;
    std::optional<Norm> norm;
    ValueId normed;  // `x` if there is no norm.
    std::optional<ValueId> packed;
    Index chunks = 0;
    std::optional<Rounding> rounding;
  };

  std::shared_ptr<Preparation> add_preparation(Preparation preparation);
  ValueId packed_for(ValueId x, const Weights& weights);
  Value tokens(ValueId x) const;

  Schedule schedule_;
  std::vector<std::shared_ptr<Preparation>> preparations_;
};

}  // namespace berth
