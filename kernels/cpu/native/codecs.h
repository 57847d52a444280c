// Readers of panels. Each walks one panel a group of inputs at a time: `Read(use)` calls
// `use(i, left, right)` with the panel's two vectors of weights for each part i of the group. Where
// groups are long, `Part(i, side)` gives one such vector, and the caller moves `data` on.
#pragma once

#include "weights.h"

namespace hloserve {

constexpr int kFloatGroup = 4;   // a part is one input, and weights are Floats
constexpr int kQuantGroup = 64;  // a part is four inputs, and weights are Bytes that share a scale

template <int kGroupInputs, int kGroupVectors>
struct Reader {
  static constexpr int kGroup = kGroupInputs, kGroupBytes = kGroupVectors * kVectorBytes;
  static constexpr bool kQuantized = kGroupInputs > kFloatGroup, kStored = false;
  const uint8_t* data;

  HLOSERVE_INLINE void Open(const Matrix& matrix, int64_t panel) { data = matrix.panel(panel); }
  HLOSERVE_INLINE int64_t BytesOf(int64_t groups) const { return groups * kGroupBytes; }
  template <class T>
  HLOSERVE_INLINE T At(int index) const {
    return Load<T>(data + index * sizeof(T));
  }
};

// Each reader names the one that is the quickest to read the same weights: its `Expanded`.
struct F32Reader : Reader<kFloatGroup, 8> {
  using Expanded = F32Reader;
  HLOSERVE_INLINE void Read(auto&& use) {
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) use(i, At<Floats>(2 * i), At<Floats>(2 * i + 1));
    data += kGroupBytes;
  }
};

struct F16Reader : Reader<kFloatGroup, 4> {
  using Expanded = F32Reader;
  HLOSERVE_INLINE void Read(auto&& use) {
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) use(i, Widen(At<Halves>(2 * i)), Widen(At<Halves>(2 * i + 1)));
    data += kGroupBytes;
  }
};

struct Bf16Reader : Reader<kFloatGroup, 4> {
  using Expanded = F32Reader;
  HLOSERVE_INLINE void Read(auto&& use) {
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) use(i, LowBf16(At<Words>(i)), HighBf16(At<Words>(i)));
    data += kGroupBytes;
  }
};

// bf16 in 12 bits, exactly. A weight keeps its low byte; its high byte (the sign and most of the
// exponent) is one of the panel's 16 most common, or else is listed as an escape.
//   panel  the table, the size of the escapes, the escapes (one more ends them), the groups
//   group  two vectors of low bytes, then one of table indices for both
struct Escape {
  uint32_t group;
  uint8_t half, lane, high_byte, unused;
};

struct LosslessReader : Reader<kFloatGroup, 3> {
  using Expanded = F32Reader;
  static constexpr int kEscapesAt = kVectorBytes + sizeof(int64_t);
  Bytes table;
  const Escape* escape;
  uintptr_t escape_at;  // the address of its group

  HLOSERVE_INLINE void Open(const Matrix& matrix, int64_t index) {
    const uint8_t* panel = matrix.panel(index);
    table = Load<Bytes>(panel);
    data = panel + Load<int64_t>(panel + kVectorBytes);
    escape = reinterpret_cast<const Escape*>(panel + kEscapesAt);
    escape_at = reinterpret_cast<uintptr_t>(data) + BytesOf(escape->group);
  }

  HLOSERVE_INLINE void Read(auto&& use) {
    Bytes first = Lookup(table, LowNibbles(At<Bytes>(2)));
    Bytes second = Lookup(table, HighNibbles(At<Bytes>(2)));
    for (; __builtin_expect(reinterpret_cast<uintptr_t>(data) == escape_at, 0); ++escape) {
      Bytes lanes = Iota<Bytes, kVectorBytes>(), value = Bytes{} + escape->high_byte;
      uint8_t lane = escape->lane + escape->half * kVectorBytes;
      first = lanes == lane ? value : first;
      second = lanes + kVectorBytes == lane ? value : second;
      escape_at += BytesOf(escape[1].group - escape->group);
    }
    auto split = [&](int i, Words pairs)
                     __attribute__((always_inline)) { use(i, LowBf16(pairs), HighBf16(pairs)); };
    split(0, ZipLow(At<Bytes>(0), first));
    split(1, ZipHigh(At<Bytes>(0), first));
    split(2, ZipLow(At<Bytes>(1), second));
    split(3, ZipHigh(At<Bytes>(1), second));
    data += kGroupBytes;
  }
};

// Which of a quantised group's inputs a byte of a part belongs to. A part takes one lane of four
// vectors, so activations become bytes with no shuffle.
constexpr int QuantInput(int part, int byte) {
  return (part / kLanes * 4 + byte) * kLanes + part % kLanes;
}

// A quantised group starts with a vector of bf16 scales, two a lane. Its weights are integers from
// -kLargest up to kLargest - 1, and `Part` gives them plus kOffset.
template <int kLargestWeight, int kGroupVectors>
struct QuantReader : Reader<kQuantGroup, kGroupVectors> {
  static constexpr int kLargest = kLargestWeight, kOffset = kSignedWeights ? 0 : kLargest;
  // Without kHasDot4, a run of parts is summed in 16 bits, which saves up to half of the
  // multiplications. The activations' scale sees to it that the sum fits.
  static constexpr int kRunParts = kHasDot4 || kLargest <= 32 ? 16 : kLanes / 2,
                       kRuns = 16 / kRunParts;
};

template <int kLargest>
struct ByteReader : QuantReader<kLargest, 33> {
  using Expanded = ByteReader;
  HLOSERVE_INLINE Bytes Part(int i, int side) const {
    return this->template At<Bytes>(1 + 2 * i + side);
  }
};
using Int8Reader = ByteReader<128>;

struct Int4Reader : QuantReader<32, 17> {
  using Expanded = ByteReader<kLargest>;
  Bytes table;

  HLOSERVE_INLINE void Open(const Matrix& matrix, int64_t panel) {
    data = matrix.panel(panel), table = LoadTable(matrix.levels.data()) + uint8_t(kOffset);
  }
  HLOSERVE_INLINE Bytes Part(int i, int side) const {
    Bytes both = At<Bytes>(1 + i);
    return Lookup(table, side ? HighNibbles(both) : LowNibbles(both));
  }
};

// The weights in one byte of each lane of a part.
template <class R>
HLOSERVE_INLINE Floats LevelsOf(Words part, int byte) {
  return ToFloats((Ints)((Words)((Bytes)part - uint8_t(R::kOffset)) << (24 - 8 * byte)) >> 24);
}

template <int kStep = 1>
HLOSERVE_INLINE Floats HadamardOfLanes(Floats v) {
  v = Fma(v, (Iota<Ints>() & kStep) == 0 ? Splat(1) : Splat(-1), Swap<kStep>(v));
  if constexpr (2 * kStep < kLanes) return HadamardOfLanes<2 * kStep>(v);
  return v;
}

// The orthonormal Hadamard transform of one group, which is its own inverse. Turning weights and
// activations alike keeps their dot product, and spreads outliers before they are rounded.
HLOSERVE_INLINE void Hadamard(const float* values, float* out) {
  constexpr int kCount = kQuantGroup / kLanes;
  Floats v[kCount];
#pragma GCC unroll 16
  for (int i = 0; i < kCount; ++i) v[i] = HadamardOfLanes(Load(values + i * kLanes) * 0.125f);
#pragma GCC unroll 4
  for (int step = 1; step < kCount; step *= 2) {
#pragma GCC unroll 16
    for (int i = 0; i < kCount; ++i) {
      if (i & step) continue;
      Floats sum = v[i] + v[i + step];
      v[i + step] = v[i] - v[i + step];
      v[i] = sum;
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < kCount; ++i) Store(v[i], out + i * kLanes);
}
HLOSERVE_INLINE void Hadamard(float* values) { Hadamard(values, values); }

}  // namespace hloserve
