#include "backend.h"

#include <algorithm>
#include <cstdlib>

#include "base/numbers.h"
#include "ops/cpu/simd/targets.h"

#include <hwy/targets.h>

namespace shunter::test {
namespace {

constexpr int kCpuThreads = 3;
constexpr int64_t kGuardBytes = 256;
constexpr uint8_t kPoison = 0xFF;
constexpr size_t kMostReportLines = 24;

}  // namespace

INSTANTIATE_TEST_SUITE_P(
    , OpTest,
    testing::Values(Backend{"cpu_bf16", DeviceKind::kCpu, DType::kBF16},
                    Backend{"cpu_f32", DeviceKind::kCpu, DType::kF32},
                    Backend{"cuda", DeviceKind::kCuda, DType::kBF16},
                    Backend{"eighth_of_cuda", DeviceKind::kCuda, DType::kBF16, {3, 8}},
                    Backend{
                        "blackwell_on_cuda", DeviceKind::kCuda, DType::kBF16, {3, 8}, KernelSet::kBlackwell}),
    testing::PrintToStringParamName());

double precision_of(DType dtype) {
  if (dtype == DType::kFP8) return 0x1p-3;
  return dtype == DType::kBF16 ? 0x1p-7 : 1e-5;
}

void OpTest::SetUp() {
  if (!on_cpu() && !cuda_obstacle().empty()) GTEST_SKIP() << cuda_obstacle();
  device_ = on_cpu() ? open_cpu(kCpuThreads) : open_cuda(0, GetParam().share);
  stream_ = device_->create_stream();
  ops_ = create_ops(*device_, *stream_, GetParam().kernels);
}

void OpTest::TearDown() {
  if (failures_.empty()) return;
  std::string report = text(failures_.size(), " failed checks in ", cases_, " cases");
  for (size_t i = 0; i < std::min(failures_.size(), kMostReportLines); ++i) report += "\n  " + failures_[i];
  ADD_FAILURE() << report;
}

void OpTest::run_case(const std::string& label, const std::function<void()>& body) {
  ++cases_;
  try {
    body();
    for (int64_t output = 0; output < std::ssize(guards_); ++output) {
      const auto guard = download<uint8_t>(guards_[output]);
      Check& overrun = check("bytes past the end of an output");
      for (int64_t i = 0; i < kGuardBytes; ++i) overrun.equal(output, i, guard[i], kPoison);
    }
  } catch (const Error& error) {
    // A failed GPU throws the same in every later case.
    const std::string threw = text("threw: ", error.what());
    if (failures_.empty() || !failures_.back().ends_with(threw))
      failures_.push_back(text(label, " | ", threw));
  }
  for (const auto& [name, result] : checks_) {
    if (!result.passed()) failures_.push_back(text(label, " | ", name, ": ", result.summary()));
  }
  checks_.clear();
  guards_.clear();
  memory_.clear();
}

void OpTest::with_each_instruction_set(const std::function<void()>& body) {
  if (!on_cpu()) return body();
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    const size_t known = failures_.size();
    hwy::SetSupportedTargetsForTest(target);
    body();
    for (size_t i = known; i < failures_.size(); ++i)
      failures_[i].insert(0, text(hwy::TargetName(target), ' '));
  }
  hwy::SetSupportedTargetsForTest(0);
}

void* OpTest::allocate(int64_t bytes) {
  // AddressSanitizer watches the ends of heap blocks, but not those of the CPU device's mappings.
  memory_.push_back(on_cpu() ? Memory(operator new(bytes), [](void* block) { operator delete(block); })
                             : device_->allocate(bytes));
  return memory_.back().get();
}

void OpTest::copy_and_wait(void* to, const void* from, int64_t bytes) {
  // Under compute-sanitizer's racecheck, sampling one row takes over a minute.
  const Seconds timeout(std::getenv("SHUNTER_TEST_SOAK") != nullptr ? 600 : 60);
  stream_->synchronize(Deadline(timeout));  // A copy would block for ever behind a kernel that hangs.
  stream_->copy(to, from, bytes);
  stream_->synchronize(Deadline(timeout));
}

Tensor OpTest::upload(const void* data, DType dtype, Shape shape) {
  const Tensor tensor(allocate(shape.elements() * size_of(dtype)), dtype, shape);
  copy_and_wait(tensor.data(), data, tensor.bytes());
  return tensor;
}

Tensor OpTest::poisoned(DType dtype, Shape shape) {
  const int64_t bytes = shape.elements() * size_of(dtype);
  const std::vector<uint8_t> poison(bytes + kGuardBytes, kPoison);
  const Tensor whole = upload(poison.data(), DType::kFP8, {bytes + kGuardBytes});
  guards_.push_back(whole.slice(0, bytes, kGuardBytes));
  return {whole.data(), dtype, shape};
}

Matrix OpTest::poisoned_matrix(DType dtype, int64_t rows, int64_t width) {
  return {poisoned(dtype, {rows, width}),
          dtype == DType::kFP8 ? poisoned(DType::kF32, {rows, ceil_div(width, kScaleBlock)}) : Tensor()};
}

Input OpTest::input(std::vector<float> values, DType dtype, Shape shape) {
  std::vector<std::byte> stored(values.size() * size_of(dtype));
  convert(values.data(), DType::kF32, stored.data(), dtype, shape.elements());
  convert(stored.data(), dtype, values.data(), DType::kF32, shape.elements());
  return {upload(stored.data(), dtype, shape), std::move(values)};
}

std::vector<float> OpTest::floats(const Tensor& tensor) {
  std::vector<float> values(tensor.shape().elements());
  convert(download<std::byte>(tensor).data(), tensor.dtype(), values.data(), DType::kF32, std::ssize(values));
  return values;
}

TestBatch OpTest::batch_of(const std::vector<Sequence>& sequences, int decode_count) {
  TestBatch made{.batch = {.decode_count = decode_count}};
  const auto slots = random_.permutation(std::ssize(sequences));
  int32_t pages = 0;
  for (const Sequence& sequence : sequences) {
    made.spans.push_back({.slot = slots[made.spans.size()],
                          .first_token = made.batch.token_count,
                          .token_count = sequence.token_count,
                          .length = sequence.length,
                          .first_page = pages});
    made.batch.token_count += sequence.token_count;
    pages += ceil_div(sequence.length, kPageTokens);
  }
  made.page_count = pages + 2;
  made.pages = random_.permutation(made.page_count);
  made.pages.resize(pages + 1);
  made.batch.spans = upload(made.spans);
  made.batch.pages = upload(made.pages);
  return made;
}

}  // namespace shunter::test
