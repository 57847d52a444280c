// Ragged paged attention, with this step's keys and values written in place.
#pragma once

#include <cstdint>
#include <span>

namespace hloserve {

// Queries, keys or values: the heads of token t start at `data + t * stride`.
struct Heads {
  const float* data;
  int64_t stride;
  const float* norm = nullptr;  // an RMS norm's weight, applied to each head
};

// A block holds, for each KV head, its keys as [block_size / 16][head_dim][16] and then its values
// as [block_size][head_dim], in f16. So lanes are positions for scores and features for outputs,
// and no sum runs across lanes except the softmax's, whose lanes are absolute positions.
//
// A latent's block has only the second half. Each row of it is a key, and its start is the value.
struct Attention {
  Heads q, k, v;
  const float* rotary;  // [tokens][rotary_dim], applied to q and k after their norms; may be null
  int64_t rotary_dim;
  const float* sinks;  // a score for each head, which takes part in its softmax; may be null
  float epsilon, scale, soft_cap;
  float* out;
  int64_t tokens, heads, kv_heads, head_dim, value_dim, window;
  bool is_latent;
  uint16_t* pool;
  int64_t num_blocks, block_size;
  std::span<const int32_t> query_starts, seq_lens, block_tables;
  int64_t num_requests;
  int64_t first_mutual, end_mutual;  // the requests whose tokens of this step see each other
  int threads;
};

// Checks every length and block id first, and throws before it touches the pool.
void Run(const Attention& op);

}  // namespace hloserve
