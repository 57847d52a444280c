// Writes matrices that came quantised, in the forms that stored.h reads. No value changes.
#include <cmath>

#include "export.h"
#include "pack.h"
#include "parallel.h"

namespace hloserve {
namespace {

// One panel of a row-major array, with zeros past its edges.
struct Rows {
  const uint8_t* bytes;
  int64_t outputs, row_bytes, first_output;

  template <class T>
  T At(int output, int64_t index) const {
    int64_t row = first_output + output, at = index * sizeof(T);
    return row < outputs && at < row_bytes ? Load<T>(bytes + row * row_bytes + at) : 0;
  }
};

struct Fields {
  Rows codes, scales, minimums, factors;
};

void PutNumbers(Number kind, const Rows& from, int64_t block, uint8_t*& to) {
  for (int i = 0; i < kPanel; ++i) {
    int output = kind == Number::kBf16 ? PairedOutput(i) : i;
    if (BytesOf(kind) == 1) Put(from.At<uint8_t>(output, block), to);
    if (BytesOf(kind) == 2) Put(from.At<uint16_t>(output, block), to);
    if (BytesOf(kind) == 4) Put(from.At<uint32_t>(output, block), to);
  }
}

// Calls `use(v, quads)` with each vector of a group: four codes of an output in each lane.
template <class R>
void ForVectors(const Rows& codes, int64_t group, auto&& use) {
  for (int v = 0; v < R::kGroup / 2; ++v) {
    Words quads;
    for (int lane = 0; lane < kLanes; ++lane) {
      quads[lane] = codes.At<uint32_t>(v % 2 * kLanes + lane, group * R::kGroup / 4 + v / 2);
    }
    use(v, quads);
  }
}

template <class R>
void PutCodes(const Rows& codes, int64_t group, uint8_t*& to) {
  if constexpr (R::kQuantized) {
    Words planes[R::kCodeBytes / kVectorBytes] = {};
    ForVectors<R>(codes, group, [&](int v, Words quads) {
      auto add = [&](int first, int width, int from) {
        const uint8_t mask = (1 << width) - 1;
        Words bits = (Words)((Bytes)(quads >> from) & mask);
        planes[first + v * width / 8] |= bits << v * width % 8;
      };
      if (R::kBits == 8 && R::Expanded::kSignedBytes) quads ^= 0x80808080;
      add(0, R::kLowBits, 0);
      if (R::kBits > R::kLowBits) {
        add(R::kVectors * R::kLowBits / 8, R::kBits - R::kLowBits, R::kLowBits);
      }
    });
    for (Words plane : planes) Put(plane, to);
  } else {
    for (int64_t input = group * R::kGroup; input < (group + 1) * R::kGroup; ++input) {
      for (int i = 0; i < kPanel; ++i) Put(codes.At<uint8_t>(PairedOutput(i), input), to);
    }
  }
}

template <class R>
void PackBlocks(const Fields& from, const Scaling& form, int64_t depth, uint8_t* to) {
  Store(form, std::exchange(to, to + kCacheLine));
  for (int64_t group = 0; group < depth / R::kGroup; ++group) {
    if (group * R::kGroup % form.block == 0) {
      PutNumbers(form.scale, from.scales, group * R::kGroup / form.block, to);
      PutNumbers(form.minimum, from.minimums, group * R::kGroup / form.block, to);
    }
    for (int which = 0, count = BytesOf(form.factors); which < count; ++which) {
      for (int i = 0; i < kPanel; ++i) Put(from.factors.At<uint8_t>(i, group * count + which), to);
    }
    PutCodes<R>(from.codes, group, to);
  }
}

// Our own forms, whose codes follow the Hadamard transform's order of inputs.
template <class R>
void PackTurned(const Fields& from, int64_t depth, uint8_t* to) {
  for (int64_t group = 0; group < depth / kQuantGroup; ++group) {
    PutNumbers(Number::kBf16, from.scales, group, to);
    for (int part = 0; part < kQuantGroup / 4; ++part) {
      Bytes sides[2];
      for (int i = 0; i < 2 * kVectorBytes; ++i) {
        sides[i / kVectorBytes][i % kVectorBytes] =
            from.codes.At<uint8_t>(i / 4, group * kQuantGroup + QuantInput(part, i % 4));
      }
      if (std::is_same_v<R, Int4Reader>) {
        Put(sides[0] | sides[1] << 4, to);
      } else {
        for (Bytes side : sides) Put(side + uint8_t(128 + R::kOffset), to);
      }
    }
  }
}

// Of a kInt8 matrix. Whatever is scaled by zero may overflow.
float LongestRun(const Matrix& m) {
  using R = Int8Reader;
  R reader;
  Floats most = {};
  for (reader.Open(m, 0); reader.data < m.panel(m.num_panels()); reader.data += R::kGroupBytes) {
    Floats scales[] = {LowBf16(reader.At<Words>(0)), HighBf16(reader.At<Words>(0))};
    for (int run = 0; run < 2 * R::kRuns; ++run) {
      Floats squares[2] = {};
#pragma GCC unroll 16
      for (int i = 0; i < 4 * R::kRunParts; ++i) {
        Bytes part = reader.Part(run / 2 * R::kRunParts + i / 4, run % 2);
        Floats level = LevelsOf<R>((Words)part, i % 4);
        squares[i / 2 % 2] += level * level;
      }
      most = Max(most, scales[run % 2] == 0 ? Floats{} : Max(squares[0], squares[1]));
    }
  }
  return std::sqrt(Largest(most));
}

int64_t PanelBytes(const Matrix& m, const Scaling& form) {
  int64_t size = 0;
  WithReader(m.codec, [&]<class R>() {
    R reader;
    if constexpr (R::kStored) reader.form = &form, size = kCacheLine;
    size += reader.BytesOf(m.depth() / R::kGroup);
  });
  return RoundUp(size, kVectorBytes);
}

}  // namespace

HLOSERVE_EXPORT int64_t hloserve_stored_bytes(Codec codec, int64_t outputs, int64_t inputs,
                                              const Scaling* form) {
  Matrix m = {codec, outputs, inputs};
  return RoundUp(HeaderBytes(m) + m.num_panels() * PanelBytes(m, *form), kCacheLine);
}

// Writes one entry from row-major fields, with a byte for each code, and returns its size.
HLOSERVE_EXPORT int64_t hloserve_pack_stored(Codec codec, int64_t outputs, int64_t inputs,
                                             const Scaling* form, const uint8_t* codes,
                                             const uint8_t* scales, const uint8_t* minimums,
                                             const uint8_t* factors, int64_t threads,
                                             uint8_t* entry) {
  Matrix& m = *new (entry) Matrix{codec, outputs, inputs};
  auto* offsets = reinterpret_cast<int64_t*>(entry + sizeof m);
  int64_t panel_bytes = PanelBytes(m, *form), blocks = CeilDiv(inputs, form->block);
  for (int64_t p = 0; p <= m.num_panels(); ++p) offsets[p] = HeaderBytes(m) + p * panel_bytes;
  WithReader(codec, [&]<class R>() {
    if constexpr (R::kStored || R::kQuantized) {
      ParallelFor(threads, m.num_panels(), [&](int64_t p) {
        auto rows = [&](const uint8_t* bytes, int64_t size) {
          return Rows{bytes, outputs, size, p * kPanel};
        };
        Fields from = {rows(codes, blocks * form->block),
                       rows(scales, blocks * BytesOf(form->scale)),
                       rows(minimums, blocks * BytesOf(form->minimum)),
                       rows(factors, inputs / R::kGroup * BytesOf(form->factors))};
        if constexpr (R::kStored) {
          PackBlocks<R>(from, *form, m.depth(), entry + offsets[p]);
        } else {
          PackTurned<R>(from, m.depth(), entry + offsets[p]);
        }
      });
    }
  });
  if (!kHasDot4 && codec == Codec::kInt8) m.longest_run = std::max(kLongestRun, LongestRun(m));
  return hloserve_stored_bytes(codec, outputs, inputs, form);
}

}  // namespace hloserve
