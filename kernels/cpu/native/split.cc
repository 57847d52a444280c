#include "split.h"

#include <vector>

#include "export.h"
#include "pack.h"
#include "parallel.h"

namespace hloserve {
namespace {

// Leaving out the low halves adds noise to a logit, and so its probability times half the variance
// to the KL divergence. A panel is left so only if that is under its share of this.
constexpr float kDivergence = 0.01f;
constexpr float kSureMargin = 6;  // of the noise: what is closer to the best may be the best
constexpr int64_t kChunkBytes = 1 << 20;  // of low halves, which stay in cache from row to row

// The panels of a row's logits that need their low halves. A NaN gives none.
std::vector<int32_t> LikelyPanels(const float* logits, int64_t width, float noise) {
  thread_local Scratch scratch;
  int64_t panels = CeilDiv(width, kPanel), padded = RoundUp(panels, kLanes);
  float* peaks = scratch.Get<float>(padded);
  for (int64_t p = 0; p < panels; ++p) {
    const float* from = logits + std::min(p * kPanel, width - kPanel);
    peaks[p] = Largest(Max(Load(from), Load(from + kLanes)));
  }
  std::fill(peaks + panels, peaks + padded, -INFINITY);
  Floats bests = Splat(-INFINITY), total = {};
  for (int64_t p = 0; p < padded; p += kLanes) bests = Max(bests, Load(peaks + p));
  float best = Largest(bests);
  for (int64_t p = 0; p < padded; p += kLanes) total += Exp(Load(peaks + p) - best);
  float share = 2 * kDivergence / (noise * noise * panels);
  float least = best + std::min(std::log(share * Sum(total)), -kSureMargin * noise);
  std::vector<int32_t> chosen;
  for (int32_t p = 0; p < panels; ++p) {
    if (peaks[p] >= least) chosen.push_back(p);
  }
  return chosen;
}

float InputLength(const Linear& op, int64_t row) {
  thread_local Scratch scratch;
  const float* x = op.CopyInput(row, scratch.Get<float>(op.matrix.inputs));
  return std::sqrt(SumOfSquares(x, op.matrix.inputs));
}

// Of the values that the low halves of a kInt8 matrix stand for, if each code is as common.
float LowHalvesRms(const Matrix& whole) {
  double squares = 0;
  for (auto* group = whole.panel(0); group < whole.panel(whole.num_panels());
       group += Int8Reader::kGroupBytes) {
    Floats left = LowBf16(Load<Words>(group)), right = HighBf16(Load<Words>(group));
    squares += Sum(left * left + right * right);
  }
  return std::sqrt(squares / whole.outputs / whole.inputs * kQuantGroup * 16 * 16 / 12);
}

// A code of 8 bits is 16 h + l - 128, which is 8 (2 h - 15) + (l - 8).
void WriteHalf(const Matrix& whole, bool is_high, int threads, Matrix& half) {
  int64_t groups = whole.depth() / kQuantGroup;
  for (int i = 0; i < 16; ++i) half.levels[i] = is_high ? 2 * i - 15 : i - 8;
  auto* offsets = reinterpret_cast<int64_t*>(&half + 1);
  for (int64_t p = 0; p <= half.num_panels(); ++p)
    offsets[p] = HeaderBytes(half) + p * groups * Int4Reader::kGroupBytes;
  ParallelFor(threads, half.num_panels(), [&](int64_t p) {
    Int8Reader from;
    from.Open(whole, p);
    uint8_t* to = reinterpret_cast<uint8_t*>(&half) + offsets[p];
    auto codes = [&](int part, int side) {
      Bytes bytes = from.Part(part, side) + uint8_t(128 - Int8Reader::kOffset);
      return is_high ? HighNibbles(bytes) : LowNibbles(bytes);
    };
    for (int64_t g = 0; g < groups; ++g, from.data += from.kGroupBytes) {
      Words scales = from.At<Words>(0);
      float factor = is_high ? 8 : 1;
      Put((Words)(LowBf16(scales) * factor) >> 16 | (Words)(HighBf16(scales) * factor), to);
      for (int i = 0; i < kQuantGroup / 4; ++i) Put(codes(i, 0) | codes(i, 1) << 4, to);
    }
  });
}

}  // namespace

void Refine(const Linear& op, const Matrix& low, int threads) {
  Require(
      op.width >= kPanel && op.activation == Activation::kNone && op.ungated == Activation::kNone,
      "a split matrix is not a head");
  std::vector<std::vector<int32_t>> likely(op.rows);
  ParallelFor(threads, op.rows, [&](int64_t row) {
    float noise = low.rms * InputLength(op, row);
    likely[row] = LikelyPanels(op.out + row * op.out_stride, op.width, noise);
  });
  int64_t panels = low.num_panels(), panel_bytes = low.panel(1) - low.panel(0);
  int64_t chunk = op.rows == 1 ? panels : CeilDiv(kChunkBytes, panel_bytes);
  std::vector<Linear> parts;
  for (int64_t first = 0; first < panels; first += chunk) {
    for (int64_t row = 0; row < op.rows; ++row) {
      std::span own(std::ranges::lower_bound(likely[row], first),
                    std::ranges::lower_bound(likely[row], first + chunk));
      if (own.empty()) continue;
      float* out = op.out + row * op.out_stride;
      parts.push_back({.matrix = low,
                       .x = op.input(row),
                       .out = out,
                       .rows = 1,
                       .width = op.width,
                       .norm = op.norm,
                       .epsilon = op.epsilon,
                       .residual = out,
                       .panels = own});
    }
  }
  Run(parts, threads);
}

void AddOutput(const Matrix& low, int64_t output, float* out) {
  thread_local Scratch scratch;
  float* rest = scratch.Get<float>(low.inputs);
  ReadOutput(low, output, rest);
  for (int64_t i = 0; i < low.inputs; ++i) out[i] += rest[i];
}

// Writes the entries of both halves of a kInt8 matrix, `size` bytes apart.
HLOSERVE_EXPORT int64_t hloserve_split(const Matrix* whole, int64_t threads, uint8_t* entries,
                                       int64_t size) {
  for (int i = 0; i < 2; ++i) {
    Matrix& half = *new (entries + i * size) Matrix{Codec::kInt4, whole->outputs, whole->inputs};
    WriteHalf(*whole, i == 0, threads, half);
    if (i == 1) half.rms = LowHalvesRms(*whole);
  }
  return 0;
}

}  // namespace hloserve
