#include "attention.h"

#include <vector>

#include "parallel.h"
#include "rowwise.h"
#include "weights.h"

namespace hloserve {
namespace {

constexpr int kKeyTile = 16;  // positions whose keys are interleaved
constexpr int kRows = 6;      // queries that share one reading of a KV head
constexpr int kVectors = kRegisters / 8, kChunk = kVectors * kLanes;

// One KV head of one request.
class Sequence {
 public:
  Sequence(const Attention& op, int64_t request, int64_t head)
      : first_token(op.query_starts[request]),
        tokens(op.query_starts[request + 1] - first_token),
        first_position(op.seq_lens[request] - tokens),
        head(head),
        op_(op),
        blocks_(op.block_tables.data() + request * (op.block_tables.size() / op.seq_lens.size())) {}

  uint16_t* keys(int64_t position) const {
    int64_t offset = uint32_t(position) % uint32_t(op_.block_size);
    return Block(position) + offset / kKeyTile * kKeyTile * op_.head_dim + offset % kKeyTile;
  }

  uint16_t* values(int64_t position) const {
    int64_t offset = uint32_t(position) % uint32_t(op_.block_size);
    return Block(position) + (op_.block_size + offset) * op_.head_dim;
  }

  const int64_t first_token, tokens, first_position, head;

 private:
  uint16_t* Block(int64_t position) const {
    int64_t block = blocks_[uint32_t(position) / uint32_t(op_.block_size)];
    return op_.pool + (block * op_.kv_heads + head) * 2 * op_.block_size * op_.head_dim;
  }

  const Attention& op_;
  const int32_t* blocks_;
};

void PrepareHead(const Attention& op, const Heads& from, int64_t token, int64_t head, float* out) {
  RmsNorm(from.data + token * from.stride + head * op.head_dim, from.norm, op.epsilon, op.head_dim,
          out);
  if (op.rotary) Rotate(out, op.rotary + token * op.head_dim, op.head_dim, out);
}

// What is not finite becomes NaN, so that it reaches the logits and fails its request.
Halves Saturate(Floats v) {
  return Narrow(v - v == 0 ? Min(Max(v, Splat(-65504.f)), Splat(65504.f)) : Splat(NAN));
}

void WriteKv(const Attention& op, const Sequence& sequence) {
  thread_local Scratch scratch;
  float* key = scratch.Get<float>(op.head_dim);
  for (int64_t i = 0; i < sequence.tokens; ++i) {
    int64_t token = sequence.first_token + i, position = sequence.first_position + i;
    PrepareHead(op, op.k, token, sequence.head, key);
    const float* value = op.v.data + token * op.v.stride + sequence.head * op.head_dim;
    uint16_t *keys = sequence.keys(position), *values = sequence.values(position);
    for (int64_t d = 0; d < op.head_dim; d += kLanes) {
      int64_t left = std::min<int64_t>(op.head_dim - d, kLanes);
      StoreUpTo(Saturate(LoadUpTo(value + d, left)), values + d, left);
      Halves narrow = Saturate(LoadUpTo(key + d, left));
      for (int j = 0; j < left; ++j) keys[(d + j) * kKeyTile] = narrow[j];
    }
  }
}

// Scores for the positions from `begin` to `end`, rounded up to a chunk; the excess is garbage.
template <int kCount>
void Score(const Sequence& sequence, const float* q, int64_t head_dim, int64_t begin, int64_t end,
           float* scores, int64_t stride) {
  int64_t last = (end - 1) / kLanes * kLanes;
  for (int64_t at = begin; at < end; at += kChunk, scores += kChunk) {
    const uint16_t *keys[kVectors], *next[kVectors];
    Floats sums[kCount][kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      keys[v] = sequence.keys(std::min(at + v * kLanes, last));
      int64_t ahead = at + kChunk + v * kLanes;
      next[v] =
          ahead < end ? sequence.keys(ahead) : sequence.values(std::min(begin + v * kLanes, last));
#pragma GCC unroll 8
      for (int r = 0; r < kCount; ++r) sums[r][v] = Floats{};
    }
    for (int64_t d = 0; d < head_dim; ++d) {
      Floats k[kVectors];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        if (kCount < kRows) __builtin_prefetch(next[v] + d * kKeyTile, 0, 2);
        k[v] = Widen(Load<Halves>(keys[v] + d * kKeyTile));
      }
#pragma GCC unroll 32
      for (int i = 0; i < kCount * kVectors; ++i) {
        Floats& sum = sums[i / kVectors][i % kVectors];
        sum = Fma(Splat(q[i / kVectors * head_dim + d]), k[i % kVectors], sum);
      }
    }
#pragma GCC unroll 32
    for (int i = 0; i < kCount * kVectors; ++i) {
      Store(sums[i / kVectors][i % kVectors],
            scores + i / kVectors * stride + i % kVectors * kLanes);
    }
  }
}

// Turns the scores from `first` to `last` into unnormalised weights and the rest into zeros, which
// change no sum. Returns their total.
float Exponentiate(float* scores, int64_t count, int32_t first, int32_t last, float scale) {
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
  return Sum(total);
}

// Adds `count` consecutive values, weighted, to one chunk of each query's features.
template <int kCount, bool kWhole>
void Mix(const uint16_t* values, const uint16_t* next, int64_t count, int64_t head_dim,
         int64_t left, const float* weights, int64_t stride, Floats* mixed) {
  Floats sums[kCount * kVectors];
#pragma GCC unroll 32
  for (int i = 0; i < kCount * kVectors; ++i) sums[i] = mixed[i];
  for (int64_t p = 0; p < count; ++p) {
    Floats value[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      int64_t at = p * head_dim + v * kLanes;
      if (kCount < kRows && v * kLanes % (kCacheLine / 2) == 0) __builtin_prefetch(next + at, 0, 2);
      value[v] = Widen(LoadUpTo<Halves>(values + at, kWhole ? kLanes : left - v * kLanes));
    }
#pragma GCC unroll 32
    for (int i = 0; i < kCount * kVectors; ++i) {
      sums[i] = Fma(Splat(weights[i / kVectors * stride + p]), value[i % kVectors], sums[i]);
    }
  }
#pragma GCC unroll 32
  for (int i = 0; i < kCount * kVectors; ++i) mixed[i] = sums[i];
}

// A sequence's queries are numbered token by token, and within a token by head.
template <int kCount>
void Attend(const Attention& op, const Sequence& sequence, int64_t first_query) {
  int64_t group = op.heads / op.kv_heads, head_dim = op.head_dim,
          chunks = CeilDiv(head_dim, kChunk);
  auto token = [&](int r) { return sequence.first_token + (first_query + r) / group; };
  auto head = [&](int r) { return sequence.head * group + (first_query + r) % group; };
  auto last = [&](int r) { return sequence.first_position + (first_query + r) / group; };
  auto first = [&](int r) {
    return op.window > 0 ? std::max<int64_t>(last(r) + 1 - op.window, 0) : 0;
  };
  int64_t begin = first(0) / kKeyTile * kKeyTile, end = last(kCount - 1) + 1;
  int64_t stride = RoundUp(end - begin, kChunk) + kLanes;  // the extra spreads rows over cache sets

  thread_local Scratch scratch;
  auto* mixed = scratch.Get<Floats>(kCount * (2 * chunks * kVectors + stride / kLanes));
  auto* scores = reinterpret_cast<float*>(mixed + kCount * chunks * kVectors);
  float *q = scores + kCount * stride, totals[kCount];
  for (int r = 0; r < kCount; ++r) PrepareHead(op, op.q, token(r), head(r), q + r * head_dim);
  Score<kCount>(sequence, q, head_dim, begin, end, scores, stride);
  for (int r = 0; r < kCount; ++r) {
    totals[r] =
        Exponentiate(scores + r * stride, end - begin, first(r) - begin, last(r) - begin, op.scale);
  }

  std::fill_n(mixed, kCount * chunks * kVectors, Floats{});
  for (int64_t at = begin, count; at < end; at += count) {
    count = std::min(op.block_size - at % op.block_size, end - at);
    const uint16_t *values = sequence.values(at),
                   *next = sequence.values(std::min(at + count, end - 1));
    for (int64_t d = 0; d < head_dim; d += kChunk) {
      auto mix = d + kChunk <= head_dim ? Mix<kCount, true> : Mix<kCount, false>;
      mix(values + d, next + d, count, head_dim, head_dim - d, scores + at - begin, stride,
          mixed + d / kLanes * kCount);
    }
  }
  Floats nans = {};
  for (int r = 0; r < kCount; ++r) {
    float* out = op.out + (token(r) * op.heads + head(r)) * head_dim;
    for (int64_t d = 0; d < head_dim; d += kLanes) {
      Floats sum = mixed[(d / kChunk * kCount + r) * kVectors + d % kChunk / kLanes];
      StoreUpTo(sum / totals[r], out + d, head_dim - d);
      nans += sum - sum;
    }
  }
  // A weight of zero does not hide a NaN, so one may have spread to a query that cannot see it.
  if (kCount > 1 && Sum(nans) != 0) {
    for (int r = 0; r < kCount; ++r) Attend<1>(op, sequence, first_query + r);
  }
}

void Check(const Attention& op) {
  int64_t rows = op.seq_lens.size();
  Require(op.kv_heads > 0 && op.heads % op.kv_heads == 0 && op.block_size > 0 &&
              op.block_size % kKeyTile == 0 && !(op.rotary && op.head_dim % 2),
          "the heads or the block size do not suit the attention kernel");
  Require(rows > 0 && std::ssize(op.query_starts) == rows + 1 && op.num_requests >= 0 &&
              op.num_requests <= rows && op.query_starts[0] == 0,
          "request_distribution, query_start_loc and seq_lens disagree");
  int64_t pages = op.block_tables.size() / rows;
  for (int64_t r = 0; r < op.num_requests; ++r) {
    int64_t tokens = int64_t(op.query_starts[r + 1]) - op.query_starts[r];
    Require(tokens >= 0 && op.query_starts[r + 1] <= op.tokens, "query_start_loc is out of range");
    Require(op.seq_lens[r] >= tokens && op.seq_lens[r] <= pages * op.block_size,
            "seq_lens is out of range");
    for (int32_t block :
         op.block_tables.subspan(r * pages, CeilDiv(op.seq_lens[r], op.block_size))) {
      Require(block >= 0 && block < op.num_blocks, "block_tables has a block id out of range");
    }
  }
}

struct Task {
  int64_t request, head, first_query, count;
  bool writes;
};

}  // namespace

void Run(const Attention& op) {
  Check(op);
  // A head that one task attends to is written by that task. The others are written beforehand.
  std::vector<Task> writes, tasks;
  for (int64_t request = 0; request < op.num_requests; ++request) {
    int64_t queries = Sequence(op, request, 0).tokens * (op.heads / op.kv_heads);
    for (int64_t head = 0; head < op.kv_heads; ++head) {
      if (queries > kRows) writes.push_back({request, head, 0, 0, true});
      for (int64_t first = 0; first < queries; first += kRows) {
        tasks.push_back(
            {request, head, first, std::min<int64_t>(kRows, queries - first), queries <= kRows});
      }
    }
  }
  for (const auto* phase : {&writes, &tasks}) {
    ParallelFor(op.threads, phase->size(), [&](int64_t i) {
      const Task& task = (*phase)[i];
      Sequence sequence(op, task.request, task.head);
      if (task.writes) WriteKv(op, sequence);
      if (task.count == 0) return;
      WithConstant<kRows>(task.count,
                          [&]<int kCount>() { Attend<kCount>(op, sequence, task.first_query); });
    });
  }
}

}  // namespace hloserve
