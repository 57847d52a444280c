// Kernels that carry a state through each request's tokens, in order. Each checks every length and
// slot first, and throws before it touches the pool.
#pragma once

#include <cstdint>
#include <span>

#include "attention.h"

namespace hloserve {

struct StateBatch {
  float* pool;
  int64_t num_slots, tokens;
  std::span<const int32_t> query_starts, reads, writes;
  int64_t num_requests;
  int threads;
};

// A slot holds the last `num_taps - 1` rows of x, oldest first.
struct Convolution : StateBatch {
  const float *x, *taps, *bias;
  float* out;
  int64_t channels, num_taps;
  bool has_silu;
};
void Run(const Convolution& op);

// The gated delta rule. A slot holds, for each head, strips of [key_dim][32] values. Lanes are
// values, so strips are independent tasks, and a sum runs over the key in one order.
struct Delta : StateBatch {
  Heads q, k, v;
  const float *decay, *rate;
  float* out;
  int64_t heads, key_heads, key_dim, value_dim;
  bool corrects;  // else it only adds, and q and k keep their lengths
};
void Run(const Delta& op);

}  // namespace hloserve
