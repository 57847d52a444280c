#include "linear.h"

#include <vector>

#include "parallel.h"
#include "profile.h"
#include "tiles.h"
#include "watch.h"

namespace hloserve {
namespace {

constexpr int kBlockInputs = 1024;  // of a panel, that are expanded at once
// Past this many bytes of activations, a task takes several panels through each block of them.
constexpr int kCachedInputBytes = 4 << 20, kMaxPanels = 8;
constexpr int kSmallMatrixBytes = 8 << 20, kBlockBytes = 256 << 10, kLeastBlockRows = 48;

// Rows, cut into a first tile of a given size, if any, and then into tiles of nearly equal size.
struct Tiling {
  int64_t rows, lead, count;
  Tiling(int64_t rows, int most, int lead = 0)
      : rows(rows), lead(lead), count(CeilDiv(rows - lead, most) + (lead > 0)) {}
  int64_t start(int64_t tile) const {
    if (lead == 0 || tile == 0) return rows * tile / count;
    return lead + (rows - lead) * (tile - 1) / (count - 1);
  }
  int size(int64_t tile) const { return start(tile + 1) - start(tile); }
};

// One matmul, as tasks of two kinds: a tile of activations to prepare, and panels to multiply.
struct Work {
  Linear op;
  Tiling tiles;
  void (*prepare)(const Work&, int64_t tile);
  void (*multiply)(const Work&, int64_t task);
  int64_t input_bytes, num_tasks, shares = 1;
  void* inputs = nullptr;
};

template <class R>
void Prepare(const Work& work, int64_t tile) {
  thread_local Scratch scratch;
  const Linear& op = work.op;
  int64_t inputs = op.matrix.inputs, depth = op.matrix.depth(), groups = depth / R::kGroup;
  int64_t first = work.tiles.start(tile), rows = work.tiles.size(tile);
  float* row = scratch.Get<float>(depth);
  for (int r = 0; r < rows; ++r) {
    std::fill(row + inputs, row + depth, 0.f);
    const float* x = op.norm || inputs < depth ? op.CopyInput(first + r, row) : op.input(first + r);
    ConvertRow<R>(x, op.matrix, row, static_cast<Inputs<R>*>(work.inputs) + first * groups + r,
                  rows);
  }
}

// With kWhole, the panel has all of its outputs.
template <bool kWhole>
void FinishAs(const Linear& op, int64_t panel, int64_t first_row, int rows, const Floats* sums) {
  // Stores could alias `op`, so its fields are read once.
  Activation gated = op.activation, ungated = op.ungated;
  int64_t stride = op.out_stride, column = panel * (gated == Activation::kNone ? kPanel : kLanes);
  int64_t left = kWhole ? kPanel : op.width - column, first = first_row * stride + column;
  float* out = op.out + first;
  const float* residual = op.residual ? op.residual + first : nullptr;
  const float* const* terms = op.terms ? op.terms + first_row : nullptr;
  auto bias = [&](int64_t at) __attribute__((always_inline)) {
    return op.bias ? LoadUpTo(op.bias + at, kWhole ? kLanes : op.matrix.outputs - at) : Floats{};
  };
  Floats bias_a = bias(panel * kPanel), bias_b = bias(panel * kPanel + kLanes);
  auto write = [&](Floats value, int64_t at, int64_t count) __attribute__((always_inline)) {
    if (count <= 0) return;
    StoreUpTo(residual ? value + LoadUpTo(residual + at, count) : value, out + at, count);
  };
  for (int r = 0; r < rows; ++r) {
    Floats a = sums[2 * r] + bias_a, b = sums[2 * r + 1] + bias_b;
    if (terms && terms[r])
      a += Load(terms[r] + panel * kPanel), b += Load(terms[r] + panel * kPanel + kLanes);
    if (ungated != Activation::kNone)
      a = Gate(ungated, a, Splat(1)), b = Gate(ungated, b, Splat(1));
    if (gated != Activation::kNone) {
      write(Gate(gated, a, b), r * stride, left);
    } else {
      write(a, r * stride, left), write(b, r * stride + kLanes, left - kLanes);
    }
  }
}

void Finish(const Linear& op, int64_t panel, int64_t first_row, int rows, const Floats* sums) {
  bool is_last = panel + 1 == op.matrix.num_panels();
  (is_last ? FinishAs<false> : FinishAs<true>)(op, panel, first_row, rows, sums);
}

// Results lie far apart, so each row's are a miss that the arithmetic can hide.
void PrefetchResults(const Linear& op, int64_t panel, int64_t first_row, int rows) {
  int64_t width = op.activation == Activation::kNone ? kPanel : kLanes;
  for (int64_t row = first_row; row < first_row + rows; ++row) {
    if (op.terms && op.terms[row]) __builtin_prefetch(op.terms[row] + panel * kPanel);
    for (int64_t at = panel * width; at < std::min((panel + 1) * width, op.width); at += 16) {
      __builtin_prefetch(op.out + row * op.out_stride + at, 1);
      if (op.residual) __builtin_prefetch(op.residual + row * op.out_stride + at);
    }
  }
}

// One tile of rows: each weight is used once, so the work is reading them. A thread's share of the
// panels is cut into runs of `steps`, and it walks the runs side by side.
template <class R, int kRows>
void MultiplyStreaming(const Work& work, int64_t task) {
  constexpr int kStreams = StreamsFor(kRows);
  const Linear& op = work.op;
  uint32_t steps = uint32_t(work.num_tasks) / uint32_t(work.shares), share = uint32_t(task) / steps;
  int64_t panels = op.num_panels(), first = panels * share / work.shares + task - share * steps;
  int streams = CeilDiv(panels * (share + 1) / work.shares - first, steps);
  if (streams <= 0) return;
  R readers[kStreams];
  // Spare streams repeat the last one, which costs no reading.
  for (int s = 0; s < kStreams; ++s)
    readers[s].Open(op.matrix, op.panel(first + std::min(s, streams - 1) * steps));
  Floats sums[kStreams][kRows * 2] = {};
  constexpr bool kIsLight = R::kQuantized && !R::kStored && kStreams > 1;
  using Ahead = std::conditional_t<kIsLight && (kVectorBytes < kCacheLine), Unaided, Streaming>;
  MultiplyTile<R, kRows, kStreams>(readers, static_cast<const Inputs<R>*>(work.inputs),
                                   op.matrix.depth() / R::kGroup, Ahead(kRows), sums[0]);
  for (int s = 0; s < streams; ++s) Finish(op, op.panel(first + s * steps), 0, kRows, sums[s]);
}

template <class R>
constexpr bool kExpands = !std::is_same_v<R, typename R::Expanded>;

// Several tiles of rows: the first expands a block of a panel, which stays in cache for the others,
// while the next block is fetched evenly behind them. A sum goes on from block to block.
template <class R>
void MultiplyCached(const Work& work, int64_t task) {
  using Expanded = typename R::Expanded;
  thread_local Scratch sums_memory, weights_memory;
  const Linear& op = work.op;
  int64_t panels = op.matrix.num_panels(), groups = op.matrix.depth() / R::kGroup;
  int64_t first = panels * task / work.num_tasks;
  int64_t count = panels * (task + 1) / work.num_tasks - first;
  R readers[kMaxPanels];
  for (int p = 0; p < count; ++p) readers[p].Open(op.matrix, first + p);
  Floats* all_sums = sums_memory.Get<Floats>(count * op.rows * 2);
  auto* block = weights_memory.Get<uint8_t>(kBlockInputs / R::kGroup * Expanded::kGroupBytes);
  Tiling tiles = work.tiles, blocks(groups, kBlockInputs / R::kGroup);
  for (int64_t i = 0; i < blocks.count * count; ++i) {
    int64_t p = i % count, from = blocks.start(i / count), size = blocks.size(i / count);
    bool is_last = from + size == groups;
    const uint8_t *weights = kExpands<R> ? block : readers[p].data,
                  *next = readers[(p + 1) % count].data;
    if (count == 1 || i + 1 == blocks.count * count)
      next = readers[p].data + readers[p].BytesOf(size);
    Trickle ahead = {reinterpret_cast<uintptr_t>(next),
                     CeilDiv(readers[p].BytesOf(size), size * tiles.count)};
    for (int64_t tile = 0, start = 0, rows; tile < tiles.count; ++tile, start += rows) {
      rows = tiles.start(tile + 1) - start;
      Floats* sums = all_sums + (p * op.rows + start) * 2;
      auto* x = static_cast<const Inputs<R>*>(work.inputs) + start * groups + from * rows;
      ahead.next_inputs = reinterpret_cast<uintptr_t>(x) + rows * groups * sizeof *x;
      if (from == 0) std::fill_n(sums, 2 * rows, Floats{});
      if (is_last) PrefetchResults(op, first + p, start, rows);
      if (kExpands<R> && tile == 0) {
        MultiplyTile<R, kExpandingRows<R>, 1, kExpands<R>>(&readers[p], x, size, ahead, sums,
                                                           block);
      } else {
        Expanded expanded;
        expanded.data = weights;
        WithConstant<kTileRows<Expanded>>(rows, [&]<int kRows>() {
          MultiplyTile<Expanded, kRows, 1>(&expanded, x, size, ahead, sums);
        });
      }
      if (is_last) Finish(op, first + p, start, rows, sums);
      ahead.next += size * ahead.bytes;
    }
    if (!kExpands<R>) readers[p].data += size * R::kGroupBytes;
  }
}

template <class R>
int64_t InputBytes(const Linear& op) {
  return RoundUp(op.rows * op.matrix.depth() / R::kGroup * sizeof(Inputs<R>), kCacheLine);
}

// `threads` is how many are likely to work on this matmul.
template <class R>
Work Plan(const Linear& op, int threads) {
  using Expanded = typename R::Expanded;
  int64_t panels = op.num_panels(), bytes = InputBytes<R>(op);
  if (op.rows > kStreamingRows<R>) {
    int64_t most = bytes > kCachedInputBytes ? kMaxPanels : 1;
    int64_t tasks = std::min(std::max<int64_t>(CeilDiv(panels, most), 8 * threads), panels);
    Tiling tiles(op.rows, kTileRows<Expanded>, kExpands<R> ? kExpandingRows<R> : 0);
    return {op, tiles, Prepare<Expanded>, MultiplyCached<R>, bytes, tasks};
  }
  Work work = {op, Tiling(op.rows, op.rows), Prepare<Expanded>, nullptr, bytes, 0};
  work.shares = std::min<int64_t>(threads, panels);
  WithConstant<kStreamingRows<R>>(op.rows, [&]<int kRows>() {
    work.multiply = MultiplyStreaming<R, kRows>;
    work.num_tasks = work.shares * CeilDiv(CeilDiv(panels, work.shares), StreamsFor(kRows));
  });
  return work;
}

// A small matrix that needs no expanding is cheap to read again. So many rows are cut into blocks
// that stay in the cache of one thread, which then also wrote them in the kernel before.
template <class R>
int64_t RowBlocks(const Linear& op, int threads) {
  if (kExpands<R> || op.matrix.bytes(op.matrix.num_panels()) > kSmallMatrixBytes) return 1;
  int64_t blocks = RoundUp(CeilDiv(InputBytes<R>(op), kBlockBytes), threads);
  return std::clamp<int64_t>(op.rows / kLeastBlockRows, 1, blocks);
}

// Runs `count(work)` tasks of each work, all in one loop.
void ForAll(int threads, std::span<const Work> works, auto count, auto run) {
  thread_local std::vector<int64_t> storage;
  std::vector<int64_t>& ends = storage;  // the other threads must see this one's
  ends.assign(1, 0);
  for (const Work& work : works) ends.push_back(ends.back() + count(work));
  ParallelFor(threads, ends.back(), [&](int64_t task) {
    int64_t index = std::ranges::upper_bound(ends, task) - ends.begin() - 1;
    run(works[index], task - ends[index]);
  });
}

}  // namespace

void Run(std::span<const Linear> ops, int threads) {
  thread_local Scratch scratch;
  thread_local std::vector<Work> works;
  works.clear();
  int64_t input_bytes = 0, num_inputs = 0;
  for (const Linear& op : ops) {
    Require(op.matrix.outputs == MatrixOutputs(op.activation, op.width),
            "a packed weight's shape does not match its result");
    if (op.rows == 0) continue;
    Show(op);
    WithReader(op.matrix.codec, [&]<class R>() {
      int own = CeilDiv(threads, ops.size());
      for (int64_t i = 0, blocks = RowBlocks<R>(op, own); i < blocks; ++i) {
        Linear block = op.Rows(op.rows * i / blocks, op.rows * (i + 1) / blocks);
        works.push_back(Plan<R>(block, CeilDiv(own, blocks)));
        input_bytes += works.back().input_bytes;
      }
    });
    num_inputs += op.rows * op.matrix.depth();
    bytes_read += op.matrix.bytes(op.num_panels());
  }
  uint8_t* inputs = scratch.Get<uint8_t>(input_bytes);
  for (Work& work : works) work.inputs = std::exchange(inputs, inputs + work.input_bytes);
  ForAll(
      ThreadsFor(threads, num_inputs), works, [](const Work& work) { return work.tiles.count; },
      [](const Work& work, int64_t tile) { work.prepare(work, tile); });
  ForAll(
      threads, works, [](const Work& work) { return work.num_tasks; },
      [](const Work& work, int64_t task) { work.multiply(work, task); });
}

void ReadOutput(const Matrix& matrix, int64_t output, float* out) {
  int lane = output % kLanes;
  bool is_right = output % kPanel >= kLanes;
  WithReader(matrix.codec, [&]<class R>() {
    R reader;
    reader.Open(matrix, output / kPanel);
    for (int64_t first = 0; first < matrix.inputs; first += R::kGroup) {
      float values[R::kGroup];
      if constexpr (R::kQuantized && R::kStored) {
        using Levels = typename R::Expanded;
        auto use = [&](int i, Bytes left, Bytes right) {
          for (int j = 0; j < 4; ++j) {
            int level = int8_t((is_right ? right : left)[4 * lane + j] - Levels::kCentre);
            values[4 * i + j] = level + R::kMiddle - reader.form->zero;
          }
        };
        reader.ReadStored([](const uint8_t*, int) {}, use,
                          [&](Line line) {
                            for (float& v : values)
                              v = v * line.scale[is_right][lane] + line.offset[is_right][lane];
                          });
      } else if constexpr (R::kQuantized) {
        Words scales = reader.template At<Words>(0);
        float scale = (is_right ? HighBf16(scales) : LowBf16(scales))[lane];
        Words quads[R::kGroup / 4 / kLanes];
#pragma GCC unroll 16
        for (int i = 0; i < R::kGroup / 4; ++i)
          quads[i / kLanes][i % kLanes] = ((Words)reader.Part(i, is_right))[lane];
        for (int i = 0; i < R::kGroup / kLanes; ++i)
          Store(LevelsOf<R>(quads[i / 4], i % 4) * scale,
                values + QuantInput(i / 4 * kLanes, i % 4));
        reader.data += R::kGroupBytes;
        Hadamard(values);
      } else {
        reader.Read(
            [&](int i, Floats left, Floats right) { values[i] = (is_right ? right : left)[lane]; });
      }
      std::copy_n(values, std::min<int64_t>(R::kGroup, matrix.inputs - first), out + first);
    }
  });
}

}  // namespace hloserve
