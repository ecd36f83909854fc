#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "checkpoint/stored_weight.h"

namespace shunter {

/// Reads a plain or block-FP8 weight as if `shunter quantize` had converted the checkpoint to `format`.
class Quantizer {
 public:
  Quantizer(Checkpoint& checkpoint, Format format);

  /// The result is valid until the next call. Scale blocks start at the first row of `part` and end with it.
  Excerpt read(const StoredWeight& weight, const Window& part, const Window& window);

 private:
  using Task = std::function<void(const Tensor& values, const Origin& origin)>;

  /// Calls `task` from several threads, on runs of whole blocks of the window's rows in F32, BF16 or F16.
  void parallel_for_rows(const StoredWeight& weight, const Window& window, const Task& task);
  float peak(const std::string& name, int64_t expert);

  Checkpoint& checkpoint_;
  Format format_;
  int cores_;
  std::vector<ReadBuffers> buffers_;  // Each thread has its own.
  std::map<std::pair<std::string, int64_t>, float> peaks_;
  std::vector<float> decoded_;
  std::vector<char> quantized_;
};

}  // namespace shunter
