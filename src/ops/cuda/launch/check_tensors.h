#pragma once

#include <span>
#include <vector>

#include "device/device.h"
#include "ops/batch.h"
#include "ops/cuda/launch/kernels.h"

namespace shunter::cuda {

/// The tensors of a self-check, which compares a library's kernel with one of Shunter's own.
class CheckTensors {
 public:
  CheckTensors(Device& device, Stream& stream, const Queue& queue)
      : device_(device), stream_(stream), queue_(queue) {}

  Tensor zeros(DType dtype, const Shape& shape);
  /// Returns `tensor`, which may be absent.
  Tensor fill(const Tensor& tensor, float mean, float deviation);
  Tensor random(DType dtype, const Shape& shape, float deviation = 1) {
    return fill(zeros(dtype, shape), 0, deviation);
  }
  template <typename Record>
  Tensor upload(const std::vector<Record>& records) {
    const Tensor tensor = zeros(DType::kI32, {std::ssize(records), kWords<Record>});
    stream_.copy(tensor.data(), records.data(), tensor.bytes());
    wait();
    return tensor;
  }

  /// Both throw if the GPU fails or hangs.
  void wait();
  std::vector<float> download(const Tensor& tensor);

 private:
  Device& device_;
  Stream& stream_;
  Queue queue_;
  std::vector<Memory> memory_;
  uint64_t seed_ = 0;
};

/// Whether each row of `width` values is within `tolerance` of the wanted one, relative to its L2 norm.
bool rows_agree(std::span<const float> got, std::span<const float> wanted, int64_t width, double tolerance);

}  // namespace shunter::cuda
