// One XLA-FFI call, read with checks. Every kernel's operands start with the packed weights and
// `row_ends`, whose last element says how many rows are real; the rest are not computed.
#pragma once

#include <string>

#include "weights.h"
#include "xla/ffi/api/ffi.h"

namespace hloserve {

namespace ffi = xla::ffi;

template <class T>
struct Tensor {
  T* data;
  ffi::AnyBuffer::Dimensions dims;
  int64_t size;

  int64_t rows() const { return dims[0]; }
  int64_t width() const { return size / dims[0]; }
  T* row(int64_t index) const { return data + index * width(); }
  std::span<T> span() const { return {data, size_t(size)}; }
};

class Call {
 public:
  Call(ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary attributes)
      : operands_(operands),
        results_(results),
        attributes_(attributes),
        weights(operand<uint8_t>(-2).span()),
        rows(operand<int32_t>(-1).span().back()),
        threads(std::clamp<int64_t>(integer("threads"), 1, INT32_MAX)) {}

  int num_operands() const { return operands_.size() - 2; }

  bool has_integers(int index) const {
    return Unwrap(operands_.get<ffi::AnyBuffer>(index + 2)).element_type() == ffi::S32;
  }

  template <class T = float>
  Tensor<const T> operand(int index) const {
    return View<const T>(Unwrap(operands_.get<ffi::AnyBuffer>(index + 2)));
  }

  template <class T = float>
  Tensor<T> result(int index) const {
    return View<T>(*Unwrap(results_.get<ffi::AnyBuffer>(index)));
  }

  // The tensor, if it holds every real row and, where one is given, has that width.
  template <class T>
  Tensor<T> Rows(Tensor<T> tensor, int64_t width = -1) const {
    Require(rows >= 0 && rows <= tensor.rows(), "there are more real rows than a buffer holds");
    Require(width < 0 || tensor.width() == width, "a kernel's buffers differ in width");
    return tensor;
  }

  int64_t integer(std::string_view name) const { return Unwrap(attributes_.get<int64_t>(name)); }
  float number(std::string_view name) const { return Unwrap(attributes_.get<float>(name)); }

 private:
  template <class T>
  static T Unwrap(ffi::ErrorOr<T> value) {
    if (value.has_error()) throw std::invalid_argument(value.error().message());
    return *value;
  }

  template <class T>
  static Tensor<T> View(ffi::AnyBuffer buffer) {
    auto type = std::is_same_v<const T, const float>     ? ffi::F32
                : std::is_same_v<const T, const int32_t> ? ffi::S32
                : sizeof(T) == 2                         ? ffi::F16
                                                         : ffi::U8;
    Require(buffer.element_type() == type, "a kernel's buffer has the wrong element type");
    Require(buffer.dimensions().size() > 0 && buffer.element_count() > 0,
            "a kernel's buffer is a scalar or is empty");
    return {static_cast<T*>(buffer.untyped_data()), buffer.dimensions(),
            int64_t(buffer.element_count())};
  }

  ffi::RemainingArgs operands_;
  ffi::RemainingRets results_;
  ffi::Dictionary attributes_;

 public:
  const Weights weights;
  const int64_t rows;
  const int threads;
};

}  // namespace hloserve
