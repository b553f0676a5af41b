// Aligned memory, for weights and for a run's intermediate values.
#pragma once

#include <cstdlib>
#include <memory>

#include "matrix.h"

namespace berth {

// Floats on a cache line's boundary, not initialized.
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(Index size);
  // Of memory that something else keeps.
  Buffer(float* data, Index size) : borrowed_(data), size_(size) {}

  float* data() const { return owned_ ? owned_.get() : borrowed_; }
  Index size() const { return size_; }

 private:
  struct Free {
    void operator()(float* data) const { std::free(data); }
  };
  std::unique_ptr<float, Free> owned_;
  float* borrowed_ = nullptr;
  Index size_ = 0;
};

// A buffer that goes back to its thread's spares, so that the next one is mapped and in cache.
class Scratch {
 public:
  explicit Scratch(Index size);
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  float* data() const { return buffer_.data(); }

 private:
  Buffer buffer_;
};

class ScratchMatrix : Scratch, public Matrix {
 public:
  using Matrix::data;
  ScratchMatrix(Index rows, Index width)
      : Scratch(rows * stride_for(width)),
        Matrix{Scratch::data(), rows, width, stride_for(width)} {}
};

}  // namespace berth
