#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

#include "base/check.h"
#include "base/integers.h"
#include "base/tensor.h"
#include "ops/batch.h"

namespace shunter {

/// Lays tensors out one after another in memory that it does not own. The same calls give the same
/// addresses, which a captured step relies on.
///
/// An arena without memory only measures. Running the same code on one tells how much memory to allocate,
/// so no size is ever worked out twice.
class Arena {
 public:
  static constexpr int64_t kAlignment = 256;

  Arena() = default;
  Arena(void* memory, int64_t bytes) : base_(reinterpret_cast<uintptr_t>(memory)), capacity_(bytes) {}

  Tensor take(DType dtype, const Shape& shape) {
    const int64_t start = used_;
    used_ += round_up(shape.elements() * size_of(dtype), kAlignment);
    require(used_ <= capacity_, "an arena of ", capacity_, " bytes has no room for ", dtype, ' ', shape);
    peak_ = std::max(peak_, used_);
    return {reinterpret_cast<void*>(base_ + start), dtype, shape};
  }

  template <typename Record>
  Tensor take_records(int64_t count) {
    return take(DType::kI32, {count, kWords<Record>});
  }

  /// Gives back everything taken since `used()` returned `mark`.
  void rewind(int64_t mark) { used_ = mark; }

  [[nodiscard]] int64_t used() const { return used_; }
  [[nodiscard]] int64_t remaining() const { return capacity_ - used_; }
  [[nodiscard]] int64_t peak() const { return peak_; }

 private:
  uintptr_t base_ = kAlignment;  // Never null, so that tensors without memory can still be sliced.
  int64_t capacity_ = std::numeric_limits<int64_t>::max();
  int64_t used_ = 0;
  int64_t peak_ = 0;
};

}  // namespace shunter
