// Arithmetic on one row, shared by the kernels that stand alone and those that fold it in.
#pragma once

#include <cmath>

#include "simd.h"

namespace hloserve {

enum class Activation : int64_t { kNone, kSilu, kGeluTanh, kClampedSilu, kGelu };

// With erfc from formula 7.1.28 of Abramowitz and Stegun, which is within 3e-7.
HLOSERVE_INLINE Floats Gelu(Floats x) {
  Floats z = Min(Splat(8), Abs(x) * 0.70710678f), base = Splat(0.0000430638f);
  base = Fma(Fma(base, z, Splat(0.0002765672f)), z, Splat(0.0001520143f));
  base = Fma(Fma(base, z, Splat(0.0092705272f)), z, Splat(0.0422820123f));
  base = Fma(Fma(base, z, Splat(0.0705230784f)), z, Splat(1));
  base *= base, base *= base, base *= base, base *= base;
  return Max(Floats{}, x) - 0.70710678f * z / base;
}

// Each other activation is x * sigmoid(f(x)).
HLOSERVE_INLINE Floats Gate(Activation activation, Floats gate, Floats up) {
  if (activation == Activation::kGelu) return Gelu(gate) * up;
  Floats logit = gate;
  if (activation == Activation::kGeluTanh)
    logit = (gate + 0.044715f * gate * gate * gate) * 1.5957691f;
  if (activation == Activation::kClampedSilu) {
    gate = Min(Splat(7), gate), logit = 1.702f * gate;
    up = Min(Splat(7), Max(Splat(-7), up)) + 1;
  }
  return gate / (1.f + Exp(-logit)) * up;
}

// `out` may be `gates`.
inline void GateRow(Activation activation, const float* gates, const float* ups, int64_t size,
                    float* out) {
  for (int64_t at = 0, left = size; left > 0; at += kLanes, left -= kLanes) {
    Floats gated = Gate(activation, LoadUpTo(gates + at, left), LoadUpTo(ups + at, left));
    StoreUpTo(gated, out + at, left);
  }
}

inline float SumOfSquares(const float* x, int64_t size) {
  Floats squares = {};
  for (int64_t i = 0; i < size; i += kLanes) {
    Floats v = LoadUpTo(x + i, size - i);
    squares = Fma(v, v, squares);
  }
  return Sum(squares);
}

// Copies `x` if there is no weight.
inline void RmsNorm(const float* x, const float* weight, float epsilon, int64_t size, float* out) {
  if (weight == nullptr) return void(std::memcpy(out, x, size * sizeof(float)));
  float scale = 1.f / std::sqrt(SumOfSquares(x, size) / size + epsilon);
  for (int64_t i = 0; i < size; i += kLanes) {
    StoreUpTo(LoadUpTo(x + i, size - i) * scale * LoadUpTo(weight + i, size - i), out + i,
              size - i);
  }
}

// `bias` may be null.
inline void LayerNorm(const float* x, const float* weight, const float* bias, float epsilon,
                      int64_t size, float* out) {
  Floats sum = {};
  for (int64_t i = 0; i < size; i += kLanes) sum += LoadUpTo(x + i, size - i);
  float mean = Sum(sum) / size;
  for (int64_t i = 0; i < size; i += kLanes)
    StoreUpTo(LoadUpTo(x + i, size - i) - mean, out + i, size - i);
  RmsNorm(out, weight, epsilon, size, out);
  for (int64_t i = 0; bias && i < size; i += kLanes)
    StoreUpTo(LoadUpTo(out + i, size - i) + LoadUpTo(bias + i, size - i), out + i, size - i);
}

// `table` is the cosines and then the sines, `size / 2` of each. `out` may be `x`.
inline void Rotate(const float* x, const float* table, int64_t size, float* out) {
  for (int64_t i = 0, half = size / 2; i < half; i += kLanes) {
    int64_t left = half - i;
    Floats a = LoadUpTo(x + i, left), b = LoadUpTo(x + half + i, left);
    Floats cos = LoadUpTo(table + i, left), sin = LoadUpTo(table + half + i, left);
    StoreUpTo(a * cos - b * sin, out + i, left);
    StoreUpTo(b * cos + a * sin, out + half + i, left);
  }
}

}  // namespace hloserve
