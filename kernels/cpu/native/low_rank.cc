#include "low_rank.h"

#include <vector>

#include "parallel.h"

namespace hloserve {
namespace {

constexpr int kRanks = 8;  // that share one reading of a row and of its term

// Some rows of `down` or `up`.
struct Slice {
  const uint16_t* data = nullptr;
  int64_t ranks = 0, width = 0;
};

struct Part {
  int64_t outputs, first_output;
  const float* ends;
  const uint16_t *down, *up;
};

struct Chunk {
  Slice down, up;
  int64_t first_output;
};

// Calls `step(at, left)` for each vector of a slice's width. Its rows are too short for the
// processor to fetch ahead, so this fetches the next slice meanwhile, from both of its halves.
HLOSERVE_INLINE void ForVectors(int64_t width, Slice next, auto step) {
  int64_t half = next.ranks * next.width, fetched = 0, pace = CeilDiv(half * kLanes, width);
  for (int64_t at = 0, due = pace; at + kLanes <= width; at += kLanes, due += pace) {
    for (; fetched < due; fetched += kCacheLine)
      Prefetch(next.data, fetched), Prefetch(next.data, half + fetched);
    step(at, kLanes);
  }
  if (width % kLanes) step(width - width % kLanes, width % kLanes);
}

// out += x @ down.T @ up. The vectors of `out` lie `spread` apart.
template <int kCount>
void AddLowRank(const float* x, Slice down, Slice up, bool is_cold, Slice next, int64_t spread,
                float* out) {
  Floats sums[kCount] = {};
  ForVectors(down.width, is_cold ? up : Slice(),
             [&](int64_t at, int64_t left) __attribute__((always_inline)) {
               Floats values = LoadUpTo(x + at, left);
#pragma GCC unroll 8
               for (int r = 0; r < kCount; ++r)
                 sums[r] =
                     Fma(values, Widen(LoadUpTo<Halves>(down.data + r * down.width + at, left)),
                         sums[r]);
             });
#pragma GCC unroll 8
  for (int r = 0; r < kCount; ++r) sums[r] = Splat(Sum(sums[r]));
  ForVectors(up.width, next, [&](int64_t at, int64_t left) __attribute__((always_inline)) {
    Floats values = LoadUpTo(out + at * spread, left);
#pragma GCC unroll 8
    for (int r = 0; r < kCount; ++r)
      values = Fma(sums[r], Widen(LoadUpTo<Halves>(up.data + r * up.width + at, left)), values);
    StoreUpTo(values, out + at * spread, left);
  });
}

// An adapter's weights, in the order of their use.
std::vector<Chunk> ChunksOf(int64_t id, std::span<const Part> parts, int64_t inputs) {
  std::vector<Chunk> chunks;
  for (const Part& part : parts) {
    for (int64_t at = part.ends[id - 1], end = part.ends[id]; at < end; at += kRanks) {
      int64_t ranks = std::min<int64_t>(kRanks, end - at);
      chunks.push_back({{part.down + at * inputs, ranks, inputs},
                        {part.up + at * part.outputs, ranks, part.outputs},
                        part.first_output});
    }
  }
  return chunks;
}

std::vector<Part> ReadParts(const Adapters& adapters, const Linear& op) {
  std::vector<Part> parts;
  bool is_gated = op.activation != Activation::kNone;
  for (int64_t p = 0, first_output = 0; p < adapters.num_parts; ++p) {
    int64_t index = adapters.first + 3 * p;
    const float *sizes = adapters.weights.vector(index, 1 + adapters.num_ids), *ends = sizes + 1;
    int64_t outputs = sizes[0], ranks = ends[adapters.num_ids - 1];
    Require(ends[0] == 0 && std::is_sorted(ends, ends + adapters.num_ids) && outputs > 0 &&
                (is_gated ? p < 2 && outputs == op.width : first_output + outputs <= op.width),
            "an adapter's sizes are wrong");
    auto halves = [&](int64_t at, int64_t width) {
      return reinterpret_cast<const uint16_t*>(
          adapters.weights.vector(index + at, CeilDiv(ranks * width, 2)));
    };
    parts.push_back({outputs, first_output, ends, halves(1, op.matrix.inputs), halves(2, outputs)});
    first_output += is_gated ? kLanes : outputs;
  }
  return parts;
}

}  // namespace

void ComputeTerms(const Adapters& adapters, Linear& op, int threads) {
  thread_local Scratch row_memory, term_memory;
  std::span ids(adapters.ids, op.rows);
  for (int32_t id : ids)
    Require(id >= 0 && id < adapters.num_ids, "adapter_ids has an id out of range");
  if (std::ranges::count(ids, 0) == op.rows) return;
  std::vector<Part> parts = ReadParts(adapters, op);
  int64_t inputs = op.matrix.inputs, width = op.matrix.num_panels() * kPanel;
  std::vector<std::vector<Chunk>> chunks(adapters.num_ids);
  for (int32_t id : ids) {
    if (id > 0 && chunks[id].empty()) chunks[id] = ChunksOf(id, parts, inputs);
  }
  const float** rows = row_memory.Get<const float*>(op.rows);
  float* terms = term_memory.Get<float>(op.rows * width);
  ParallelFor(threads, op.rows, [&](int64_t row) {
    thread_local Scratch scratch;
    float *x = scratch.Get<float>(inputs), *term = terms + row * width;
    const std::vector<Chunk>& own = chunks[ids[row]];
    rows[row] = own.empty() ? nullptr : term;
    if (own.empty()) return;
    op.CopyInput(row, x);
    std::fill_n(term, width, 0.f);
    bool is_cold = row == 0 || ids[row - 1] != ids[row];
    const auto& after = chunks[row + 1 < op.rows && ids[row + 1] != ids[row] ? ids[row + 1] : 0];
    for (size_t i = 0; i < own.size(); ++i) {
      Slice next = is_cold && i + 1 < own.size() ? own[i + 1].down : Slice();
      if (i + 1 == own.size() && !after.empty()) next = after[0].down;
      WithConstant<kRanks>(own[i].down.ranks, [&]<int kCount>() {
        AddLowRank<kCount>(x, own[i].down, own[i].up, is_cold, next,
                           op.activation == Activation::kNone ? 1 : 2, term + own[i].first_output);
      });
    }
  });
  op.terms = rows;
}

}  // namespace hloserve
