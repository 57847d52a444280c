// Readers of weights that came quantised, and keep their values. hlo_tools/formats.py has the rule:
// a weight is scale * factor * (code - zero) + minimum * minimum factor.
//
//   panel  a Scaling, then blocks
//   block  each output's scale, then maybe its minimum, then groups
//   group  maybe each output's factors, then the codes, as a plane of low bits and one of high bits
//
// Only the codes have a reader each. Scales take few instructions, so their form is read at run
// time, which keeps the number of tiles to compile small.
#pragma once

#include "codecs.h"

namespace hloserve {

// As in library.py. A zero point is a minimum of that many scales below zero.
enum class Number : uint8_t { kNone, kF16, kBf16, kF32, kPowerOfTwo, kZeroPoint };
enum class Factors : uint8_t { kNone, kScale, kBoth, kNibbles };

constexpr int BytesOf(Number n) {
  return n == Number::kNone ? 0 : n == Number::kF32 ? 4 : n >= Number::kPowerOfTwo ? 1 : 2;
}
constexpr int BytesOf(Factors f) { return f == Factors::kBoth ? 2 : f != Factors::kNone; }

struct Scaling {
  int32_t block;  // inputs
  Number scale, minimum;
  Factors factors;
  uint8_t zero;
  int8_t levels[16];  // what each code stands for, if the codec has a table

  int64_t block_bytes() const { return kPanel * (BytesOf(scale) + BytesOf(minimum)); }
};

template <int kGroupInputs, int kCodeBits>
struct BlockReader : Reader<kGroupInputs, 0> {
  static constexpr int kBits = kCodeBits, kCodeBytes = kGroupInputs * kPanel * kBits / 8;
  static constexpr int kGroupBytes = kCodeBytes + 2 * kPanel;  // at most
  static constexpr bool kStored = true;
  const Scaling* form;
  int32_t inputs_left;
  Floats scales[2], minimums[2];

  HLOSERVE_INLINE void Open(const Matrix& matrix, int64_t panel) {
    form = reinterpret_cast<const Scaling*>(matrix.panel(panel));
    this->data = matrix.panel(panel) + kCacheLine, inputs_left = 0;
  }

  HLOSERVE_INLINE int64_t BytesOf(int64_t groups) const {
    return groups * (kCodeBytes + kPanel * hloserve::BytesOf(form->factors)) +
           CeilDiv(groups * kGroupInputs, form->block) * form->block_bytes();
  }

  // Comes before each group. `fetch` is told of the bytes that it reads.
  HLOSERVE_INLINE void Advance(auto&& fetch) {
    if ((inputs_left -= kGroupInputs) >= 0) return;
    inputs_left += form->block;
    fetch(this->data, 4 * kPanel);
    if (form->scale == Number::kF16) {
      TakeHalves(scales);
    } else if (form->scale == Number::kPowerOfTwo) {
      Ints left = TakeBytes() & 255, right = TakeBytes() & 255;
      scales[0] = (Floats)((left + (left > 0)) << 23);  // a true comparison is -1
      scales[1] = (Floats)((right + (right > 0)) << 23);
    } else if (form->scale == Number::kBf16) {
      Words pairs = Take<Words>();
      scales[0] = LowBf16(pairs), scales[1] = HighBf16(pairs);
    } else {
      scales[0] = Take<Floats>(), scales[1] = Take<Floats>();
    }
    if (form->minimum == Number::kF16) {
      TakeHalves(minimums);
    } else if (form->minimum == Number::kNone) {
      minimums[0] = minimums[1] = Floats{};
    } else {
      minimums[0] = -scales[0] * ToFloats(TakeBytes() & 255);
      minimums[1] = -scales[1] * ToFloats(TakeBytes() & 255);
    }
  }

 protected:
  template <class T>
  HLOSERVE_INLINE T Take() {
    return Load<T>(std::exchange(this->data, this->data + sizeof(T)));
  }
  HLOSERVE_INLINE Ints TakeBytes() {
    return LoadBytes(std::exchange(this->data, this->data + kLanes));
  }
  HLOSERVE_INLINE void TakeHalves(Floats* to) {
    to[0] = Widen(Take<Halves>()), to[1] = Widen(Take<Halves>());
  }
};

// A weight is scale * level + offset, and a reader's byte is its level plus kCentre.
struct Line {
  Floats scale[2], offset[2];
};

// One group of levels, none of them further than kLargest from zero, with its Line decoded.
template <int kGroupInputs, int kLargest, bool kSigned, bool kOffsets = true>
struct LevelReader : Reader<kGroupInputs, kGroupInputs / 2 + (kOffsets ? 4 : 2)> {
  using Expanded = LevelReader;
  static constexpr int kLineVectors = kOffsets ? 4 : 2;
  static constexpr bool kStored = true, kHasOffsets = kOffsets;
  static constexpr bool kSumsInShorts = !kHasDot4 && kGroupInputs / 2 * kLargest * 127 <= INT16_MAX;
  static constexpr bool kSignedBytes =
      kSignedWeights ? kLargest == 128 : !kHasDot4 && !kSumsInShorts;
  static constexpr int kCentre = kSigned && !kSignedBytes ? kLargest : 0;

  HLOSERVE_INLINE void Read(auto&&, auto&& use, auto&& finish) {
#pragma GCC unroll 8
    for (int i = 0, at = kLineVectors; i < kGroupInputs / 4; ++i, at += 2) {
      use(i, this->template At<Bytes>(at), this->template At<Bytes>(at + 1));
    }
    auto at = [&](int i) __attribute__((always_inline)) { return this->template At<Floats>(i); };
    finish(Line{{at(0), at(1)}, {at(2), at(3)}});
    this->data += this->kGroupBytes;
  }
};

// A code's level is what the table says, or else the code less kMiddle.
template <int kBits, class Levels, bool kTable = false>
struct CodeReader : BlockReader<Levels::kGroup, kBits> {
  using Expanded = Levels;
  static constexpr int kLowBits = kBits == 8 ? 8 : kBits >= 4 ? 4 : 2;
  static constexpr int kMiddle = kBits > 4 ? 1 << (kBits - 1) : 0, kVectors = Levels::kGroup / 2;
  static constexpr bool kHasTable = kTable;

  // Calls `finish` with the scales and minimums as they were stored.
  HLOSERVE_INLINE void ReadStored(auto&& fetch, auto&& use, auto&& finish) {
    this->Advance(fetch);
    fetch(this->data, this->kGroupBytes);
    const uint8_t* factors = this->data;
    Factors kind = this->form->factors;
    this->data += kPanel * hloserve::BytesOf(kind);
#pragma GCC unroll 8
    for (int i = 0; i < kVectors / 2; ++i) use(i, Codes(2 * i), Codes(2 * i + 1));
    this->data += this->kCodeBytes;
    Line line = {{this->scales[0], this->scales[1]}, {this->minimums[0], this->minimums[1]}};
    if (kind != Factors::kNone) {
#pragma GCC unroll 2
      for (int side = 0; side < 2; ++side) {
        Ints first = LoadBytes(factors + side * kLanes);
        line.scale[side] *= ToFloats(kBits == 2 ? first & 15 : first);
        if (kBits == 2) line.offset[side] *= ToFloats(first >> 4 & 15);
        if (!kTable && (kBits == 4 || kBits == 5)) {
          line.offset[side] *= ToFloats(LoadBytes(factors + kPanel + side * kLanes));
        }
      }
    }
    finish(line);
  }

  HLOSERVE_INLINE void Read(auto&& fetch, auto&& use, auto&& finish) {
    ReadStored(fetch, use, [&](Line line) __attribute__((always_inline)) {
      if (int shift = kMiddle - this->form->zero; shift != 0) {
        line.offset[0] = Fma(line.scale[0], Splat(shift), line.offset[0]);
        line.offset[1] = Fma(line.scale[1], Splat(shift), line.offset[1]);
      }
      finish(line);
    });
  }

 private:
  // Vector `v` of the plane that starts at vector `first`, moved up by `kUp` bits.
  template <int kWidth, int kUp>
  HLOSERVE_INLINE Bytes Plane(int first, int v) const {
    Words words = this->template At<Words>(first + v * kWidth / 8);
    int down = v * kWidth % 8 - kUp;
    return (Bytes)(down >= 0 ? words >> down : words << -down) &
           uint8_t(((1 << kWidth) - 1) << kUp);
  }

  HLOSERVE_INLINE Bytes Codes(int v) const {
    Bytes codes = Plane<kLowBits, 0>(0, v);
    if constexpr (kBits > kLowBits) {
      codes |= Plane<kBits - kLowBits, kLowBits>(kVectors * kLowBits / 8, v);
    }
    return kTable ? Lookup(table, codes) : codes;
  }

 public:
  Bytes table;
  HLOSERVE_INLINE void Open(const Matrix& matrix, int64_t panel) {
    BlockReader<Levels::kGroup, kBits>::Open(matrix, panel);
    if (kTable) table = LoadTable(this->form->levels) + uint8_t(Levels::kCentre);
  }
};

// e4m3, two outputs in 16 bits. Moved down a bit, it is an f16 that is 256 times too small.
struct Float8Reader : BlockReader<kFloatGroup, 8> {
  using Expanded = F32Reader;
  static constexpr int kGroupBytes = kCodeBytes;
  HLOSERVE_INLINE void Read(auto&& use) {
    using Signed = int16_t __attribute__((vector_size(kVectorBytes / 2)));
    auto widen = [](Halves high) __attribute__((always_inline)) {
      return Widen((Halves)((Signed)high >> 1) & 0xbf80);
    };
    Advance([](const uint8_t*, int) {});
    Floats left = scales[0] * 256.f, right = scales[1] * 256.f;
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i)
      use(i, widen(At<Halves>(i) << 8) * left, widen(At<Halves>(i)) * right);
    data += kCodeBytes;
  }
};

// Calls `run.operator()<R>()` with the codec's reader.
HLOSERVE_INLINE void WithReader(Codec codec, auto&& run) {
  using Tiny = LevelReader<16, 15, false>;
  using Small = LevelReader<32, 16, true>;
  using Wide = LevelReader<32, 128, true>;
  switch (codec) {
    case Codec::kF32: return run.template operator()<F32Reader>();
    case Codec::kF16: return run.template operator()<F16Reader>();
    case Codec::kBf16: return run.template operator()<Bf16Reader>();
    case Codec::kLossless: return run.template operator()<LosslessReader>();
    case Codec::kInt8: return run.template operator()<Int8Reader>();
    case Codec::kInt4: return run.template operator()<Int4Reader>();
    case Codec::kBits2: return run.template operator()<CodeReader<2, Tiny>>();
    case Codec::kBits3: return run.template operator()<CodeReader<3, Tiny>>();
    case Codec::kBits4: return run.template operator()<CodeReader<4, LevelReader<32, 15, false>>>();
    case Codec::kBits5: return run.template operator()<CodeReader<5, Small>>();
    case Codec::kBits6:
      return run.template operator()<CodeReader<6, LevelReader<16, 32, true, false>>>();
    case Codec::kBits8: return run.template operator()<CodeReader<8, Wide>>();
    case Codec::kSmallLevels: return run.template operator()<CodeReader<4, Small, true>>();
    case Codec::kLevels: return run.template operator()<CodeReader<4, Wide, true>>();
    case Codec::kFloat8: return run.template operator()<Float8Reader>();
    default: throw std::invalid_argument("a packed weight has an unknown codec");
  }
}

}  // namespace hloserve
