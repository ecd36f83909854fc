#include "check.h"

#include <algorithm>

#include "base/check.h"

namespace shunter::test {

void Check::near(int64_t row, int64_t column, double got, double wanted, double allowed) {
  ++checked_;
  const double error = std::abs(got - wanted);
  if (std::isfinite(error)) {
    squared_error_ += error * error;
    squared_wanted_ += wanted * wanted;
  }
  const bool is_right = got == wanted || (std::isfinite(error) && error <= allowed);
  if (!is_right) fail(row, column, got, wanted);
}

void Check::fail(int64_t row, int64_t column, double got, double wanted) {
  constexpr int kExamples = 4;
  if (wrong_++ < kExamples) {
    examples_ +=
        text(" [", row, ',', column, "]=", got, std::isnan(wanted) ? "" : text(" not ", wanted), ';');
  }
  if (std::isnan(got)) ++nans_;
  rows_ = {std::min(rows_.first, row), std::max(rows_.last, row)};
  columns_ = {std::min(columns_.first, column), std::max(columns_.last, column)};
}

std::string Check::summary() const {
  const std::string error =
      squared_wanted_ > 0 ? text(", relative error ", std::sqrt(squared_error_ / squared_wanted_)) : "";
  return text(wrong_, " of ", checked_, " wrong (", nans_, " NaN) in rows ", rows_.first, "..", rows_.last,
              ", columns ", columns_.first, "..", columns_.last, error, ':', examples_);
}

}  // namespace shunter::test
