// The arithmetic of attention over one span of positions: scores, their softmax, and the mix.
#pragma once

#include "kv_blocks.h"

namespace hloserve {

// The vectors of positions or features that a tile of queries works on at once.
template <int kCount>
constexpr int kVectors = kRegisters > 16 || kCount <= 3 ? 4 : 2;

constexpr int kScoreStride = kSpan + 4 * kLanes;

// Scores for the positions from `begin` to `end`, rounded up; the excess is garbage.
template <int kCount, bool kFetches>
void Score(const Sequence& sequence, const float* q, int64_t head_dim, int64_t begin, int64_t end,
           float* scores, Upcoming& upcoming) {
  constexpr int kWide = kVectors<kCount>;
  int64_t last = (end - 1) / kLanes * kLanes;
  for (int64_t at = begin; at < end; at += kWide * kLanes, scores += kWide * kLanes) {
    const uint16_t* keys[kWide];
    Floats sums[kCount][kWide] = {};
#pragma GCC unroll 4
    for (int v = 0; v < kWide; ++v) keys[v] = sequence.keys(std::min(at + v * kLanes, last));
    for (int64_t d = 0; d < head_dim; ++d) {
      if (kFetches) upcoming.Step<kWide * kLanes>(d);
      auto key = [&](int v) __attribute__((always_inline)) {
        return Widen(Load<Halves>(keys[v] + d * kKeyTile));
      };
      AddProducts([&](int r) { return q[r * head_dim + d]; }, key, sums);
    }
#pragma GCC unroll 32
    for (int i = 0; i < kCount * kWide; ++i) {
      Store(sums[i / kWide][i % kWide], scores + i / kWide * kScoreStride + i % kWide * kLanes);
    }
  }
}

// Likewise for a latent, where lanes are features. Each score is summed by itself, in one order.
template <int kCount>
void ScoreLatent(const Sequence& sequence, const float* q, int64_t size, int64_t begin, int64_t end,
                 float* scores) {
  for (int64_t at = begin; at < end; at += 2, scores += 2) {
    const uint16_t* keys[] = {sequence.values(at), sequence.values(std::min(at + 1, end - 1))};
    Floats sums[kCount][2] = {};
    auto add = [&](int64_t d, int64_t left) __attribute__((always_inline)) {
      Floats first = Widen(LoadUpTo<Halves>(keys[0] + d, left));
      Floats second = Widen(LoadUpTo<Halves>(keys[1] + d, left));
#pragma GCC unroll 8
      for (int r = 0; r < kCount; ++r) {
        Floats query = LoadUpTo(q + r * size + d, left);
        sums[r][0] = Fma(query, first, sums[r][0]), sums[r][1] = Fma(query, second, sums[r][1]);
      }
    };
    for (int64_t d = 0; d + kLanes <= size; d += kLanes) add(d, kLanes);
    if (size % kLanes) add(size - size % kLanes, size % kLanes);
#pragma GCC unroll 16
    for (int i = 0; i < 2 * kCount; ++i)
      scores[i / 2 * kScoreStride + i % 2] = Sum(sums[i / 2][i % 2]);
  }
}

// One query's attention over some positions, before it is divided by `total`.
class Partial {
 public:
  static int64_t Size(int64_t head_dim) { return RoundUp(head_dim, 4 * kLanes) + kLanes; }
  explicit Partial(float* memory) : peak(memory[0]), total(memory[1]), mixed(memory + kLanes) {}

  // Spans are always added one by one and in order, so who computed them never shows.
  void Add(const Partial& next, bool is_first, int64_t head_dim) {
    if (is_first) return void(std::memcpy(&peak, &next.peak, Size(head_dim) * sizeof(float)));
    float both = std::max(peak, next.peak);
    Floats factors = Exp(Floats{peak - both, next.peak - both});
    peak = both, total = total * factors[0] + next.total * factors[1];
    for (int64_t d = 0; d < head_dim; d += kLanes) {
      Store(Fma(Load(mixed + d), Splat(factors[0]), Load(next.mixed + d) * factors[1]), mixed + d);
    }
  }

  float &peak, &total, *mixed;
};

// Turns the scores from `first` to `last` into weights, and the rest into zeros, which change no
// sum.
inline void Exponentiate(float* scores, int64_t count, int32_t first, int32_t last, float scale,
                         float soft_cap, Partial partial) {
  for (int64_t i = 0; soft_cap > 0 && i < count; i += kLanes) {
    Store(1.f - 2.f / (Exp(Load(scores + i) * (2 * scale / soft_cap)) + 1.f), scores + i);  // tanh
  }
  if (soft_cap > 0) scale = soft_cap;
  Floats peak = Splat(-INFINITY), total = {};
  Ints at = Iota<Ints>();
  for (int64_t i = 0; i < count; i += kLanes, at += kLanes) {
    Floats visible =
        (Words)(at - first) <= uint32_t(last - first) ? Load(scores + i) * scale : Splat(-INFINITY);
    Store(visible, scores + i);
    peak = Max(peak, visible);
  }
  float largest = Largest(peak);
  for (int64_t i = 0; i < count; i += kLanes) {
    Floats weight = Exp(Load(scores + i) - largest);
    Store(weight, scores + i);
    total += weight;
  }
  partial.peak = largest, partial.total = Sum(total);
}

// Adds `count` consecutive values, weighted, to some of each query's features.
template <int kCount, bool kFetches, bool kWhole>
void Mix(const uint16_t* values, Upcoming& upcoming, int64_t count, int64_t head_dim,
         int64_t stride, int64_t left, const float* weights, float* mixed, bool is_first) {
  constexpr int kWide = kVectors<kCount>;
  Floats sums[kCount][kWide];
#pragma GCC unroll 32
  for (int i = 0; i < kCount * kWide; ++i) {
    sums[i / kWide][i % kWide] =
        is_first ? Floats{} : Load(mixed + i / kWide * stride + i % kWide * kLanes);
  }
  for (int64_t p = 0; p < count; ++p, values += head_dim) {
    if (kFetches) upcoming.Step<kWide * kLanes>(p);
    auto value = [&](int v) __attribute__((always_inline)) {
      return Widen(LoadUpTo<Halves>(values + v * kLanes, kWhole ? kLanes : left - v * kLanes));
    };
    AddProducts([&](int r) { return weights[r * kScoreStride + p]; }, value, sums);
  }
#pragma GCC unroll 32
  for (int i = 0; i < kCount * kWide; ++i) {
    Store(sums[i / kWide][i % kWide], mixed + i / kWide * stride + i % kWide * kLanes);
  }
}

}  // namespace hloserve
