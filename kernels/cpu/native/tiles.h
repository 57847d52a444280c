// The innermost loops of a matmul: a few rows of activations against a few panels, in registers.
#pragma once

#include "inputs.h"

namespace hloserve {

// The most rows whose sums fit in registers beside what the reader needs.
template <class R>
constexpr int kTileRows = R::kStored && !std::is_same_v<R, typename R::Expanded> ? 4
                          : R::kQuantized                                        ? 6
                          : std::is_same_v<R, F32Reader> ? kRegisters * 3 / 8
                                                         : std::max(kRegisters / 4, 6);

// Those of a tile that is the only one, and so has reading to hide its spills behind.
template <class R>
constexpr int kStreamingRows = kRegisters > 16 && !R::kStored ? 12 : kTileRows<R>;

// Those of the tile that decodes a panel for the other tiles.
template <class R>
constexpr int kExpandingRows = R::kQuantized || R::kStored ? kTileRows<R> : kRegisters / 4;

// With few rows the loop waits for memory, which serves several distant streams faster than one, if
// they take turns every line or two.
constexpr int StreamsFor(int rows) { return std::clamp(kRegisters / 4 / rows, 1, 4); }

// Prefetches for a tile that reads each weight once: every byte, at a distance from where it reads.
struct Streaming {
  intptr_t distance;
  // With several rows and wide vectors, a longer lead is up to a sixth faster.
  explicit Streaming(int rows)
      : distance((rows > 1 && kVectorBytes == kCacheLine ? 8192 : 4096) / StreamsFor(rows)) {}

  template <class R, int kRows>
  HLOSERVE_INLINE void StartGroup() {}

  HLOSERVE_INLINE void Fetch(const uint8_t* data, int bytes) const {
#pragma GCC unroll 8
    for (int at = 0; at < bytes; at += kCacheLine) {
      Prefetch(data, distance + at);
      asm volatile("");  // or the compiler gathers a long group's into one burst, which stalls
    }
  }
};

// Several streams that take little decoding are quickest when the processor fetches them by itself,
// unless each load takes a whole line.
struct Unaided {
  explicit Unaided(int) {}
  template <class R, int kRows>
  HLOSERVE_INLINE void StartGroup() {}
  HLOSERVE_INLINE void Fetch(const uint8_t*, int) const {}
};

// Prefetches for a tile whose weights are in cache: its share of those that will be used next,
// and the next tile's activations, which may be too many for the cache.
struct Trickle {
  uintptr_t next;
  int64_t bytes;  // for each group
  uintptr_t next_inputs = 0;

  template <class R, int kRows>
  HLOSERVE_INLINE void StartGroup() {
    for (int at = 0; at < (R::kQuantized ? bytes : 4 * kVectorBytes); at += kCacheLine)
      Prefetch(next, at);
    next += bytes;
    if constexpr (std::is_same_v<R, F32Reader>) {
#pragma GCC unroll 4
      for (size_t at = 0; at < kRows * sizeof(FloatInputs); at += kCacheLine)
        Prefetch(next_inputs, at);
      next_inputs += kRows * sizeof(FloatInputs);
    }
  }

  HLOSERVE_INLINE void Fetch(const uint8_t*, int) const {}
};

// A group is long, so the streams take turns within it, a part at a time.
template <class R, int kRows, int kStreams>
HLOSERVE_INLINE void AddGroups(R (&readers)[kStreams], const QuantInputs<R::kRuns>* x,
                               const auto& ahead, auto copy, Floats (*sums)[kRows][2]) {
  using Dots = std::conditional_t<kHasDot4, Ints, Shorts>;
  constexpr int kParts = R::kGroup / 4, kPartBytes = (R::kGroupBytes - kVectorBytes) / kParts;
  Dots dots[kStreams][kRows][2];
  Ints totals[kStreams][kRows][2];
#pragma GCC unroll 8
  for (int s = 0; s < kStreams; ++s) ahead.Fetch(readers[s].data, kVectorBytes);
#pragma GCC unroll 16
  for (int i = 0; i < kParts; ++i) {
#pragma GCC unroll 8
    for (int s = 0; s < kStreams; ++s) {
      if (i * kPartBytes % kCacheLine == 0)
        ahead.Fetch(readers[s].data + kVectorBytes + i * kPartBytes, kPartBytes);
      Bytes left = readers[s].Part(i, 0), right = readers[s].Part(i, 1);
      copy(1 + 2 * i, left), copy(2 + 2 * i, right);
#pragma GCC unroll 32
      for (int j = 0; j < 2 * kRows; ++j) {
        Dots& dot = dots[s][j / 2][j % 2];
        Ints quad = Ints{} + x[j / 2].quads[i];
        int run = i / R::kRunParts;
        if (i % R::kRunParts == 0) dot = (Dots)(Ints{} + x[j / 2].starts[run]);
        if constexpr (kHasDot4) {
          dot = (Dots)Dot4((Ints)dot, j % 2 ? right : left, quad);
        } else {
          dot += (Dots)Dot2(j % 2 ? right : left, quad);
        }
        Settle(dot);
        if ((i + 1) % R::kRunParts) continue;
        Ints &total = totals[s][j / 2][j % 2], wide = kHasDot4 ? (Ints)dot : AddPairs((Shorts)dot);
        total = run == 0 ? wide : total + wide;
      }
    }
  }
#pragma GCC unroll 8
  for (int s = 0; s < kStreams; ++s) {
    Words scales = readers[s].template At<Words>(0);
    copy(0, scales);
#pragma GCC unroll 32
    for (int j = 0; j < 2 * kRows; ++j) {
      Floats scale = (j % 2 ? HighBf16(scales) : LowBf16(scales)) * x[j / 2].scale;
      Floats& sum = sums[s][j / 2][j % 2];
      sum = Fma(ToFloats(totals[s][j / 2][j % 2]), scale, sum);
    }
    readers[s].data += R::kGroupBytes;
  }
}

template <class R, int kRows, int kGroup>
HLOSERVE_INLINE void AddGroup(R& reader, const LevelInputs<kGroup>* x, const auto& ahead, auto copy,
                              Floats (&sums)[kRows][2]) {
  using Levels = typename R::Expanded;
  using Dots = std::conditional_t<Levels::kSumsInShorts, Shorts, Ints>;
  Dots dots[kRows][2];
#pragma GCC unroll 16
  for (int r = 0; r < kRows; ++r) {
    dots[r][0] = dots[r][1] = (Dots)(Ints{} + (Levels::kCentre ? x[r].start : 0));
  }
  auto fetch = [&](const uint8_t* data, int bytes)
                   __attribute__((always_inline)) { ahead.Fetch(data, bytes); };
  auto use = [&](int i, Bytes left, Bytes right) __attribute__((always_inline)) {
    copy(Levels::kLineVectors + 2 * i, left), copy(Levels::kLineVectors + 2 * i + 1, right);
#pragma GCC unroll 32
    for (int j = 0; j < 2 * kRows; ++j) {
      Dots& dot = dots[j / 2][j % 2];
      Ints quad = Ints{} + x[j / 2].quads[i];
      if constexpr (Levels::kSumsInShorts) {
        dot += Dot2(j % 2 ? right : left, quad);
      } else if constexpr (kHasDot4) {
        dot = Dot4(dot, j % 2 ? right : left, quad);
      } else {
        dot += AddPairs(SignedDot2(j % 2 ? right : left, quad));
      }
      Settle(dot);
    }
  };
  reader.Read(fetch, use, [&](Line line) __attribute__((always_inline)) {
#pragma GCC unroll 2
    for (int side = 0; side < 2; ++side) {
      copy(side, line.scale[side]);
      if (Levels::kHasOffsets) copy(2 + side, line.offset[side]);
#pragma GCC unroll 16
      for (int r = 0; r < kRows; ++r) {
        Ints dot = Levels::kSumsInShorts ? AddPairs((Shorts)dots[r][side]) : (Ints)dots[r][side];
        Floats sum = sums[r][side];
        if (Levels::kHasOffsets) sum = Fma(line.offset[side], Splat(x[r].sum), sum);
        sums[r][side] = Fma(ToFloats(dot), line.scale[side] * x[r].scale, sum);
      }
    }
  });
}

template <class R, int kRows>
HLOSERVE_INLINE void AddGroup(R& reader, const FloatInputs* x, const auto& ahead, auto copy,
                              Floats (&sums)[kRows][2]) {
  ahead.Fetch(reader.data, R::kGroupBytes);
  reader.Read([&](int i, Floats left, Floats right) __attribute__((always_inline)) {
    copy(2 * i, left), copy(2 * i + 1, right);
#pragma GCC unroll 16
    for (int r = 0; r < kRows; ++r) {
      sums[r][0] = Fma(Splat(x[r].values[i]), left, sums[r][0]);
      sums[r][1] = Fma(Splat(x[r].values[i]), right, sums[r][1]);
      if (!std::is_same_v<R, F32Reader> && 4 * kRows > kRegisters)
        Settle(sums[r][0]), Settle(sums[r][1]);
    }
  });
}

// Other groups are short, so the streams take turns with whole ones.
template <class R, int kRows, int kStreams>
HLOSERVE_INLINE void AddGroups(R (&readers)[kStreams], const auto* x, const auto& ahead, auto copy,
                               Floats (*sums)[kRows][2]) {
#pragma GCC unroll 8
  for (int s = 0; s < kStreams; ++s) {
    if (s > 0) asm volatile("" : "+r"(x));  // or the first stream's inputs are spilled for this
    AddGroup<R, kRows>(readers[s], x, ahead, copy, sums[s]);
  }
}

// Adds the next groups of each stream's panel to totals[stream][row][2]. With kExpands, it also
// writes the weights that it decodes, as `R::Expanded` reads them.
template <class R, int kRows, int kStreams, bool kExpands = false, class Ahead>
__attribute__((noinline)) void MultiplyTile(R* starts, const Inputs<R>* x, int64_t groups,
                                            const Ahead& plan, Floats* totals,
                                            uint8_t* expanded = nullptr) {
  Ahead ahead = plan;  // passed by value, it would wait for all of the caller's stores
  R readers[kStreams];
  Floats held[kStreams][kRows][2];
  // Integer products need the registers, and touch the sums only once a group.
  auto* sums = R::kQuantized ? reinterpret_cast<Floats(*)[kRows][2]>(totals) : held;
#pragma GCC unroll 64
  for (int i = 0; i < kStreams * kRows * 2 && !R::kQuantized; ++i) {
    held[i / 2 / kRows][i / 2 % kRows][i % 2] = totals[i];
  }
#pragma GCC unroll 4
  for (int s = 0; s < kStreams; ++s) readers[s] = starts[s];
  for (int64_t g = 0; g < groups; ++g, x += kRows) {
    ahead.template StartGroup<R, kRows>();
    auto copy = [&](int index, auto vector) __attribute__((always_inline)) {
      if (kExpands) Store(vector, expanded + g * R::Expanded::kGroupBytes + index * kVectorBytes);
    };
    AddGroups<R, kRows>(readers, x, ahead, copy, sums);
  }
#pragma GCC unroll 4
  for (int s = 0; s < kStreams; ++s) starts[s] = readers[s];
#pragma GCC unroll 64
  for (int i = 0; i < kStreams * kRows * 2 && !R::kQuantized; ++i) {
    totals[i] = held[i / 2 / kRows][i / 2 % kRows][i % 2];
  }
}

}  // namespace hloserve
