#pragma once

#include <chrono>

namespace shunter {

using Seconds = std::chrono::duration<double>;

/// The moment at which a wait gives up. Every wait in Shunter takes one.
class Deadline {
 public:
  explicit Deadline(Seconds budget) : budget_(budget) {}

  [[nodiscard]] bool passed() const { return std::chrono::steady_clock::now() - start_ > budget_; }
  /// Returns the time left, which is negative once the deadline has passed.
  [[nodiscard]] Seconds left() const { return budget_ - (std::chrono::steady_clock::now() - start_); }
  [[nodiscard]] Seconds budget() const { return budget_; }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  Seconds budget_;
};

}  // namespace shunter
