#pragma once

#include <gtest/gtest.h>

#include <cstddef>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "base/check.h"
#include "check.h"
#include "ops/ops.h"
#include "random.h"

namespace shunter::test {

struct Backend {
  const char* name;
  DeviceKind kind;
  DType activations;
  GpuShare share;
  KernelSet kernels = KernelSet::kNative;
};

inline std::ostream& operator<<(std::ostream& out, const Backend& backend) { return out << backend.name; }

/// A tensor on the device, and the exact numbers that it holds.
struct Input {
  Tensor tensor;
  std::vector<float> values;
};

/// A batch whose sequences have shuffled slots and pages.
struct TestBatch {
  Batch batch;
  std::vector<Span> spans;
  std::vector<int32_t> pages;
  int64_t page_count = 0;  // The pages in the cache, a few unused ones included.

  [[nodiscard]] int64_t cache_row(const Span& span, int position) const {
    return int64_t{pages[span.first_page + position / kPageTokens]} * kPageTokens + position % kPageTokens;
  }
};

struct Sequence {
  int32_t token_count;
  int32_t length;
};

inline constexpr Sequence kPadding{1, 0};

/// Where a head of a cache row starts, in elements.
inline int64_t cache_offset(const Shape& cache, int64_t row, int64_t head) {
  return ((row / kPageTokens * cache[1] + head) * kPageTokens + row % kPageTokens) * cache[3];
}

/// Twice the largest relative error of rounding to `dtype`, or for F32 that of a few operations.
double precision_of(DType dtype);

/// The most multiplications in a case. Kernels run 25 times slower under a sanitizer, and on the CPU larger
/// cases take no other path, so they are left to the plain build.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
inline constexpr int64_t kMostProducts = 12'000'000;
#else
inline constexpr int64_t kMostProducts = INT64_MAX;
#endif

/// Runs a test on each back end. A test is a series of cases; each failed check adds one line to its report.
class OpTest : public testing::TestWithParam<Backend> {
 public:
  void SetUp() override;
  void TearDown() override;

  [[nodiscard]] static DType act() { return GetParam().activations; }
  [[nodiscard]] static bool on_cpu() { return GetParam().kind == DeviceKind::kCpu; }
  Device& device() { return *device_; }
  Stream& stream() { return *stream_; }
  Ops& ops() { return *ops_; }
  Random& random() { return random_; }

  /// Tensors and checks made by `body` last until it returns.
  void run_case(const std::string& label, const std::function<void()>& body);
  /// On the CPU, runs `body` once for each instruction set that it has, the plain C++ fallback included.
  void with_each_instruction_set(const std::function<void()>& body);
  Check& check(const std::string& name) { return checks_[name]; }

  /// Every bit is set: NaN in all float formats, and -1 in integers. Writing past its end fails the case.
  Tensor poisoned(DType dtype, Shape shape);
  /// The matrix has scales if `dtype` is FP8.
  Matrix poisoned_matrix(DType dtype, int64_t rows, int64_t width);
  /// Rounds `values` to `dtype`.
  Input input(std::vector<float> values, DType dtype, Shape shape);
  Input random_input(DType dtype, Shape shape, float deviation = 1, float mean = 0) {
    return input(random_.bells(shape.elements(), deviation, mean), dtype, shape);
  }
  /// An I32 tensor: [count] of integers, or [count, words] of records.
  template <typename Record>
  Tensor upload(const std::vector<Record>& records) {
    const Shape shape =
        kWords<Record> == 1 ? Shape{std::ssize(records)} : Shape{std::ssize(records), kWords<Record>};
    return upload(records.data(), DType::kI32, shape);
  }
  TestBatch batch_of(const std::vector<Sequence>& sequences, int decode_count);

  /// The bytes of a dense tensor, once the stream has finished.
  template <typename Record = int32_t>
  std::vector<Record> download(const Tensor& tensor) {
    std::vector<Record> records(tensor.bytes() / sizeof(Record));
    copy_and_wait(records.data(), tensor.data(), tensor.bytes());
    return records;
  }
  std::vector<float> floats(const Tensor& tensor);
  void copy_and_wait(void* to, const void* from, int64_t bytes);

 private:
  Tensor upload(const void* data, DType dtype, Shape shape);
  void* allocate(int64_t bytes);

  std::unique_ptr<Device> device_;
  std::unique_ptr<Stream> stream_;
  std::unique_ptr<Ops> ops_;
  Random random_;
  std::vector<Memory> memory_;
  std::vector<Tensor> guards_;
  std::map<std::string, Check> checks_;
  std::vector<std::string> failures_;
  int cases_ = 0;
};

}  // namespace shunter::test
