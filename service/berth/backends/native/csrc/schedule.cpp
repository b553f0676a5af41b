#include "schedule.h"

#include <chrono>
#include <memory>

namespace berth {
namespace {

// Each block reads all of its stage's weights, and its own values should fit in the L2 cache.
constexpr Index kBlockRows = 96;
// With fewer rows each, threads would wait on memory. They share out the weights instead.
constexpr Index kLeastRowsAlone = 48;

}  // namespace

Range Batch::rows(Per per, Index sequence) const {
  if (per == Per::sequence) return {sequence, sequence + 1};
  const std::vector<Index>& starts = per == Per::pick ? cu_outputs : cu_seqlens;
  return {starts[sequence], starts[sequence + 1]};
}

Index Batch::marked_count(Index sequence) const {
  const Range tokens = rows(Per::token, sequence);
  return std::count(token_type_ids.begin() + tokens.begin, token_type_ids.begin() + tokens.end, 1);
}

class Schedule::Storage {
 public:
  explicit Storage(const Schedule& schedule)
      : schedule_(schedule), held_(schedule.values_.size()) {}

  Matrix allocate(ValueId id, Index rows) {
    const Value& value = schedule_.values_[id];
    const Index stride = Matrix::stride_for(value.width);
    const Packed packed(rows, value.packed_chunks, schedule_.kernels_.tile_rows);
    held_[id] = std::make_unique<Scratch>(value.packed_chunks ? packed.floats() : rows * stride);
    return {held_[id]->data(), rows, value.width, stride};
  }

  // Frees what no step after this one reads.
  void free_after(Index step) {
    for (const auto* ids : {&schedule_.steps_[step].reads, &schedule_.steps_[step].writes}) {
      for (ValueId id : *ids) {
        if (schedule_.lives_[id].last_step == step && id != schedule_.output()) held_[id].reset();
      }
    }
  }

 private:
  const Schedule& schedule_;
  std::vector<std::unique_ptr<Scratch>> held_;
};

ValueId Schedule::add_value(Value value) {
  require(value.width > 0, "a value has no width");
  values_.push_back(value);
  lives_.push_back({-1, -1});
  return output();
}

Value Schedule::value(ValueId id) const {
  require(id >= 0 && id <= output() && lives_[id].first_step >= 0 && !values_[id].packed_chunks,
          "there is no such value");
  return values_[id];
}

void Schedule::add_step(Step step, bool by_rows) {
  const Index index = std::ssize(steps_);
  const Per per = values_[step.writes.front()].per;
  if (!by_rows || stages_.empty() || !stages_.back().by_rows || stages_.back().per != per) {
    stages_.push_back({per, by_rows, {index, index}});
  }
  ++stages_.back().steps.end;
  for (ValueId id : step.reads) lives_[id].last_step = index;
  for (ValueId id : step.writes) lives_[id] = {index, index};
  steps_.push_back(std::move(step));
}

bool Schedule::is_in_open_stage(ValueId id) const {
  return stages_.back().by_rows && lives_[id].first_step >= stages_.back().steps.begin;
}

void Schedule::also_write(ValueId id) {
  steps_.back().writes.push_back(id);
  lives_[id] = {std::ssize(steps_) - 1, std::ssize(steps_) - 1};
}

bool Schedule::outlives(ValueId id, const Stage& stage) const {
  return id == output() || lives_[id].last_step >= stage.steps.end;
}

void Schedule::run(const Batch& batch, Team& team, float* to, Profile* profile) const {
  Storage storage(*this);
  Frame whole{batch, team, {}, std::vector<Matrix>(values_.size())};
  for (const Stage& stage : stages_) {
    whole.rows = {0, batch.count(stage.per)};
    for (Index step = stage.steps.begin; step < stage.steps.end; ++step) {
      for (ValueId id : steps_[step].writes) {
        if (outlives(id, stage)) whole.values[id] = storage.allocate(id, whole.rows.size());
      }
    }
    run_stage(stage, whole, profile);
    for (Index step = stage.steps.begin; step < stage.steps.end; ++step) storage.free_after(step);
  }
  const Matrix result = whole[output()];
  for (Index row = 0; row < result.rows; ++row) to = std::copy_n(result[row], result.width, to);
}

void Schedule::run_stage(const Stage& stage, const Frame& whole, Profile* profile) const {
  if (!stage.by_rows) return run_block(stage, whole, profile);
  const Index rows = whole.rows.size(), threads = whole.team.size();
  const bool each_alone = rows >= threads * kLeastRowsAlone;
  const Index blocks = round_up(divide_up(rows, kBlockRows), each_alone ? threads : 1);

  auto run = [&](Index block, Team& team) {
    Frame frame{whole.batch, team, whole.rows.part(block, blocks), whole.values};
    for (ValueId id = 0; id <= output(); ++id) {
      const bool is_live = lives_[id].last_step >= stage.steps.begin || id == output();
      if (is_live && whole[id].data && values_[id].per == stage.per) {
        frame.values[id] = whole[id].slice(frame.rows);
      }
    }
    run_block(stage, std::move(frame), profile);
  };
  if (each_alone) {
    whole.team.each(blocks, [&](Index block) {
      Team alone;
      run(block, alone);
    });
  } else {
    for (Index block = 0; block < blocks; ++block) run(block, whole.team);
  }
}

void Schedule::run_block(const Stage& stage, Frame frame, Profile* profile) const {
  using Clock = std::chrono::steady_clock;
  Storage storage(*this);
  for (Index index = stage.steps.begin; index < stage.steps.end; ++index) {
    const Step& step = steps_[index];
    for (ValueId id : step.writes) {
      if (!outlives(id, stage)) frame.values[id] = storage.allocate(id, frame.rows.size());
    }
    const auto started = profile ? Clock::now() : Clock::time_point();
    step.run(frame);
    if (profile) {
      (*profile)[step.kind] += std::chrono::duration<double>(Clock::now() - started).count();
    }
    storage.free_after(index);
  }
}

}  // namespace berth
