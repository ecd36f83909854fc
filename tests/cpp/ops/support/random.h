#pragma once

#include <cstdint>
#include <numeric>
#include <utility>
#include <vector>

namespace shunter::test {

/// Gives the same numbers with every standard library, and is quick enough for large weights.
class Random {
 public:
  uint32_t bits() {
    state_ = state_ * 6364136223846793005ULL + 1442695040888963407ULL;
    return static_cast<uint32_t>(state_ >> 32U);
  }
  /// Both ends are included.
  int32_t between(int32_t low, int32_t high) { return low + static_cast<int32_t>(bits() % (high - low + 1)); }
  float uniform(float low, float high) { return low + (high - low) * static_cast<float>(bits()) * 0x1p-32F; }

  /// Bell-shaped, with a deviation of 1 and within 2.45 of 0.
  float bell() {
    const uint32_t both = bits();
    return (static_cast<float>((both >> 16U) + (both & 0xFFFFU)) - 65535) * (2.4495F / 65536);
  }
  std::vector<float> bells(int64_t count, float deviation = 1, float mean = 0) {
    std::vector<float> values(count);
    for (float& value : values) value = mean + deviation * bell();
    return values;
  }

  std::vector<int32_t> permutation(int64_t count) {
    std::vector<int32_t> order(count);
    std::iota(order.begin(), order.end(), 0);
    for (int32_t i = 1; i < count; ++i) std::swap(order[i], order[between(0, i)]);
    return order;
  }
  template <typename T>
  T pick(const std::vector<T>& choices) {
    return choices[bits() % choices.size()];
  }

 private:
  uint64_t state_ = 1;
};

}  // namespace shunter::test
