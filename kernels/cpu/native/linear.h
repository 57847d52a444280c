// The kernels that read a packed matrix.
#pragma once

#include "rowwise.h"
#include "weights.h"

namespace hloserve {

// out = residual + activation(rms_norm(x) @ matrix.T + bias + term), where each extra is optional.
// With an activation, a panel holds kLanes gates and then their kLanes values, and so do bias and
// term.
struct Linear {
  const Matrix& matrix;
  const float* x;
  float* out;
  int64_t rows, width;              // of `out`
  const int64_t* x_rows = nullptr;  // which rows of x, if not the first ones
  const float* norm = nullptr;
  float epsilon = 0;
  const float* bias = nullptr;
  Activation activation = Activation::kNone;
  Activation ungated = Activation::kNone;  // of each output by itself, in place of that
  const float* residual = nullptr;
  const float* const* terms = nullptr;  // for each row, in whole panels, or null
  int64_t x_stride = matrix.inputs, out_stride = width;
  std::span<const int32_t> panels = {};  // for one row: which to compute, if not all

  int64_t num_panels() const { return panels.empty() ? matrix.num_panels() : panels.size(); }
  int64_t panel(int64_t i) const { return panels.empty() ? i : panels[i]; }
  const float* input(int64_t row) const { return x + (x_rows ? x_rows[row] : row) * x_stride; }
  // The same op for only some of its rows.
  Linear Rows(int64_t first, int64_t end) const {
    Linear part = *this;
    part.rows = end - first, part.out += first * out_stride;
    x_rows ? void(part.x_rows += first) : void(part.x += first * x_stride);
    if (residual) part.residual += first * out_stride;
    if (terms) part.terms += first;
    return part;
  }
  // Writes a row as the matrix meets it, and returns `to`.
  const float* CopyInput(int64_t row, float* to) const {
    RmsNorm(input(row), norm, epsilon, matrix.inputs, to);
    return to;
  }
};
// All in the same loops, so that threads wait for each other only twice.
void Run(std::span<const Linear> ops, int threads);

// Writes the weights of one output: an embedding, from the matrix that a tied head multiplies by.
void ReadOutput(const Matrix& matrix, int64_t output, float* out);

// Expert e's gated matrix is weight `first + 2 * e`, and its down matrix is the next one. Their
// biases are the vectors `first_bias + e` and `first_down_bias + e`, unless those are negative.
// With `is_apart`, gates and values differ in codec, so each has a matrix and a bias of its own.
struct Experts {
  Weights weights;
  int64_t first;
  const float* x;
  float* out;
  int64_t rows, width, num_experts, expert_width;
  int threads;
  int64_t top_k = 0;
  // A row's experts are those of its largest logits, or else are given with their shares.
  const float* router_logits = nullptr;
  bool normalize = false;
  const int32_t* ids = nullptr;
  const float* shares = nullptr;
  Activation activation = Activation::kSilu;
  int64_t first_bias = -1, first_down_bias = -1;
  bool is_apart = false;
};
void Run(const Experts& op);

// How many outputs the matrix of a linear has, if its result is `width` wide.
inline int64_t MatrixOutputs(Activation activation, int64_t width) {
  return activation == Activation::kNone ? width : 2 * RoundUp(width, kLanes);
}

}  // namespace hloserve
