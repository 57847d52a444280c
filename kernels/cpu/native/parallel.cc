// A step hands work over about 150 times, so workers spin between kernels and sleep when idle.
#include "parallel.h"

#include <atomic>
#include <chrono>
#include <mutex>
#include <thread>

#include "simd.h"

namespace hloserve {
namespace {

constexpr auto kSpinTime =
    std::chrono::microseconds(1500);  // outlasts the host's work between steps

// Returns whether `ready()` came true within `patience`. It yields, in case cores are shared.
bool Spin(std::chrono::nanoseconds patience, auto ready, auto meanwhile) {
  for (auto start = std::chrono::steady_clock::now();;) {
    for (int i = 0; i < 512; ++i) {
      if (ready()) return true;
      meanwhile();
    }
    if (std::chrono::steady_clock::now() - start > patience) return false;
    std::this_thread::yield();
  }
}

constexpr intptr_t kReadAheadBytes = 8 << 20;  // well within a last-level cache

std::atomic<intptr_t> ahead_start{0}, ahead_size{0};

// A worker's progress through the memory named by `ReadAhead`. A prefetch never faults, so it may
// run past that memory's end, into the weights that follow.
class Fetcher {
 public:
  void Aim(int self, int threads) {
    intptr_t start = ahead_start.load(std::memory_order_relaxed);
    start += ahead_size.load(std::memory_order_relaxed) * self / threads;
    end_ = start == 0 ? 0 : start + kReadAheadBytes / std::max(threads - 1, 1);
    if (next_ < start || next_ > end_) next_ = start;
  }

  void Step() {
    if (next_ >= end_) return Pause();
    for (int i = 0; i < 8; ++i, next_ += kCacheLine) Prefetch(next_, 0);
  }

 private:
  intptr_t next_ = 0, end_ = 0;
};

class Pool {
 public:
  void Run(int threads, int64_t count, void (*run)(const void*, int64_t), const void* closure) {
    std::lock_guard lock(mutex_);
    for (; started_ < threads; ++started_) std::thread(&Pool::Work, this, started_).detach();
    run_ = run;
    closure_ = closure;
    threads_.store(threads, std::memory_order_relaxed);
    unfinished_.store(count, std::memory_order_relaxed);
    for (int t = 0; t < threads; ++t) {
      uint64_t begin = count * t / threads, end = count * (t + 1) / threads;
      shares_[t].range.store(end << 32 | begin, std::memory_order_release);
      if (t == 0) continue;
      ++shares_[t].calls;
      shares_[t].calls.notify_one();
    }
    // Only claimed indices are waited for, so a worker that is slow to wake delays nobody.
    Drain(0);
    Spin(std::chrono::nanoseconds::max(), [&] { return unfinished_.load() == 0; }, [] { Pause(); });
  }

 private:
  struct alignas(2 * kCacheLine) Share {
    std::atomic<uint64_t> range{0};  // the end in the high half, the next index in the low
    std::atomic<int> calls{0};
  };

  void Drain(int self) {
    int64_t done = 0;
    for (int i = 0, threads = threads_.load(std::memory_order_relaxed); i < threads; ++i) {
      auto& range = shares_[(self + i) % threads].range;
      for (uint64_t seen = range.load(); uint32_t(seen) < seen >> 32;) {
        if (!range.compare_exchange_weak(seen, seen + 1)) continue;
        run_(closure_, uint32_t(seen++));  // a claim keeps its loop, and so these fields, alive
        ++done;
      }
    }
    if (done > 0) unfinished_ -= done;
  }

  void Work(int self) {
    SetFloatMode(kFlushSubnormals);
    auto& calls = shares_[self].calls;
    Fetcher fetcher;
    for (int seen = 0;;) {
      auto called = [&] { return calls.load() != seen; };
      if (!Spin(kSpinTime, called, [&] { fetcher.Step(); })) calls.wait(seen);
      seen = calls.load();
      Drain(self);
      fetcher.Aim(self, threads_.load(std::memory_order_relaxed));
    }
  }

  Share shares_[kMaxThreads];
  std::mutex mutex_;
  int started_ = 1;  // the caller is thread 0
  alignas(2 * kCacheLine) void (*run_)(const void*, int64_t) = nullptr;
  const void* closure_ = nullptr;
  std::atomic<int> threads_{1};
  alignas(2 * kCacheLine) std::atomic<int64_t> unfinished_{0};
};

}  // namespace

void ReadAhead(const void* start, int64_t size) {
  ahead_start.store(reinterpret_cast<intptr_t>(start), std::memory_order_relaxed);
  ahead_size.store(size, std::memory_order_relaxed);
}

void RunParallel(int threads, int64_t count, void (*run)(const void*, int64_t),
                 const void* closure) {
  static Pool* pools = new Pool[2];  // never destroyed: their workers outlive main
  Pool& pool = pools[is_background];
  uint64_t mode = FloatMode();
  SetFloatMode(kFlushSubnormals);
  threads = std::min<int64_t>({threads, count, kMaxThreads});
  if (threads > 1) {
    using Clock = std::chrono::steady_clock;
    auto start = tally.is_on ? Clock::now() : Clock::time_point();
    pool.Run(threads, count, run, closure);
    if (tally.is_on) {
      tally.seconds += std::chrono::duration<double>(Clock::now() - start).count();
      tally.most_tasks = std::max(tally.most_tasks, count);
    }
  } else {
    for (int64_t i = 0; i < count; ++i) run(closure, i);
  }
  SetFloatMode(mode);
}

}  // namespace hloserve
