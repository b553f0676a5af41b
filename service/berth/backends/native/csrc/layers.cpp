// Linear layers and norms.
#include "plan.h"

namespace berth {
namespace {

bool rounds_alike(const std::optional<Rounding>& ours, const Weights& weights) {
  if (!ours || !weights.is_int8) return !ours && !weights.is_int8;
  const Rounding& theirs = weights.rounding;
  return ours->zero == theirs.zero && ours->least_scale == theirs.least_scale &&
         ours->centre == theirs.centre && ours->damping == theirs.damping;
}

}  // namespace

std::shared_ptr<Plan::Preparation> Plan::add_preparation(Preparation given) {
  auto own = preparations_.emplace_back(std::make_shared<Preparation>(std::move(given)));
  auto run = [own, &kernels = kernels](const Frame& frame) {
    const Matrix x = frame[own->x], normed = frame[own->normed];
    const Packed packed(x.rows, own->chunks, kernels.tile_rows,
                        own->packed ? frame[*own->packed].data : nullptr);
    frame.team.split(packed.tiles, [&](Range tiles) {
      for (Index tile = tiles.begin; tile < tiles.end; ++tile) {
        const Range rows = packed.rows_of(tile);
        if (own->norm) kernels.norm(x.slice(rows), *own->norm, normed.slice(rows));
        if (!own->packed) continue;
        kernels.pack(normed.slice(rows), own->rounding ? &*own->rounding : nullptr, packed, tile);
      }
    });
  };
  schedule_.add_step({"norm and pack", {own->x}, {own->packed.value_or(own->normed)}, run}, true);
  return own;
}

ValueId Plan::norm(ValueId x, Floats weight, Floats bias, float epsilon, bool rms) {
  const Value value = schedule_.value(x);
  require(!weight.empty() && value.width % std::ssize(weight) == 0,
          "a norm does not fit its input");
  Norm norm = pack_norm(weight, bias, epsilon, rms);
  return add_preparation({x, std::move(norm), schedule_.add_value(value), {}, 0, {}})->normed;
}

// Layers that read the same input share its packing, which must then suit all their weights.
ValueId Plan::packed_for(ValueId x, const Weights& weights) {
  for (const auto& made : preparations_) {
    if (made->normed == x && made->packed && schedule_.is_in_open_stage(*made->packed) &&
        rounds_alike(made->rounding, weights)) {
      if (auto& shared = made->rounding) {
        shared->weight_norm = std::max(shared->weight_norm, weights.rounding.weight_norm);
      }
      return *made->packed;
    }
  }
  const ValueId packed = schedule_.add_value({schedule_.value(x).per, 1, weights.chunks});
  Preparation* last = preparations_.empty() ? nullptr : preparations_.back().get();
  if (last && last->normed == x && !last->packed && schedule_.is_latest(x)) {
    schedule_.also_write(packed);
  } else {
    last = add_preparation({x, {}, x, packed, 0, {}}).get();
  }
  last->packed = packed;
  last->chunks = weights.chunks;
  if (weights.is_int8) last->rounding = weights.rounding;
  return packed;
}

ValueId Plan::linear(ValueId x, Weights given, std::optional<ValueId> gate,
                     std::optional<ValueId> residual) {
  const Value value = schedule_.value(x);
  require(value.width == given.inputs, "a linear layer does not fit its input");
  std::vector<ValueId> reads;
  for (const auto& other : {gate, residual}) {
    if (!other) continue;
    require(
        schedule_.value(*other).per == value.per && schedule_.value(*other).width == given.outputs,
        "a linear layer does not fit its gate or its residual");
    reads.push_back(*other);
  }
  auto weights = std::make_shared<const Weights>(std::move(given));
  const ValueId input = reads.emplace_back(packed_for(x, *weights));
  const ValueId out = schedule_.add_value({value.per, weights->outputs});

  auto run = [=, &kernels = kernels](const Frame& frame) {
    const Packed packed(frame.rows.size(), weights->chunks, kernels.tile_rows, frame[input].data);
    frame.team.split(divide_up(weights->outputs, kernels.panel), [&](Range panels) {
      kernels.matmul(packed, *weights, panels, gate ? frame[*gate] : Matrix{},
                     residual ? frame[*residual] : Matrix{}, frame[out]);
    });
  };
  schedule_.add_step({weights->is_int8 ? "int8 matmul" : "fp32 matmul", reads, {out}, run}, true);
  return out;
}

}  // namespace berth
