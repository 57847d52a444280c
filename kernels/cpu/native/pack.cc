// Writes matrices in the forms that codecs.h reads.
#include "pack.h"

#include <bit>
#include <cmath>
#include <numeric>
#include <vector>

#include "export.h"
#include "parallel.h"

namespace hloserve {
namespace {

// One panel of a row-major matrix, with zeros past its edges.
struct Source {
  const uint8_t* values;
  Codec type;
  int64_t outputs, inputs, first_output;

  template <class T>
  T Bits(int output, int64_t input) const {
    if (first_output + output >= outputs || input >= inputs) return 0;
    return Load<T>(values + ((first_output + output) * inputs + input) * sizeof(T));
  }

  float Value(int output, int64_t input) const {
    if (type == Codec::kF32) return Bits<float>(output, input);
    uint16_t bits = Bits<uint16_t>(output, input);
    return type == Codec::kF16 ? Widen(Halves{bits})[0]
                               : std::bit_cast<float>(uint32_t(bits) << 16);
  }
};

template <class T>
void PackPlain(const Source& source, int64_t depth, uint8_t* panel) {
  for (int64_t input = 0; input < depth; ++input) {
    for (int i = 0; i < kPanel; ++i, panel += sizeof(T)) {
      Store(source.Bits<T>(source.type == Codec::kBf16 ? PairedOutput(i) : i, input), panel);
    }
  }
}

struct LosslessPlan {
  std::array<uint8_t, 256> by_frequency;
  int64_t header_bytes;
};

LosslessPlan PlanLossless(const Source& source, int64_t depth) {
  std::array<int64_t, 256> counts = {};
  for (int output = 0; output < kPanel; ++output) {
    for (int64_t input = 0; input < depth; ++input)
      ++counts[source.Bits<uint16_t>(output, input) >> 8];
  }
  LosslessPlan plan;
  auto& order = plan.by_frequency;
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return counts[a] > counts[b]; });
  int64_t escapes = 1;
  for (int i = 16; i < 256; ++i) escapes += counts[order[i]];
  plan.header_bytes = RoundUp(LosslessReader::kEscapesAt + escapes * sizeof(Escape), kVectorBytes);
  return plan;
}

void PackLossless(const Source& source, int64_t depth, const LosslessPlan& plan, uint8_t* panel) {
  std::array<uint8_t, 256> rank;
  for (int i = 0; i < 256; ++i) rank[plan.by_frequency[i]] = i;
  for (int i = 0; i < kVectorBytes; ++i) panel[i] = plan.by_frequency[i % 16];
  Store(plan.header_bytes, panel + kVectorBytes);
  auto* escape = reinterpret_cast<Escape*>(panel + LosslessReader::kEscapesAt);
  uint8_t* data = panel + plan.header_bytes;
  for (uint32_t group = 0; group < depth / kFloatGroup;
       ++group, data += LosslessReader::kGroupBytes) {
    for (uint8_t lane = 0; lane < kVectorBytes; ++lane) {
      uint8_t indices = 0;
      for (uint8_t half = 0; half < 2; ++half) {
        int output = PairedOutput(lane / 16 * 8 + lane % 8);  // undoes ZipLow and ZipHigh
        uint16_t bits =
            source.Bits<uint16_t>(output, group * kFloatGroup + 2 * half + lane / 8 % 2);
        uint8_t high_byte = bits >> 8;
        if (rank[high_byte] >= 16) *escape++ = {group, half, lane, high_byte, 0};
        indices |= rank[high_byte] % 16 << 4 * half;
        data[half * kVectorBytes + lane] = bits;
      }
      data[2 * kVectorBytes + lane] = indices;
    }
  }
  *escape = {UINT32_MAX, 0, 0, 0, 0};
}

// The few groups that would pass AVX2's `kLongestRun` are scaled as if their peak were larger. That
// is so on every processor, since a bundle may be made on one for another.
Floats WithShortRuns(Floats peak, const Group& group) {
  constexpr float kLongestOverPeak = 1.65f;
  Floats squares[8] = {};
  for (int i = 0; i < kQuantGroup; ++i) squares[i / 16 * 2 + i / 4 % 2] += group[i] * group[i];
  for (int lane = 0; lane < kLanes; ++lane) {
    float most = 0;
    for (Floats sum : squares) most = std::max(most, float(sum[lane]));
    float size = std::max(std::abs(peak[lane]), std::sqrt(most) / kLongestOverPeak);
    peak[lane] = std::copysign(size, peak[lane]);
  }
  return peak;
}

// The bf16 scale with the least squared error, among some that put the largest value near the
// lowest level.
template <Codec kCodec>
Floats BestScale(const Group& group) {
  Floats peak = {}, best = {}, least = Splat(INFINITY);
  for (Floats x : group) peak = x * x > peak * peak ? x : peak;
  if (kCodec == Codec::kInt8) peak = WithShortRuns(peak, group);
  for (int trial = -6; trial < 10; ++trial) {
    float end = kCodec == Codec::kInt8 ? -125.f - trial * 0.4f : -32.f - trial * 0.875f;
    Floats scale = HighBf16((Words)(peak / end) + 0x8000), inverse = Inverse(scale), error = {};
    for (Floats x : group) {
      Floats difference = x - Nearest<kCodec>(x * inverse).level * scale;
      error = Fma(difference, difference, error);
    }
    best = error < least ? scale : best;
    least = Min(error, least);
  }
  return best;
}

Group Turned(const Source& source, int first_output, int64_t first_input) {
  Group group;
  for (int lane = 0; lane < kLanes; ++lane) {
    float values[kQuantGroup];
    for (int i = 0; i < kQuantGroup; ++i)
      values[i] = source.Value(first_output + lane, first_input + i);
    Hadamard(values);
    for (int i = 0; i < kQuantGroup; ++i) group[i][lane] = values[i];
  }
  return group;
}

// kLanes rows of blocks, as hlo_tools/formats.py has them.
template <Codec kCodec>
void WriteBlocks(const Source& source, uint8_t* blocks) {
  constexpr int kCodeBytes = kCodec == Codec::kInt8 ? kQuantGroup : kQuantGroup / 2;
  int64_t groups = source.inputs / kQuantGroup;
  for (int64_t g = 0; g < groups; ++g) {
    Group group = Turned(source, 0, g * kQuantGroup);
    Floats scale = BestScale<kCodec>(group), inverse = Inverse(scale);
    Ints bytes[kCodeBytes] = {};
    for (int i = 0; i < kQuantGroup; ++i) {
      Ints code = Nearest<kCodec>(group[i] * inverse).code;
      bytes[i % kCodeBytes] |=
          kCodec == Codec::kInt8 ? code - Int8Reader::kOffset : code << i / kCodeBytes * 4;
    }
    for (int lane = 0; lane < kLanes && source.first_output + lane < source.outputs; ++lane) {
      uint8_t* block = blocks + ((source.first_output + lane) * groups + g) * (2 + kCodeBytes);
      Store(uint16_t(((Words)scale)[lane] >> 16), block);
      for (int i = 0; i < kCodeBytes; ++i) block[2 + i] = bytes[i][lane];
    }
  }
}

template <Codec kCodec>
void PackQuantized(const Source& source, int64_t depth, uint8_t* panel) {
  constexpr int kVectors = kCodec == Codec::kInt8 ? 33 : 17;
  for (int64_t first = 0; first < depth; first += kQuantGroup, panel += kVectors * kVectorBytes) {
    Words packed[kVectors] = {};
    for (int side = 0; side < 2; ++side) {
      Group group = Turned(source, side * kLanes, first);
      Floats scale = BestScale<kCodec>(group), inverse = Inverse(scale);
      packed[0] |= (Words)scale >> 16 * (1 - side);
      for (int i = 0; i < kQuantGroup; ++i) {
        Words code = (Words)Nearest<kCodec>(group[QuantInput(i / 4, i % 4)] * inverse).code
                     << i % 4 * 8;
        if constexpr (kCodec == Codec::kInt8) packed[1 + i / 4 * 2 + side] |= code;
        if constexpr (kCodec == Codec::kInt4) packed[1 + i / 4] |= code << 4 * side;
      }
    }
    std::memcpy(panel, packed, sizeof packed);
  }
}

int64_t PanelBytes(Codec codec, int64_t depth) {
  int64_t size = 0;
  WithReader(codec, [&]<class R>() { size = depth / R::kGroup * R::kGroupBytes; });
  return size;
}

}  // namespace

HLOSERVE_EXPORT int64_t hloserve_lanes() { return kLanes; }

// Quantises row-major `values` as `hloserve_pack` would, into blocks that suit any processor.
HLOSERVE_EXPORT int64_t hloserve_quantize(const uint8_t* values, Codec type, int64_t outputs,
                                          int64_t inputs, Codec codec, int64_t threads,
                                          uint8_t* blocks) {
  ParallelFor(threads, CeilDiv(outputs, kLanes), [&](int64_t task) {
    Source source = {values, type, outputs, inputs, task * kLanes};
    (codec == Codec::kInt8 ? WriteBlocks<Codec::kInt8> : WriteBlocks<Codec::kInt4>)(source, blocks);
  });
  return 0;
}

// The most that `hloserve_pack` writes for such a matrix.
HLOSERVE_EXPORT int64_t hloserve_packed_bound(Codec codec, int64_t outputs, int64_t inputs) {
  Matrix m = {codec == Codec::kLossless ? Codec::kBf16 : codec, outputs, inputs};
  if (codec == Codec::kVector) return RoundUp(sizeof m + 4 * inputs, kCacheLine);
  return RoundUp(HeaderBytes(m) + m.num_panels() * PanelBytes(m.codec, m.depth()), kCacheLine);
}

// Writes one entry from row-major `values` of `type`, and returns its size. A vector is f32, a
// lossless matrix bf16, and only quantising changes a type. Where the lossless form would not be
// the smaller, it writes plain bf16.
HLOSERVE_EXPORT int64_t hloserve_pack(const uint8_t* values, Codec type, int64_t outputs,
                                      int64_t inputs, Codec codec, int64_t threads,
                                      uint8_t* entry) {
  Matrix& m = *new (entry) Matrix{codec, outputs, inputs};
  if (codec == Codec::kVector) {
    std::memcpy(entry + sizeof m, values, 4 * inputs);
    return hloserve_packed_bound(codec, outputs, inputs);
  }
  int64_t panels = m.num_panels(), depth = m.depth();
  auto source = [&](int64_t p) { return Source{values, type, outputs, inputs, p * kPanel}; };
  std::vector<LosslessPlan> plans(codec == Codec::kLossless ? panels : 0);
  ParallelFor(threads, plans.size(), [&](int64_t p) { plans[p] = PlanLossless(source(p), depth); });
  int64_t escape_bytes = 0;
  for (auto& plan : plans) escape_bytes += plan.header_bytes;
  if (escape_bytes > panels * PanelBytes(Codec::kBf16, depth) / 8) m.codec = Codec::kBf16;

  auto* offsets = reinterpret_cast<int64_t*>(entry + sizeof m);
  offsets[0] = HeaderBytes(m);
  for (int64_t p = 0; p < panels; ++p) {
    int64_t header = m.codec == Codec::kLossless ? plans[p].header_bytes : 0;
    offsets[p + 1] = offsets[p] + header + PanelBytes(m.codec, depth);
  }
  ParallelFor(threads, panels, [&](int64_t p) {
    uint8_t* panel = entry + offsets[p];
    switch (m.codec) {
      case Codec::kF32: return PackPlain<uint32_t>(source(p), depth, panel);
      case Codec::kLossless: return PackLossless(source(p), depth, plans[p], panel);
      case Codec::kInt8: return PackQuantized<Codec::kInt8>(source(p), depth, panel);
      case Codec::kInt4: return PackQuantized<Codec::kInt4>(source(p), depth, panel);
      default: return PackPlain<uint16_t>(source(p), depth, panel);
    }
  });
  return RoundUp(offsets[panels], kCacheLine);
}

}  // namespace hloserve
