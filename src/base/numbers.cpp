#include "base/numbers.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>

#include "base/check.h"
#include "base/float_bits.h"

namespace shunter {
namespace {

using namespace float_bits;  // NOLINT(google-build-using-namespace)

// Each format maps its codes to and from the bits of a float.
struct Bf16 {
  using Code = uint16_t;
  static int32_t decode(int32_t code) { return code << 16; }
  static int32_t encode(int32_t bits) {
    const int32_t magnitude = select((bits & kMagnitude) > kInfinity, kQuietNan, bits & kMagnitude);
    return ((bits >> 16) & 0x8000) | round_off(magnitude, 16);
  }
};

struct F16 {
  using Code = uint16_t;
  using Finite = Narrow<10, 15>;
  static int32_t decode(int32_t code) {
    const int32_t magnitude = code & 0x7FFF;
    return ((code & 0x8000) << 16) | Finite::decode(magnitude) | select(magnitude >= 0x7C00, kInfinity, 0);
  }
  static int32_t encode(int32_t bits) {
    const int32_t magnitude = bits & kMagnitude;
    const int32_t code = Finite::encode(at_most(magnitude, 65536));  // 65536 encodes as infinity.
    return ((bits >> 16) & 0x8000) | select(magnitude > kInfinity, 0x7E00, code);
  }
};

struct Fp8 {
  using Code = uint8_t;
  using Finite = Narrow<3, 7>;
  static int32_t decode(int32_t code) {
    const int32_t magnitude = code & 0x7F;
    return ((code & 0x80) << 24) | select(magnitude == 0x7F, kQuietNan, Finite::decode(magnitude));
  }
  static int32_t encode(int32_t bits) {
    const int32_t magnitude = bits & kMagnitude;
    const int32_t code = Finite::encode(at_most(magnitude, kFp8Max));
    return ((bits >> 24) & 0x80) | select(magnitude > kInfinity, 0x7F, code);
  }
};

int32_t decode_e8m0(int32_t code) {
  return select(code == 0, bits_of(0x1p-127F), select(code == 0xFF, kQuietNan, code << 23));
}

template <typename From, typename To, int32_t (*kMap)(int32_t)>
void map_elements(const void* __restrict from, void* __restrict to, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    From element;
    std::memcpy(&element, static_cast<const std::byte*>(from) + i * sizeof(From), sizeof(From));
    const auto mapped = static_cast<To>(kMap(element));
    std::memcpy(static_cast<std::byte*>(to) + i * sizeof(To), &mapped, sizeof(To));
  }
}

struct Codec {
  void (*to_f32)(const void* from, void* to, int64_t count);
  void (*from_f32)(const void* from, void* to, int64_t count);
};

template <typename Format>
constexpr Codec kCodec{map_elements<typename Format::Code, int32_t, Format::decode>,
                       map_elements<int32_t, typename Format::Code, Format::encode>};

const Codec& codec_of(DType dtype) {
  if (dtype == DType::kBF16) return kCodec<Bf16>;
  if (dtype == DType::kF16) return kCodec<F16>;
  require(dtype == DType::kFP8, "only floating-point formats can be converted, but got ", dtype);
  return kCodec<Fp8>;
}

}  // namespace

void convert(const void* from, DType from_type, void* to, DType to_type, int64_t count) {
  if (count == 0) return;
  if (from_type == to_type) {
    std::memmove(to, from, count * size_of(to_type));
  } else if (from_type == DType::kE8M0 && to_type == DType::kF32) {
    map_elements<uint8_t, int32_t, decode_e8m0>(from, to, count);
  } else if (to_type == DType::kF32) {
    codec_of(from_type).to_f32(from, to, count);
  } else if (from_type == DType::kF32) {
    codec_of(to_type).from_f32(from, to, count);
  } else {
    constexpr int64_t kPiece = 2048;  // This many floats stay in the L1 cache.
    std::array<float, kPiece> wide;
    for (int64_t done = 0; done < count; done += kPiece) {
      const int64_t size = std::min(kPiece, count - done);
      codec_of(from_type).to_f32(static_cast<const std::byte*>(from) + done * size_of(from_type), wide.data(),
                                 size);
      codec_of(to_type).from_f32(wide.data(), static_cast<std::byte*>(to) + done * size_of(to_type), size);
    }
  }
}

}  // namespace shunter
