// Activations, in the forms that a matmul reads: group by group, and within a group row by row.
#pragma once

#include "stored.h"

namespace hloserve {

struct FloatInputs {
  float values[kFloatGroup];
};
struct QuantInputs {
  int32_t quads[kQuantGroup / 4];
  float scale;
  int32_t start;  // of each sum, to cancel the weights' offset; two of 16 bits for kSumsInShorts
};
template <int kGroup>
struct LevelInputs {
  int32_t quads[kGroup / 4];
  float scale, sum;
  int32_t start;  // as above, for the levels' centre
};
template <class R>
using Inputs =
    std::conditional_t<!R::kQuantized, FloatInputs,
                       std::conditional_t<R::kStored, LevelInputs<R::kGroup>, QuantInputs>>;

template <class R>
HLOSERVE_INLINE void Convert(const float* values, FloatInputs& out) {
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

// Turns a group, and rounds it.
template <class R>
HLOSERVE_INLINE void Convert(const float* group, QuantInputs& out) {
  float values[kQuantGroup];
#pragma GCC unroll 16
  for (int at = 0; at < kQuantGroup; at += kLanes) Store(Load(group + at), values + at);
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

template <class R, int kGroup>
HLOSERVE_INLINE void Convert(const float* values, LevelInputs<kGroup>& out) {
  using Narrow = int8_t __attribute__((vector_size(kLanes)));
  // As integers, so that a NaN is the largest.
  auto larger = [](Floats a, Floats b) { return (Ints)a > (Ints)b ? a : b; };
  Floats peak = {};
#pragma GCC unroll 8
  for (int at = 0; at < kGroup; at += kLanes) peak = larger(peak, Abs(Load(values + at)));
  out.scale = Reduce(peak, larger) / 127;
  float inverse = out.scale > 0 ? 1 / out.scale : 0;
  Words totals = {};
#pragma GCC unroll 8
  for (int at = 0; at < kGroup; at += kLanes) {
    Ints levels = Round(Load(values + at) * inverse);
    Store(__builtin_convertvector(levels, Narrow), out.quads + at / 4);
    totals += (Words)levels;
  }
  Floats each = ToFloats((Ints)totals);
  float total = Sum(each), low = Sum((Iota<Ints>() & 2) == 0 ? each : Floats{});
  auto start = [](float sum) { return Round(Splat(sum))[0] * -uint32_t(R::kCentre); };
  out.sum = total * out.scale;
  out.start = R::kSumsInShorts ? start(low) % 65536 | start(total - low) << 16 : start(total);
}

}  // namespace hloserve
