// A head of 8 bits, as the sum of two matrices of 4: its codes' high halves, and their low ones.
// The first finds the likely tokens, and only those need the second.
#pragma once

#include "linear.h"

namespace hloserve {

// `op` has run on the high halves. Adds the low ones to the logits that could matter.
void Refine(const Linear& op, const Matrix& low, int threads);

// Adds the low halves to what `ReadOutput` wrote of the high ones.
void AddOutput(const Matrix& low, int64_t output, float* out);

}  // namespace hloserve
