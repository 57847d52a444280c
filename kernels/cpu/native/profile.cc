#include "profile.h"

#include <atomic>
#include <map>
#include <mutex>
#include <string>

#include "export.h"
#include "parallel.h"
#include "system.h"
#include "tiles.h"

namespace hloserve {
namespace {

using Clock = std::chrono::steady_clock;

std::atomic<bool> profiling = false;
std::mutex mutex;
std::map<std::string, double> seconds;

}  // namespace

ProfileScope::ProfileScope(std::string_view label) : label_(label) {
  if (profiling) start_ = Clock::now();
}

ProfileScope::~ProfileScope() {
  if (start_ == Clock::time_point()) return;
  std::lock_guard lock(mutex);
  seconds[std::string(label_)] += std::chrono::duration<double>(Clock::now() - start_).count();
}

HLOSERVE_EXPORT void hloserve_start_profile() { profiling = true; }

HLOSERVE_EXPORT void hloserve_stop_profile(void (*report)(const char* label, double seconds)) {
  profiling = false;
  std::lock_guard lock(mutex);
  for (auto& [label, total] : seconds) report(label.c_str(), total);
  seconds.clear();
}

// The loops whose speeds are the machine's limits. Each returns how much it did.
HLOSERVE_EXPORT int64_t hloserve_read_bytes(const uint8_t* data, int64_t size, int64_t streams,
                                            int64_t threads) {
  int64_t run = size / threads / streams / kCacheLine * kCacheLine;
  Lookahead ahead = {.offset = 8192 / streams, .drift = 0, .bypasses_cache = CanBypassCache()};
  ParallelFor(threads, threads, [&](int64_t thread) {
    Words seen = {};
    for (int64_t at = 0; at < run; at += kCacheLine) {
      for (int64_t s = thread * streams; s < (thread + 1) * streams; ++s) {
        ahead.Fetch(data + s * run + at, kCacheLine);
        seen ^= Load<Words>(data + s * run + at);
      }
    }
    asm volatile("" : : "m"(seen));
  });
  return run * streams * threads;
}

HLOSERVE_EXPORT int64_t hloserve_do_flops(int64_t rounds, int64_t threads) {
  constexpr int kChains = 12;
  ParallelFor(threads, threads, [&](int64_t thread) {
    Floats sums[kChains], factor = Splat(1.f / (thread + 2));
    for (int i = 0; i < kChains; ++i) sums[i] = Splat(i);
    for (int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 12
      for (Floats& sum : sums) sum = Fma(sum, factor, factor);
    }
    Floats total = {};
    for (Floats sum : sums) total += sum;
    asm volatile("" : : "m"(total));
  });
  return 2 * kChains * kLanes * rounds * threads;
}

}  // namespace hloserve
