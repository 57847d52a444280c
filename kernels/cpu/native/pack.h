// What the writers of packed matrices share.
#pragma once

#include "stored.h"

namespace hloserve {

// The output that each element of a vector of pairs belongs to.
constexpr int PairedOutput(int element) { return element / 2 + element % 2 * kLanes; }

template <class T>
void Put(T value, uint8_t*& to) {
  Store(value, std::exchange(to, to + sizeof value));
}

inline int64_t HeaderBytes(const Matrix& m) {
  return RoundUp(sizeof m + 8 * (m.num_panels() + 1), kCacheLine);
}

// Quantising works on one group of kLanes outputs at a time, an output in each lane.
using Group = std::array<Floats, kQuantGroup>;
struct Rounded {
  Ints code;
  Floats level;
};

template <Codec kCodec>
HLOSERVE_INLINE Rounded Nearest(Floats x) {
  if constexpr (kCodec == Codec::kInt8) {
    Ints level = Round(Min(Splat(127.f), Max(Splat(-127.f), x)));
    return {(level + Int8Reader::kOffset) & 255, __builtin_convertvector(level, Floats)};
  }
  Ints code = {};
#pragma GCC unroll 16
  for (int i = 1; i < 16; ++i) code -= x > (kInt4Levels[i - 1] + kInt4Levels[i]) / 2.f;
  Words level = (Words)Lookup(LoadTable(kInt4Levels.data()), (Bytes)code) << 24;
  return {code, __builtin_convertvector((Ints)level >> 24, Floats)};
}

inline Floats Inverse(Floats scale) { return scale == 0 ? Floats{} : 1.f / scale; }

}  // namespace hloserve
