// The packed weights: one buffer that holds every matrix and vector, in the order of their use.
//
//   buffer  a count, each entry's offset and one past the last (64-bit numbers), then the entries
//   entry   a Matrix, each panel's offset from it and one past the last, then the panels
//   panel   kPanel outputs over all inputs, in the form that its codec reads (codecs.h)
//
// Lanes are outputs, so every sum runs over the inputs in one order, whatever the batch.
#pragma once

#include <array>
#include <span>
#include <stdexcept>

#include "simd.h"

namespace hloserve {

constexpr int kPanel = 2 * kLanes;
constexpr int kDepthMultiple = 64;  // inputs are padded with zeros to a multiple of this

enum class Codec : int64_t {
  kVector,
  kF32,
  kF16,
  kBf16,
  kLossless,
  kInt8,
  kInt4,
  // These hold weights that came quantised (stored.h).
  kBits2,
  kBits3,
  kBits4,
  kBits5,
  kBits6,
  kBits8,
  kSmallLevels,
  kLevels,
  kFloat8,
};

// Lloyd's algorithm on groups of 64 normal values, each scaled so that its largest is near -32.
constexpr std::array<int8_t, 16> kInt4Levels = {-32, -24, -19, -15, -11, -8, -5, -2,
                                                1,   4,   7,   10,  13,  17, 22, 27};

// Without `kHasDot4`, a few weights of kInt8 share a sum of 16 bits: a run. Our rounding keeps the
// Euclidean length of AVX2's runs of eight below this, and no run of four can pass it.
constexpr float kLongestRun = kLanes == 8 ? 215 : 256;

inline void Require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

struct alignas(kCacheLine) Matrix {
  Codec codec;  // a kVector has no panels: `inputs` floats follow
  int64_t outputs, inputs;
  std::array<int8_t, 16> levels = kInt4Levels;  // what each code of kInt4 stands for
  float longest_run = kLongestRun;              // more, if kInt8 weights came with a longer one
  float rms = 0;                                // of the weights, if they are low halves (split.h)

  int64_t depth() const { return RoundUp(inputs, kDepthMultiple); }
  int64_t num_panels() const { return CeilDiv(outputs, kPanel); }
  const int64_t* offsets() const { return reinterpret_cast<const int64_t*>(this + 1); }
  int64_t bytes(int64_t panels) const { return offsets()[panels]; }  // up to the end of so many
  const uint8_t* panel(int64_t i) const {
    return reinterpret_cast<const uint8_t*>(this) + offsets()[i];
  }
};

class Weights {
 public:
  explicit Weights(std::span<const uint8_t> bytes) : bytes_(bytes) {}

  const Matrix& matrix(int64_t index, int64_t inputs) const {
    const Matrix& m = Entry(index, inputs);
    Require(m.codec != Codec::kVector && Holds(m.offsets(), 8 * (m.num_panels() + 1)) &&
                Holds(&m, m.bytes(m.num_panels())),
            "a packed weight is not a whole matrix");
    return m;
  }

  // Null for a negative index, which stands for none.
  const float* vector(int64_t index, int64_t size) const {
    if (index < 0) return nullptr;
    const Matrix& m = Entry(index, size);
    Require(m.codec == Codec::kVector && Holds(&m + 1, 4 * size),
            "a packed weight is not a whole vector");
    return reinterpret_cast<const float*>(&m + 1);
  }

  // Where an entry lies, from the directory alone, so that asking does not wait for memory.
  const uint8_t* start(uint64_t index) const { return bytes_.data() + Offset(index); }
  int64_t size(uint64_t index) const { return Offset(index + 1) - Offset(index); }

 private:
  uint64_t Offset(uint64_t index) const {
    Require(bytes_.size() >= 8 && index < bytes_.size() / 8 - 1 &&
                index <= Load<uint64_t>(bytes_.data()),
            "there is no such packed weight");
    uint64_t offset = Load<uint64_t>(&bytes_[8 * (index + 1)]);
    Require(offset % kCacheLine == 0 && offset <= bytes_.size(),
            "a packed weight lies outside its buffer");
    return offset;
  }

  bool Holds(const void* start, uint64_t size) const {
    return size <= uint64_t(bytes_.data() + bytes_.size() - static_cast<const uint8_t*>(start));
  }

  const Matrix& Entry(uint64_t index, int64_t inputs) const {
    Require(size(index) >= int64_t(sizeof(Matrix)), "a packed weight is cut short");
    auto& m = *reinterpret_cast<const Matrix*>(start(index));
    Require(m.inputs == inputs, "a packed weight's shape does not match its operand");
    return m;
  }

  std::span<const uint8_t> bytes_;
};

}  // namespace hloserve
