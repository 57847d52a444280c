#include "linear.h"

#include "parallel.h"
#include "system.h"
#include "tiles.h"

namespace hloserve {
namespace {

constexpr int kPrefetchDistance = 4096;  // bytes, in each stream
constexpr int kExpandAbove = 32;         // rows; past this, decoding a panel once to f32 pays

// Rows, cut into tiles of nearly equal size.
struct Tiling {
  int64_t rows, count;
  Tiling(int64_t rows, int most) : rows(rows), count(CeilDiv(rows, most)) {}
  int64_t start(int64_t tile) const { return rows * tile / count; }
  int size(int64_t tile) const { return start(tile + 1) - start(tile); }
};

void Convert(float* values, FloatInputs& out) { std::memcpy(&out, values, sizeof out); }

void Convert(float* values, QuantInputs& out) {
  using Chars = int8_t __attribute__((vector_size(kLanes)));
  Hadamard(values);
  Floats peak = {}, total = {};
  for (int i = 0; i < kQuantGroup; i += kLanes)
    peak = Max(peak, Max(Load(values + i), -Load(values + i)));
  out.scale = Largest(peak) / 127;  // the transform has spread any NaN to every value
  float inverse = out.scale > 0 ? 1 / out.scale : 0;
  for (int i = 0; i < kQuantGroup; i += kLanes) {
    Ints levels = Round(Load(values + i) * inverse);
    Store(__builtin_convertvector(levels, Chars), &out.quads[i / 4]);
    total += __builtin_convertvector(levels, Floats);
  }
  out.start = Round(Splat(Sum(total)))[0] * uint32_t(-kWeightOffset);
}

template <class R>
const Inputs<R>* PrepareInputs(const Linear& op, Tiling tiles) {
  thread_local Scratch prepared;
  int64_t inputs = op.matrix.inputs, depth = op.matrix.depth(), groups = depth / R::kGroup;
  auto* all = prepared.Get<Inputs<R>>(op.rows * groups);
  ParallelFor(ThreadsFor(op.threads, op.rows * depth), tiles.count, [&](int64_t tile) {
    thread_local Scratch scratch;
    float* row = scratch.Get<float>(depth);
    int64_t first = tiles.start(tile), rows = tiles.size(tile);
    for (int r = 0; r < rows; ++r) {
      RmsNorm(op.x + (first + r) * inputs, op.norm, op.epsilon, inputs, row);
      std::fill(row + inputs, row + depth, 0.f);  // for each row, since Convert turns it in place
      Inputs<R>* out = all + first * groups + r;
      for (int64_t g = 0; g < groups; ++g) Convert(row + g * R::kGroup, out[g * rows]);
    }
  });
  return all;
}

void Finish(const Linear& op, int64_t panel, int64_t first_row, int rows, const Floats* sums) {
  auto write = [&](Floats value, int64_t row, int64_t column) __attribute__((always_inline)) {
    int64_t at = row * op.width + column, left = op.width - column;
    if (left <= 0) return;
    if (op.residual) value += LoadUpTo(op.residual + at, left);
    StoreUpTo(value, op.out + at, left);
  };
  for (int r = 0; r < rows; ++r) {
    Floats left = sums[2 * r], right = sums[2 * r + 1];
    if (op.bias) {
      int64_t at = panel * kPanel, count = op.matrix.outputs - at;
      left += LoadUpTo(op.bias + at, count);
      if (count > kLanes) right += LoadUpTo(op.bias + at + kLanes, count - kLanes);
    }
    if (op.activation == Activation::kNone) {
      write(left, first_row + r, panel * kPanel);
      write(right, first_row + r, panel * kPanel + kLanes);
    } else {
      write(Gate(op.activation, left, right), first_row + r, panel * kLanes);
    }
  }
}

// One tile of rows: each weight is used once, so the work is reading them.
template <class R, int kRows>
void MultiplyStreaming(const Linear& op) {
  constexpr int kStreams = StreamsFor<R>(kRows);
  const Inputs<R>* x = PrepareInputs<R>(op, Tiling(kRows, kRows));
  int64_t panels = op.matrix.num_panels(), groups = op.matrix.depth() / R::kGroup;
  int64_t shares = std::min<int64_t>(op.threads, panels);
  int64_t steps = CeilDiv(CeilDiv(panels, shares), kStreams);
  Lookahead ahead = {.offset = kPrefetchDistance, .drift = 0, .bypasses_cache = CanBypassCache()};
  // A thread's share of panels is cut into runs of `steps`, and it walks the runs side by side.
  ParallelFor(shares, shares * steps, [&](int64_t task) {
    int64_t share = task / steps, first = panels * share / shares + task % steps;
    int streams = CeilDiv(panels * (share + 1) / shares - first, steps);
    if (streams <= 0) return;
    const uint8_t* starts[kStreams];
    for (int s = 0; s < streams; ++s) starts[s] = op.matrix.panel(first + s * steps);
    Floats sums[kStreams][kRows * 2];
    WithConstant<kStreams>(streams, [&]<int kCount>() {
      MultiplyTile<R, kRows, kCount>(starts, x, groups, ahead, sums[0]);
    });
    for (int s = 0; s < streams; ++s) Finish(op, first + s * steps, 0, kRows, sums[s]);
  });
}

template <class R>
const uint8_t* Expand(const uint8_t* panel, int64_t depth) {
  thread_local Scratch scratch;
  Floats *start = scratch.Get<Floats>(2 * depth), *out = start;
  R reader;
  reader.Open(panel);
  for (int64_t g = 0; g < depth / R::kGroup; ++g, out += 2 * R::kGroup) {
    reader.Read(
        [&](int i, Floats left, Floats right) { out[2 * i] = left, out[2 * i + 1] = right; });
  }
  return reinterpret_cast<const uint8_t*>(start);
}

// Several tiles of rows: a panel stored for `Stored` stays in cache, as `R` reads it, while the
// next one is fetched evenly behind the arithmetic.
template <class Stored, class R>
void MultiplyCached(const Linear& op) {
  Tiling tiles(op.rows, kTileRows<R>);
  const Inputs<R>* x = PrepareInputs<R>(op, tiles);
  int64_t groups = op.matrix.depth() / R::kGroup;
  int64_t fetched = CeilDiv(Stored::kGroupBytes, tiles.count);  // bytes, for each group of a tile
  ParallelFor(op.threads, op.matrix.num_panels(), [&](int64_t panel) {
    const uint8_t* start = op.matrix.panel(panel);
    if constexpr (!std::is_same_v<Stored, R>) start = Expand<Stored>(start, op.matrix.depth());
    intptr_t next = intptr_t(op.matrix.panel(panel + 1)) - intptr_t(start);
    for (int64_t tile = 0; tile < tiles.count; ++tile) {
      Lookahead ahead = {next + tile * groups * fetched, fetched - R::kGroupBytes};
      Floats sums[kTileRows<R> * 2];
      WithConstant<kTileRows<R>>(tiles.size(tile), [&]<int kRows>() {
        MultiplyTile<R, kRows, 1>(&start, x + tiles.start(tile) * groups, groups, ahead, sums);
      });
      Finish(op, panel, tiles.start(tile), tiles.size(tile), sums);
    }
  });
}

}  // namespace

void Run(const Linear& op) {
  Require(op.matrix.outputs == MatrixOutputs(op.activation, op.width),
          "a packed weight's shape does not match its result");
  if (op.rows == 0) return;
  WithReader(op.matrix.codec, [&]<class R>() {
    if (op.rows <= kTileRows<R>) {
      return WithConstant<kTileRows<R>>(op.rows,
                                        [&]<int kRows>() { MultiplyStreaming<R, kRows>(op); });
    }
    if constexpr (!R::kQuantized) {
      if (op.rows > kExpandAbove) return MultiplyCached<R, F32Reader>(op);
    }
    MultiplyCached<R, R>(op);
  });
}

void ReadOutput(const Matrix& matrix, int64_t output, float* out) {
  int lane = output % kLanes;
  bool is_right = output % kPanel >= kLanes;
  WithReader(matrix.codec, [&]<class R>() {
    R reader;
    reader.Open(matrix.panel(output / kPanel));
    for (int64_t first = 0; first < matrix.inputs; first += R::kGroup) {
      float values[R::kGroup];
      if constexpr (R::kQuantized) {
        Words scales = reader.template At<Words>(0);
        float scale = (is_right ? HighBf16(scales) : LowBf16(scales))[lane];
        reader.Read([&](int i, Bytes left, Bytes right) {
          for (int j = 0; j < 4; ++j) {
            values[4 * i + j] =
                int8_t((is_right ? right : left)[4 * lane + j] - kWeightOffset) * scale;
          }
        });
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
