// The Python binding. `_core.pyi` describes it.
#include <pybind11/native_enum.h>
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <unistd.h>

#include "plan.h"

namespace py = pybind11;
using namespace pybind11::literals;

namespace berth {
namespace {

template <class T>
using Array = py::array_t<T, py::array::c_style>;
template <class T>
using Maybe = std::optional<T>;

template <class T>
const T* aligned(const void* data) {
  require(reinterpret_cast<uintptr_t>(data) % alignof(T) == 0, "an array is not aligned");
  return static_cast<const T*>(data);
}

template <class T>
std::span<const T> span_of(const Array<T>& array) {
  require(array.ndim() == 1, "a vector has other than one axis");
  return {aligned<T>(array.py::array::data()), static_cast<size_t>(array.size())};
}

Floats span_of(const Maybe<Array<float>>& array) {
  require(!array || array->size() > 0, "a vector is empty");
  return array ? span_of(*array) : Floats();
}

template <class T>
Strided<T> strided(const py::array& array) {
  require(py::isinstance<py::array_t<T>>(array), "a layer's weights have the wrong type");
  require(array.ndim() == 2, "a layer's weights have other than two axes");
  const Index size = sizeof(T);
  require(array.strides(0) % size == 0 && array.strides(1) % size == 0, "an array is not aligned");
  return {aligned<T>(array.data()), array.shape(0), array.shape(1), array.strides(0) / size,
          array.strides(1) / size};
}

// Each of `counts` as the place where it starts, and then their total.
std::vector<Index> starts_of(std::span<const int64_t> counts, Index least, Index total) {
  std::vector<Index> starts{0};
  for (int64_t count : counts) {
    require(count >= least && count <= total, "a row's count of tokens or picks is out of range");
    starts.push_back(starts.back() + count);
  }
  require(starts.back() == total, "the rows' counts do not add up");
  return starts;
}

// What does not fit becomes -1, which no table has.
std::vector<int32_t> narrowed(std::span<const int64_t> values) {
  std::vector<int32_t> result;
  for (int64_t value : values) result.push_back(value >= 0 && value <= INT32_MAX ? value : -1);
  return result;
}

Batch batch_of(const Array<int64_t>& ids, const Array<int64_t>& token_type_ids,
               const Array<int64_t>& lengths, const Array<int64_t>& output_indices,
               const Array<int64_t>& output_counts) {
  require(lengths.size() > 0 && lengths.size() == output_counts.size() &&
              ids.size() == token_type_ids.size() && ids.size() <= INT32_MAX,
          "the batch's arrays do not fit each other");
  Batch batch{narrowed(span_of(ids)),
              narrowed(span_of(token_type_ids)),
              starts_of(span_of(lengths), 1, ids.size()),
              starts_of(span_of(output_counts), 0, output_indices.size()),
              {},
              narrowed(span_of(output_indices))};
  for (Index sequence = 0; sequence < batch.sequences(); ++sequence) {
    const Index length = batch.rows(Per::token, sequence).size();
    batch.longest = std::max(batch.longest, length);
    for (int32_t place = 0; place < length; ++place) batch.token_positions.push_back(place);
    const Range own = batch.rows(Per::pick, sequence);
    for (Index pick = own.begin; pick < own.end; ++pick) {
      const int32_t place = batch.output_indices[pick];
      require(place >= 0 && place < length, "a pick is outside its row");
    }
  }
  return batch;
}

// A forked process has none of the helpers, and would wait for ever for them to stop.
std::shared_ptr<Pool> pool_of(int threads) {
  return {new Pool(threads), [maker = getpid()](Pool* pool) {
            if (getpid() == maker) delete pool;
          }};
}

// A plan, and the arrays that it reads in place.
class BoundPlan : public Plan {
 public:
  explicit BoundPlan(const std::string& instruction_set) : Plan(kernels_for(instruction_set)) {}

  template <class T>
  Table<T> table(const py::array& array) {
    require(array.ndim() == 2 && array.size() > 0 && (array.flags() & py::array::c_style),
            "a table is not a C-ordered matrix");
    kept_.push_back(array);
    return {aligned<T>(array.data()), array.shape(0), array.shape(1)};
  }

  template <class T>
  Table<T> table(const Maybe<Array<T>>& array) {
    return array ? table<T>(py::array(*array)) : Table<T>();
  }

  Maybe<Embedding> embedding(const Maybe<py::array>& array) {
    if (!array) return {};
    if (array->dtype().equal(py::dtype("float16"))) return Embedding{{}, table<uint16_t>(*array)};
    require(array->dtype().equal(py::dtype::of<float>()), "a table is neither fp32 nor fp16");
    return Embedding{table<float>(*array), {}};
  }

  // `keep` returns a copy of the floats that it is shown, to be read in their place.
  Buffer moved(const Buffer& buffer, const py::function& keep) {
    const py::array copy = keep(Array<float>(buffer.size(), buffer.data()));
    require(Array<float>::check_(copy) && copy.size() == buffer.size(), "a copy does not fit");
    kept_.push_back(copy);
    return {const_cast<float*>(aligned<float>(copy.data())), buffer.size()};
  }

 private:
  std::vector<py::array> kept_;
};

ValueId embed(BoundPlan& plan, const py::array& words, const Maybe<py::array>& segments,
              const Maybe<py::array>& positions, Maybe<int> pad_id) {
  return plan.embed(*plan.embedding(words), plan.embedding(segments), plan.embedding(positions),
                    pad_id);
}

Weights weights_of(BoundPlan& plan, const py::array& weight, const Maybe<Array<float>>& bias,
                   Activation activation, const Int8& int8, const Maybe<py::function>& keep) {
  auto pack = [&, bias = span_of(bias)](auto weight, auto... rest) {
    py::gil_scoped_release others_may_run;
    return pack_weights(plan.kernels, weight, bias, activation, rest...);
  };
  Weights packed =
      int8.scales.empty() ? pack(strided<float>(weight)) : pack(strided<int8_t>(weight), int8);
  if (keep) packed.panels = plan.moved(packed.panels, *keep);
  return packed;
}

ValueId linear(BoundPlan& plan, ValueId x, const py::array& weight, const Maybe<Array<float>>& bias,
               Activation activation, Maybe<ValueId> gate, Maybe<ValueId> residual,
               const Maybe<Array<float>>& scales, const Maybe<Array<float>>& centre,
               const Maybe<Array<float>>& damping, Maybe<float> input_floor,
               const Maybe<py::function>& keep) {
  const Int8 int8{span_of(scales), span_of(centre), span_of(damping), input_floor};
  return plan.linear(x, weights_of(plan, weight, bias, activation, int8, keep), gate, residual);
}

ValueId splade(BoundPlan& plan, ValueId x, bool sums, int logs, const py::array& weight,
               const Maybe<Array<float>>& bias, const Maybe<Array<float>>& scales,
               const Maybe<Array<float>>& centre, const Maybe<Array<float>>& damping,
               Maybe<float> input_floor, const Maybe<py::function>& keep) {
  const Int8 int8{span_of(scales), span_of(centre), span_of(damping), input_floor};
  return plan.splade(x, weights_of(plan, weight, bias, Activation::none, int8, keep), sums, logs);
}

ValueId norm(BoundPlan& plan, ValueId x, const Array<float>& weight,
             const Maybe<Array<float>>& bias, float epsilon, bool rms) {
  return plan.norm(x, span_of(weight), span_of(bias), epsilon, rms);
}

ValueId lstm(BoundPlan& plan, ValueId gates, const py::array& forward, const py::array& backward) {
  return plan.lstm(gates, strided<float>(forward), strided<float>(backward));
}

ValueId rotate(BoundPlan& plan, ValueId x, const Array<float>& rope_cache) {
  return plan.rotate(x, plan.table<float>(py::array(rope_cache)));
}

ValueId attend(BoundPlan& plan, ValueId q, ValueId k, ValueId v, int heads, Maybe<int> window,
               bool causal, bool skips_marked, bool may_round, const Maybe<Array<float>>& bias,
               const Maybe<Array<int32_t>>& buckets, const Maybe<Array<float>>& bucket_keys,
               const Maybe<Array<float>>& bucket_queries) {
  require(window.value_or(0) >= 0, "a window is negative");
  return plan.attend(q, k, v, heads,
                     {window.value_or(-1), causal, plan.table(bias), plan.table(buckets),
                      plan.table(bucket_keys), plan.table(bucket_queries)},
                     skips_marked, may_round);
}

ValueId attend_folded(BoundPlan& plan, ValueId q, ValueId x, int heads, const py::array& key,
                      const py::array& value, const Maybe<Array<float>>& value_bias) {
  return plan.attend_folded(q, x, heads, strided<float>(key), strided<float>(value),
                            span_of(value_bias));
}

Array<float> run(const BoundPlan& plan, const Batch& batch, Pool* pool, Profile* profile) {
  const Schedule& schedule = plan.schedule();
  const Value result = schedule.value(schedule.output());
  Array<float> output({batch.count(result.per), result.width});
  float* to = output.mutable_data();
  {
    py::gil_scoped_release others_may_run;
    Team team(pool);
    schedule.run(batch, team, to, profile);
  }
  return output;
}

}  // namespace

PYBIND11_MODULE(_core, module) {
  py::native_enum<Activation>(module, "Activation", "enum.Enum")
      .value("none", Activation::none)
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("relu", Activation::relu)
      .value("silu", Activation::silu)
      .value("tanh", Activation::tanh)
      .finalize();
  py::native_enum<Pooling>(module, "Pooling", "enum.Enum")
      .value("cls", Pooling::cls)
      .value("max", Pooling::max)
      .value("mean", Pooling::mean)
      .value("mean_sqrt_len_tokens", Pooling::mean_sqrt_len_tokens)
      .value("weightedmean", Pooling::weightedmean)
      .value("lasttoken", Pooling::lasttoken)
      .finalize();

  module.def("instruction_sets", instruction_sets);
  module.def("has_amx", has_amx);
  py::class_<Pool, std::shared_ptr<Pool>>(module, "Pool").def(py::init(&pool_of));
  py::class_<Batch>(module, "Batch").def(py::init(&batch_of));

  const auto none = py::none();
  py::class_<BoundPlan>(module, "Plan")
      .def(py::init<std::string>())
      .def("embed", embed, "words"_a, "segments"_a = none, "positions"_a = none, "pad_id"_a = none)
      .def("linear", linear, "x"_a, "weight"_a, "bias"_a = none, "activation"_a = Activation::none,
           "gate"_a = none, "residual"_a = none, "scales"_a = none, "centre"_a = none,
           "damping"_a = none, "input_floor"_a = none, "keep"_a = none)
      .def("norm", norm)
      .def("add", &Plan::add)
      .def("concat", &Plan::concat)
      .def("lstm", lstm)
      .def("rotate", rotate)
      .def("attend", attend, "q"_a, "k"_a, "v"_a, "heads"_a, "window"_a = none, "causal"_a = false,
           "skips_marked"_a = false, "may_round"_a = false, "bias"_a = none, "buckets"_a = none,
           "bucket_keys"_a = none, "bucket_queries"_a = none)
      .def("attend_folded", attend_folded)
      .def("pick", &Plan::pick)
      .def("pool", &Plan::pool)
      .def("splade", splade, "x"_a, "sums"_a, "logs"_a, "weight"_a, "bias"_a = none,
           "scales"_a = none, "centre"_a = none, "damping"_a = none, "input_floor"_a = none,
           "keep"_a = none)
      .def("normalize", &Plan::normalize)
      .def("neighbours", &Plan::neighbours)
      .def(
          "run",
          [](const BoundPlan& plan, const Batch& batch, Pool* pool) {
            return run(plan, batch, pool, nullptr);
          },
          "batch"_a, "pool"_a = none)
      .def("profile", [](const BoundPlan& plan, const Batch& batch) {
        Profile profile;
        run(plan, batch, nullptr, &profile);
        return profile;
      });
}

}  // namespace berth
