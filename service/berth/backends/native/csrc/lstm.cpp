// A bidirectional LSTM over each sequence's marked picks.
#include "plan.h"

namespace berth {
namespace {

// Rows of the picks, for each sequence. The longest comes first, so those still running are a
// slice.
using Runs = std::vector<std::vector<Index>>;

Runs marked_picks(const Batch& batch) {
  Runs runs(batch.sequences());
  for (Index sequence = 0; sequence < batch.sequences(); ++sequence) {
    const Range picks = batch.rows(Per::pick, sequence);
    for (Index pick = picks.begin; pick < picks.end; ++pick) {
      if (batch.is_marked(batch.cu_seqlens[sequence] + batch.output_indices[pick])) {
        runs[sequence].push_back(pick);
      }
    }
  }
  std::sort(runs.begin(), runs.end(), [](auto& a, auto& b) { return a.size() > b.size(); });
  return runs;
}

// All sequences take each step together, so that the weights are read once for them.
void run_direction(const Kernels& kernels, const Weights& weights, const Runs& runs, bool backward,
                   Matrix from_inputs, Matrix out) {
  const Index size = weights.inputs;
  Index running = std::ssize(runs);
  ScratchMatrix states(running, size), cells(running, size), gates(running, 4 * size);
  std::fill_n(states.data, running * states.stride, 0.0f);
  std::fill_n(cells.data, running * cells.stride, 0.0f);
  for (Index step = 0; step < std::ssize(runs.front()); ++step) {
    while (std::ssize(runs[running - 1]) <= step) --running;
    apply(kernels, states.slice({0, running}), weights, gates);
    for (Index run = 0; run < running; ++run) {
      const Index row = backward ? runs[run].rbegin()[step] : runs[run][step];
      float* __restrict sums = gates[run];
      for (Index at = 0; at < 4 * size; ++at) sums[at] += from_inputs[row][at];
      kernels.lstm_cell(sums, size, cells[run], states[run]);
      std::copy_n(states[run], size, out[row]);
    }
  }
}

}  // namespace

ValueId Plan::lstm(ValueId gates, Strided<float> forward, Strided<float> backward) {
  const Value value = schedule_.value(gates);
  const Index size = forward.inputs;
  require(value.per == Per::pick && value.width == 8 * size && forward.outputs == 4 * size &&
              backward.inputs == size && backward.outputs == 4 * size,
          "an LSTM does not fit its input");
  auto weights = std::make_shared<std::vector<Weights>>();
  for (Strided<float> one : {forward, backward}) {
    weights->push_back(pack_weights(kernels, one, {}, Activation::none));
  }
  const ValueId out = schedule_.add_value({Per::pick, 2 * size});

  auto run = [=, &kernels = kernels](const Frame& frame) {
    const Runs runs = marked_picks(frame.batch);
    std::fill_n(frame[out].data, frame[out].rows * frame[out].stride, 0.0f);
    frame.team.each(2, [&](Index side) {
      run_direction(kernels, (*weights)[side], runs, side == 1,
                    frame[gates].columns(side * 4 * size, 4 * size),
                    frame[out].columns(side * size, size));
    });
  };
  schedule_.add_step({"lstm", {gates}, {out}, run}, false);
  return out;
}

}  // namespace berth
