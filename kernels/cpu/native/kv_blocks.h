// Finding, fetching and writing a request's keys and values in the blocks of attention.h.
#pragma once

#include "attention.h"
#include "parallel.h"
#include "rowwise.h"

namespace hloserve {

constexpr int kKeyTile = 16;  // positions whose keys are interleaved
constexpr int kSpan = 128;  // positions with a softmax of their own, so that tasks can share a head

// One KV head of one request.
class Sequence {
 public:
  Sequence(const Attention& op, int64_t request, int64_t head)
      : first_token(op.query_starts[request]),
        tokens(op.query_starts[request + 1] - first_token),
        first_position(op.seq_lens[request] - tokens),
        request(request),
        head(head),
        op_(op),
        blocks_(op.block_tables.data() + request * (op.block_tables.size() / op.seq_lens.size())) {}

  uint16_t* keys(int64_t position) const {
    int64_t offset = uint32_t(position) % uint32_t(op_.block_size);
    return Block(position) + offset / kKeyTile * kKeyTile * op_.head_dim + offset % kKeyTile;
  }

  uint16_t* values(int64_t position) const {
    int64_t offset = uint32_t(position) % uint32_t(op_.block_size);
    return Block(position) + (op_.is_latent ? offset : op_.block_size + offset) * op_.head_dim;
  }

  const int64_t first_token, tokens, first_position, request, head;

 private:
  uint16_t* Block(int64_t position) const {
    int64_t block = blocks_[uint32_t(position) / uint32_t(op_.block_size)];
    return op_.pool +
           (block * op_.kv_heads + head) * (op_.is_latent ? 1 : 2) * op_.block_size * op_.head_dim;
  }

  const Attention& op_;
  const int32_t* blocks_;
};

// Fetches the tiles of keys and values that are read later, as fast as the present ones are read.
// Four take turns, since memory serves several streams faster than one.
class Upcoming {
 public:
  explicit Upcoming(int64_t head_dim) : tile_bytes_(2 * kKeyTile * head_dim) {}

  // They are listed as a block holds them: two tiles of keys, and then their values.
  void Add(const Sequence& sequence, int64_t position) {
    const uint16_t** pair = tiles_ + count_ / 2 * kStreams;
    pair[1] = sequence.keys(position), pair[3] = sequence.values(position);
    if (count_++ % 2 == 0) pair[0] = pair[1], pair[2] = pair[3], ++length_;
  }

  // Call it for each step of a loop that reads `kHalves` numbers a step.
  template <int kHalves>
  HLOSERVE_INLINE void Step(int64_t step) {
    if (step % (kStreams * kCacheLine / 2 / kHalves) != 0 || done_ == length_) return;
#pragma GCC unroll 4
    for (int s = 0; s < kStreams; ++s) Prefetch(tiles_[s * length_ + done_], offset_);
    if ((offset_ += kCacheLine) >= tile_bytes_) offset_ = 0, ++done_;
  }

 private:
  static constexpr int kStreams = 4;
  const uint16_t* tiles_[2 * kSpan / kKeyTile];
  int64_t tile_bytes_, count_ = 0;
  int64_t length_ = 0, done_ = 0, offset_ = 0;  // of each stream, in tiles and then bytes
};

inline void PrepareHead(const Attention& op, const Heads& from, int64_t token, int64_t head,
                        float* out) {
  RmsNorm(from.data + token * from.stride + head * op.head_dim, from.norm, op.epsilon, op.head_dim,
          out);
  if (op.rotary) Rotate(out, op.rotary + token * op.rotary_dim, op.rotary_dim, out);
}

// What is not finite becomes NaN, so that it reaches the logits and fails its request.
inline Halves Saturate(Floats v) {
  return Narrow(v - v == 0 ? Min(Max(v, Splat(-65504.f)), Splat(65504.f)) : Splat(NAN));
}

inline void WriteKv(const Attention& op, const Sequence& sequence) {
  thread_local Scratch scratch;
  float* key = scratch.Get<float>(op.head_dim);
  for (int64_t i = 0; i < sequence.tokens; ++i) {
    int64_t token = sequence.first_token + i, position = sequence.first_position + i;
    const float* value = op.v.data + token * op.v.stride + sequence.head * op.head_dim;
    for (int64_t at = 0; at < 4 * op.head_dim && i + 2 < sequence.tokens; at += kCacheLine) {
      Prefetch(op.k.data + (token + 2) * op.k.stride + sequence.head * op.head_dim, at);
      Prefetch(value + 2 * op.v.stride, at);
    }
    PrepareHead(op, op.k, token, sequence.head, key);
    uint16_t *keys = sequence.keys(position), *values = sequence.values(position);
    for (int64_t d = 0; d < op.head_dim; d += kLanes) {
      int64_t left = std::min<int64_t>(op.head_dim - d, kLanes);
      StoreUpTo(Saturate(LoadUpTo(value + d, left)), values + d, left);
      if (op.is_latent) continue;
      Halves narrow = Saturate(LoadUpTo(key + d, left));
      for (int j = 0; j < left; ++j) keys[(d + j) * kKeyTile] = narrow[j];
    }
  }
}

}  // namespace hloserve
