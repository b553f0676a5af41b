// Callers compete for one pool. Built with ThreadSanitizer, which reports any race.
#include <cstdio>
#include <numeric>

#include "pool.h"

using namespace berth;

// The tasks write plain memory, so a missing barrier is a race.
bool sums_are_right(Pool& pool, Index count) {
  Team team(&pool);
  std::vector<Index> first(count), second(count);
  team.each(count, [&](Index index) { first[index] += index; });
  team.split(count, [&](Range part) {
    for (Index index = part.begin; index < part.end; ++index) {
      second[index] += first[count - 1 - index];
    }
  });
  return std::accumulate(second.begin(), second.end(), Index{0}) == count * (count - 1) / 2;
}

bool errors_reach_the_caller(Pool& pool) {
  try {
    Team(&pool).each(9, [](Index index) { require(index % 4 != 3, "a task failed"); });
  } catch (const std::invalid_argument&) {
    return true;
  }
  return false;
}

int main() {
  std::atomic<int> right = 0;
  for (int threads : {1, 2, 3, 8}) {
    Pool pool(threads);
    std::vector<std::jthread> callers;
    for (int caller = 0; caller < 3; ++caller) {
      callers.emplace_back([&] {
        for (int turn = 0; turn < 500; ++turn) {
          right += sums_are_right(pool, turn * 7 % 300) && errors_reach_the_caller(pool);
        }
      });
    }
  }
  std::printf("%d right\n", right.load());
}
