#include "base/tensor.h"

#include <algorithm>
#include <cstddef>
#include <ostream>

#include "base/check.h"

namespace shunter {
namespace {

struct Element {
  const char* name;
  int64_t bytes;
};

const Element& element_of(DType dtype) {
  static constexpr std::array<Element, 11> kElements{{{"F32", 4},
                                                      {"BF16", 2},
                                                      {"F16", 2},
                                                      {"F8_E4M3", 1},
                                                      {"I32", 4},
                                                      {"I64", 8},
                                                      {"F4", 1},
                                                      {"F8_E8M0", 1},
                                                      {"U8", 1},
                                                      {"I8", 1},
                                                      {"I4", 1}}};
  return kElements.at(static_cast<size_t>(dtype));
}

}  // namespace

int64_t size_of(DType dtype) { return element_of(dtype).bytes; }

std::ostream& operator<<(std::ostream& out, DType dtype) { return out << element_of(dtype).name; }

Shape::Shape(std::span<const int64_t> sizes) : rank_(static_cast<int>(sizes.size())) {
  require(sizes.size() <= kMaxRank, "a tensor has at most ", kMaxRank, " axes, but got ", sizes.size());
  std::ranges::copy(sizes, sizes_.begin());
}

int64_t Shape::elements() const {
  int64_t product = rank_ > 0 ? 1 : 0;
  for (int axis = 0; axis < rank_; ++axis) product *= sizes_[axis];
  return product;
}

std::ostream& operator<<(std::ostream& out, const Shape& shape) {
  out << '[';
  for (int axis = 0; axis < shape.rank(); ++axis) out << (axis > 0 ? ", " : "") << shape[axis];
  return out << ']';
}

Tensor::Tensor(void* data, DType dtype, Shape shape) : data_(data), dtype_(dtype), shape_(shape) {
  int64_t stride = 1;
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    strides_[axis] = stride;
    stride *= shape[axis];
  }
}

bool Tensor::is_dense() const { return strides_ == Tensor(data_, dtype_, shape_).strides_; }

Tensor Tensor::slice(int axis, int64_t begin, int64_t count) const {
  require(axis >= 0 && axis < shape_.rank() && begin >= 0 && count >= 0 && begin + count <= shape_[axis],
          "cannot take ", count, " positions from ", begin, " on axis ", axis, " of ", shape_);
  Tensor part = *this;
  part.data_ = data<std::byte>() + begin * strides_[axis] * size_of(dtype_);
  part.shape_.sizes_[axis] = count;
  return part;
}

Tensor Tensor::operator[](int64_t index) const {
  require(shape_.rank() > 1, "cannot drop the only axis of ", shape_);
  Tensor part = slice(0, index, 1);
  for (auto* axes : {&part.shape_.sizes_, &part.strides_}) {
    std::shift_left(axes->begin(), axes->end(), 1);
    axes->back() = 0;
  }
  --part.shape_.rank_;
  return part;
}

Tensor Tensor::reshape(Shape shape) const {
  require(is_dense() && shape.elements() == shape_.elements(), "cannot view ", shape_, " as ", shape);
  return {data_, dtype_, shape};
}

}  // namespace shunter
