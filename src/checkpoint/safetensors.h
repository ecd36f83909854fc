#pragma once

#include <string>
#include <vector>

#include "base/tensor.h"
#include "checkpoint/mapped_file.h"

namespace shunter {

struct StoredTensor {
  std::string name;
  DType dtype;
  Shape shape;
  const char* data;  // Inside `file`, with no alignment.
  const MappedFile* file;

  /// "FILE: NAME", to start a message with.
  [[nodiscard]] std::string label() const { return file->name() + ": " + name; }
};

/// Lists the tensors of a safetensors file, reading only its header. Throws InvalidInput unless they fill the
/// rest of the file exactly.
std::vector<StoredTensor> list_tensors(const MappedFile& file);

}  // namespace shunter
