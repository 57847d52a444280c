// Drives the thread pool hard, for ThreadSanitizer to watch: `make test-threads`.
#include <atomic>
#include <chrono>
#include <cstdio>
#include <random>
#include <thread>
#include <vector>

#include "parallel.h"

namespace {

constexpr int kCallers = 3, kRounds = 60, kLoopsPerRound = 50, kMostThreads = 9;

std::atomic<int64_t> faults{0}, run_by_workers{0};

// The values are plain memory, so only the pool orders the caller's accesses and the workers'.
void CheckLoop(int threads, int64_t count, int stamp) {
  std::vector<int> input(count, stamp), output(count, 0);
  auto caller = std::this_thread::get_id();
  hloserve::ReadAhead(input.data(), count * sizeof(int));
  hloserve::ParallelFor(threads, count, [&](int64_t i) {
    thread_local hloserve::Scratch scratch;
    int* copy = scratch.Get<int>(i + 1);
    copy[i] = input[i];
    if (i % 16 == 0) std::this_thread::yield();  // so that workers get a turn on few cores
    output[i] += copy[i];
    if (std::this_thread::get_id() != caller)
      run_by_workers.fetch_add(1, std::memory_order_relaxed);
  });
  for (int value : output) {
    if (value != stamp) ++faults;  // an index ran twice, or not at all
  }
}

void Call(int seed) {
  std::mt19937 random(seed);
  for (int round = 0; round < kRounds; ++round) {
    for (int loop = 1; loop <= kLoopsPerRound; ++loop) {
      int threads = 1 + random() % kMostThreads;
      CheckLoop(threads, random() % (loop % 2 ? 8 : 200), loop);
    }
    // Some pauses end as the workers stop spinning, and some long after they fall asleep.
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 4000));
  }
}

}  // namespace

int main() {
  Call(0);
  std::vector<std::thread> callers;
  for (int seed = 1; seed <= kCallers; ++seed) callers.emplace_back(Call, seed);
  for (auto& caller : callers) caller.join();
  std::printf("%ld wrong values; workers ran %ld indices\n", faults.load(), run_by_workers.load());
  return faults > 0 || run_by_workers == 0;
}
