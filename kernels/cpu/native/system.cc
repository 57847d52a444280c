#include "system.h"

#include <sys/mman.h>
#include <unistd.h>

#include "export.h"
#include "simd.h"

namespace hloserve {

void ZeroLazily(uint8_t* data, size_t size) {
  size_t page = sysconf(_SC_PAGESIZE);
  size_t head = std::min(size, -reinterpret_cast<uintptr_t>(data) % page);
  size_t body = (size - head) / page * page;
  std::memset(data, 0, head);
  std::memset(data + head + body, 0, size - head - body);
  madvise(data + head, body, MADV_DONTNEED);
  madvise(data + head, body, MADV_HUGEPAGE);
}

bool CanBypassCache() {
#if defined(__x86_64__)
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

// 0 for the baseline, 1 for AVX2 and 2 for AVX-512. Ask the baseline build, which runs anywhere.
HLOSERVE_EXPORT int64_t hloserve_best_build() {
#if defined(__x86_64__)
  auto avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  auto avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
  return avx2 + (avx2 && avx512);
#else
  return 0;
#endif
}

}  // namespace hloserve
