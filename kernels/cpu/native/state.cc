#include "state.h"

#include <cmath>

#include "parallel.h"
#include "profile.h"
#include "rowwise.h"
#include "weights.h"

namespace hloserve {
namespace {

constexpr int kChannels = 192;  // of a convolution, in one task
constexpr int kStrip = 32;
constexpr int kWide = kRegisters > 16 ? kStrip / kLanes : 2;  // vectors that are held at once

float InverseNorm(const float* x, int64_t size) {
  return 1 / std::sqrt(SumOfSquares(x, size) + 1e-6f);
}

// What some columns of the state hold for `key`.
void Recall(const float* state, const float* key, int64_t size, float* recalled) {
  Floats sums[kWide] = {};
  for (int64_t i = 0; i < size; ++i, state += kStrip) {
    Prefetch(state, 4 * size * kStrip);  // the next task's strip
#pragma GCC unroll 8
    for (int c = 0; c < kWide; ++c) sums[c] = Fma(Load(state + c * kLanes), Splat(key[i]), sums[c]);
  }
  std::memcpy(recalled, sums, sizeof sums);
}

struct Token {
  const float *q, *k, *next_k;
  float decay;
};

// Decays some columns and adds k * change. On the way it reads them with q, and, as `Recall` would,
// with the next token's key.
void Update(const float* from, float* to, Token token, int64_t size, const float* change,
            float* out, float* recalled) {
  Floats changes[kWide], outs[kWide] = {}, sums[kWide] = {};
  std::memcpy(changes, change, sizeof changes);
  for (int64_t i = 0; i < size; ++i, from += kStrip, to += kStrip) {
#pragma GCC unroll 8
    for (int c = 0; c < kWide; ++c) {
      Floats state = Fma(Splat(token.k[i]), changes[c], Load(from + c * kLanes) * token.decay);
      Store(state, to + c * kLanes);
      outs[c] = Fma(state, Splat(token.q[i]), outs[c]);
      sums[c] = Fma(state, Splat(token.next_k[i]), sums[c]);
    }
  }
  std::memcpy(out, outs, sizeof outs);
  std::memcpy(recalled, sums, sizeof sums);
}

// The state moves from slot to slot as it is updated, and lies in scratch memory between them.
void RunStrip(const Delta& op, int64_t request, int64_t strip) {
  thread_local Scratch memory;
  int64_t size = op.key_dim, strips = op.value_dim / kStrip, head = strip / strips;
  int64_t first = op.query_starts[request], end = op.query_starts[request + 1];
  float* scratch = memory.Get<float>(size * kStrip);
  auto place = [&](int64_t slot) {
    return slot < 0 ? scratch : op.pool + (slot * op.heads * strips + strip) * size * kStrip;
  };
  int64_t key_column = head / (op.heads / op.key_heads) * size;
  auto row = [&](const Heads& from, int64_t t) {
    return from.data + std::min(t, end - 1) * from.stride;
  };
  auto q = [&](int64_t t) { return row(op.q, t) + key_column; };
  auto k = [&](int64_t t) { return row(op.k, t) + key_column; };
  if (first == end) return;
  if (op.reads[request] < 0) std::fill_n(scratch, size * kStrip, 0.f);
  float *state = place(op.reads[request]), recalled[kStrip], change[kStrip], out[kStrip];
  for (int c = 0; c < kStrip; c += kWide * kLanes) Recall(state + c, k(first), size, recalled + c);
  for (int64_t t = first; t < end; ++t) {
    int64_t at = t * op.heads + head, column = at * op.value_dim + strip % strips * kStrip;
    for (int64_t i = 0; i < size; i += kCacheLine / sizeof(float)) {
      __builtin_prefetch(q(t + 2) + i), __builtin_prefetch(k(t + 3) + i);
    }
    for (int c = 0; c < kStrip; c += kCacheLine / sizeof(float)) {
      __builtin_prefetch(row(op.v, t + 2) + strip * kStrip + c);
      __builtin_prefetch(op.out + column + c, 1);
    }
    Token token = {q(t), k(t), k(t + 1), op.decay[at]};
    float key_scale = op.corrects ? InverseNorm(token.k, size) : 1, *next = place(op.writes[t]);
    float query_scale = op.corrects ? InverseNorm(token.q, size) / std::sqrt(float(size)) : 1;
    float recall_scale = op.corrects ? token.decay * key_scale : 0;
    for (int c = 0; c < kStrip; c += kLanes) {
      Floats error = Load(row(op.v, t) + strip * kStrip + c) - Load(recalled + c) * recall_scale;
      Store(error * (op.rate[at] * key_scale), change + c);
    }
    for (int c = 0; c < kStrip; c += kWide * kLanes) {
      Update(state + c, next + c, token, size, change + c, out + c, recalled + c);
    }
    for (int c = 0; c < kStrip; c += kLanes)
      Store(Load(out + c) * query_scale, op.out + column + c);
    state = next;
  }
}

// Some channels of one request. Its past is copied first, since a token may overwrite that slot.
void Convolve(const Convolution& op, int64_t request, int64_t column) {
  thread_local Scratch memory;
  int64_t first = op.query_starts[request], kept = op.num_taps - 1, read = op.reads[request];
  int64_t width = std::min<int64_t>(op.channels - column, kChannels);
  float* past = memory.Get<float>(kept * kChannels);
  auto saved = [&](int64_t slot, int64_t i) {
    return op.pool + (slot * kept + i) * op.channels + column;
  };
  auto input = [&](int64_t t) {
    return t < first ? past + (t - first + kept) * kChannels : op.x + t * op.channels + column;
  };
  std::fill_n(past, kept * kChannels, 0.f);
  for (int64_t i = 0; i < kept && read >= 0; ++i)
    std::copy_n(saved(read, i), width, past + i * kChannels);
  for (int64_t t = first, end = op.query_starts[request + 1]; t < end; ++t) {
    for (int64_t c = 0, left = width; left > 0; c += kLanes, left -= kLanes) {
      __builtin_prefetch(input(std::min(t + 2, end - 1)) + c);
      Floats y = op.bias ? LoadUpTo(op.bias + column + c, left) : Floats{};
      for (int64_t i = 0; i <= kept; ++i) {
        Floats tap = LoadUpTo(op.taps + i * op.channels + column + c, left);
        y = Fma(tap, LoadUpTo(input(t - kept + i) + c, left), y);
      }
      if (op.has_silu) y = Gate(Activation::kSilu, y, Splat(1));
      StoreUpTo(y, op.out + t * op.channels + column + c, left);
    }
    for (int64_t i = 0; i < kept && op.writes[t] >= 0; ++i) {
      std::copy_n(input(t + 1 - kept + i), width, saved(op.writes[t], i));
    }
  }
}

void Check(const StateBatch& op) {
  int64_t rows = op.reads.size();
  Require(std::ssize(op.query_starts) == rows + 1 && op.num_requests >= 0 &&
              op.num_requests <= rows && op.query_starts[0] == 0,
          "request_distribution, query_start_loc and state_reads disagree");
  for (int64_t r = 0; r < op.num_requests; ++r) {
    Require(op.query_starts[r] <= op.query_starts[r + 1] && op.query_starts[r + 1] <= op.tokens,
            "query_start_loc is out of range");
  }
  for (auto slots :
       {op.reads.first(op.num_requests), op.writes.first(op.query_starts[op.num_requests])}) {
    for (int32_t slot : slots) Require(slot < op.num_slots, "a state's slot is out of range");
  }
}

}  // namespace

void Run(const Convolution& op) {
  Check(op);
  int64_t parts = CeilDiv(op.channels, kChannels);
  ParallelFor(op.threads, op.num_requests * parts,
              [&](int64_t task) { Convolve(op, task / parts, task % parts * kChannels); });
}

void Run(const Delta& op) {
  Require(op.key_heads > 0 && op.heads % op.key_heads == 0 && op.value_dim % kStrip == 0,
          "the heads do not suit the delta rule's kernel");
  Check(op);
  int64_t strips = op.heads * op.value_dim / kStrip;
  bytes_read += op.num_requests * strips * op.key_dim * kStrip * sizeof(float);
  ParallelFor(op.threads, op.num_requests * strips,
              [&](int64_t task) { RunStrip(op, task / strips, task % strips); });
}

}  // namespace hloserve
