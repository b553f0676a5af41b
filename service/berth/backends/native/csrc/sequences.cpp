// The operations that only move and add up rows. They take too little time to need kernels.
#include <cmath>

#include "plan.h"

namespace berth {
namespace {

void add_row(const Kernels& kernels, const Embedding& table, Index row, const char* if_absent,
             float* __restrict sums) {
  require(row >= 0 && row < table.rows(), if_absent);
  if (table.halves) return kernels.add_halves(table.halves[row], table.width(), sums);
  const float* from = table.floats[row];
  for (Index at = 0; at < table.floats.width; ++at) sums[at] += from[at];
}

// `skipped` rows came before those of `x`.
void pool_by(Pooling mode, Matrix x, Index skipped, float* __restrict to) {
  if (mode == Pooling::cls || mode == Pooling::lasttoken) {
    std::copy_n(x[mode == Pooling::cls ? 0 : x.rows - 1], x.width, to);
    return;
  }
  auto weight_of = [&](Index row) { return mode == Pooling::weightedmean ? skipped + row + 1 : 1; };
  float total = weight_of(0);
  for (Index at = 0; at < x.width; ++at) to[at] = total * x[0][at];
  for (Index row = 1; row < x.rows; ++row) {
    const float *from = x[row], weight = weight_of(row);
    total += weight;
    if (mode == Pooling::max) {
      for (Index at = 0; at < x.width; ++at) to[at] = std::max(to[at], from[at]);
    } else {
      for (Index at = 0; at < x.width; ++at) to[at] += weight * from[at];
    }
  }
  if (mode == Pooling::max) return;
  if (mode == Pooling::mean_sqrt_len_tokens) total = std::sqrt(total);
  for (Index at = 0; at < x.width; ++at) to[at] /= total;
}

}  // namespace

Value Plan::tokens(ValueId x) const {
  require(schedule_.value(x).per == Per::token, "an operation needs a state for every token");
  return schedule_.value(x);
}

ValueId Plan::embed(Embedding words, std::optional<Embedding> segments,
                    std::optional<Embedding> positions, std::optional<int> pad_id) {
  const Index width = words.width();
  require(segments.value_or(words).width() == width && positions.value_or(words).width() == width,
          "the embedding tables differ in width");
  const ValueId out = schedule_.add_value({Per::token, width});
  auto run = [=, &kernels = kernels](const Frame& frame) {
    const Batch& batch = frame.batch;
    frame.team.each(batch.sequences(), [&](Index sequence) {
      const Range tokens = batch.rows(Per::token, sequence);
      Index counted = 0;
      for (Index token = tokens.begin; token < tokens.end; ++token) {
        float* sums = frame[out][token];
        std::fill_n(sums, frame[out].stride, 0.0f);
        const int32_t id = batch.ids[token];
        add_row(kernels, words, id, "a token's id is outside the vocabulary", sums);
        if (segments) {
          add_row(kernels, *segments, batch.token_type_ids[token], "a token's segment is unknown",
                  sums);
        }
        if (positions) {
          const Index place = !pad_id ? counted++ : id == *pad_id ? id : *pad_id + ++counted;
          add_row(kernels, *positions, place, "a row is longer than the model's positions", sums);
        }
      }
    });
  };
  schedule_.add_step({"other", {}, {out}, run}, false);
  return out;
}

ValueId Plan::pick(ValueId x) {
  const ValueId out = schedule_.add_value({Per::pick, tokens(x).width});
  auto run = [=](const Frame& frame) {
    const Batch& batch = frame.batch;
    for (Index sequence = 0; sequence < batch.sequences(); ++sequence) {
      const Matrix states = frame[x].slice(batch.rows(Per::token, sequence));
      const Range picks = batch.rows(Per::pick, sequence);
      for (Index pick = picks.begin; pick < picks.end; ++pick) {
        std::copy_n(states[batch.output_indices[pick]], states.width, frame[out][pick]);
      }
    }
  };
  schedule_.add_step({"other", {x}, {out}, run}, false);
  return out;
}

ValueId Plan::pool(ValueId x, std::vector<Pooling> modes, bool skips_marked) {
  const Index width = tokens(x).width;
  const ValueId out = schedule_.add_value({Per::sequence, width * std::ssize(modes)});
  auto run = [=](const Frame& frame) {
    frame.team.each(frame.batch.sequences(), [&](Index sequence) {
      const Matrix states = frame[x].slice(frame.batch.rows(Per::token, sequence));
      const Index marked = skips_marked ? frame.batch.marked_count(sequence) : 0;
      const Range kept{std::min(marked, states.rows - 1), states.rows};
      for (Index mode = 0; mode < std::ssize(modes); ++mode) {
        pool_by(modes[mode], states.slice(kept), kept.begin, frame[out][sequence] + mode * width);
      }
    });
  };
  schedule_.add_step({"other", {x}, {out}, run}, false);
  return out;
}

ValueId Plan::add(ValueId x, ValueId residual) {
  const Value value = schedule_.value(x), other = schedule_.value(residual);
  require(value.per == other.per && value.width == other.width, "a sum's terms differ in shape");
  const ValueId out = schedule_.add_value(value);
  auto run = [=](const Frame& frame) {
    for (Index row = 0; row < frame[x].rows; ++row) {
      const float *a = frame[x][row], *b = frame[residual][row];
      float* __restrict to = frame[out][row];
      for (Index at = 0; at < value.width; ++at) to[at] = a[at] + b[at];
    }
  };
  schedule_.add_step({"other", {x, residual}, {out}, run}, true);
  return out;
}

ValueId Plan::concat(std::vector<ValueId> parts) {
  require(!parts.empty(), "there is nothing to join");
  Value joined{schedule_.value(parts[0]).per, 0};
  for (ValueId part : parts) {
    require(schedule_.value(part).per == joined.per, "the parts to join differ in their rows");
    joined.width += schedule_.value(part).width;
  }
  const ValueId out = schedule_.add_value(joined);
  auto run = [=](const Frame& frame) {
    for (Index row = 0; row < frame[out].rows; ++row) {
      float* to = frame[out][row];
      for (ValueId part : parts) to = std::copy_n(frame[part][row], frame[part].width, to);
    }
  };
  schedule_.add_step({"other", parts, {out}, run}, true);
  return out;
}

ValueId Plan::normalize(ValueId x) {
  const ValueId out = schedule_.add_value(schedule_.value(x));
  auto run = [=](const Frame& frame) {
    const Matrix from = frame[x], to = frame[out];
    for (Index row = 0; row < from.rows; ++row) {
      double squares = 0;
      for (Index at = 0; at < from.width; ++at) squares += double{from[row][at]} * from[row][at];
      const float length = std::max(std::sqrt(squares), 1e-12);
      for (Index at = 0; at < from.width; ++at) to[row][at] = from[row][at] / length;
    }
  };
  schedule_.add_step({"other", {x}, {out}, run}, true);
  return out;
}

ValueId Plan::neighbours(ValueId x, Index size) {
  require(size > 0 && size <= 255, "a convolution's size is outside 1 to 255");
  const Index width = tokens(x).width;
  const ValueId out = schedule_.add_value({Per::token, size * width});
  auto run = [=](const Frame& frame) {
    frame.team.each(frame.batch.sequences(), [&](Index sequence) {
      const Range tokens = frame.batch.rows(Per::token, sequence);
      for (Index token = tokens.begin; token < tokens.end; ++token) {
        for (Index tap = 0; tap < size; ++tap) {
          const Index other = token + tap - size / 2;
          float* to = frame[out][token] + tap * width;
          if (other >= tokens.begin && other < tokens.end) {
            std::copy_n(frame[x][other], width, to);
          } else {
            std::fill_n(to, width, 0.0f);
          }
        }
      }
    });
  };
  schedule_.add_step({"other", {x}, {out}, run}, false);
  return out;
}

}  // namespace berth
