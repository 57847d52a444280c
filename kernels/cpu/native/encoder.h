// Attention among the tokens of a step, for requests that come whole and keep no KV.
#pragma once

#include "attention.h"

namespace hloserve {

struct SelfAttention {
  Heads q, k, v;
  float* out;
  int64_t heads, kv_heads, head_dim;
  int64_t window;  // a query sees keys that are nearer than this, or all if it is 0
  bool is_causal;
  float scale;
  std::span<const int32_t> query_starts;  // checked by CheckStarts
  int threads;
};
void Run(const SelfAttention& op);

// Throws unless they ascend from 0 to at most `tokens`.
void CheckStarts(std::span<const int32_t> query_starts, int64_t tokens);

}  // namespace hloserve
