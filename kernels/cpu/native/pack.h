// What the writers of packed matrices share.
#pragma once

#include "stored.h"

namespace hloserve {

// The output that each element of a vector of pairs belongs to.
constexpr int PairedOutput(int element) { return element / 2 + element % 2 * kLanes; }

inline int64_t HeaderBytes(const Matrix& m) {
  return RoundUp(sizeof m + 8 * (m.num_panels() + 1), kCacheLine);
}

}  // namespace hloserve
