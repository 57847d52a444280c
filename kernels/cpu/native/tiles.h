// The innermost loops of a matmul: a few rows of activations against a few panels, in registers.
#pragma once

#include "codecs.h"

namespace hloserve {

// A tile of activations is stored group by group, and within a group row by row, in these forms.
struct FloatInputs {
  float values[kFloatGroup];
};
struct QuantInputs {
  int32_t quads[kQuantGroup / 4];
  float scale;
  int32_t start;  // cancels kWeightOffset
};
template <class R>
using Inputs = std::conditional_t<R::kQuantized, QuantInputs, FloatInputs>;

// The most rows whose sums fit in registers beside what the reader needs.
template <class R>
constexpr int kTileRows = R::kQuantized                  ? kRegisters * 3 / 16
                          : std::is_same_v<R, F32Reader> ? kRegisters * 3 / 8
                                                         : kRegisters / 4;

// With few rows the loop waits for memory, which serves several distant streams faster than one.
constexpr int kMaxStreams = 2;
template <class R>
constexpr int StreamsFor(int rows) {
  return std::clamp(kTileRows<R> / rows, 1, kMaxStreams);
}

// Each stream prefetches at `offset` from where it reads; the offset changes by `drift` a group.
struct Lookahead {
  intptr_t offset, drift;
  bool bypasses_cache = false;  // so that weights read once do not evict Python and XLA

  HLOSERVE_INLINE void Fetch(const uint8_t* data, int bytes) const {
#pragma GCC unroll 8
    for (int at = 0; at < bytes; at += kCacheLine) {
      auto* line = reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(data) + offset + at);
      bypasses_cache ? __builtin_prefetch(line, 0, 0) : __builtin_prefetch(line, 0, 2);
    }
  }
};

template <class R, int kRows>
HLOSERVE_INLINE void AddGroup(R& reader, const Inputs<R>* x, Lookahead ahead,
                              Floats (&sums)[kRows][2]) {
  if constexpr (R::kQuantized) {
    Words scales = reader.template At<Words>(0);
    Ints dots[kRows][2];
    // A group is long, and prefetches in one burst would leave memory idle between bursts.
    constexpr int kPartBytes = (R::kGroupBytes - kVectorBytes) / (R::kGroup / 4);
    ahead.Fetch(reader.data, kVectorBytes);
#pragma GCC unroll 16
    for (int r = 0; r < kRows; ++r) dots[r][0] = dots[r][1] = Ints{} + x[r].start;
    reader.Read([&](int i, Bytes left, Bytes right) __attribute__((always_inline)) {
      ahead.Fetch(reader.data + kVectorBytes + i * kPartBytes, kPartBytes);
#pragma GCC unroll 16
      for (int r = 0; r < kRows; ++r) {
        dots[r][0] = Dot4(dots[r][0], left, Ints{} + x[r].quads[i]);
        dots[r][1] = Dot4(dots[r][1], right, Ints{} + x[r].quads[i]);
      }
    });
#pragma GCC unroll 16
    for (int r = 0; r < kRows; ++r) {
      Floats left = __builtin_convertvector(dots[r][0], Floats);
      Floats right = __builtin_convertvector(dots[r][1], Floats);
      sums[r][0] = Fma(left, LowBf16(scales) * x[r].scale, sums[r][0]);
      sums[r][1] = Fma(right, HighBf16(scales) * x[r].scale, sums[r][1]);
    }
  } else {
    // The widest tiles run on a panel that is already in cache, and only trickle the next one in.
    ahead.Fetch(reader.data, kRows > kRegisters / 4 ? 1 : R::kGroupBytes);
    reader.Read([&](int i, Floats left, Floats right) __attribute__((always_inline)) {
#pragma GCC unroll 16
      for (int r = 0; r < kRows; ++r) {
        sums[r][0] = Fma(Splat(x[r].values[i]), left, sums[r][0]);
        sums[r][1] = Fma(Splat(x[r].values[i]), right, sums[r][1]);
      }
    });
  }
}

// Writes sums[stream][row][2] for the given panels.
template <class R, int kRows, int kStreams>
__attribute__((noinline)) void MultiplyTile(const uint8_t* const* panels, const Inputs<R>* x,
                                            int64_t groups, Lookahead ahead, Floats* out) {
  R readers[kStreams];
  Floats sums[kStreams][kRows][2];
#pragma GCC unroll 16
  for (int s = 0; s < kStreams; ++s) {
    readers[s].Open(panels[s]);
#pragma GCC unroll 16
    for (int r = 0; r < kRows; ++r) sums[s][r][0] = sums[s][r][1] = Floats{};
  }
  for (int64_t g = 0; g < groups; ++g, x += kRows, ahead.offset += ahead.drift) {
#pragma GCC unroll 16
    for (int s = 0; s < kStreams; ++s) {
      AddGroup<R, kRows>(readers[s], x, ahead, sums[s]);
    }
  }
#pragma GCC unroll 64
  for (int i = 0; i < kStreams * kRows; ++i) {
    out[2 * i] = sums[i / kRows][i % kRows][0];
    out[2 * i + 1] = sums[i / kRows][i % kRows][1];
  }
}

}  // namespace hloserve
