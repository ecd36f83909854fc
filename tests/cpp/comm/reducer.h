#pragma once

#include "base/tensor.h"
#include "device/device.h"
#include "shunter/all_reduce.h"

namespace shunter::comm {

inline constexpr int kMostTerms = 9;
/// A call with this many weighted rows a token, or more, also has rows to add.
inline constexpr int kTermsWithAdd = 5;

enum class Output : uint8_t { kSum, kSumInBuffer, kNorm, kNormAndFp8 };

/// One call of an all-reduce, from which every rank's input follows.
struct Call {
  int tokens = 0;
  int top_k = 0;  ///< With 0, the rows have no weights.
  bool from_buffer = false;
  Output output = Output::kSum;
  uint64_t seed = 0;
  std::optional<float> constant;  ///< If set, this replaces the random values.
};

/// One rank of a test of the all-reduce. A failed check throws.
class Reducer {
 public:
  Reducer(const Group& group, std::unique_ptr<Device> device, const AllReduceOptions& options);

  void load(const Call& call);
  void queue(const Call& call);
  /// Waits for the stream, and compares the output with plain arithmetic.
  void check(const Call& call);
  void call_and_check(const Call& call);
  /// Whether all that the call writes is NaN, once the stream has run.
  [[nodiscard]] bool wrote_only_nan(const Call& call) const;

  [[nodiscard]] Stream& stream() const { return *stream_; }
  /// The output that the last `check` read.
  [[nodiscard]] const std::vector<float>& output() const { return output_; }

 private:
  template <typename T = void>
  T* pinned(int64_t bytes);
  [[nodiscard]] float rounded(float value) const;
  [[nodiscard]] std::vector<float> read(const void* rows, DType type, int tokens) const;
  [[nodiscard]] float expected_sum(const Call& call, int token, int column) const;
  void check_norm(const Call& call) const;

  // These are declared before the all-reduce, whose kernels use them until it is destroyed.
  std::unique_ptr<Device> device_;
  std::unique_ptr<Stream> stream_;
  std::vector<Memory> memory_;

 public:
  Group group;
  AllReduce all_reduce;

 private:
  DType type_;
  int hidden_;
  void* rows_;
  void* add_;
  float* weights_;
  AddNorm norm_;
  std::vector<float> output_;
};

}  // namespace shunter::comm
