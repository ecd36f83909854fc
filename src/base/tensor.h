#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <iosfwd>
#include <span>

namespace shunter {

/// kFP8 is E4M3. An element of kFP4Pair is a byte with two E2M1 values, the first in its low half, and one of
/// kInt4Pair has two INT4 codes.
enum class DType : uint8_t { kF32, kBF16, kF16, kFP8, kI32, kI64, kFP4Pair, kE8M0, kU8, kI8, kInt4Pair };

int64_t size_of(DType dtype);
std::ostream& operator<<(std::ostream& out, DType dtype);

class Shape {
 public:
  static constexpr int kMaxRank = 4;

  Shape() = default;
  Shape(std::initializer_list<int64_t> sizes) : Shape(std::span(sizes.begin(), sizes.size())) {}
  explicit Shape(std::span<const int64_t> sizes);

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int64_t elements() const;
  /// A negative axis counts from the last.
  int64_t operator[](int axis) const { return sizes_[axis < 0 ? axis + rank_ : axis]; }
  bool operator==(const Shape&) const = default;

 private:
  friend class Tensor;
  std::array<int64_t, kMaxRank> sizes_{};
  int rank_ = 0;
};

std::ostream& operator<<(std::ostream& out, const Shape& shape);

/// A view of host or device memory. It owns nothing, and its last axis is always dense.
/// A default-constructed tensor stands for an optional argument that is absent.
class Tensor {
 public:
  Tensor() = default;
  Tensor(void* data, DType dtype, Shape shape);

  explicit operator bool() const { return shape_.rank() > 0; }
  template <typename T = void>
  [[nodiscard]] T* data() const {
    return static_cast<T*>(data_);
  }
  [[nodiscard]] DType dtype() const { return dtype_; }
  [[nodiscard]] const Shape& shape() const { return shape_; }
  [[nodiscard]] int64_t size(int axis) const { return shape_[axis]; }
  /// Strides are in elements.
  [[nodiscard]] int64_t stride(int axis) const { return strides_[axis < 0 ? axis + shape_.rank() : axis]; }
  [[nodiscard]] int64_t bytes() const { return shape_.elements() * size_of(dtype_); }
  [[nodiscard]] bool is_dense() const;

  /// Returns positions [begin, begin + count) of one axis.
  [[nodiscard]] Tensor slice(int axis, int64_t begin, int64_t count) const;
  [[nodiscard]] Tensor first(int64_t count) const { return slice(0, 0, count); }
  /// Returns one position of the first axis, and drops that axis.
  Tensor operator[](int64_t index) const;
  /// Returns the same elements under another shape. The tensor must be dense.
  [[nodiscard]] Tensor reshape(Shape shape) const;

 private:
  void* data_ = nullptr;
  DType dtype_ = DType::kF32;
  Shape shape_;
  std::array<int64_t, Shape::kMaxRank> strides_{};
};

}  // namespace shunter
