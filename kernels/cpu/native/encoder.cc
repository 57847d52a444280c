#include "encoder.h"

#include <atomic>
#include <cfloat>
#include <cmath>
#include <tuple>
#include <utility>
#include <vector>

#include "parallel.h"
#include "weights.h"

namespace hloserve {
namespace {

// Lanes are queries, so keys and values are read where they lie, and no sum runs across lanes.
constexpr int kQueries = 2 * kLanes;
constexpr int kRows = 6;    // keys or features that share one reading of the queries or weights
constexpr int kSpan = 96;   // keys between two updates of the softmax
constexpr int kLong = 256;  // tokens of a request whose keys and values are worth gathering

struct Tile {
  int64_t first_token, length, first_query;  // the request's, and the first of its own in that
};

// sums[r] += the sum over i of a[r * row_stride + i * stride] * b[i], for rows of kQueries.
void AddProducts(const float* a, int64_t rows, int64_t row_stride, int64_t count, int64_t stride,
                 const Floats* b, Floats* sums) {
  for (int64_t left = rows, size; left > 0;
       left -= size, a += size * row_stride, sums += 2 * size) {
    size = left > kRows && left < 2 * kRows ? left / 2 : std::min<int64_t>(left, kRows);
    WithConstant<kRows>(size, [&]<int kCount>() {
      Floats held[2 * kCount];
#pragma GCC unroll 16
      for (int j = 0; j < 2 * kCount; ++j) held[j] = sums[j];
      for (int64_t i = 0; i < count; ++i) {
        Floats low = b[2 * i], high = b[2 * i + 1];
#pragma GCC unroll 8
        for (int r = 0; r < kCount; ++r) {
          Floats factor = Splat(a[r * row_stride + i * stride]);
          held[2 * r] = Fma(factor, low, held[2 * r]);
          held[2 * r + 1] = Fma(factor, high, held[2 * r + 1]);
        }
      }
#pragma GCC unroll 16
      for (int j = 0; j < 2 * kCount; ++j) sums[j] = held[j];
    });
  }
}

// One head's keys and values, from the request's first token on. In a wide row they fall into few
// of the cache's sets, so a thread gathers those of a long request, once for each `run`.
std::pair<Heads, Heads> KeysAndValues(const SelfAttention& op, const Tile& tile, int64_t kv_head,
                                      uint64_t run) {
  int64_t size = op.head_dim, stride = (CeilDiv(size, kCacheLine / 4) | 1) * kCacheLine / 4;
  auto own = [&](const Heads& all) {
    return Heads{all.data + tile.first_token * all.stride + kv_head * size, all.stride};
  };
  Heads k = own(op.k), v = own(op.v);
  if (tile.length < kLong || op.window > 0) return {k, v};
  thread_local Scratch scratch;
  thread_local std::tuple<uint64_t, int64_t, int64_t> held;
  float *keys = scratch.Get<float>(tile.length * (size + stride)),
        *values = keys + tile.length * size;
  if (std::tuple wanted{run, tile.first_token, kv_head}; std::exchange(held, wanted) != wanted) {
    for (int64_t i = 0; i < tile.length; ++i) {
      std::copy_n(k.data + i * k.stride, size, keys + i * size);
      std::copy_n(v.data + i * v.stride, size, values + i * stride);
    }
  }
  return {{keys, size}, {values, stride}};
}

void Attend(const SelfAttention& op, const Tile& tile, int64_t head, uint64_t run) {
  thread_local Scratch scratch;
  int64_t size = op.head_dim, count = std::min<int64_t>(kQueries, tile.length - tile.first_query);
  int64_t padded = RoundUp(size, kLanes);
  Floats *q = scratch.Get<Floats>(2 * (2 * padded + kSpan)), *mixed = q + 2 * padded;
  Floats* scores = mixed + 2 * padded;
  int64_t token = tile.first_token + tile.first_query;
  // Rows lie far apart, so ask for all of them before waiting for any.
  for (int64_t i = 0; i < count; ++i) {
    for (int64_t at = 0; at < 4 * size; at += kCacheLine) {
      __builtin_prefetch(op.q.data + (token + i) * op.q.stride + head * size + at / 4);
      Prefetch(op.out + ((token + i) * op.heads + head) * size, at);
    }
  }
  std::fill(mixed, scores, Floats{});
  for (int half = 0; half < 2; ++half) {
    for (int64_t d = 0; d < size; d += kLanes) {
      Floats square[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        int64_t row = token + std::min<int64_t>(half * kLanes + i, count - 1);
        square[i] = LoadUpTo(op.q.data + row * op.q.stride + head * size + d, size - d) * op.scale;
      }
      Transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) q[2 * (d + i) + half] = square[i];
    }
  }

  int32_t before = op.window > 0 ? std::min(op.window - 1, tile.length) : tile.length;
  int32_t after = op.is_causal ? 0 : before;
  bool is_masked = op.is_causal || before < tile.length;
  auto [k, v] = KeysAndValues(op, tile, head / (op.heads / op.kv_heads), run);
  int64_t end = std::min(tile.first_query + count + after, tile.length);
  Floats peak[2] = {Splat(-FLT_MAX), Splat(-FLT_MAX)}, total[2] = {};
  for (int64_t at = std::max<int64_t>(tile.first_query - before, 0); at < end; at += kSpan) {
    int64_t keys = std::min<int64_t>(kSpan, end - at);
    std::fill_n(scores, 2 * keys, Floats{});
    AddProducts(k.data + at * k.stride, keys, k.stride, size, 1, q, scores);
    for (int half = 0; half < 2; ++half) {
      Ints ahead = int32_t(at - tile.first_query - half * kLanes) - Iota<Ints>();
      Floats highest = peak[half], sum = {};
      for (int64_t i = half; is_masked && i < 2 * keys; i += 2, ahead += 1)
        scores[i] = ((ahead > after) | (ahead < -before)) ? Splat(-INFINITY) : scores[i];
      for (int64_t i = half; i < 2 * keys; i += 2) highest = Max(highest, scores[i]);
      for (int64_t i = half; i < 2 * keys; i += 2) sum += scores[i] = Exp(scores[i] - highest);
      Floats decay = Exp(peak[half] - highest);
      for (int64_t d = half; d < 2 * size; d += 2) mixed[d] *= decay;
      peak[half] = highest, total[half] = Fma(total[half], decay, sum);
    }
    AddProducts(v.data + at * v.stride, size, 1, keys, v.stride, scores, mixed);
  }
  for (int half = 0; half < 2; ++half) {
    Floats inverse = 1.f / total[half];
    for (int64_t d = 0; d < size; d += kLanes) {
      Floats square[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) square[i] = mixed[2 * (d + i) + half] * inverse;
      Transpose(square);
#pragma GCC unroll 16
      for (int i = 0, row = half * kLanes; i < kLanes; ++i, ++row) {
        if (row < count)
          StoreUpTo(square[i], op.out + ((token + row) * op.heads + head) * size + d, size - d);
      }
    }
  }
}

}  // namespace

void CheckStarts(std::span<const int32_t> query_starts, int64_t tokens) {
  Require(
      query_starts[0] == 0 && std::ranges::is_sorted(query_starts) && query_starts.back() <= tokens,
      "query_start_loc is out of range");
}

void Run(const SelfAttention& op) {
  static std::atomic<uint64_t> runs{0};
  uint64_t run = ++runs;
  std::vector<std::pair<Tile, int64_t>> tasks;
  for (size_t r = 0; r + 1 < op.query_starts.size(); ++r) {
    int64_t first = op.query_starts[r], length = op.query_starts[r + 1] - first;
    for (int64_t head = 0; head < op.heads && length > 0; ++head) {
      for (int64_t at = 0; at < length; at += kQueries)
        tasks.push_back({{first, length, at}, head});
    }
  }
  ParallelFor(op.threads, tasks.size(),
              [&](int64_t i) { Attend(op, tasks[i].first, tasks[i].second, run); });
}

}  // namespace hloserve
