// Exact sampling from one row of scores, in a few vector passes and with no sort of the vocabulary.
#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "export.h"
#include "simd.h"

namespace hloserve {
namespace {

constexpr int64_t kGroup = 256;  // tokens that share one peak and one sum
constexpr float kLowest = -std::numeric_limits<float>::infinity();

uint64_t Mix(uint64_t key, uint64_t counter) {
  uint64_t x = key + (counter + 1) * 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// Picks an index in proportion to its weight, as the first of some exponential clocks to ring.
// Unlike a walk along cumulative sums, a race seldom changes its winner when the weights change a
// little, so a draft model that has the same key often picks the same token.
int64_t Race(const float* weights, int64_t count, uint64_t key) {
  int64_t winner = 0;
  double earliest = HUGE_VAL;
  for (int64_t i = 0; i < count; ++i) {
    double uniform = ((Mix(key, i) >> 12) + 0.5) * 0x1p-52;
    if (!(weights[i] > 0 && uniform < earliest * weights[i])) continue;  // -log(1 - u) exceeds u
    double time = -std::log1p(-uniform) / weights[i];
    if (time < earliest) earliest = time, winner = i;
  }
  return winner;
}

// A row of scores, with the peak of each group, so that a pass can skip the groups below a floor.
class Row {
 public:
  Row(const float* scores, int64_t size)
      : scores_(scores), size_(size), peaks_(CeilDiv(size, kGroup)), sums_(peaks_.size()) {
    Ints is_nan = {};
    for (size_t group = 0; group < peaks_.size(); ++group) {
      Floats peak = Splat(kLowest);
      Each(group, [&](Floats x, int64_t) { peak = Max(peak, x), is_nan |= x != x; });
      peak_ = std::max(peak_, peaks_[group] = Largest(peak));
    }
    if (Largest(is_nan ? Splat(1) : Splat(0))) peak_ = NAN;
  }

  float peak() const { return peak_; }  // the rest needs this to be finite

  // The `count` highest tokens, in no order but with the lowest last. Ties go to the lower id.
  std::vector<int32_t> Best(size_t count) const {
    std::vector<int32_t> ids;
    auto shrink = [&] {
      auto before = [&](int32_t a, int32_t b) { return Before(a, b); };
      std::nth_element(ids.begin(), ids.begin() + count - 1, ids.end(), before);
      ids.resize(count);
      return scores_[ids.back()];
    };
    float edge = NAN;  // which excludes nothing
    for (int64_t start = 0; start < size_; start += kGroup) {
      if (peaks_[start / kGroup] <= edge) continue;
      for (int64_t id = start; id < std::min(start + kGroup, size_); ++id) {
        if (!(scores_[id] <= edge)) ids.push_back(id);
      }
      if (ids.size() >= 2 * count) edge = shrink();
    }
    shrink();
    return ids;
  }

  bool Before(int32_t a, int32_t b) const {
    return scores_[a] > scores_[b] || (scores_[a] == scores_[b] && a < b);
  }

  // Weighs the tokens from `floor` up, the likeliest at 1, and returns their total.
  double Weigh(float floor, float scale) {
    floor_ = floor, scale_ = scale;
    double total = 0;
    for (size_t group = 0; group < peaks_.size(); ++group) {
      Floats sum = {};
      if (peaks_[group] >= floor) Each(group, [&](Floats x, int64_t) { sum += Weights(x); });
      total += sums_[group] = Sum(sum);
    }
    return total;
  }

  // Draws from the latest weighing: a group, then a token in it.
  int64_t Draw(uint64_t key) const {
    int64_t group = Race(sums_.data(), sums_.size(), key);
    float weights[kGroup] = {};
    Each(group, [&](Floats x, int64_t offset) { Store(Weights(x), weights + offset); });
    return group * kGroup + Race(weights, kGroup, Mix(~key, group));
  }

 private:
  HLOSERVE_INLINE Floats Weights(Floats x) const {
    return x >= floor_ ? Exp((x - peak_) * scale_) : Floats{};
  }

  template <class Visit>
  HLOSERVE_INLINE void Each(int64_t group, Visit visit) const {
    const float* from = scores_ + group * kGroup;
    int64_t count = std::min(kGroup, size_ - group * kGroup), i = 0;
    for (; i + kLanes <= count; i += kLanes) visit(Load(from + i), i);
    if (i == count) return;
    visit(Iota<Ints>() < int32_t(count - i) ? LoadUpTo(from + i, count - i) : Splat(kLowest), i);
  }

  const float* scores_;
  int64_t size_;
  std::vector<float> peaks_, sums_;
  float peak_ = kLowest, floor_ = kLowest, scale_ = 1;
};

}  // namespace

// Filters in the order of the arguments, and keeps all ties at a filter's edge. Returns -1 if the
// scores have a NaN or no finite peak.
HLOSERVE_EXPORT int64_t hloserve_draw_token(const float* scores, int64_t size, uint64_t key,
                                            int64_t position, double temperature, int64_t top_k,
                                            double top_p, double min_p) {
  Row row(scores, size);
  if (!std::isfinite(row.peak())) return -1;
  float scale = 1 / temperature;
  float floor = 0 < top_k && top_k < size ? scores[row.Best(top_k).back()] : kLowest;
  double nucleus = top_p * row.Weigh(floor, scale);
  if (min_p > 0)
    row.Weigh(std::max<float>(floor, row.peak() + temperature * std::log(min_p)), scale);
  for (uint64_t round = 0;; ++round) {
    int64_t token = row.Draw(Mix(Mix(key, position), round));
    if (top_p >= 1 || scores[token] == row.peak()) return token;
    // A token is in the nucleus if the likelier ones do not fill it. If it is not, the nucleus lies
    // among those, so drawing again from them keeps the distribution exact.
    if (row.Weigh(std::nextafter(scores[token], HUGE_VALF), scale) < nucleus) return token;
  }
}

// Returns the log of the sum of e^scores, and writes the `count` (at most `size`) highest tokens to
// `best`, highest first. Returns NaN, and writes none, if the scores have a NaN or no finite peak.
HLOSERVE_EXPORT double hloserve_rank_tokens(const float* scores, int64_t size, int32_t* best,
                                            int64_t count) {
  Row row(scores, size);
  if (!std::isfinite(row.peak())) return NAN;
  if (count) {
    std::ranges::copy(row.Best(count), best);
    std::sort(best, best + count, [&](int32_t a, int32_t b) { return row.Before(a, b); });
  }
  return row.peak() + std::log(row.Weigh(kLowest, 1));
}

}  // namespace hloserve
