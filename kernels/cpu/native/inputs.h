// Activations, in the forms that a matmul reads: group by group, and within a group row by row.
#pragma once

#include "codecs.h"

namespace hloserve {

struct FloatInputs {
  float values[kFloatGroup];
};
struct QuantInputs {
  int32_t quads[kQuantGroup / 4];
  float scale;
  int32_t start;  // of each sum, to cancel the weights' offset; two of 16 bits for kSumsInShorts
};
template <class R>
using Inputs = std::conditional_t<R::kQuantized, QuantInputs, FloatInputs>;

template <class R>
HLOSERVE_INLINE void Convert(float* values, FloatInputs& out) {
  std::memcpy(&out, values, sizeof out);
}

// The finest scale at which the values fit bytes, and no sum of 16 bits can overflow.
template <class R>
HLOSERVE_INLINE float ScaleFor(const float* values) {
  Floats peak = {}, sizes[2] = {};
#pragma GCC unroll 8
  for (int i = 0; i < kQuantGroup / kLanes / 2; ++i) {
    Floats a = Load(values + 2 * i * kLanes), b = Load(values + (2 * i + 1) * kLanes);
    peak = Max(peak, Max(Abs(a), Abs(b)));
    if (!kHasDot4 && !R::kSumsInShorts) peak = Max(peak, Abs(a + b));
    sizes[i % 2] += Abs(a) + Abs(b);
  }
  float scale = Largest(peak) / 127;  // the transform has spread any NaN to every value
  if (!R::kSumsInShorts) return scale;
  constexpr int kMost = INT16_MAX / R::kLargest - kQuantGroup / 4;  // each may round up by a half
  return std::max(scale, std::max(Sum(sizes[0]), Sum(sizes[1])) / kMost);
}

// Turns `values` in place, and rounds them.
template <class R>
HLOSERVE_INLINE void Convert(float* values, QuantInputs& out) {
  Hadamard(values);
  out.scale = ScaleFor<R>(values);
  float inverse = out.scale > 0 ? 1 / out.scale : 0;
  Words totals[2] = {};
#pragma GCC unroll 4
  for (int part = 0; part < kQuantGroup / 4; part += kLanes) {
    Words quads = {};
#pragma GCC unroll 4
    for (int byte = 0; byte < 4; ++byte) {
      Words levels = (Words)Round(Load(values + QuantInput(part, byte)) * inverse);
      quads |= (levels & 255) << 8 * byte;
      totals[byte / 2] += levels;
    }
    Store(quads, out.quads + part);
  }
  auto start = [](Words total) {
    return Round(Splat(Sum(__builtin_convertvector((Ints)total, Floats))))[0] *
           -uint32_t(R::kOffset);
  };
  out.start = R::kSumsInShorts ? start(totals[0]) % 65536 | start(totals[1]) << 16
                               : start(totals[0] + totals[1]);
}

}  // namespace hloserve
