// An adapter's term for one row.
#pragma once

#include "simd.h"

namespace hloserve {

// out += x @ down.T @ up, for down[rank][inputs] and up[rank][outputs].
inline void AddLowRank(const float* x, int64_t inputs, const float* down, const float* up,
                       int64_t rank, int64_t outputs, float* out) {
  constexpr int kRanks = 8;  // that share one reading of x and of out
  for (int64_t done = 0; done < rank; done += kRanks) {
    WithConstant<kRanks>(rank - done, [&]<int kCount>() {
      Floats sums[kCount] = {};
      auto project = [&](int64_t at, int64_t left) __attribute__((always_inline)) {
        Floats values = LoadUpTo(x + at, left);
#pragma GCC unroll 8
        for (int r = 0; r < kCount; ++r)
          sums[r] = Fma(values, LoadUpTo(down + (done + r) * inputs + at, left), sums[r]);
      };
      for (int64_t at = 0; at + kLanes <= inputs; at += kLanes) project(at, kLanes);
      if (inputs % kLanes) project(inputs - inputs % kLanes, inputs % kLanes);
#pragma GCC unroll 8
      for (int r = 0; r < kCount; ++r) sums[r] = Splat(Sum(sums[r]));
      auto expand = [&](int64_t at, int64_t left) __attribute__((always_inline)) {
        Floats values = LoadUpTo(out + at, left);
#pragma GCC unroll 8
        for (int r = 0; r < kCount; ++r)
          values = Fma(sums[r], LoadUpTo(up + (done + r) * outputs + at, left), values);
        StoreUpTo(values, out + at, left);
      };
      for (int64_t at = 0; at + kLanes <= outputs; at += kLanes) expand(at, kLanes);
      if (outputs % kLanes) expand(outputs - outputs % kLanes, outputs % kLanes);
    });
  }
}

}  // namespace hloserve
