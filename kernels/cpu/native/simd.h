// The only file that names an instruction set. Everything else is written once against `Floats`.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#else
#error "hloserve's kernels need x86-64 or aarch64"
#endif

#define HLOSERVE_INLINE inline __attribute__((always_inline))

namespace hloserve {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif
constexpr int kVectorBytes = 4 * kLanes;
constexpr int kCacheLine = 64;

using Floats = float __attribute__((vector_size(kVectorBytes)));
using Ints = int32_t __attribute__((vector_size(kVectorBytes)));
using Words = uint32_t __attribute__((vector_size(kVectorBytes)));
using Bytes = uint8_t __attribute__((vector_size(kVectorBytes)));
using Shorts = uint16_t __attribute__((vector_size(kVectorBytes)));  // whose sums may wrap
using Halves = uint16_t __attribute__((vector_size(kVectorBytes / 2)));

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t RoundUp(int64_t a, int64_t b) { return CeilDiv(a, b) * b; }

template <class T = Floats>
HLOSERVE_INLINE T Load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
HLOSERVE_INLINE void Store(T value, void* to) {
  std::memcpy(to, &value, sizeof value);
}

// Loads the first `count` elements, or all if there are that many; the rest are zero.
template <class T = Floats, class Element>
HLOSERVE_INLINE T LoadUpTo(const Element* from, int64_t count) {
  if (count >= kLanes) return Load<T>(from);
  T value = {};
  if (count > 0) std::memcpy(&value, from, count * sizeof(Element));
  return value;
}

template <class T, class Element>
HLOSERVE_INLINE void StoreUpTo(T value, Element* to, int64_t count) {
  if (count >= kLanes) return Store(value, to);
  if (count > 0) std::memcpy(to, &value, count * sizeof(Element));
}

// Into the second-level cache. The address may lie outside any object.
HLOSERVE_INLINE void Prefetch(uintptr_t start, int64_t bytes_on) {
  __builtin_prefetch(reinterpret_cast<const void*>(start + bytes_on), 0, 2);
}
HLOSERVE_INLINE void Prefetch(const void* start, int64_t bytes_on) {
  Prefetch(reinterpret_cast<uintptr_t>(start), bytes_on);
}

HLOSERVE_INLINE Floats Splat(float value) { return value - Floats{}; }
HLOSERVE_INLINE Floats Max(Floats a, Floats b) { return a > b ? a : b; }
HLOSERVE_INLINE Floats Min(Floats a, Floats b) { return a < b ? a : b; }

template <class T, int kCount = kLanes>
HLOSERVE_INLINE T Iota() {
  T value;
  for (int i = 0; i < kCount; ++i) value[i] = i;
  return value;
}

// Each lane i takes the value of lane i ^ kStep.
template <int kStep>
HLOSERVE_INLINE Floats Swap(Floats v) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
    return Floats{v[kLane ^ kStep]...};
  }(std::make_integer_sequence<int, kLanes>());
}

// Row i's lane j becomes row j's lane i.
template <int kStep = 1>
HLOSERVE_INLINE void Transpose(Floats (&rows)[kLanes]) {
  [&]<int... kLane>(std::integer_sequence<int, kLane...>) __attribute__((always_inline)) {
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      if (i & kStep) continue;
      Floats a = rows[i], b = rows[i + kStep];
      rows[i] = Floats{(kLane & kStep ? b[kLane ^ kStep] : a[kLane])...};
      rows[i + kStep] = Floats{(kLane & kStep ? b[kLane] : a[kLane ^ kStep])...};
    }
  }(std::make_integer_sequence<int, kLanes>());
  if constexpr (2 * kStep < kLanes) Transpose<2 * kStep>(rows);
}

template <int kStep = kLanes / 2, class Combine>
HLOSERVE_INLINE float Reduce(Floats v, Combine combine) {
  v = combine(v, Swap<kStep>(v));
  if constexpr (kStep > 1) return Reduce<kStep / 2>(v, combine);
  return v[0];
}
HLOSERVE_INLINE float Sum(Floats v) {
  return Reduce(v, [](Floats a, Floats b) { return a + b; });
}
// Gives each lane the sum of the kCount neighbours that it is one of.
template <int kCount>
HLOSERVE_INLINE Floats SumEach(Floats v) {
  if constexpr (kCount > 1) return SumEach<kCount / 2>(v + Swap<kCount / 2>(v));
  return v;
}
HLOSERVE_INLINE float Largest(Floats v) {
  return Reduce(v, [](Floats a, Floats b) { return Max(a, b); });
}

// Each instruction set gives:
//   Fma(a, b, c)            a * b + c
//   Widen, Narrow           f16 to f32 and back, rounding to even
//   LoadBytes(from)         a signed byte for each lane
//   Lookup(table, index)    bytes from a 16-entry table that is repeated across the vector
//   ZipLow, ZipHigh         the bytes of a and b in turn, from each 16 bytes' first or last 8
//   Dot4(sum, w, x)         sum plus four byte products a lane; x is signed, and w may not be
// Without kHasDot4, two neighbouring products pass through 16 bits, and must fit there:
//   Dot2(w, x), AddPairs    those sums, and each two of them as one of 32 bits
//   SignedDot2(w, x)        those sums for a signed w, which always fit
#if defined(__AVX512F__)
#define HLOSERVE_X86(name) _mm512_##name
using Raw = __m512i;
HLOSERVE_INLINE Floats Fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
HLOSERVE_INLINE Floats Widen(Halves h) { return _mm512_maskz_cvtph_ps(0xffff, (__m256i)h); }
HLOSERVE_INLINE Halves Narrow(Floats v) { return (Halves)_mm512_maskz_cvtps_ph(0xffff, v, 0); }
HLOSERVE_INLINE Ints LoadBytes(const void* from) {
  return (Ints)_mm512_maskz_cvtepi8_epi32(0xffff, Load<__m128i>(from));
}
#elif defined(__AVX2__)
#define HLOSERVE_X86(name) _mm256_##name
using Raw = __m256i;
HLOSERVE_INLINE Floats Fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
HLOSERVE_INLINE Floats Widen(Halves h) { return _mm256_cvtph_ps((__m128i)h); }
HLOSERVE_INLINE Halves Narrow(Floats v) { return (Halves)_mm256_cvtps_ph(v, 0); }
HLOSERVE_INLINE Ints LoadBytes(const void* from) {
  return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(Load<int64_t>(from)));
}
#elif defined(__x86_64__)
#define HLOSERVE_X86(name) _mm_##name
using Raw = __m128i;
HLOSERVE_INLINE Floats Fma(Floats a, Floats b, Floats c) { return a * b + c; }
HLOSERVE_INLINE Ints LoadBytes(const void* from) {
  return (Ints)_mm_cvtepi8_epi32(_mm_cvtsi32_si128(Load<int32_t>(from)));
}
HLOSERVE_INLINE Floats Widen(Halves h) {
  Words bits = __builtin_convertvector(h, Words), size = bits & 0x7fff;
  Words subnormal = (Words)(__builtin_convertvector((Ints)size, Floats) * 0x1p-24f);
  Words normal = (size << 13) + (size >= 0x7c00 ? 224u << 23 : 112u << 23);
  return (Floats)((size < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
}
HLOSERVE_INLINE Halves Narrow(Floats v) {  // for NaN, and values in f16's range
  Words size = (Words)v & 0x7fffffff;
  Words subnormal = (Words)((Floats)size + 0.5f) - 0x3f000000;  // the addition does the rounding
  Words normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  Words bits = (size < 113u << 23 ? subnormal : normal) | ((Words)v >> 16 & 0x8000);
  return __builtin_convertvector(v == v ? bits : 0x7e00, Halves);
}
#else
HLOSERVE_INLINE Floats Fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
HLOSERVE_INLINE Floats Widen(Halves h) { return vcvt_f32_f16((float16x4_t)h); }
HLOSERVE_INLINE Halves Narrow(Floats v) { return (Halves)vcvt_f16_f32(v); }
HLOSERVE_INLINE Ints LoadBytes(const void* from) {
  return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(Load<uint32_t>(from)))));
}
HLOSERVE_INLINE Bytes Lookup(Bytes table, Bytes index) { return vqtbl1q_u8(table, index); }
HLOSERVE_INLINE Words ZipLow(Bytes a, Bytes b) { return (Words)vzip1q_u8(a, b); }
HLOSERVE_INLINE Words ZipHigh(Bytes a, Bytes b) { return (Words)vzip2q_u8(a, b); }
HLOSERVE_INLINE Ints Dot4(Ints sum, Bytes w, Ints x) {
  int8x16_t a = (int8x16_t)w, b = (int8x16_t)x;
#if defined(__ARM_FEATURE_DOTPROD)
  return vdotq_s32(sum, a, b);
#else
  return vpadalq_s16(sum,
                     vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
#endif
}
constexpr bool kHasDot4 = true, kSignedWeights = true;
Shorts Dot2(Bytes w, Ints x);  // never called
Shorts SignedDot2(Bytes w, Ints x);
Ints AddPairs(Shorts sums);
#endif

#if defined(__x86_64__)
HLOSERVE_INLINE Bytes Lookup(Bytes table, Bytes index) {
  return (Bytes)HLOSERVE_X86(shuffle_epi8)((Raw)table, (Raw)index);
}
HLOSERVE_INLINE Words ZipLow(Bytes a, Bytes b) {
  return (Words)HLOSERVE_X86(unpacklo_epi8)((Raw)a, (Raw)b);
}
HLOSERVE_INLINE Words ZipHigh(Bytes a, Bytes b) {
  return (Words)HLOSERVE_X86(unpackhi_epi8)((Raw)a, (Raw)b);
}
constexpr bool kSignedWeights = false;
HLOSERVE_INLINE Shorts Dot2(Bytes w, Ints x) {
  return (Shorts)HLOSERVE_X86(maddubs_epi16)((Raw)w, (Raw)x);
}
HLOSERVE_INLINE Ints AddPairs(Shorts sums) {
  return (Ints)HLOSERVE_X86(madd_epi16)((Raw)sums, HLOSERVE_X86(set1_epi16)(1));
}
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
constexpr bool kHasDot4 = true;
Shorts SignedDot2(Bytes w, Ints x);  // never called
HLOSERVE_INLINE Ints Dot4(Ints sum, Bytes w, Ints x) {
#if defined(__AVX512VNNI__)
  return (Ints)_mm512_dpbusd_epi32((Raw)sum, (Raw)w, (Raw)x);
#else
  return (Ints)_mm256_dpbusd_avx_epi32((Raw)sum, (Raw)w, (Raw)x);
#endif
}
#else
constexpr bool kHasDot4 = false;
HLOSERVE_INLINE Shorts SignedDot2(Bytes w, Ints x) {
  return Dot2((Bytes)HLOSERVE_X86(abs_epi8)((Raw)w), (Ints)HLOSERVE_X86(sign_epi8)((Raw)x, (Raw)w));
}
HLOSERVE_INLINE Ints Dot4(Ints sum, Bytes w, Ints x) { return sum + AddPairs(Dot2(w, x)); }
#endif
HLOSERVE_INLINE void Pause() { _mm_pause(); }
HLOSERVE_INLINE uint64_t FloatMode() { return _mm_getcsr(); }
HLOSERVE_INLINE void SetFloatMode(uint64_t mode) { _mm_setcsr(mode); }
constexpr uint64_t kFlushSubnormals = 0x9fc0;
#else
HLOSERVE_INLINE void Pause() { asm volatile("yield"); }
HLOSERVE_INLINE uint64_t FloatMode() {
  uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
HLOSERVE_INLINE void SetFloatMode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
constexpr uint64_t kFlushSubnormals = 1 << 24;
#endif

// Pins a running sum here, or the compiler would reorder a tile's work and spill its terms.
template <class T>
HLOSERVE_INLINE void Settle(T& value) {
#if defined(__x86_64__)
  asm("" : "+v"(value));
#else
  asm("" : "+w"(value));
#endif
}

HLOSERVE_INLINE Floats ToFloats(Ints v) { return __builtin_convertvector(v, Floats); }
HLOSERVE_INLINE Floats Abs(Floats v) { return (Floats)((Words)v & 0x7fffffff); }

// Two bf16 values share a 32-bit lane.
HLOSERVE_INLINE Floats LowBf16(Words pair) { return (Floats)(pair << 16); }
HLOSERVE_INLINE Floats HighBf16(Words pair) { return (Floats)(pair & 0xffff0000u); }
HLOSERVE_INLINE Bytes LowNibbles(Bytes v) { return v & 15; }
HLOSERVE_INLINE Bytes HighNibbles(Bytes v) { return (Bytes)((Words)v >> 4) & 15; }

// 16 bytes, as `Lookup` takes them.
HLOSERVE_INLINE Bytes LoadTable(const void* from) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
    using Table = uint32_t __attribute__((vector_size(16)));
    return (Bytes)Words{Load<Table>(from)[kLane % 4]...};
  }(std::make_integer_sequence<int, kLanes>());
}

// Rounds to the nearest integer, for values below 2^22.
HLOSERVE_INLINE Ints Round(Floats v) {
  constexpr float kShift = 0x1.8p23f;
  return (Ints)((Words)(v + kShift) - (Words)Splat(kShift));
}

// e^x to about one unit in the last place; zero below -87 and capped above 88.
HLOSERVE_INLINE Floats Exp(Floats x) {
  Floats clamped = Min(Splat(88.f), Max(Splat(-87.f), x));
  Ints power = Round(clamped * 1.44269504f);
  Floats n = __builtin_convertvector(power, Floats);
  Floats rest = Fma(n, Splat(2.12194440e-4f), Fma(n, Splat(-0.693359375f), clamped));
  Floats series = Splat(1.f / 5040);
  constexpr float kTerms[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f};
#pragma GCC unroll 7
  for (int i = 0; i < 7; ++i) series = Fma(series, rest, Splat(kTerms[i]));
  return x < -87.f ? Floats{} : series * (Floats)(((Words)power + 127) << 23);
}

// Calls `run.operator()<N>()` for the N in 1..kMax that equals `n`.
template <int kMax, class Run>
HLOSERVE_INLINE void WithConstant(int64_t n, Run&& run) {
  if constexpr (kMax > 1) {
    if (n < kMax) return WithConstant<kMax - 1>(n, run);
  }
  run.template operator()<kMax>();
}

}  // namespace hloserve
