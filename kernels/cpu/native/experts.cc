// A mixture of experts. Only chosen experts are read, each once for all the rows that chose it.
#include <numeric>
#include <vector>

#include "linear.h"
#include "parallel.h"

namespace hloserve {
namespace {

constexpr int kChoicesAtOnce = 256;  // or a few more; their results stay in cache

struct Choice {
  int64_t expert, row;
  float weight;
};

// An id out of range gives NaN, which fails only its own request.
void CopyRoute(const Experts& op, int64_t row, Choice* chosen) {
  for (int64_t i = row * op.top_k; i < (row + 1) * op.top_k; ++i) {
    int64_t expert = std::clamp<int64_t>(op.ids[i], 0, op.num_experts - 1);
    *chosen++ = {expert, row, expert == op.ids[i] ? op.shares[i] : NAN};
  }
}

void Route(const Experts& op, int64_t row, Choice* chosen) {
  if (op.ids) return CopyRoute(op, row, chosen);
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

// Adds what some experts make of the rows that chose them. `choices` are in order of expert.
void AddExperts(const Experts& op, std::span<const Choice> choices) {
  thread_local Scratch scratch;
  int64_t sides = op.is_apart ? 2 : 1, side_size = choices.size() * op.expert_width;
  float* hidden = scratch.Get<float>(sides * side_size + choices.size() * op.width);
  float* results = hidden + sides * side_size;
  Activation fused = op.is_apart ? Activation::kNone : op.activation;
  std::vector<int64_t> rows;
  for (const Choice& choice : choices) rows.push_back(choice.row);
  std::vector<Linear> gated, down;
  for (int64_t first = 0, count; first < std::ssize(choices); first += count) {
    int64_t expert = choices[first].expert, index = op.first + (sides + 1) * expert;
    count =
        std::ranges::upper_bound(choices, expert, {}, &Choice::expert) - choices.begin() - first;
    auto bias = [&](int64_t first_bias, int64_t number, int64_t size) {
      return op.weights.vector(first_bias < 0 ? -1 : first_bias + number, size);
    };
    for (int side = 0; side < sides; ++side) {
      int64_t outputs = MatrixOutputs(fused, op.expert_width);
      gated.push_back({.matrix = op.weights.matrix(index + side, op.width),
                       .x = op.x,
                       .out = hidden + side * side_size + first * op.expert_width,
                       .rows = count,
                       .width = op.expert_width,
                       .x_rows = &rows[first],
                       .bias = bias(op.first_bias, sides * expert + side, outputs),
                       .activation = fused});
    }
    down.push_back({.matrix = op.weights.matrix(index + sides, op.expert_width),
                    .x = hidden + first * op.expert_width,
                    .out = results + first * op.width,
                    .rows = count,
                    .width = op.width,
                    .bias = bias(op.first_down_bias, expert, op.width)});
  }
  Run(gated, op.threads);
  ParallelFor(ThreadsFor(op.threads, side_size), op.is_apart * choices.size(), [&](int64_t i) {
    float* gates = hidden + i * op.expert_width;
    GateRow(op.activation, gates, gates + side_size, op.expert_width, gates);
  });
  Run(down, op.threads);
  // By columns, so that a row adds up its experts in the order of their numbers.
  int threads = ThreadsFor(op.threads, choices.size() * op.width);
  int64_t columns = RoundUp(CeilDiv(op.width, threads), kCacheLine / sizeof(float));
  ParallelFor(threads, CeilDiv(op.width, columns), [&](int64_t part) {
    int64_t begin = part * columns, end = std::min(begin + columns, op.width);
    for (size_t i = 0; i < choices.size(); ++i) {
      float *out = op.out + choices[i].row * op.width, *result = results + i * op.width;
      for (int64_t at = begin; at < end; at += kLanes) {
        Floats term = choices[i].weight * LoadUpTo(result + at, end - at);
        StoreUpTo(LoadUpTo(out + at, end - at) + term, out + at, end - at);
      }
    }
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
  std::ranges::stable_sort(choices, {}, &Choice::expert);
  for (auto first = choices.begin(); first != choices.end();) {
    int64_t expert = first[std::min<int64_t>(kChoicesAtOnce, choices.end() - first) - 1].expert;
    auto last = std::ranges::upper_bound(choices, expert, {}, &Choice::expert);
    AddExperts(op, {first, last});
    first = last;
  }
}

}  // namespace hloserve
