#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <span>
#include <vector>

// Plain double-precision arithmetic that more than one op's reference needs.
namespace shunter::test {

inline double dot(const float* left, const float* right, int64_t count) {
  std::array<double, 4> sums{};  // Independent sums keep the large references quick.
  int64_t i = 0;
  for (; i + 4 <= count; i += 4) {
    for (int lane = 0; lane < 4; ++lane) sums[lane] += double{left[i + lane]} * right[i + lane];
  }
  for (int64_t rest = 0; rest < count % 4; ++rest) sums[0] += double{left[i + rest]} * right[i + rest];
  return sums[0] + sums[1] + sums[2] + sums[3];
}

inline std::vector<double> rms_normalized(const float* values, std::span<const float> weights,
                                          double epsilon) {
  const int64_t count = std::ssize(weights);
  const double rms = std::sqrt(dot(values, values, count) / static_cast<double>(count) + epsilon);
  std::vector<double> result(count);
  for (int64_t i = 0; i < count; ++i) result[i] = values[i] / rms * weights[i];
  return result;
}

}  // namespace shunter::test
