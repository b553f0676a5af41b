// Views of memory, and the arithmetic of sizes.
#pragma once

#include <algorithm>
#include <cstddef>
#include <stdexcept>

namespace berth {

using Index = std::ptrdiff_t;

constexpr Index kLineBytes = 64;
// No kernel's panel is wider, so every kernel may write whole panels up to a multiple of this.
constexpr Index kWidestPanel = 32;

constexpr Index divide_up(Index n, Index step) { return (n + step - 1) / step; }
constexpr Index round_up(Index n, Index step) { return divide_up(n, step) * step; }

inline void require(bool condition, const char* otherwise) {
  if (!condition) throw std::invalid_argument(otherwise);
}

struct Range {
  Index begin, end;

  Index size() const { return end - begin; }
  // One of `count` parts, as even as can be.
  Range part(Index index, Index count) const {
    return {begin + size() * index / count, begin + size() * (index + 1) / count};
  }
};

// Rows of floats. What lies between a row's width and its stride may be anything.
struct Matrix {
  float* data = nullptr;
  Index rows = 0, width = 0, stride = 0;

  // An odd number of cache lines, so that a tile's rows fall in different cache sets.
  static Index stride_for(Index width) { return round_up(width, kWidestPanel) + 16; }

  float* operator[](Index row) const { return data + row * stride; }
  Matrix slice(Range range) const { return {(*this)[range.begin], range.size(), width, stride}; }
  Matrix columns(Index first, Index count) const { return {data + first, rows, count, stride}; }
};

// A C-ordered array that Python owns, and keeps for as long as the plan.
template <class T>
struct Table {
  const T* data = nullptr;
  Index rows = 0, width = 0;

  explicit operator bool() const { return data != nullptr; }
  const T* operator[](Index row) const { return data + row * width; }
  Table slice(Range range) const { return {(*this)[range.begin], range.size(), width}; }
};

}  // namespace berth
