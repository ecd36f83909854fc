#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "base/tensor.h"
#include "checkpoint/input_file.h"
#include "checkpoint/json.h"

namespace shunter {

/// A tensor in a file. Its rows are counted over every axis but the last, and a scalar is one row.
struct StoredTensor {
  std::string name;
  DType dtype;
  Shape shape;
  int64_t offset;  // Where its first byte lies in `file`.
  const InputFile* file;

  [[nodiscard]] int64_t columns() const { return shape.rank() == 0 ? 1 : shape[-1]; }
  [[nodiscard]] int64_t rows() const { return std::max<int64_t>(shape.elements(), 1) / columns(); }
  [[nodiscard]] int64_t row_bytes() const { return columns() * size_of(dtype); }
  /// Fused experts have a matrix each. A convolution's filters have three axes too, but one row each.
  [[nodiscard]] int64_t matrices() const { return shape.rank() == 3 && shape[1] > 1 ? shape[0] : 1; }
  /// The rows of one matrix.
  [[nodiscard]] int64_t height() const { return rows() / matrices(); }

  /// Returns "FILE: NAME", to start a message with.
  [[nodiscard]] std::string label() const { return file->name() + ": " + printable(name); }
};

/// Lists the tensors of a safetensors file, reading only its header. Throws InvalidInput unless they fill the
/// rest of the file exactly.
std::vector<StoredTensor> list_tensors(const InputFile& file);

}  // namespace shunter
