// Fits int4 weights to the inputs that they will meet, by error feedback (GPTQ).
//
// If the inputs' second moments are R'R, with R upper triangular, an error e in a row of weights
// costs |Re|^2. Term k of that involves only inputs from k on. So the weights are rounded from the
// last to the first, each to whatever best cancels the errors already made.
//
// Every sum runs in one order, so the number of threads changes no bit.
#include <cmath>

#include "export.h"
#include "pack.h"
#include "parallel.h"

namespace hloserve {
namespace {

constexpr int kBlock = kQuantGroup;  // the side of the squares that are worked on
constexpr int kTerms = 256;          // of a sum, that stay in cache together
constexpr int kTrials = 8;           // scales that are tried side by side
constexpr int kBlockBytes = 2 + kQuantGroup / 2;

// A matrix that is stored kPanel columns at a time.
struct Panels {
  float* data;
  int64_t rows;

  float* at(int64_t row, int64_t column) const {
    return data + (column / kPanel * rows + row) * kPanel + column % kPanel;
  }
  Panels from(int64_t row, int64_t column) const { return {at(row, column), rows}; }
};

// c += a'b, or -=, for a square of kPanel.
template <int kSign>
void AddPanelProducts(const float* a, const float* b, int64_t terms, float* c) {
  constexpr int kRows = std::min(kPanel, kRegisters / 4);
  for (int first = 0; first < kPanel; first += kRows) {
    Floats sums[kRows][2] = {};
#pragma GCC unroll 2
    for (int64_t k = 0; k < terms; ++k) {
      AddProducts([&](int i) { return a[k * kPanel + first + i]; },
                  [&](int side) { return Load(b + k * kPanel + side * kLanes); }, sums);
    }
#pragma GCC unroll 16
    for (int i = 0; i < 2 * kRows; ++i) {
      float* to = c + first * kPanel + i * kLanes;
      Store(Load(to) + float(kSign) * sums[i / 2][i % 2], to);
    }
  }
}

// The same for a square of kBlock.
template <int kSign>
void AddBlockProducts(Panels a, Panels b, int64_t terms, Panels c) {
  for (int64_t k = 0; k < terms; k += kTerms) {
    for (int j = 0; j < kBlock; j += kPanel) {
      for (int i = 0; i < kBlock; i += kPanel) {
        AddPanelProducts<kSign>(a.at(k, i), b.at(k, j), std::min<int64_t>(kTerms, terms - k),
                                c.at(i, j));
      }
    }
  }
}

// Rows of `depth` values, whose groups are turned as they are read.
struct Turned {
  const float* values;
  int64_t depth;

  std::array<float, kBlock> group(int64_t row, int64_t index) const {
    auto group = Load<std::array<float, kBlock>>(values + row * depth + index * kBlock);
    Hadamard(group.data());
    return group;
  }
};

// Only the blocks on and above the diagonal.
void AddMoments(Turned x, int64_t rows, int threads, Panels moments) {
  Scratch scratch;
  Panels chunk = {scratch.Get<float>(kTerms * x.depth), kTerms};
  for (int64_t first = 0, groups = x.depth / kBlock; first < rows; first += kTerms) {
    int64_t count = std::min<int64_t>(kTerms, rows - first);
    ParallelFor(threads, groups, [&](int64_t g) {
      for (int64_t row = 0; row < count; ++row) {
        auto group = x.group(first + row, g);
        for (int j = 0; j < kBlock; j += kPanel)
          std::copy_n(&group[j], kPanel, chunk.at(row, g * kBlock + j));
      }
    });
    ParallelFor(threads, groups, [&](int64_t task) {
      int64_t j = (groups - 1 - task) * kBlock;
      for (int64_t i = 0; i <= j; i += kBlock)
        AddBlockProducts<1>(chunk.from(0, i), chunk.from(0, j), count, moments.from(i, j));
    });
  }
}

// Turns a diagonal matrix, as the inputs were turned, and adds it.
void AddDiagonal(Turned diagonal, Panels moments) {
  for (int64_t first = 0; first < diagonal.depth; first += kBlock) {
    auto group = diagonal.group(0, first / kBlock);
    for (int i = 0; i < kBlock; ++i) {
      for (int j = 0; j < kBlock; ++j) *moments.at(first + i, first + j) += group[i ^ j] / 8;
    }
  }
}

// Cholesky's method, in place, for the block at (i, j). No true pivot is below `least`.
void FactorBlock(Panels r, int64_t i, int64_t j, float least) {
  AddBlockProducts<-1>(r.from(0, i), r.from(0, j), i, r.from(i, j));
  for (int64_t column = j; column < j + kBlock; column += kLanes) {
    for (int64_t k = i; k < std::min(i + kBlock, column + kLanes); ++k) {
      Floats rest = Load(r.at(k, column));
      for (int64_t m = i; m < k; ++m) rest = Fma(Splat(-*r.at(m, k)), Load(r.at(m, column)), rest);
      bool has_pivot = k >= column;
      float pivot = has_pivot ? std::sqrt(std::max(least, float(rest[k - column]))) : *r.at(k, k);
      Store(rest / pivot, r.at(k, column));
      if (has_pivot) *r.at(k, k) = pivot;
    }
  }
}

// What an error in one input of a group adds to the targets of those before it, and what it costs
// to miss each target.
struct Feedback {
  float shares[kBlock][kBlock], costs[kBlock];
};

struct Fitted {
  Floats scale = {}, cost = Splat(INFINITY);
  Ints codes[kBlock] = {};
  Group errors = {};
};

// Rounds a group with each of kTrials scales, and keeps whichever is the best so far.
void TryScales(const Group& weights, const Group& targets, const Feedback& feedback,
               const float* ends, Fitted& best) {
  Floats peak = {}, scales[kTrials], inverses[kTrials], costs[kTrials] = {};
  for (Floats x : targets) peak = x * x > peak * peak ? x : peak;
  for (int t = 0; t < kTrials; ++t)
    scales[t] = HighBf16((Words)(peak / ends[t]) + 0x8000), inverses[t] = Inverse(scales[t]);
  Floats errors[kBlock][kTrials];
  Ints codes[kBlock][kTrials];
  for (int k = kBlock - 1; k >= 0; --k) {
    Floats sums[kTrials];
#pragma GCC unroll 8
    for (Floats& sum : sums) sum = targets[k];
    for (int j = kBlock - 1; j > k; --j) {
      Floats share = Splat(feedback.shares[k][j]);
#pragma GCC unroll 8
      for (int t = 0; t < kTrials; ++t) sums[t] = Fma(share, errors[j][t], sums[t]);
    }
#pragma GCC unroll 8
    for (int t = 0; t < kTrials; ++t) {
      auto [code, level] = Nearest<Codec::kInt4>(sums[t] * inverses[t]);
      Floats value = level * scales[t], miss = sums[t] - value;
      codes[k][t] = code, errors[k][t] = weights[k] - value;
      costs[t] = Fma(miss * feedback.costs[k], miss, costs[t]);
    }
  }
  for (int t = 0; t < kTrials; ++t) {
    auto wins = costs[t] < best.cost;
    best.cost = wins ? costs[t] : best.cost, best.scale = wins ? scales[t] : best.scale;
    for (int k = 0; k < kBlock; ++k) {
      best.codes[k] = wins ? codes[k][t] : best.codes[k];
      best.errors[k] = wins ? errors[k][t] : best.errors[k];
    }
  }
}

// Fits up to kBlock rows.
void FitRows(Turned w, int64_t rows, Panels factor, std::span<const float> ends, uint8_t* blocks) {
  Scratch scratch;
  float* memory = scratch.Get<float>((w.depth + kBlock) * kBlock);
  Panels carried = {memory, kBlock}, errors = {memory + kBlock * kBlock, w.depth};
  std::fill_n(memory, (w.depth + kBlock) * kBlock, 0.f);
  for (int64_t groups = w.depth / kBlock, g = groups - 1; g >= 0; --g) {
    int64_t first = g * kBlock, end = first + kBlock;
    std::fill_n(carried.data, kBlock * kBlock, 0.f);
    AddBlockProducts<1>(factor.from(end, first), errors.from(end, 0), w.depth - end, carried);
    Feedback feedback;
    for (int k = 0; k < kBlock; ++k) {
      feedback.costs[k] = *factor.at(first + k, first + k) * *factor.at(first + k, first + k);
      for (int j = k + 1; j < kBlock; ++j) feedback.shares[k][j] = *factor.at(first + j, first + k);
    }
    for (int64_t row = 0; row < rows; row += kLanes) {
      int64_t lanes = std::min<int64_t>(kLanes, rows - row);
      Group weights = {}, targets;
      for (int lane = 0; lane < lanes; ++lane) {
        auto group = w.group(row + lane, g);
        for (int k = 0; k < kBlock; ++k) weights[k][lane] = group[k];
      }
      for (int k = 0; k < kBlock; ++k) targets[k] = weights[k] + Load(carried.at(k, row));
      Fitted best;
      for (size_t t = 0; t < ends.size(); t += kTrials)
        TryScales(weights, targets, feedback, &ends[t], best);
      for (int k = 0; k < kBlock; ++k) Store(best.errors[k], errors.at(first + k, row));
      for (int lane = 0; lane < lanes; ++lane) {
        uint8_t* block = blocks + ((row + lane) * groups + g) * kBlockBytes;
        Store(uint16_t(((Words)best.scale)[lane] >> 16), block);
        for (int k = 0; k < kBlock / 2; ++k)
          block[2 + k] = best.codes[k][lane] | best.codes[k + kBlock / 2][lane] << 4;
      }
    }
  }
}

}  // namespace

// Fills `out`, a square of zeros, with R for these inputs and a positive `damping` of each. Below
// the diagonal it leaves R's transpose, with each column divided by its diagonal element.
HLOSERVE_EXPORT int64_t hloserve_factor(const float* x, int64_t rows, int64_t depth,
                                        const float* damping, int64_t threads, float* out) {
  Panels r = {out, depth};
  AddMoments({x, depth}, rows, threads, r);
  AddDiagonal({damping, depth}, r);
  float least = *std::min_element(damping, damping + depth);
  for (int64_t i = 0; i < depth; i += kBlock) {
    FactorBlock(r, i, i, least);
    ParallelFor(threads, (depth - i) / kBlock - 1,
                [&](int64_t task) { FactorBlock(r, i, i + (task + 1) * kBlock, least); });
  }
  ParallelFor(threads, depth / kPanel, [&](int64_t panel) {
    for (int64_t first = panel * kPanel, j = first; j < depth; ++j) {
      for (int64_t k = first; k < std::min(first + kPanel, j); ++k)
        *r.at(j, k) = *r.at(k, j) / *r.at(k, k);
    }
  });
  return 0;
}

// Writes blocks as hlo_tools/formats.py has them. Each of `ends`, whose number is a multiple of
// kTrials, is a level at which to try a group's largest value.
HLOSERVE_EXPORT int64_t hloserve_fit(const float* weights, int64_t outputs, int64_t depth,
                                     float* factor, const float* ends, int64_t num_ends,
                                     int64_t threads, uint8_t* blocks) {
  ParallelFor(threads, CeilDiv(outputs, kBlock), [&](int64_t task) {
    int64_t first = task * kBlock;
    FitRows({weights + first * depth, depth}, std::min<int64_t>(kBlock, outputs - first),
            {factor, depth}, {ends, size_t(num_ends)},
            blocks + first * depth / kBlock * kBlockBytes);
  });
  return 0;
}

}  // namespace hloserve
