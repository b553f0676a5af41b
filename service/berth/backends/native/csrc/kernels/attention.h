// One head of one row, in fp32. It holds the scores of only one tile of queries at a time.

// Up to this length a head has too little work to hide its loads, so it asks for the next head's.
constexpr Index kShortRow = 128;

constexpr Index whole_panels_from(Index column) { return column / kPanel * kPanel; }

// A matrix packed as a matmul's right side: `[panel][step][column]`, padded with zeros.
class Panels {
 public:
  Panels(Index steps, Index columns)
      : steps_(round_up(steps, kChunkSteps)), memory_(steps_ * round_up(columns, kPanel)) {}

  // Column `c` is `rows[c]`.
  template <class Rows>
  void fill_transposed(const Rows& rows) {
    for (Index first = 0; first < round_up(rows.rows, kPanel); first += kLanes) {
      for (Index step = 0; step < steps_; step += kLanes) {
        Floats square[kLanes];
        BERTH_UNROLL
        for (Index row = 0; row < kLanes; ++row) {
          square[row] =
              first + row < rows.rows ? load_within(rows[first + row], step, rows.width) : Floats{};
        }
        transpose(square, kEachLane);
        float* to = at(whole_panels_from(first), step) + first % kPanel;
        BERTH_UNROLL
        for (Index row = 0; row < kLanes; ++row) store(to + row * kPanel, square[row]);
      }
    }
  }

  void fill(Matrix rows) {
    for (Index first = 0; first < rows.width; first += kPanel) {
      for (Index step = 0; step < rows.rows; ++step) {
        store(at(first, step), load_within(rows[step], first, rows.width));
        store(at(first, step) + kLanes, load_within(rows[step], first + kLanes, rows.width));
      }
      std::fill(at(first, rows.rows), at(first, steps_), 0.0f);
    }
  }

  // `out[:, columns] = x @ this[steps, columns]`, for one tile. `columns` start on a panel.
  void multiply(const float* x, Range steps, Range columns, Matrix out) const {
    const Index chunks = divide_up(steps.size(), kChunkSteps);
    for (Index first = columns.begin; first < columns.end; first += kPanel) {
      kFloatTiles[out.rows](
          {x, at(first, steps.begin), chunks, zero_sums(), out.columns(first, kPanel), x, 0});
    }
  }

 private:
  float* at(Index column, Index step) const {
    return memory_.data() + column * steps_ + step * kPanel;
  }

  Index steps_;
  Scratch memory_;
};

template <class Rows>
void pack_tile(const Rows& rows, float* to) {
  for (Index row = 0; row < rows.rows; ++row) {
    pack_floats(rows[row], rows.width, to + row * kChunkSteps);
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
class Disentangled {
 public:
  Disentangled(const Head& head, const Panels& keys, float* tile)
      : position_(head.position),
        size_(head.q.width),
        met_(buckets_between(position_.buckets, {0, head.k.rows}, {0, head.k.rows})),
        bucket_keys_(size_, position_.bucket_keys ? met_.size() : 0),
        by_query_(kTileRows, met_.size()),
        by_key_(position_.bucket_queries ? met_.size() : 0, head.k.rows) {
    if (position_.bucket_keys) bucket_keys_.fill_transposed(position_.bucket_keys.slice(met_));
    for (Index first = 0; first < by_key_.rows; first += kTileRows) {
      const Range rows{first, std::min(first + kTileRows, by_key_.rows)};
      pack_tile(position_.bucket_queries.slice(met_).slice(rows), tile);
      keys.multiply(tile, {0, size_}, {0, head.k.rows}, by_key_.slice(rows));
    }
  }

  void start_tile(const float* tile, Index rows, Range positions, Range keys) {
    if (!position_.bucket_keys) return;
    const Range met = buckets_between(position_.buckets, positions, keys);
    const Range columns{whole_panels_from(met.begin - met_.begin), met.end - met_.begin};
    bucket_keys_.multiply(tile, {0, size_}, columns, by_query_.slice({0, rows}));
  }

  void add(Index row, Index place, Range keys, float* __restrict scores) const {
    const int32_t* buckets = position_.buckets.data + position_.buckets.width / 2 + place;
    const Index first = met_.begin;
    if (position_.bucket_keys) {
      const float* terms = by_query_[row];
      for (Index key = keys.begin; key < keys.end; ++key) {
        scores[key] += terms[buckets[-key] - first];
      }
    }
    if (position_.bucket_queries) {
      for (Index key = keys.begin; key < keys.end; ++key) {
        scores[key] += by_key_[buckets[-key] - first][key];
      }
    }
  }

 private:
  const Position& position_;
  Index size_;
  Range met_;
  Panels bucket_keys_;
  ScratchMatrix by_query_, by_key_;
};

// Packs the exponentials of the scores in `span`, which are zero outside `seen`. Returns their sum.
float exponentiate(float* scores, Range span, Range seen, float* to) {
  const Index end = span.begin + round_up(span.size(), kChunkSteps);
  std::fill(scores + span.begin, scores + seen.begin, -INFINITY);
  std::fill(scores + seen.end, scores + end, -INFINITY);
  Floats peaks[kChunkVectors];
  for (Index v = 0; v < kChunkVectors; ++v) peaks[v] = splat(-INFINITY);
  for (Index at = span.begin; at < end; at += kChunkSteps) {
    for (Index v = 0; v < kChunkVectors; ++v) {
      peaks[v] = at_least(peaks[v], load(scores + at + v * kLanes));
    }
  }
  const float peak = largest(at_least(peaks[0], peaks[kChunkVectors - 1]));
  Floats total = {};
  for (Index at = span.begin; at < end; at += kChunkSteps, to += kChunkToNext) {
    for (Index v = 0; v < kChunkVectors; ++v) {
      const Floats score = load(scores + at + v * kLanes);
      const Floats power = score == splat(-INFINITY) ? Floats{} : exp_of_negative(score - peak);
      total += power;
      store(to + v * kLanes, power);
    }
  }
  return sum(total);
}

// The keys that any of these queries sees. There is always one.
Range seen_from(const Head& head, Range positions) {
  const Position& position = head.position;
  Range seen{0, position.causal ? std::min(positions.end, head.seen_keys) : head.seen_keys};
  if (position.window < 0) return seen;
  seen.end = std::min(seen.end, positions.end + position.window);
  seen.begin = std::clamp<Index>(positions.begin - position.window, 0, seen.end - 1);
  return seen;
}

void attend_one(const Head& head, const Panels& keys, const Panels& values) {
  const Position& position = head.position;
  const Index length = head.k.rows, size = head.q.width;
  Scratch queries(kTileRows * round_up(size, kChunkSteps));
  Scratch powers(kTileRows * round_up(length, kChunkSteps));
  ScratchMatrix scores(kTileRows, length), mixed(kTileRows, size);
  std::optional<Disentangled> disentangled;
  if (position.buckets) disentangled.emplace(head, keys, queries.data());

  const Index tiles = divide_up(head.q.rows, kTileRows);
  for (Index tile = 0; tile < tiles; ++tile) {
    const Range rows = Range{0, head.q.rows}.part(tile, tiles);
    Range positions{0, length};
    if (head.position_ids) {
      auto [low, high] =
          std::minmax_element(head.position_ids + rows.begin, head.position_ids + rows.end);
      positions = {*low, *high + 1};
    }
    const Range near = seen_from(head, positions), span{whole_panels_from(near.begin), near.end};
    pack_tile(head.q.slice(rows), queries.data());
    if (head.q.rows == length && length <= kShortRow) {
      for (Matrix part : {head.q, head.k, head.v, head.out}) prefetch(part.slice(rows), size, size);
    }
    keys.multiply(queries.data(), {0, size}, span, scores.slice({0, rows.size()}));
    if (disentangled) disentangled->start_tile(queries.data(), rows.size(), positions, near);

    float totals[kTileRows];
    for (Index row = 0; row < rows.size(); ++row) {
      const Index place = head.position_ids ? head.position_ids[rows.begin + row] : 0;
      const Range seen = seen_from(head, {place, place + 1});
      float* __restrict own = scores[row];
      if (disentangled) disentangled->add(row, place, seen, own);
      if (position.bias) {
        const float* bias = position.bias.data + position.bias.width / 2 + place;
        for (Index key = seen.begin; key < seen.end; ++key) own[key] += bias[-key];
      }
      totals[row] = exponentiate(own, span, seen, powers.data() + row * kChunkSteps);
    }

    values.multiply(powers.data(), span, {0, size}, mixed.slice({0, rows.size()}));
    for (Index row = 0; row < rows.size(); ++row) {
      const float *from = mixed[row], scale = 1 / totals[row];
      float* __restrict to = head.out[rows.begin + row];
      for (Index at = 0; at < size; ++at) to[at] = from[at] * scale;
    }
  }
}

void attend(const Head& group) {
  const Index length = group.k.rows, size = group.k.width;
  Panels keys(size, length), values(length, size);
  keys.fill_transposed(group.k);
  values.fill(group.v);
  for (Index first = 0; first < group.q.width; first += size) {
    Head head = group;
    head.q = group.q.columns(first, size);
    head.out = group.out.columns(first, size);
    attend_one(head, keys, values);
  }
}
