// The kernels as XLA sees them. Each checks its buffers against each other before it computes.
#include <vector>

#include "attention.h"
#include "call.h"
#include "encoder.h"
#include "linear.h"
#include "low_rank.h"
#include "parallel.h"
#include "profile.h"
#include "split.h"
#include "state.h"
#include "system.h"

namespace hloserve {
namespace {

void ForRows(const Call& call, int64_t work_per_row, const auto& body) {
  ParallelFor(ThreadsFor(call.threads, call.rows * work_per_row), call.rows, body);
}

// The low halves of a split matrix are the entry after it. Null if it is whole.
const Matrix* LowHalves(const Call& call, const Matrix& high) {
  if (!call.integer("split")) return nullptr;
  const Matrix& low = call.weights.matrix(call.integer("matrix") + 1, high.inputs);
  Require(low.outputs == high.outputs, "a split matrix's halves differ in shape");
  return &low;
}

// (x, adapter ids if it has terms, optional residual)
void linear(const Call& call) {
  auto x = call.Rows(call.operand(0));
  auto out = call.Rows(call.result(0));
  const Matrix& matrix = call.weights.matrix(call.integer("matrix"), x.width());
  ReadAhead(call.weights.start(call.integer("next")), call.weights.size(call.integer("next")));
  Linear op = {
      .matrix = matrix,
      .x = x.data,
      .out = out.data,
      .rows = call.rows,
      .width = out.width(),
      .norm = call.weights.vector(call.integer("norm"), x.width()),
      .epsilon = call.number("epsilon"),
      .bias = call.weights.vector(call.integer("bias"), matrix.outputs),
      .activation = Activation(call.integer("activation")),
      .ungated = Activation(call.integer("ungated")),
  };
  int64_t terms = call.integer("terms"), last = terms < 0 ? 1 : 2;
  if (call.num_operands() > last) op.residual = call.Rows(call.operand(last), out.width()).data;
  if (terms >= 0) {
    ComputeTerms({call.weights, terms, call.integer("num_parts"), call.integer("num_ids"),
                  call.Rows(call.operand<int32_t>(1), 1).data},
                 op, call.threads);
  }
  Run({&op, 1}, call.threads);
  if (const Matrix* low = LowHalves(call, matrix)) Refine(op, *low, call.threads);
}

// (x), with a matrix for each head.
void head_linear(const Call& call) {
  auto x = call.Rows(call.operand(0));
  auto out = call.Rows(call.result(0));
  Require(x.dims.size() == 3 && out.dims.size() == 3 && x.dims[1] == out.dims[1],
          "a kernel's buffers differ in heads");
  std::vector<Linear> ops;
  for (int64_t head = 0; head < x.dims[1]; ++head) {
    ops.push_back({.matrix = call.weights.matrix(call.integer("heads") + head, x.dims[2]),
                   .x = x.data + head * x.dims[2],
                   .out = out.data + head * out.dims[2],
                   .rows = call.rows,
                   .width = out.dims[2],
                   .x_stride = x.width(),
                   .out_stride = out.width()});
  }
  Run(ops, call.threads);
}

// (ids). An id out of range gives NaN, which fails only its own request. With `clamp`, it means
// what it does to a plain gather.
void embedding(const Call& call) {
  auto ids = call.Rows(call.operand<int32_t>(0), 1);
  auto out = call.Rows(call.result(0));
  const Matrix& matrix = call.weights.matrix(call.integer("matrix"), out.width());
  const Matrix* low = LowHalves(call, matrix);
  bool clamps = call.integer("clamp");
  ForRows(call, out.width() * kLanes, [&](int64_t row) {
    int64_t output = std::clamp<int64_t>(ids.data[row], 0, matrix.outputs - 1);
    ReadOutput(matrix, output, out.row(row));
    if (low) AddOutput(*low, output, out.row(row));
    if (!clamps && output != ids.data[row]) std::fill_n(out.row(row), out.width(), NAN);
  });
}

// (x, optional residual)
void rms_norm(const Call& call) {
  auto x = call.Rows(call.operand(0));
  auto out = call.Rows(call.result(0), x.width());
  int64_t size = x.dims.back();
  const float* weight = call.weights.vector(call.integer("norm"), size);
  float epsilon = call.number("epsilon");
  auto* residual = call.num_operands() > 1 ? call.Rows(call.operand(1), x.width()).data : nullptr;
  Require(x.dims.size() > 1, "a norm's operand has no row axis");
  ForRows(call, x.width(), [&](int64_t row) {
    for (int64_t at = 0; at < x.width(); at += size) {
      RmsNorm(x.row(row) + at, weight, epsilon, size, out.row(row) + at);
    }
    for (int64_t at = row * x.width(), left = x.width(); residual && left > 0;
         at += kLanes, left -= kLanes) {
      StoreUpTo(LoadUpTo(out.data + at, left) + LoadUpTo(residual + at, left), out.data + at, left);
    }
  });
}

// (x)
void layer_norm(const Call& call) {
  auto x = call.Rows(call.operand(0));
  auto out = call.Rows(call.result(0), x.width());
  const float* weight = call.weights.vector(call.integer("norm"), x.width());
  const float* bias = call.weights.vector(call.integer("bias"), x.width());
  float epsilon = call.number("epsilon");
  Require(weight != nullptr, "a layer norm has no weight");
  ForRows(call, x.width(), [&](int64_t row) {
    LayerNorm(x.row(row), weight, bias, epsilon, x.width(), out.row(row));
  });
}

// (positions, inverse frequencies)
void rotary_table(const Call& call) {
  auto positions = call.Rows(call.operand<int32_t>(0), 1);
  auto frequencies = call.operand(1);
  auto out = call.Rows(call.result(0), 2 * frequencies.size);
  float scale = call.number("scale");
  ForRows(call, 16 * out.width(), [&](int64_t row) {
    for (int64_t i = 0; i < frequencies.size; ++i) {
      float angle = positions.data[row] * frequencies.data[i];
      out.row(row)[i] = scale * std::cos(angle);
      out.row(row)[frequencies.size + i] = scale * std::sin(angle);
    }
  });
}

// (x, table)
void rotary(const Call& call) {
  auto x = call.Rows(call.operand(0)), table = call.Rows(call.operand(1));
  auto out = call.Rows(call.result(0), x.width());
  int64_t size = table.width(), head_dim = x.dims.back();
  Require(size % 2 == 0 && x.dims.size() > 1 && size <= head_dim,
          "a rotary table does not match its heads");
  ForRows(call, x.width(), [&](int64_t row) {
    for (int64_t at = 0; at < x.width(); at += head_dim) {
      Rotate(x.row(row) + at, table.row(row), size, out.row(row) + at);
      std::copy_n(x.row(row) + at + size, head_dim - size, out.row(row) + at + size);
    }
  });
}

// (gate, up)
void gated_activation(const Call& call) {
  auto out = call.Rows(call.result(0));
  auto gate = call.Rows(call.operand(0), out.width()), up = call.Rows(call.operand(1), out.width());
  auto activation = Activation(call.integer("activation"));
  ForRows(call, out.width(), [&](int64_t row) {
    GateRow(activation, gate.row(row), up.row(row), out.width(), out.row(row));
  });
}

// Heads that start at an offset in their operand's rows.
Heads HeadsAt(const Call& call, int index, const char* offset_name, int64_t width) {
  auto from = call.Rows(call.operand(index));
  int64_t offset = call.integer(offset_name);
  Require(offset >= 0 && offset <= from.width() - width, "heads lie outside their operand");
  return {from.data + offset, from.width()};
}

// (x)
void activate(const Call& call) {
  auto out = call.Rows(call.result(0));
  auto x = call.Rows(call.operand(0), out.width());
  auto activation = Activation(call.integer("activation"));
  ForRows(call, out.width(), [&](int64_t row) {
    for (int64_t at = 0, left = out.width(); left > 0; at += kLanes, left -= kLanes) {
      Floats active = Gate(activation, LoadUpTo(x.row(row) + at, left), Splat(1));
      StoreUpTo(active, out.row(row) + at, left);
    }
  });
}

// (q, k, v, query_start_loc)
void self_attention(const Call& call) {
  auto out = call.Rows(call.result(0));
  auto starts = call.operand<int32_t>(3).span();
  int64_t kv_heads = call.integer("kv_heads");
  Require(out.dims.size() == 3 && kv_heads > 0 && out.dims[1] % kv_heads == 0,
          "attention's buffers have the wrong shapes");
  CheckStarts(starts, call.rows);
  Run(SelfAttention{
      .q = HeadsAt(call, 0, "q_offset", out.width()),
      .k = HeadsAt(call, 1, "k_offset", kv_heads * out.dims[2]),
      .v = HeadsAt(call, 2, "v_offset", kv_heads * out.dims[2]),
      .out = out.data,
      .heads = out.dims[1],
      .kv_heads = kv_heads,
      .head_dim = out.dims[2],
      .window = call.integer("window"),
      .is_causal = call.integer("causal") != 0,
      .scale = call.number("scale"),
      .query_starts = starts,
      .threads = call.threads,
  });
  std::fill(out.row(starts.back()), out.row(call.rows), 0.f);
}

// (x, indices, query_start_loc). The real rows are those of the result.
void pool_rows(const Call& call) {
  auto x = call.operand(0);
  auto indices = call.Rows(call.operand<int32_t>(1), 1);
  auto starts = call.operand<int32_t>(2).span();
  auto out = call.Rows(call.result(0), x.width());
  bool is_mean = call.integer("mean");
  CheckStarts(starts, x.rows());
  ForRows(call, x.width() * (is_mean ? kLanes : 1), [&](int64_t row) {
    int64_t last = std::clamp<int64_t>(indices.data[row], 0, x.rows() - 1);
    int64_t first = std::ranges::upper_bound(starts, last)[-1];
    int64_t count = is_mean ? last + 1 - first : 1;
    for (int64_t at = 0, left = x.width(); left > 0; at += kLanes, left -= kLanes) {
      Floats sum = {};
      for (int64_t i = 0; i < count; ++i) sum += LoadUpTo(x.row(first + i) + at, left);
      StoreUpTo(sum / float(count), out.row(row) + at, left);
    }
  });
}

// The pool is the operand at `first`, and query_start_loc, seq_lens, block_tables and
// request_distribution follow it. The results are the output and the pool.
Attention AttentionOver(const Call& call, int first, int64_t sides) {
  auto out = call.Rows(call.result(0));
  auto pool = call.result<uint16_t>(1);
  auto distribution = call.operand<int32_t>(first + 4);
  Require(out.dims.size() == 3 && pool.dims.size() == 5 && pool.dims[2] == sides &&
              (sides == 1 ? pool.dims[3] == 1 : pool.dims[4] == out.dims[2]) &&
              distribution.size == 3,
          "attention's buffers have the wrong shapes");
  Require(call.operand<uint16_t>(first).data == pool.data, "the KV pool is not updated in place");
  Attention op = {};
  op.scale = call.number("scale"), op.out = out.data, op.tokens = call.rows;
  op.heads = out.dims[1], op.value_dim = out.dims[2], op.is_latent = sides == 1;
  op.pool = pool.data, op.num_blocks = pool.dims[0], op.block_size = pool.dims[1];
  op.kv_heads = pool.dims[3], op.head_dim = pool.dims[4];
  op.query_starts = call.operand<int32_t>(first + 1).span();
  op.seq_lens = call.operand<int32_t>(first + 2).span();
  op.block_tables = call.operand<int32_t>(first + 3).span();
  op.num_requests = distribution.data[2], op.threads = call.threads;
  return op;
}

// Zeroes the rows past the last request, in case later ops compute their padding.
void RunRequests(const Call& call, const auto& op) {
  Run(op);
  auto out = call.result(0);
  std::fill(out.row(op.query_starts[op.num_requests]), out.row(call.rows), 0.f);
}

// (q, k, v, pool, the batch, optional rotary table)
void paged_attention(const Call& call) {
  Attention op = AttentionOver(call, 3, 2);
  op.q = HeadsAt(call, 0, "q_offset", op.heads * op.head_dim);
  op.k = HeadsAt(call, 1, "k_offset", op.kv_heads * op.head_dim);
  op.v = HeadsAt(call, 2, "v_offset", op.kv_heads * op.head_dim);
  op.q.norm = call.weights.vector(call.integer("q_norm"), op.head_dim);
  op.k.norm = call.weights.vector(call.integer("k_norm"), op.head_dim);
  if (call.num_operands() > 8) {
    auto table = call.Rows(call.operand(8));
    op.rotary = table.data, op.rotary_dim = table.width();
  }
  op.sinks = call.weights.vector(call.integer("sinks"), op.heads);
  op.epsilon = call.number("epsilon"), op.soft_cap = call.number("soft_cap");
  op.window = call.integer("window");
  if (call.integer("mutual")) {
    const int32_t* ends = call.operand<int32_t>(7).data;
    op.first_mutual = ends[0], op.end_mutual = ends[1];
  }
  RunRequests(call, op);
}

// (q, latent, pool, the batch)
void latent_attention(const Call& call) {
  Attention op = AttentionOver(call, 2, 1);
  op.q = {call.Rows(call.operand(0), op.heads * op.head_dim).data, op.heads * op.head_dim};
  op.k = op.v = {call.Rows(call.operand(1), op.head_dim).data, op.head_dim};
  RunRequests(call, op);
}

// The pool is the operand at `first`, and query_start_loc, state_reads, state_writes and
// request_distribution follow it.
StateBatch StatesOf(const Call& call, int first, size_t rank) {
  auto pool = call.result(1);
  auto distribution = call.operand<int32_t>(first + 4);
  Require(pool.dims.size() == rank && distribution.size == 3,
          "a state's buffers have the wrong shapes");
  Require(call.operand(first).data == pool.data, "the state pool is not updated in place");
  return {
      .pool = pool.data,
      .num_slots = pool.dims[0],
      .tokens = call.rows,
      .query_starts = call.operand<int32_t>(first + 1).span(),
      .reads = call.operand<int32_t>(first + 2).span(),
      .writes = call.Rows(call.operand<int32_t>(first + 3), 1).span(),
      .num_requests = distribution.data[2],
      .threads = call.threads,
  };
}

// (x, pool, the batch)
void causal_convolution(const Call& call) {
  Convolution op = {};
  static_cast<StateBatch&>(op) = StatesOf(call, 1, 3);
  op.num_taps = call.result(1).dims[1] + 1, op.channels = call.result(1).dims[2];
  op.x = call.Rows(call.operand(0), op.channels).data;
  op.out = call.Rows(call.result(0), op.channels).data;
  op.taps = call.weights.vector(call.integer("taps"), op.num_taps * op.channels);
  Require(op.taps, "a convolution has no taps");
  op.bias = call.weights.vector(call.integer("bias"), op.channels);
  op.has_silu = call.integer("silu");
  RunRequests(call, op);
}

// (q, k, v, decay, rate, pool, the batch)
void gated_delta(const Call& call) {
  Delta op = {};
  static_cast<StateBatch&>(op) = StatesOf(call, 5, 4);
  auto dims = call.result(1).dims;
  op.heads = dims[1], op.key_dim = dims[2], op.value_dim = dims[3];
  op.corrects = call.integer("corrects");
  op.key_heads = std::min(call.integer("key_heads"), op.heads + 1);
  op.q = HeadsAt(call, 0, "q_offset", op.key_heads * op.key_dim);
  op.k = HeadsAt(call, 1, "k_offset", op.key_heads * op.key_dim);
  op.v = HeadsAt(call, 2, "v_offset", op.heads * op.value_dim);
  op.decay = call.Rows(call.operand(3), op.heads).data;
  op.rate = call.Rows(call.operand(4), op.heads).data;
  op.out = call.Rows(call.result(0), op.heads * op.value_dim).data;
  RunRequests(call, op);
}

Experts ExpertsOf(const Call& call) {
  auto x = call.Rows(call.operand(0));
  Require(call.integer("expert_width") > 0, "an expert has no width");
  return {
      .weights = call.weights,
      .first = call.integer("experts"),
      .x = x.data,
      .out = call.Rows(call.result(0), x.width()).data,
      .rows = call.rows,
      .width = x.width(),
      .num_experts = call.integer("num_experts"),
      .expert_width = call.integer("expert_width"),
      .threads = call.threads,
      .is_apart = call.integer("apart") != 0,
  };
}

// (x, router logits)
void experts(const Call& call) {
  Experts op = ExpertsOf(call);
  op.router_logits = call.Rows(call.operand(1), op.num_experts).data;
  op.top_k = call.integer("top_k"), op.normalize = call.integer("normalize") != 0;
  Run(op);
}

// (x, ids, shares)
void routed_experts(const Call& call) {
  Experts op = ExpertsOf(call);
  auto ids = call.Rows(call.operand<int32_t>(1));
  op.ids = ids.data, op.top_k = ids.width(), op.shares = call.Rows(call.operand(2), op.top_k).data;
  op.activation = Activation(call.integer("activation"));
  op.first_bias = call.integer("biases"), op.first_down_bias = call.integer("down_biases");
  Run(op);
}

template <class T>
void SelectRows(const Call& call) {
  auto x = call.operand<T>(0);
  auto indices = call.Rows(call.operand<int32_t>(1), 1);
  auto out = call.Rows(call.result<T>(0), x.width());
  for (int64_t i = 0; i < call.rows; ++i) {
    std::copy_n(x.row(std::clamp<int64_t>(indices.data[i], 0, x.rows() - 1)), x.width(),
                out.row(i));
  }
}

// (x, indices). The real rows are those of the result.
void select_rows(const Call& call) {
  call.has_integers(0) ? SelectRows<int32_t>(call) : SelectRows<float>(call);
}

template <void kKernel(const Call&)>
ffi::Error Handle(ffi::RemainingArgs operands, ffi::RemainingRets results,
                  ffi::Dictionary attributes) {
  // The last step's weights have pushed the attributes out of the cache. All miss at once here.
  for (std::string_view name : attributes) __builtin_prefetch(name.data());
  try {
    auto label = attributes.get<std::string_view>("label");
    ProfileScope timed(label.has_value() ? *label : "unlabelled");
    is_background = attributes.contains("background");
    kKernel(Call(operands, results, attributes));
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::InvalidArgument(error.what());
  }
}

ffi::Error Allocate(ffi::RemainingRets pools) {
  for (size_t i = 0; i < pools.size(); ++i) {
    ffi::AnyBuffer pool = **pools.get<ffi::AnyBuffer>(i);
    ZeroLazily(static_cast<uint8_t*>(pool.untyped_data()), pool.size_bytes());
  }
  return ffi::Error::Success();
}

ffi::Error Nothing(ffi::RemainingArgs, ffi::RemainingRets) { return ffi::Error::Success(); }

}  // namespace

#pragma GCC visibility push(default)
#define HLOSERVE_HANDLER(name)                                 \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(hloserve_##name, Handle<name>, \
                                ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs())
HLOSERVE_HANDLER(linear);
HLOSERVE_HANDLER(head_linear);
HLOSERVE_HANDLER(embedding);
HLOSERVE_HANDLER(rms_norm);
HLOSERVE_HANDLER(layer_norm);
HLOSERVE_HANDLER(activate);
HLOSERVE_HANDLER(self_attention);
HLOSERVE_HANDLER(pool_rows);
HLOSERVE_HANDLER(rotary_table);
HLOSERVE_HANDLER(rotary);
HLOSERVE_HANDLER(gated_activation);
HLOSERVE_HANDLER(paged_attention);
HLOSERVE_HANDLER(latent_attention);
HLOSERVE_HANDLER(causal_convolution);
HLOSERVE_HANDLER(gated_delta);
HLOSERVE_HANDLER(experts);
HLOSERVE_HANDLER(routed_experts);
HLOSERVE_HANDLER(select_rows);
XLA_FFI_DEFINE_HANDLER_SYMBOL(hloserve_allocate, Allocate, ffi::Ffi::Bind().RemainingRets());
XLA_FFI_DEFINE_HANDLER_SYMBOL(hloserve_uninitialized, Nothing,
                              ffi::Ffi::Bind().RemainingArgs().RemainingRets());
#pragma GCC visibility pop

}  // namespace hloserve
