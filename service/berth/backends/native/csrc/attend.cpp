// Attention over packed sequences.
#include "plan.h"

namespace berth {
namespace {

constexpr Index kTasksEach = 8;
// With fewer queries, rounding the keys and values would cost more than it saves.
constexpr Index kFewestQueriesToRound = 8;
// What fits in any L2 cache.
constexpr Index kAheadFloats = 96 * 1024;

void read_in_order(Matrix x) {
  for (Index row = 0; row < x.rows; ++row) {
    const volatile float* line = x[row];
    for (Index at = 0; at < x.width; at += kChunkSteps) static_cast<void>(line[at]);
  }
}

// Brings the next few heads of one sequence into the cache. One head's columns lie too far apart
// for the CPU to stream them, and it drops a burst of prefetches.
void read_ahead(Matrix q, Matrix k, Matrix v, Index head, Index size) {
  const Index heads = kAheadFloats / (3 * k.rows * size);
  if (heads <= 1 || head % heads != 0) return;
  const Index first = head * size, width = std::min(heads * size, q.width - first);
  read_in_order(q.columns(first, width));
  if (k.width != q.width) return;
  read_in_order(k.columns(first, width));
  read_in_order(v.columns(first, width));
}

template <class T>
Table<T> of_head(Table<T> table, Index head, Index heads) {
  return table ? table.slice(Range{0, table.rows}.part(head, heads)) : table;
}

void check(const Position& position, Index heads, Index size) {
  require(!position.bias || position.bias.rows == heads, "a bias does not fit its heads");
  for (const Table<float>& table : {position.bucket_keys, position.bucket_queries}) {
    if (!table) continue;
    require(position.buckets && table.width == size && table.rows % heads == 0,
            "relative positions do not fit their heads");
    const int32_t* buckets = position.buckets.data;
    require(std::all_of(buckets, buckets + position.buckets.width,
                        [&](int32_t bucket) { return bucket >= 0 && bucket < table.rows / heads; }),
            "a distance's bucket does not exist");
  }
  require(!position.buckets || position.bucket_keys || position.bucket_queries,
          "relative positions have no table");
}

template <class T>
bool reaches(Table<T> by_distance, Index length) {
  return !by_distance || by_distance.width / 2 + length <= by_distance.width;
}

}  // namespace

ValueId Plan::rotate(ValueId x, Table<float> rope_cache) {
  const Value value = schedule_.value(x);
  require(value.per != Per::sequence && rope_cache.width > 0 && rope_cache.width % 2 == 0 &&
              value.width % rope_cache.width == 0,
          "rotary positions do not fit their heads");
  const ValueId out = schedule_.add_value(value);
  auto run = [=](const Frame& frame) {
    require(frame.batch.longest <= rope_cache.rows, "a row is longer than the model's positions");
    const int32_t* position_ids = frame.batch.position_ids(value.per) + frame.rows.begin;
    const Index half = rope_cache.width / 2;
    frame.team.split(frame.rows.size(), [&](Range rows) {
      for (Index row = rows.begin; row < rows.end; ++row) {
        const float *cos = rope_cache[position_ids[row]], *sin = cos + half;
        for (Index first = 0; first < value.width; first += rope_cache.width) {
          const float *a = frame[x][row] + first, *b = a + half;
          float* __restrict to = frame[out][row] + first;
          for (Index at = 0; at < half; ++at) to[at] = a[at] * cos[at] - b[at] * sin[at];
          for (Index at = 0; at < half; ++at) to[half + at] = b[at] * cos[at] + a[at] * sin[at];
        }
      }
    });
  };
  schedule_.add_step({"other", {x}, {out}, run}, true);
  return out;
}

ValueId Plan::attend(ValueId q, ValueId k, ValueId v, Index heads, Position position,
                     bool skips_marked, bool may_round) {
  const Value value = schedule_.value(q);
  const Index key_width = tokens(k).width;
  require(value.per != Per::sequence && heads > 0 && value.width % heads == 0 &&
              value.width % key_width == 0 && heads % (value.width / key_width) == 0 &&
              tokens(v).width == key_width,
          "queries, keys and values do not fit their heads");
  const Index size = value.width / heads, group = value.width / key_width;
  check(position, heads, size);
  const ValueId out = schedule_.add_value(value);

  auto run = [=, &kernels = kernels](const Frame& frame) {
    const Batch& batch = frame.batch;
    require(reaches(position.bias, batch.longest) && reaches(position.buckets, batch.longest),
            "a row is longer than the model's positions");
    // A task takes a group of heads, which share their keys, unless that would leave threads idle.
    const bool has_enough_groups =
        batch.sequences() * heads / group > kTasksEach * (frame.team.size() - 1);
    const Index task_heads = has_enough_groups && !position.bias && !position.buckets ? group : 1;
    const Index tasks = heads / task_heads;
    frame.team.each(batch.sequences() * tasks, [&](Index task) {
      const Index sequence = task / tasks, head = task % tasks * task_heads;
      const Range rows = batch.rows(value.per, sequence), tokens = batch.rows(Per::token, sequence);
      const Matrix queries = frame[q].slice(rows), keys = frame[k].slice(tokens),
                   values = frame[v].slice(tokens);
      if (frame.team.size() == 1 && task_heads == 1) read_ahead(queries, keys, values, head, size);
      const Index skipped = skips_marked ? batch.marked_count(sequence) : 0;
      kernels.attend({
          .q = queries.columns(head * size, task_heads * size),
          .k = keys.columns(head / group * size, size),
          .v = values.columns(head / group * size, size),
          .out = frame[out].slice(rows).columns(head * size, task_heads * size),
          .seen_keys = std::max<Index>(tokens.size() - skipped, 1),
          .position_ids = batch.position_ids(value.per) + rows.begin,
          .position = {position.window, position.causal, of_head(position.bias, head, heads),
                       position.buckets, of_head(position.bucket_keys, head, heads),
                       of_head(position.bucket_queries, head, heads)},
          .may_round = may_round && rows.size() * group >= kFewestQueriesToRound,
      });
    });
  };
  schedule_.add_step({"attention", {q, k, v}, {out}, run}, false);
  return out;
}

// With few queries, no token's key or value need be computed. q(Kx + b) is (qK)x plus a constant
// that softmax ignores, and the weighted sum of Vx + b is V(weighted sum of x) + b. So each head of
// each query attends over the states themselves.
ValueId Plan::attend_folded(ValueId q, ValueId x, Index heads, Strided<float> key,
                            Strided<float> value, Floats value_bias) {
  const Value queries = schedule_.value(q);
  const Index hidden = tokens(x).width;
  require(heads > 0 && queries.width % heads == 0 && key.inputs == hidden &&
              value.inputs == hidden && key.outputs == queries.width &&
              value.outputs == queries.width &&
              (value_bias.empty() || std::ssize(value_bias) == queries.width),
          "queries, keys and values do not fit their heads");
  const Index size = queries.width / heads;
  auto keys = std::make_shared<std::vector<Weights>>();
  auto values = std::make_shared<std::vector<Weights>>();
  for (Index first = 0; first < queries.width; first += size) {
    const Strided<float> transposed{key.data + first * key.output_stride, hidden, size,
                                    key.input_stride, key.output_stride};
    const Strided<float> rows{value.data + first * value.output_stride, size, hidden,
                              value.output_stride, value.input_stride};
    const Floats bias = value_bias.empty() ? value_bias : value_bias.subspan(first, size);
    keys->push_back(pack_weights(kernels, transposed, {}, Activation::none));
    values->push_back(pack_weights(kernels, rows, bias, Activation::none));
  }
  const ValueId out = schedule_.add_value(queries);

  auto run = [=, &kernels = kernels](const Frame& frame) {
    const Index count = frame[q].rows;
    if (count == 0) return;
    ScratchMatrix folded(count * heads, hidden), mixed(count * heads, hidden);
    auto of = [&](const Matrix& all, Index head) {
      return Matrix{all[head], count, hidden, all.stride * heads};
    };
    frame.team.each(heads, [&](Index head) {
      apply(kernels, frame[q].columns(head * size, size), (*keys)[head], of(folded, head));
    });
    frame.team.each(frame.batch.sequences(), [&](Index sequence) {
      const Range own = frame.batch.rows(queries.per, sequence);
      const Range rows{own.begin * heads, own.end * heads};
      const Matrix states = frame[x].slice(frame.batch.rows(Per::token, sequence));
      kernels.attend(
          {folded.slice(rows), states, states, mixed.slice(rows), states.rows, nullptr, {}});
    });
    frame.team.each(heads, [&](Index head) {
      apply(kernels, of(mixed, head), (*values)[head], frame[out].columns(head * size, size));
    });
  };
  schedule_.add_step({"attention", {q, x}, {out}, run}, false);
  return out;
}

}  // namespace berth
