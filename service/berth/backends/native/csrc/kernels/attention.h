// A group of heads within one row. It holds the scores of one panel of queries and one block of
// keys at a time, with a running softmax over the blocks.

// Not -infinity, which would give NaN where a query sees no key of a block.
constexpr float kHidden = -1e30f;

// The keys that a query sees. There is always one.
Range seen_from(const Head& head, Index position_id) {
  const Position& position = head.position;
  Range seen{0, position.causal ? std::min(position_id + 1, head.seen_keys) : head.seen_keys};
  if (position.window < 0) return seen;
  seen.end = std::min(seen.end, position_id + 1 + position.window);
  seen.begin = std::clamp<Index>(position_id - position.window, 0, seen.end - 1);
  return seen;
}

// Where each query of a panel lies, and which keys it sees. Spare lanes repeat the last query.
struct Mask {
  Index count;
  int32_t position_ids[kPanel], begins[kPanel], ends[kPanel];
  Range positions, by_any, by_all;

  Mask(const Head& head, Range rows) : count(rows.size()) {
    for (Index lane = 0; lane < kPanel; ++lane) {
      const Index row = std::min(rows.begin + lane, rows.end - 1);
      position_ids[lane] = head.position_ids ? head.position_ids[row] : 0;
    }
    const auto [low, high] = std::minmax_element(position_ids, position_ids + count);
    const Range first = seen_from(head, *low), last = seen_from(head, *high);
    positions = {*low, *high + 1};
    by_any = {first.begin / kUnit * kUnit, last.end};
    by_all = {last.begin, first.end};
    if (by_any.begin == by_all.begin && by_any.end == by_all.end) return;
    for (Index lane = 0; lane < kPanel; ++lane) {
      const Range seen = seen_from(head, position_ids[lane]);
      begins[lane] = seen.begin;
      ends[lane] = seen.end;
    }
  }

  void hide_unseen(Range keys, Index vectors, Matrix scores) const {
    for (int32_t key = keys.begin; key < keys.end; ++key) {
      if (key >= by_all.begin && key < by_all.end) continue;
      for (Index lane = 0; lane < vectors * kLanes; lane += kLanes) {
        float* at = scores[key - keys.begin] + lane;
        const Floats if_begun = load<Ints>(begins + lane) <= key ? load(at) : splat(kHidden);
        store(at, load<Ints>(ends + lane) > key ? if_begun : splat(kHidden));
      }
    }
  }
};

void add_bias(Table<float> bias, const Mask& mask, Range keys, Matrix scores) {
  for (Index key = keys.begin; key < keys.end; ++key) {
    const float* by_position = bias.data + bias.width / 2 - key;
    float* __restrict own = scores[key - keys.begin];
    for (Index lane = 0; lane < mask.count; ++lane) {
      own[lane] += by_position[mask.position_ids[lane]] * kLog2E;
    }
  }
}

// The buckets of the distances from any of some queries to any of some keys.
Range buckets_between(Table<int32_t> buckets, Range queries, Range keys) {
  const int32_t* middle = buckets.data + buckets.width / 2;
  auto [low, high] = std::minmax_element(middle + queries.begin - (keys.end - 1),
                                         middle + queries.end - keys.begin);
  return {*low, *high + 1};
}

// DeBERTa's terms: each query and each key against the buckets that this row meets.
template <class Products>
class Disentangled {
 public:
  Disentangled(const Head& head, const Keys<Products>& keys)
      : position_(head.position),
        met_(buckets_between(position_.buckets, {0, head.k.rows}, {0, head.k.rows})),
        by_query_(round_up(met_.size(), kUnit) * kPanel),
        by_key_(position_.bucket_queries ? round_up(head.k.rows, kUnit) : 0, met_.size()) {
    if (position_.bucket_keys) bucket_keys_.emplace(position_.bucket_keys.slice(met_));
    if (!position_.bucket_queries) return;
    Queries<Products> buckets(head.k.width);
    for (Index first = 0; first < met_.size(); first += kPanel) {
      const Range rows{first, std::min(first + kPanel, met_.size())};
      buckets.fill(position_.bucket_queries.slice(met_).slice(rows));
      score(buckets, keys, {0, head.k.rows}, by_key_.columns(first, kPanel));
    }
  }

  void start_panel(const Queries<Products>& queries, const Mask& mask) {
    if (!bucket_keys_) return;
    const Range met = buckets_between(position_.buckets, mask.positions, mask.by_any);
    const Range rows{(met.begin - met_.begin) / kUnit * kUnit, met.end - met_.begin};
    score(queries, *bucket_keys_, rows, {by_query_.data() + rows.begin * kPanel, 0, 0, kPanel});
  }

  void add(const Mask& mask, Range keys, Matrix scores) const {
    const float* by_query = bucket_keys_ ? by_query_.data() : nullptr;
    const Index first = met_.begin;
    for (Index key = keys.begin; key < keys.end; ++key) {
      const int32_t* buckets = position_.buckets.data + position_.buckets.width / 2 - key;
      const float* by_key = by_key_.rows ? by_key_[key] : nullptr;
      float* __restrict own = scores[key - keys.begin];
      for (Index lane = 0; lane < mask.count; ++lane) {
        const Index bucket = buckets[mask.position_ids[lane]] - first;
        own[lane] +=
            (by_query ? by_query[bucket * kPanel + lane] : 0) + (by_key ? by_key[bucket] : 0);
      }
    }
  }

 private:
  const Position& position_;
  Range met_;
  std::optional<Keys<Products>> bucket_keys_;
  Scratch by_query_;  // `[bucket][query]`
  ScratchMatrix by_key_;
};

// Of one vector of queries, over the blocks so far.
struct Softmax {
  Floats peak, total;
};

// Turns one vector of a block's scores into weights, in place. Each is relative to the block's own
// peak, so that 16 bits keep a block that matters little. Sets what `MixTile` must scale by.
template <class Products>
void softmax_block(float* scores, Index count, Softmax& softmax, Floats& old_scale,
                   Floats& block_scale) {
  Floats peaks[2] = {splat(kHidden), load(scores + (count - 1) * kPanel)};
  for (Index key = 0; key + 1 < count; key += 2) {
    peaks[0] = at_least(peaks[0], load(scores + key * kPanel));
    peaks[1] = at_least(peaks[1], load(scores + (key + 1) * kPanel));
  }
  const Floats peak = at_least(peaks[0], peaks[1]);
  Floats total = {};
  for (Index key = 0; key < count; key += kPerStep<Products>) {
    const Floats power = load(scores + key * kPanel) - peak;
    if constexpr (kInShorts<Products>) {
      const Floats own = rough_exp2<kWeightBits>(power);
      Floats next = {};
      if (key + 1 < count) next = rough_exp2<kWeightBits>(load(scores + (key + 1) * kPanel) - peak);
      total += own + next;
      store(scores + key / 2 * kPanel, as_shorts(own, next, splat(1)));
    } else {
      const Floats own = exp2_of_negative(power);
      total += own;
      store(scores + key * kPanel, own);
    }
  }
  const Floats highest = at_least(softmax.peak, peak);
  old_scale = exp2_of_negative(softmax.peak - highest);
  block_scale = exp2_of_negative(peak - highest);
  softmax.peak = highest;
  softmax.total = fma(total, block_scale, softmax.total * old_scale);
}

// From `[channel][query]`. It writes nothing past a row's end, where another head lies.
void write_panel(const float* mixed, const Softmax* softmax, const float* scales, Matrix out) {
  for (Index v = 0; v * kLanes < out.rows; ++v) {
    const Floats inverse = 1 / softmax[v].total;
    for (Index first = 0; first < out.width; first += kLanes) {
      Floats square[kLanes];
      BERTH_UNROLL
      for (Index at = 0; at < kLanes; ++at) {
        square[at] = load(mixed + (first + at) * kPanel + v * kLanes) * inverse;
      }
      transpose(square, kEachLane);
      const Floats scale = load(scales + first);
      BERTH_UNROLL
      for (Index lane = 0; lane < kLanes; ++lane) {
        const Index row = v * kLanes + lane;
        if (row < out.rows) store_within(out[row], first, out.width, square[lane] * scale);
      }
    }
  }
}

template <class Products>
void attend_in(const Head& group) {
  const Position& position = group.position;
  const Index size = group.k.width, mixed_floats = round_up(size + kUnit - 1, kLanes) * kPanel;
  const Keys<Products> keys(group.k);
  const Values<Products> values(group.v);
  Queries<Products> queries(size);
  const Scratch block(kBlockKeys * kPanel), mixed(mixed_floats);
  const Matrix scores{block.data(), kBlockKeys, kPanel, kPanel};
  std::optional<Disentangled<Products>> disentangled;
  if (position.buckets) disentangled.emplace(group, keys);

  for (Index first = 0; first < group.q.rows; first += kPanel) {
    const Range rows{first, std::min(first + kPanel, group.q.rows)};
    const Mask mask(group, rows);
    for (Index column = 0; column < group.q.width; column += size) {
      queries.fill(group.q.slice(rows).columns(column, size));
      if (disentangled) disentangled->start_panel(queries, mask);
      std::fill_n(mixed.data(), mixed_floats, 0.0f);
      Softmax softmax[2] = {{splat(kHidden), {}}, {splat(kHidden), {}}};
      for (Index key = mask.by_any.begin; key < mask.by_any.end; key += kBlockKeys) {
        const Range own{key, std::min(key + kBlockKeys, mask.by_any.end)};
        score(queries, keys, own, scores);
        if (disentangled) disentangled->add(mask, own, scores);
        if (position.bias) add_bias(position.bias, mask, own, scores);
        mask.hide_unseen(own, queries.vectors, scores);
        Floats old_scale[2], block_scale[2];
        for (Index v = 0; v < queries.vectors; ++v) {
          softmax_block<Products>(scores.data + v * kLanes, own.size(), softmax[v], old_scale[v],
                                  block_scale[v]);
        }
        const MixTile<Products> tile{values,    scores.data, own,
                                     old_scale, block_scale, mixed.data()};
        queries.vectors == 1 ? run_tiles<1>(tile, size) : run_tiles<2>(tile, size);
      }
      write_panel(mixed.data(), softmax, values.scales,
                  group.out.slice(rows).columns(column, size));
    }
  }
}

void attend(const Head& group) {
  using Rounded = std::conditional_t<kGainsByShorts, ShortProducts, FloatProducts>;
  if (group.may_round) return attend_in<Rounded>(group);
  attend_in<FloatProducts>(group);
}
