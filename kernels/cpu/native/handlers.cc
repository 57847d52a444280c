// The kernels as XLA sees them. Each checks its buffers against each other before it computes.
#include "attention.h"
#include "call.h"
#include "linear.h"
#include "parallel.h"
#include "profile.h"
#include "system.h"

namespace hloserve {
namespace {

void ForRows(const Call& call, int64_t work_per_row, const auto& body) {
  ParallelFor(ThreadsFor(call.threads, call.rows * work_per_row), call.rows, body);
}

// (x, optional residual)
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
      .residual = call.num_operands() > 1 ? call.Rows(call.operand(1), out.width()).data : nullptr,
  };
  Run({&op, 1}, call.threads);
}

// (ids). An id out of range gives NaN, which fails only its own request. With `clamp`, it means
// what it does to a plain gather.
void embedding(const Call& call) {
  auto ids = call.Rows(call.operand<int32_t>(0), 1);
  auto out = call.Rows(call.result(0));
  const Matrix& matrix = call.weights.matrix(call.integer("matrix"), out.width());
  bool clamps = call.integer("clamp");
  ForRows(call, out.width() * kLanes, [&](int64_t row) {
    int64_t output = std::clamp<int64_t>(ids.data[row], 0, matrix.outputs - 1);
    if (clamps || output == ids.data[row]) return ReadOutput(matrix, output, out.row(row));
    std::fill_n(out.row(row), out.width(), NAN);
  });
}

// (x)
void rms_norm(const Call& call) {
  auto x = call.Rows(call.operand(0));
  auto out = call.Rows(call.result(0), x.width());
  int64_t size = x.dims.back();
  const float* weight = call.weights.vector(call.integer("norm"), size);
  float epsilon = call.number("epsilon");
  Require(x.dims.size() > 1, "a norm's operand has no row axis");
  ForRows(call, x.width(), [&](int64_t row) {
    for (int64_t at = 0; at < x.width(); at += size) {
      RmsNorm(x.row(row) + at, weight, epsilon, size, out.row(row) + at);
    }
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
  int64_t size = table.width();
  Require(size % 2 == 0 && x.width() % size == 0, "a rotary table does not match its heads");
  ForRows(call, x.width(), [&](int64_t row) {
    for (int64_t at = 0; at < x.width(); at += size)
      Rotate(x.row(row) + at, table.row(row), size, out.row(row) + at);
  });
}

// (gate, up)
void gated_activation(const Call& call) {
  auto out = call.Rows(call.result(0));
  auto gate = call.Rows(call.operand(0), out.width()), up = call.Rows(call.operand(1), out.width());
  auto activation = Activation(call.integer("activation"));
  ForRows(call, out.width(), [&](int64_t row) {
    for (int64_t at = 0, left = out.width(); left > 0; at += kLanes, left -= kLanes) {
      Floats gated =
          Gate(activation, LoadUpTo(gate.row(row) + at, left), LoadUpTo(up.row(row) + at, left));
      StoreUpTo(gated, out.row(row) + at, left);
    }
  });
}

// (q, k, v, pool, query_start_loc, seq_lens, block_tables, request_distribution, optional rotary
// table) -> (out, pool). Each of q, k and v starts at an offset in its operand's rows.
void paged_attention(const Call& call) {
  auto out = call.Rows(call.result(0));
  auto pool = call.result<uint16_t>(1);
  auto distribution = call.operand<int32_t>(7);
  Require(out.dims.size() == 3 && pool.dims.size() == 5 && pool.dims[2] == 2 &&
              pool.dims[4] == out.dims[2] && distribution.size == 3,
          "attention's buffers have the wrong shapes");
  Require(call.operand<uint16_t>(3).data == pool.data, "the KV pool is not updated in place");
  int64_t head_dim = out.dims[2], kv_heads = pool.dims[3];
  auto heads = [&](int index, int64_t count, const char* offset_name, int64_t norm) {
    auto from = call.Rows(call.operand(index));
    int64_t offset = call.integer(offset_name);
    Require(offset >= 0 && offset <= from.width() - count * head_dim,
            "heads lie outside their operand");
    return Heads{from.data + offset, from.width(), call.weights.vector(norm, head_dim)};
  };
  Attention op = {
      .q = heads(0, out.dims[1], "q_offset", call.integer("q_norm")),
      .k = heads(1, kv_heads, "k_offset", call.integer("k_norm")),
      .v = heads(2, kv_heads, "v_offset", -1),
      .rotary = call.num_operands() > 8 ? call.Rows(call.operand(8), head_dim).data : nullptr,
      .epsilon = call.number("epsilon"),
      .scale = call.number("scale"),
      .out = out.data,
      .tokens = call.rows,
      .heads = out.dims[1],
      .kv_heads = kv_heads,
      .head_dim = head_dim,
      .window = call.integer("window"),
      .pool = pool.data,
      .num_blocks = pool.dims[0],
      .block_size = pool.dims[1],
      .query_starts = call.operand<int32_t>(4).span(),
      .seq_lens = call.operand<int32_t>(5).span(),
      .block_tables = call.operand<int32_t>(6).span(),
      .num_requests = distribution.data[2],
      .threads = call.threads,
  };
  Run(op);
  std::fill(out.row(op.query_starts[op.num_requests]), out.row(call.rows), 0.f);
}

// (x, router logits)
void experts(const Call& call) {
  auto x = call.Rows(call.operand(0)), router = call.Rows(call.operand(1));
  Require(call.integer("expert_width") > 0, "an expert has no width");
  Run(Experts{
      .weights = call.weights,
      .first = call.integer("experts"),
      .x = x.data,
      .router_logits = router.data,
      .out = call.Rows(call.result(0), x.width()).data,
      .rows = call.rows,
      .width = x.width(),
      .num_experts = router.width(),
      .expert_width = call.integer("expert_width"),
      .top_k = call.integer("top_k"),
      .normalize = call.integer("normalize") != 0,
      .threads = call.threads,
  });
}

// (x, indices). The real rows are those of the result.
void select_rows(const Call& call) {
  auto x = call.operand(0);
  auto indices = call.Rows(call.operand<int32_t>(1), 1);
  auto out = call.Rows(call.result(0), x.width());
  for (int64_t i = 0; i < call.rows; ++i) {
    std::copy_n(x.row(std::clamp<int64_t>(indices.data[i], 0, x.rows() - 1)), x.width(),
                out.row(i));
  }
}

template <void kKernel(const Call&)>
ffi::Error Handle(ffi::RemainingArgs operands, ffi::RemainingRets results,
                  ffi::Dictionary attributes) {
  try {
    auto label = attributes.get<std::string_view>("label");
    ProfileScope timed(label.has_value() ? *label : "unlabelled");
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
HLOSERVE_HANDLER(embedding);
HLOSERVE_HANDLER(rms_norm);
HLOSERVE_HANDLER(rotary_table);
HLOSERVE_HANDLER(rotary);
HLOSERVE_HANDLER(gated_activation);
HLOSERVE_HANDLER(paged_attention);
HLOSERVE_HANDLER(experts);
HLOSERVE_HANDLER(select_rows);
XLA_FFI_DEFINE_HANDLER_SYMBOL(hloserve_allocate, Allocate, ffi::Ffi::Bind().RemainingRets());
XLA_FFI_DEFINE_HANDLER_SYMBOL(hloserve_uninitialized, Nothing,
                              ffi::Ffi::Bind().RemainingArgs().RemainingRets());
#pragma GCC visibility pop

}  // namespace hloserve
