#include "profile.h"

#include <atomic>
#include <map>
#include <mutex>
#include <string>

#include "export.h"
#include "parallel.h"
#include "simd.h"

namespace hloserve {
namespace {

using Clock = std::chrono::steady_clock;

std::atomic<bool> profiling = false;
std::mutex mutex;
struct Record {
  double seconds = 0, shared_seconds = 0;
  int64_t fewest_tasks = INT64_MAX;
};
std::map<std::string, Record> records;

}  // namespace

ProfileScope::ProfileScope(std::string_view label) : label_(label) {
  if (profiling) start_ = Clock::now(), tally = {.is_on = true};
}

ProfileScope::~ProfileScope() {
  if (start_ == Clock::time_point()) return;
  std::lock_guard lock(mutex);
  Record& record = records[std::string(label_)];
  record.seconds += std::chrono::duration<double>(Clock::now() - start_).count();
  record.shared_seconds += tally.seconds;
  record.fewest_tasks = std::min(record.fewest_tasks, std::max<int64_t>(tally.most_tasks, 1));
  tally.is_on = false;
}

HLOSERVE_EXPORT void hloserve_start_profile() { profiling = true; }

HLOSERVE_EXPORT void hloserve_stop_profile(void (*report)(const char*, double, double, int64_t)) {
  profiling = false;
  std::lock_guard lock(mutex);
  for (auto& [label, record] : records) {
    report(label.c_str(), record.seconds, record.shared_seconds, record.fewest_tasks);
  }
  records.clear();
}

HLOSERVE_EXPORT int64_t hloserve_bytes_read() { return bytes_read; }

// The loops whose speeds are the machine's limits. Each returns how much it did.
HLOSERVE_EXPORT int64_t hloserve_read_bytes(const uint8_t* data, int64_t size, int64_t streams,
                                            int64_t threads) {
  int64_t run = size / threads / streams / kCacheLine * kCacheLine;
  ParallelFor(threads, threads, [&](int64_t thread) {
    Words seen = {};
    for (int64_t at = 0; at < run; at += kCacheLine) {
      for (int64_t s = thread * streams; s < (thread + 1) * streams; ++s) {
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
