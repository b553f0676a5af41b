#include "pool.h"

#include <utility>

namespace berth {
namespace {

// Yields after some microseconds, in case the thread that is waited for needs this core.
void spin(int& turns) {
  if (++turns < 256) {
#ifdef __aarch64__
    asm volatile("isb");  // `yield` does not wait on most cores.
#else
    __builtin_ia32_pause();
#endif
    return;
  }
  turns = 0;
  std::this_thread::yield();
}

}  // namespace

Pool::Pool(int threads) {
  try {
    for (int index = 1; index < threads; ++index) helpers_.emplace_back([this] { help(); });
  } catch (...) {
    stop();
    throw;
  }
}

void Pool::stop() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  woken_.notify_all();
  for (std::thread& helper : helpers_) helper.join();
}

bool Pool::try_lease() {
  {
    std::lock_guard lock(mutex_);
    if (leased_.exchange(true)) return false;
  }
  woken_.notify_all();
  return true;
}

void Pool::release() { leased_ = false; }

// The caller takes tasks too, so a helper that is slow to wake holds nothing up.
void Pool::run(Index count, const Task& task) {
  task_ = &task;
  count_ = count;
  unfinished_ = count;
  waiting_ = count;
  for (int turns = 0; unfinished_ > 0;) {
    if (!run_one()) spin(turns);
  }
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
}

bool Pool::run_one() {
  Index waiting = waiting_;
  do {
    if (waiting == 0) return false;
  } while (!waiting_.compare_exchange_weak(waiting, waiting - 1));
  try {
    (*task_)(count_ - waiting);
  } catch (...) {
    std::lock_guard lock(mutex_);
    error_ = std::current_exception();
  }
  --unfinished_;
  return true;
}

void Pool::help() {
  while (true) {
    {
      std::unique_lock lock(mutex_);
      woken_.wait(lock, [this] { return stopping_ || leased_; });
      if (stopping_) return;
    }
    for (int turns = 0; leased_;) {
      if (!run_one()) spin(turns);
    }
  }
}

}  // namespace berth
