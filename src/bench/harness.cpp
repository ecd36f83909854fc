#include "bench/harness.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstddef>
#include <limits>

#include "base/check.h"
#include "base/integers.h"
#include "base/numbers.h"
#include "bench/cases.h"

namespace shunter::bench {
namespace {

// Hopper's L2 holds 50 MB, and a large CPU's L3 300 MB.
constexpr int64_t kBeyondCaches = int64_t{512} << 20;
constexpr int kMostLaunches = 1024;        // The most launches in one graph.
constexpr Seconds kShortestReplay{0.004};  // This hides the 10 us that a graph's launch and completion take.
constexpr int kReplays = 11;
constexpr Seconds kDeviceTimeout{60};

std::unique_ptr<Device> open(const std::string& device) {
  require<InvalidInput>(device == "cpu" || device == "cuda", "the device is cpu or cuda, not '", device, "'");
  return device == "cpu" ? open_cpu() : open_cuda();
}

}  // namespace

Harness::Harness(const std::string& device) : Harness(open(device), 0) {}

Harness::Harness(std::unique_ptr<Device> device, uint64_t seed)
    : seed_(seed),
      device_(std::move(device)),
      stream_(device_->create_stream()),
      ops_(create_ops(*device_, *stream_)) {}

Tensor Harness::zeros(DType dtype, Shape shape) {
  const int64_t bytes = shape.elements() * size_of(dtype);
  const int64_t free_bytes = device_->memory().free_bytes;
  require<InvalidInput>(bytes <= free_bytes, "a ", dtype, " tensor of shape ", shape, " needs ", bytes,
                        " bytes, but ", device_name(), " has ", free_bytes, " free");
  memory_.push_back(device_->allocate(bytes));
  return {memory_.back().get(), dtype, shape};
}

Tensor Harness::random(DType dtype, Shape shape, float deviation, float mean) {
  const Tensor tensor = zeros(dtype, shape);
  ops_->fill_random({.out = tensor, .seed = seed_ + memory_.size(), .mean = mean, .deviation = deviation});
  return tensor;
}

Tensor Harness::clone(const Tensor& tensor) {
  if (!tensor) return {};
  const Tensor copy = zeros(tensor.dtype(), tensor.shape());
  stream_->copy(copy.data(), tensor.data(), tensor.bytes());
  return copy;
}

std::vector<std::byte> Harness::download_bytes(const Tensor& tensor) {
  std::vector<std::byte> stored(tensor.bytes());
  stream_->copy(stored.data(), tensor.data(), tensor.bytes());
  stream_->synchronize(Deadline(kDeviceTimeout));
  return stored;
}

std::vector<float> Harness::download(const Tensor& tensor) {
  const std::vector<std::byte> stored = download_bytes(tensor);
  std::vector<float> values(tensor.shape().elements());
  convert(stored.data(), tensor.dtype(), values.data(), DType::kF32, tensor.shape().elements());
  return values;
}

int Harness::copies_to_defeat_caches(int64_t bytes) {
  return static_cast<int>(std::min<int64_t>(ceil_div(kBeyondCaches, bytes), kMostLaunches));
}

Seconds Harness::time_once(const std::function<void()>& launch) {
  stream_->synchronize(Deadline(kDeviceTimeout));
  const auto end = stream_->create_event();
  const auto start = std::chrono::steady_clock::now();
  launch();
  end->record();
  end->wait(Deadline(kDeviceTimeout));
  return std::chrono::steady_clock::now() - start;
}

Timing Harness::time(int copies, const std::function<void(int copy)>& work) {
  const auto launches = [&](int count) {
    return [&work, copies, count] {
      for (int launch = 0; launch < count; ++launch) work(launch % copies);
    };
  };
  time_once(launches(1));  // The first launch loads the kernels, which a capture cannot do.
  const double rounds = std::ceil(kShortestReplay / time_once(launches(copies)));
  const int most_rounds = kMostLaunches / copies;
  const int count = copies * static_cast<int>(std::clamp<double>(rounds, 1, most_rounds));
  const auto replay = stream_->capture(launches(count));
  std::vector<Seconds> times(kReplays);
  for (Seconds& time : times) time = time_once(replay) / count;
  std::sort(times.begin(), times.end());
  return {.best = times.front(), .median = times[kReplays / 2]};
}

double relative_error(std::span<const float> actual, std::span<const float> expected) {
  double difference = 0;
  double length = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    difference += std::pow(actual[i] - expected[i], 2);
    length += std::pow(expected[i], 2);
  }
  const double error = std::sqrt(difference / length);
  return std::isnan(error) ? std::numeric_limits<double>::infinity() : error;
}

std::vector<int64_t> spread_over(int64_t count, int64_t most) {
  std::vector<int64_t> positions(std::min(count, most));
  for (int64_t i = 1; i < std::ssize(positions); ++i)
    positions[i] = i * (count - 1) / (std::ssize(positions) - 1);
  return positions;
}

void require_agreement(const char* what, double error, double tolerance) {
  require(error <= tolerance, what, " differs from the reference by ", error, " of its size, and ", tolerance,
          " is allowed");
}

Bandwidth measure_bandwidth(const std::string& device) {
  Harness harness(device);
  // A GPU needs a long read to hide the ramp at each end of the kernel.
  const int64_t bytes = (device == "cuda" ? 8 : 2) * kBeyondCaches;
  const Tensor memory = harness.random(DType::kF32, {bytes / size_of(DType::kF32)}, 1);
  // The best time is taken, because other work on the machine would otherwise raise the floor.
  const Seconds time = harness.time(1, [&](int /*copy*/) { harness.ops().read_through(memory); }).best;
  return {.device_name = harness.device_name(),
          .bytes_per_second = static_cast<double>(bytes) / time.count()};
}

}  // namespace shunter::bench
