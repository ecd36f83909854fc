#include "ops/cpu/simd/vectors.h"

#include <algorithm>
#include <array>
#include <limits>

#include "ops/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/simd/vectors.cpp"
#include <hwy/foreach_target.h>  // Compiles this file once for each target. It must precede highway.h.

#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace shunter::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using Floats = hn::ScalableTag<float>;
using Vector = hn::Vec<Floats>;
constexpr Floats kFloats;
constexpr int64_t kLanes = hn::MaxLanes(kFloats);
constexpr float kLowest = -std::numeric_limits<float>::infinity();

/// Loads as many of the `left` values as fit; the other lanes get `filler`.
HWY_INLINE Vector load_up_to(const float* from, int64_t left, float filler) {
  if (HWY_LIKELY(left >= kLanes)) return hn::LoadU(kFloats, from);
  std::array<float, kLanes> lanes;
  lanes.fill(filler);
  std::copy_n(from, left, lanes.data());
  return hn::LoadU(kFloats, lanes.data());
}

HWY_INLINE void store_up_to(Vector vector, float* to, int64_t left) {
  if (HWY_LIKELY(left >= kLanes)) {
    hn::StoreU(vector, kFloats, to);
    return;
  }
  std::array<float, kLanes> lanes;
  hn::StoreU(vector, kFloats, lanes.data());
  std::copy_n(lanes.data(), left, to);
}

float largest(const float* values, int64_t count) {
  Vector peak = hn::Set(kFloats, kLowest);
  for (int64_t i = 0; i < count; i += kLanes)
    peak = hn::Max(peak, load_up_to(values + i, count - i, kLowest));
  return hn::GetLane(hn::MaxOfLanes(kFloats, peak));
}

float sum_of_squares(const float* values, int64_t count) {
  Vector sum = hn::Zero(kFloats);
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vector value = load_up_to(values + i, count - i, 0);
    sum = hn::MulAdd(value, value, sum);
  }
  return hn::GetLane(hn::SumOfLanes(kFloats, sum));
}

float exponentiate(const float* scores, int64_t count, Softmax softmax, float* weights) {
  constexpr int64_t kRun = 512;  // One float sum over a whole vocabulary would drop its small terms.
  const Vector peak = hn::Set(kFloats, softmax.peak);
  const Vector factor = hn::Set(kFloats, softmax.factor);
  const Vector negligible = hn::Set(kFloats, -69);  // 1e-30. Smaller weights would lead to slow subnormals.
  double total = 0;
  for (int64_t first = 0; first < count; first += kRun) {
    Vector sum = hn::Zero(kFloats);
    for (int64_t i = first; i < std::min(count, first + kRun); i += kLanes) {
      const Vector power = hn::Mul(hn::Sub(load_up_to(scores + i, count - i, kLowest), peak), factor);
      const auto counts = hn::Gt(power, negligible);
      const Vector zero_or_nan = hn::IfThenZeroElse(hn::Eq(power, power), power);
      const Vector weight =
          hn::IfThenElse(counts, hn::Exp(kFloats, hn::IfThenElseZero(counts, power)), zero_or_nan);
      store_up_to(weight, weights + i, count - i);
      sum = hn::Add(sum, weight);
    }
    total += hn::GetLane(hn::SumOfLanes(kFloats, sum));
  }
  return static_cast<float>(total);
}

void gate(float* gates, const float* ups, int64_t count) {
  const Vector limit = hn::Set(kFloats, 80);  // Keeps the exponential finite and normal.
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vector value = load_up_to(gates + i, count - i, 0);
    const Vector decay = hn::Exp(kFloats, hn::Clamp(hn::Neg(value), hn::Neg(limit), limit));
    const Vector silu = hn::Div(value, hn::Add(hn::Set(kFloats, 1), decay));
    store_up_to(hn::Mul(silu, load_up_to(ups + i, count - i, 0)), gates + i, count - i);
  }
}

uint8_t fold_bytes(const uint8_t* bytes, int64_t count) {
  constexpr hn::ScalableTag<uint8_t> kBytes;
  constexpr int64_t kWidth = hn::MaxLanes(kBytes);
  constexpr int64_t kStreams = 4;
  const int64_t part = count / (kStreams * kWidth) * kWidth;
  auto folded = hn::Zero(kBytes);
  for (int64_t i = 0; i < part; i += kWidth) {
    for (int64_t stream = 0; stream < kStreams; ++stream) {
      prefetch(bytes + stream * part + i, kStreamLookahead);
      folded = hn::Xor(folded, hn::LoadU(kBytes, bytes + stream * part + i));
    }
  }
  std::array<uint8_t, kWidth> lanes;
  hn::StoreU(folded, kBytes, lanes.data());
  uint8_t result = 0;
  for (const uint8_t lane : lanes) result ^= lane;
  for (int64_t i = kStreams * part; i < count; ++i) result ^= bytes[i];
  return result;
}

}  // namespace shunter::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shunter::cpu {

HWY_EXPORT(largest);
HWY_EXPORT(sum_of_squares);
HWY_EXPORT(exponentiate);
HWY_EXPORT(gate);
HWY_EXPORT(fold_bytes);

float largest(const float* values, int64_t count) { return HWY_DYNAMIC_DISPATCH(largest)(values, count); }

float sum_of_squares(const float* values, int64_t count) {
  return HWY_DYNAMIC_DISPATCH(sum_of_squares)(values, count);
}

float exponentiate(const float* scores, int64_t count, Softmax softmax, float* weights) {
  return HWY_DYNAMIC_DISPATCH(exponentiate)(scores, count, softmax, weights);
}

void gate(float* gates, const float* ups, int64_t count) { HWY_DYNAMIC_DISPATCH(gate)(gates, ups, count); }

uint8_t fold_bytes(const uint8_t* bytes, int64_t count) {
  return HWY_DYNAMIC_DISPATCH(fold_bytes)(bytes, count);
}

}  // namespace shunter::cpu
#endif
