// A mixture of experts. Only chosen experts are read, each once for all the rows that chose it.
#include <numeric>
#include <vector>

#include "linear.h"
#include "parallel.h"

namespace hloserve {
namespace {

struct Choice {
  int64_t expert, row;
  float weight;
};

void Route(const Experts& op, int64_t row, Choice* chosen) {
  thread_local Scratch scratch;
  const float* logits = op.router_logits + row * op.num_experts;
  auto rank = [&](int64_t e) {
    return std::pair(std::isnan(logits[e]) ? -INFINITY : -logits[e], e);  // so that a NaN shows
  };
  int64_t* order = scratch.Get<int64_t>(op.num_experts);
  std::iota(order, order + op.num_experts, 0);
  std::partial_sort(order, order + op.top_k, order + op.num_experts,
                    [&](int64_t a, int64_t b) { return rank(a) < rank(b); });
  auto mass = [&](int64_t i) { return std::exp(logits[order[i]] - logits[order[0]]); };
  float total = 0;
  for (int64_t i = 0; i < (op.normalize ? op.top_k : op.num_experts); ++i) total += mass(i);
  for (int64_t i = 0; i < op.top_k; ++i) chosen[i] = {order[i], row, mass(i) / total};
}

void AddExpert(const Experts& op, std::span<const Choice> choices) {
  thread_local Scratch scratch;
  int64_t rows = choices.size(), index = op.first + 2 * choices[0].expert;
  const Matrix& gated = op.weights.matrix(index, op.width);
  const Matrix& down = op.weights.matrix(index + 1, op.expert_width);
  float* x = scratch.Get<float>(rows * (op.width + op.expert_width));
  float* hidden = x + rows * op.width;
  for (int64_t r = 0; r < rows; ++r)
    std::copy_n(op.x + choices[r].row * op.width, op.width, x + r * op.width);
  Run(Linear{.matrix = gated,
             .x = x,
             .out = hidden,
             .rows = rows,
             .width = op.expert_width,
             .threads = op.threads,
             .activation = Activation::kSilu});
  Run(Linear{.matrix = down,
             .x = hidden,
             .out = x,
             .rows = rows,
             .width = op.width,
             .threads = op.threads});
  ParallelFor(ThreadsFor(op.threads, rows * op.width), rows, [&](int64_t r) {
    float* out = op.out + choices[r].row * op.width;
    for (int64_t i = 0; i < op.width; ++i) out[i] += choices[r].weight * x[r * op.width + i];
  });
}

}  // namespace

void Run(const Experts& op) {
  Require(op.top_k >= 1 && op.top_k <= op.num_experts, "top_k is not within the number of experts");
  std::vector<Choice> choices(op.rows * op.top_k);
  ParallelFor(ThreadsFor(op.threads, op.rows * op.width), op.rows, [&](int64_t row) {
    Route(op, row, &choices[row * op.top_k]);
    std::fill_n(op.out + row * op.width, op.width, 0.f);
  });
  // A row adds up its experts in the order of their numbers, whatever the other rows chose.
  std::ranges::stable_sort(choices, {}, &Choice::expert);
  for (auto first = choices.begin(); first != choices.end();) {
    auto last = std::ranges::upper_bound(choices, first->expert, {}, &Choice::expert);
    AddExpert(op, {first, last});
    first = last;
  }
}

}  // namespace hloserve
