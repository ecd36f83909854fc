#pragma once

#include <cmath>
#include <cstdint>
#include <string>

namespace shunter::test {

/// Compares many elements, and sums up the wrong ones in one line.
class Check {
 public:
  /// `got` must be within `allowed` of `wanted`, or be the same infinity. NaN is always wrong.
  void near(int64_t row, int64_t column, double got, double wanted, double allowed);
  void equal(int64_t row, int64_t column, double got, double wanted) { near(row, column, got, wanted, 0); }
  /// `got` is only for the report.
  void that(int64_t row, int64_t column, double got, bool is_right) {
    ++checked_;
    if (!is_right) fail(row, column, got, NAN);
  }

  [[nodiscard]] bool passed() const { return wrong_ == 0; }
  [[nodiscard]] std::string summary() const;

 private:
  void fail(int64_t row, int64_t column, double got, double wanted);

  struct Range {
    int64_t first = INT64_MAX;
    int64_t last = INT64_MIN;
  };
  int64_t checked_ = 0;
  int64_t wrong_ = 0;
  int64_t nans_ = 0;
  Range rows_;
  Range columns_;
  double squared_error_ = 0;
  double squared_wanted_ = 0;
  std::string examples_;
};

}  // namespace shunter::test
