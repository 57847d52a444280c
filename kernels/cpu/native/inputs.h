// Activations, in the forms that a matmul reads: group by group, and within a group row by row.
#pragma once

#include "stored.h"

namespace hloserve {

struct FloatInputs {
  float values[kFloatGroup];
};
template <int kRuns>
struct QuantInputs {
  int32_t quads[kQuantGroup / 4];
  float scale;
  int32_t starts[kRuns];  // of each sum, to cancel the weights' offset; two of 16 bits, or one
};
template <int kGroup>
struct LevelInputs {
  int32_t quads[kGroup / 4];
  float scale, sum;
  int32_t start;  // as above, for the levels' centre
};
template <class R>
auto InputsFor() {
  if constexpr (!R::kQuantized) {
    return FloatInputs();
  } else if constexpr (R::kStored) {
    return LevelInputs<R::kGroup>();
  } else {
    return QuantInputs<R::kRuns>();
  }
}
template <class R>
using Inputs = decltype(InputsFor<R>());

template <class R>
HLOSERVE_INLINE void Convert(const float* values, FloatInputs& out) {
  std::memcpy(&out, values, sizeof out);
}

constexpr int kPartVectors = kQuantGroup / 4 / kLanes;  // with a lane for each part

// Gives each part the sum over its run.
template <class R>
HLOSERVE_INLINE void SumRuns(Floats (&parts)[kPartVectors]) {
  static_assert(R::kRunParts == 16 || R::kRunParts <= kLanes);
  if constexpr (R::kRunParts == 16) {
#pragma GCC unroll 4
    for (int v = 1; v < kPartVectors; ++v) parts[0] += parts[v];
    std::fill_n(parts, kPartVectors, Splat(Sum(parts[0])));
  } else {
#pragma GCC unroll 4
    for (Floats& v : parts) v = SumEach<R::kRunParts>(v);
  }
}

// The finest scale at which the values fit bytes, and no sum of 16 bits can overflow. Such a sum is
// at most its largest weight times the values' sizes, and at most the product of both's lengths.
template <class R>
HLOSERVE_INLINE float ScaleFor(const float* values, const Matrix& matrix) {
  constexpr bool kIsWide = R::kLargest > 64;
  Floats peak = {}, terms[2][kPartVectors], most = {};
#pragma GCC unroll 8
  for (int i = 0; i < 2 * kPartVectors; ++i) {
    Floats a = Load(values + 2 * i * kLanes), b = Load(values + (2 * i + 1) * kLanes);
    peak = Max(peak, Max(Abs(a), Abs(b)));
    if (!kHasDot4 && kIsWide) peak = Max(peak, Abs(a + b));  // or `Dot2` saturates
    terms[i % 2][i / 2] = kIsWide ? Fma(a, a, b * b) : Abs(a) + Abs(b);
  }
  float scale = Largest(peak) * (1.f / 127);  // the transform has spread any NaN to every value
  if (kHasDot4) return scale;
#pragma GCC unroll 2
  for (auto& half : terms) {
    SumRuns<R>(half);
#pragma GCC unroll 4
    for (Floats sum : half) most = Max(most, sum);
  }
  // Each value may round up by a half.
  return std::max(scale, kIsWide
                             ? std::sqrt(Largest(most)) / (INT16_MAX / matrix.longest_run - 1.5f)
                             : Largest(most) / (INT16_MAX / R::kLargest - R::kRunParts));
}

// Rounds a group that has been turned and given its scale.
template <class R>
HLOSERVE_INLINE void Convert(const float* values, QuantInputs<R::kRuns>& out) {
  float inverse = out.scale > 0 ? 1 / out.scale : 0;
  Floats totals[2][kPartVectors];
#pragma GCC unroll 4
  for (int v = 0; v < kPartVectors; ++v) {
    Words quads = {}, sums[2] = {};
#pragma GCC unroll 4
    for (int byte = 0; byte < 4; ++byte) {
      Words levels = (Words)Round(Load(values + QuantInput(v * kLanes, byte)) * inverse);
      quads |= (levels & 255) << 8 * byte;
      sums[kHasDot4 ? 0 : byte / 2] += levels;
    }
    Store(quads, out.quads + v * kLanes);
    totals[0][v] = ToFloats((Ints)sums[0]), totals[1][v] = ToFloats((Ints)sums[1]);
  }
  SumRuns<R>(totals[0]), SumRuns<R>(totals[1]);
#pragma GCC unroll 8
  for (int run = 0; run < R::kRuns; ++run) {
    int part = run * R::kRunParts;
    auto start = [&](int half) {
      return (Words)Round(totals[half][part / kLanes]) * -uint32_t(R::kOffset);
    };
    out.starts[run] = (kHasDot4 ? start(0) : start(0) % 65536 | start(1) << 16)[part % kLanes];
  }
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

// Writes a row's groups, `stride` apart. `spare` has room for the row, and may be `x`.
template <class R>
HLOSERVE_INLINE void ConvertRow(const float* x, const Matrix& matrix, float* spare, Inputs<R>* out,
                                int64_t stride) {
  int64_t groups = matrix.depth() / R::kGroup;
  // A group's steps wait for each other, so each step has its own loop, in which groups overlap.
  if constexpr (R::kQuantized && !R::kStored) {
    for (int64_t g = 0; g < groups; ++g) Hadamard(x + g * R::kGroup, spare + g * R::kGroup);
    x = spare;
    for (int64_t g = 0; g < groups; ++g)
      out[g * stride].scale = ScaleFor<R>(x + g * R::kGroup, matrix);
  }
  for (int64_t g = 0; g < groups; ++g) Convert<R>(x + g * R::kGroup, out[g * stride]);
}

}  // namespace hloserve
