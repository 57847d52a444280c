#include "system.h"

#include <sys/mman.h>
#include <unistd.h>

#if defined(__x86_64__)
#include <cpuid.h>
#else
#include <sys/auxv.h>
#endif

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

// A bit for each of library.py's BUILDS that can run here. Ask the baseline, which runs anywhere.
HLOSERVE_EXPORT int64_t hloserve_supported_builds() {
#if defined(__x86_64__)
  bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
  unsigned features = 0, unused;  // older compilers have no name for AVX-VNNI's bit
  __get_cpuid_count(7, 1, &features, &unused, &unused, &unused);
  return 1 | avx2 << 1 | (avx2 && features & 1 << 4) << 2 | (avx2 && avx512) << 3;
#else
  return 1 | bool(getauxval(AT_HWCAP) & HWCAP_ASIMDDP) << 4;
#endif
}

}  // namespace hloserve
