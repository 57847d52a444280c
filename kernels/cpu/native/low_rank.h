// The terms that adapters add to a matmul's result.
#pragma once

#include "linear.h"

namespace hloserve {

// A matrix is stacked from parts, or else is a gate and its values. Part p has three vectors from
// weight `first + 3 * p` on. One holds its outputs and then where each adapter's ranks end, from
// the base model's 0 on. The others are down[rank][inputs] and up[rank][outputs], as pairs of f16.
struct Adapters {
  Weights weights;
  int64_t first, num_parts, num_ids;
  const int32_t* ids;  // of each row
};

// Sets `op.terms`. They last until this thread calls it again.
void ComputeTerms(const Adapters& adapters, Linear& op, int threads);

}  // namespace hloserve
