#include "memory.h"

#include <array>
#include <new>
#include <utility>

namespace berth {
namespace {

#ifdef __SANITIZE_ADDRESS__
constexpr Index kLargestSpare = 0;  // A larger spare would hide an overrun.
#else
// A long row's memory is given back: the next one may never come.
constexpr Index kLargestSpare = 512 * 1024;
#endif

thread_local std::array<Buffer, 16> spares;

}  // namespace

Buffer::Buffer(Index size) : size_(size) {
  Index bytes = round_up(std::max<Index>(size, 1) * sizeof(float), kLineBytes);
  owned_.reset(static_cast<float*>(std::aligned_alloc(kLineBytes, bytes)));
  if (!owned_) throw std::bad_alloc();
}

Scratch::Scratch(Index size) {
  Buffer* best = nullptr;
  for (Buffer& spare : spares) {
    if (spare.data() && spare.size() >= size && (!best || spare.size() < best->size())) {
      best = &spare;
    }
  }
  buffer_ = best ? std::exchange(*best, {}) : Buffer(size);
}

Scratch::~Scratch() {
  auto by_size = [](const Buffer& a, const Buffer& b) { return a.size() < b.size(); };
  Buffer& smallest = *std::min_element(spares.begin(), spares.end(), by_size);
  if (smallest.size() < buffer_.size() && buffer_.size() <= kLargestSpare) {
    smallest = std::move(buffer_);
  }
}

}  // namespace berth
