// Runs recorded steps on a batch, and owns the values between them.
//
// Steps that treat each row of their values alone form a stage. A stage takes a block of rows
// through all its steps, so what only it reads is never larger than a block, and stays in cache.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <vector>

#include "kernels.h"
#include "pool.h"

namespace berth {

// What a value has a row for.
enum class Per { token, pick, sequence };

// Sequences, packed end to end.
struct Batch {
  std::vector<int32_t> ids, token_type_ids;
  std::vector<Index> cu_seqlens, cu_outputs;             // Each sequence's, and then the total.
  std::vector<int32_t> token_positions, output_indices;  // Within their own sequence.
  Index longest = 0;

  Index sequences() const { return std::ssize(cu_seqlens) - 1; }
  Range rows(Per per, Index sequence) const;
  Index count(Per per) const { return rows(per, sequences() - 1).end; }
  // A token is marked if its type is 1.
  bool is_marked(Index token) const { return token_type_ids[token] == 1; }
  Index marked_count(Index sequence) const;
  const int32_t* position_ids(Per per) const {
    return (per == Per::pick ? output_indices : token_positions).data();
  }
};

using ValueId = int;

// What a step sees: in a stage, one block of every value.
struct Frame {
  const Batch& batch;
  Team& team;
  Range rows;
  std::vector<Matrix> values;

  const Matrix& operator[](ValueId id) const { return values[id]; }
};

struct Step {
  const char* kind;  // For the profile.
  std::vector<ValueId> reads, writes;
  std::function<void(const Frame&)> run;
};

struct Value {
  Per per;
  Index width;
  Index packed_chunks = 0;  // If it is a `Packed` input.
};

// Seconds by the kind of step, on one thread.
using Profile = std::map<std::string, double>;

class Schedule {
 public:
  explicit Schedule(const Kernels& kernels) : kernels_(kernels) {}

  ValueId add_value(Value value);
  Value value(ValueId id) const;
  // `by_rows` says that a row of what it writes needs only the same row of what it reads.
  void add_step(Step step, bool by_rows);
  // Whether a step added now would share a stage with the one that wrote `id`.
  bool is_in_open_stage(ValueId id) const;
  // Whether the latest step wrote `id`.
  bool is_latest(ValueId id) const { return lives_[id].first_step + 1 == std::ssize(steps_); }
  // Makes the latest step the one that writes `id`.
  void also_write(ValueId id);

  // Writes the last value that was added, with no gaps between its rows.
  void run(const Batch& batch, Team& team, float* output, Profile* profile) const;
  ValueId output() const { return static_cast<ValueId>(values_.size()) - 1; }

 private:
  struct Stage {
    Per per;
    bool by_rows;
    Range steps;
  };
  struct Life {
    Index first_step, last_step;
  };
  class Storage;

  void run_stage(const Stage& stage, const Frame& whole, Profile* profile) const;
  void run_block(const Stage& stage, Frame frame, Profile* profile) const;
  bool outlives(ValueId id, const Stage& stage) const;

  const Kernels& kernels_;
  std::vector<Value> values_;
  std::vector<Life> lives_;
  std::vector<Step> steps_;
  std::vector<Stage> stages_;
};

}  // namespace berth
