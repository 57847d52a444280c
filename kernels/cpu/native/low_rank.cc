#include "low_rank.h"

#include <vector>

#include "parallel.h"

namespace hloserve {
namespace {

constexpr int kRanks = 8;  // of a chunk
// The rows of one adapter that share a reading of its weights.
constexpr int kRows = kRegisters > 16 ? 5 : 3;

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
// processor to fetch ahead, so this fetches the next slice meanwhile, from four places in turn.
HLOSERVE_INLINE void ForVectors(int64_t width, Slice next, auto step) {
  int64_t quarter = next.ranks * next.width / 2, fetched = 0,
          pace = CeilDiv(quarter * kLanes, width);
  for (int64_t at = 0, due = pace; at + kLanes <= width; at += kLanes, due += pace) {
    for (; fetched < due; fetched += kCacheLine) {
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) Prefetch(next.data, i * quarter + fetched);
    }
    step(at, kLanes);
  }
  if (width % kLanes) step(width - width % kLanes, width % kLanes);
}

// Some rows of inputs, and their terms. A term's vectors lie `spread` apart.
struct Tile {
  const float* x;
  float* terms;
  int64_t term_stride, spread;
};

// terms += x @ down.T @ up, for kCount ranks from `first` on.
template <int kTileRows, int kCount>
void AddLowRank(Tile tile, const Chunk& chunk, int64_t first, Slice soon, Slice later) {
  int64_t inputs = chunk.down.width, outputs = chunk.up.width;
  const uint16_t *down = chunk.down.data + first * inputs, *up = chunk.up.data + first * outputs;
  Floats sums[kCount][kTileRows] = {}, held[kTileRows];
  ForVectors(inputs, soon, [&](int64_t at, int64_t left) __attribute__((always_inline)) {
#pragma GCC unroll 8
    for (int r = 0; r < kTileRows; ++r) held[r] = LoadUpTo(tile.x + r * inputs + at, left);
#pragma GCC unroll 8
    for (int k = 0; k < kCount; ++k) {
      Floats weights = Widen(LoadUpTo<Halves>(down + k * inputs + at, left));
#pragma GCC unroll 8
      for (int r = 0; r < kTileRows; ++r) sums[k][r] = Fma(held[r], weights, sums[k][r]);
    }
  });
#pragma GCC unroll 32
  for (int i = 0; i < kCount * kTileRows; ++i) {
    Floats& sum = sums[i / kTileRows][i % kTileRows];
    sum = Splat(Sum(sum));
  }
  ForVectors(outputs, later, [&](int64_t at, int64_t left) __attribute__((always_inline)) {
    float* terms = tile.terms + chunk.first_output + at * tile.spread;
#pragma GCC unroll 8
    for (int r = 0; r < kTileRows; ++r) held[r] = LoadUpTo(terms + r * tile.term_stride, left);
#pragma GCC unroll 8
    for (int k = 0; k < kCount; ++k) {
      Floats weights = Widen(LoadUpTo<Halves>(up + k * outputs + at, left));
#pragma GCC unroll 8
      for (int r = 0; r < kTileRows; ++r) held[r] = Fma(sums[k][r], weights, held[r]);
    }
#pragma GCC unroll 8
    for (int r = 0; r < kTileRows; ++r) StoreUpTo(held[r], terms + r * tile.term_stride, left);
  });
}

// Ranks are added one by one, so how many go together changes no bit. `soon` and `later` are
// fetched meanwhile.
void AddChunk(Tile tile, int rows, const Chunk& chunk, Slice soon, Slice later) {
  WithConstant<kRows>(rows, [&]<int kTileRows>() {
    constexpr int kCount = kTileRows == 1 ? kRanks : kRanks / 2;
    int64_t first = 0;
    for (; first + kCount <= chunk.down.ranks; first += kCount) {
      AddLowRank<kTileRows, kCount>(tile, chunk, first, std::exchange(soon, {}),
                                    std::exchange(later, {}));
    }
    for (; first < chunk.down.ranks; ++first) AddLowRank<kTileRows, 1>(tile, chunk, first, {}, {});
  });
}

// An adapter's weights, in the order of their use. The base model has none.
void ListChunks(int64_t id, std::span<const Part> parts, int64_t inputs,
                std::vector<Chunk>& chunks) {
  for (const Part& part : id > 0 ? parts : parts.first(0)) {
    for (int64_t at = part.ends[id - 1], end = part.ends[id]; at < end; at += kRanks) {
      int64_t ranks = std::min<int64_t>(kRanks, end - at);
      chunks.push_back({{part.down + at * inputs, ranks, inputs},
                        {part.up + at * part.outputs, ranks, part.outputs},
                        part.first_output});
    }
  }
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
  const float** rows = row_memory.Get<const float*>(op.rows);
  float* terms = term_memory.Get<float>(op.rows * width);
  std::vector<int64_t> starts = {0};  // of tiles of rows
  for (int64_t row = 0; row < op.rows; ++row) {
    if (row + 1 == op.rows || ids[row + 1] != ids[row] || row + 1 - starts.back() == kRows)
      starts.push_back(row + 1);
  }
  ParallelFor(threads, starts.size() - 1, [&](int64_t task) {
    thread_local Scratch scratch;
    int64_t first = starts[task], end = starts[task + 1], id = ids[first];
    thread_local std::vector<Chunk> chunks;
    chunks.clear();
    ListChunks(id, parts, inputs, chunks);
    size_t count = chunks.size();
    for (int64_t row = first; row < end; ++row) rows[row] = count ? terms + row * width : nullptr;
    if (count == 0) return;
    float* x = scratch.Get<float>(kRows * inputs);
    for (int64_t row = first; row < end; ++row) op.CopyInput(row, x + (row - first) * inputs);
    Tile tile = {x, terms + first * width, width, op.activation == Activation::kNone ? 1 : 2};
    std::fill_n(tile.terms, (end - first) * width, 0.f);
    bool is_cold = first == 0 || ids[first - 1] != id;
    if (end < op.rows && ids[end] != id) ListChunks(ids[end], parts, inputs, chunks);
    chunks.resize(count + 1);
    for (size_t i = 0; i < count; ++i) {
      AddChunk(tile, end - first, chunks[i], is_cold ? chunks[i].up : Slice(),
               is_cold || i + 1 == count ? chunks[i + 1].down : Slice());
    }
  });
  op.terms = rows;
}

}  // namespace hloserve
