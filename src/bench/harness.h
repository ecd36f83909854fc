#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/tensor.h"
#include "device/device.h"
#include "ops/ops.h"

namespace shunter::bench {

struct Timing {
  Seconds best;
  Seconds median;
};

/// A device, the tensors of one benchmark case, and a stopwatch.
class Harness {
 public:
  /// `device` is "cpu" or "cuda".
  explicit Harness(const std::string& device);
  /// Rigs whose seeds are far apart draw different tensors.
  Harness(std::unique_ptr<Device> device, uint64_t seed);

  [[nodiscard]] std::string device_name() const { return device_->name(); }
  Device& device() { return *device_; }
  Stream& stream() { return *stream_; }
  Ops& ops() { return *ops_; }

  Tensor zeros(DType dtype, Shape shape);
  Tensor random(DType dtype, Shape shape, float deviation, float mean = 0);
  Tensor clone(const Tensor& tensor);
  /// Uploads an I32 tensor with one `Record` a row, or with one axis for plain integers.
  template <typename Record>
  Tensor upload(const std::vector<Record>& records) {
    const auto count = static_cast<int64_t>(records.size());
    const Tensor tensor =
        zeros(DType::kI32, kWords<Record> == 1 ? Shape{count} : Shape{count, kWords<Record>});
    stream_->copy(tensor.data(), records.data(), tensor.bytes());
    return tensor;
  }
  /// Waits for the stream, and returns a dense tensor's values.
  std::vector<float> download(const Tensor& tensor);
  std::vector<std::byte> download_bytes(const Tensor& tensor);

  /// How many copies of an operand of `bytes` to use in turn, so that each has left the caches by its next
  /// use.
  static int copies_to_defeat_caches(int64_t bytes);
  /// Times `work(copy)`, captured and replayed over all `copies`.
  Timing time(int copies, const std::function<void(int copy)>& work);

 private:
  Seconds time_once(const std::function<void()>& launch);

  uint64_t seed_;
  std::unique_ptr<Device> device_;
  std::vector<Memory> memory_;
  std::unique_ptr<Stream> stream_;
  std::unique_ptr<Ops> ops_;
};

/// Returns the L2 norm of `actual - expected` over that of `expected`. It is infinite if either holds a NaN.
double relative_error(std::span<const float> actual, std::span<const float> expected);

/// Returns up to `most` positions in [0, count), evenly spread, with the first and the last among them.
std::vector<int64_t> spread_over(int64_t count, int64_t most);

/// Throws unless `error` is within `tolerance`, so that a wrong kernel is never timed.
void require_agreement(const char* what, double error, double tolerance);

}  // namespace shunter::bench
