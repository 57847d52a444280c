// The gated delta rule, over each request's tokens in order.
#pragma once

#include <cstdint>
#include <span>

namespace hloserve {

// A slot holds, for each head, strips of [key_dim][32] values. Lanes are values, so strips are
// independent tasks, and a sum runs over the key in one order.
struct Delta {
  const float *q, *k, *v, *decay, *rate;
  float* out;
  int64_t tokens, heads, key_heads, key_dim, value_dim;
  float* pool;
  int64_t num_slots;
  std::span<const int32_t> query_starts, reads, writes;
  int64_t num_requests;
  int threads;
};

// Checks every length and slot first, and throws before it touches the pool.
void Run(const Delta& op);

}  // namespace hloserve
