#include "reducer.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "base/check.h"
#include "base/integers.h"
#include "base/numbers.h"
#include "workload.h"

namespace shunter::comm {
namespace {

constexpr int kResidual = -1;  // As a rank, this makes `value_of` give the residual.
constexpr int kAdded = 100;    // Added to a rank, this makes `value_of` give its rows to add.

/// The values are exact in BF16, and of many sizes, so that sums round and their order shows.
float value_of(const Call& call, int rank, int row, int column) {
  if (call.constant) return *call.constant;
  const uint64_t bits = mix(mix(call.seed, rank), int64_t{row} << 16 | column);
  return static_cast<float>(static_cast<int>(bits % 255) - 127) /
         static_cast<float>(64 << (bits >> 32) % 20 / 2);
}

/// Weights are powers of two, so that a fused multiply-add changes nothing. Half are 0, as for other ranks'
/// experts.
float weight_of(const Call& call, int rank, int pair) {
  return std::array{0.0F, 0.5F, 0.0F, 2.0F}[mix(mix(call.seed + 1, rank), pair) % 4];
}

float gain_of(int column) { return 0.5F + static_cast<float>(column % 13) / 8; }

bool has_norm(const Call& call) { return call.output >= Output::kNorm; }

}  // namespace

template <typename T>
T* Reducer::pinned(int64_t bytes) {
  return static_cast<T*>(memory_.emplace_back(device_->allocate_host(bytes)).get());
}

Reducer::Reducer(const Group& group, std::unique_ptr<Device> device, const AllReduceOptions& options)
    : device_(std::move(device)),
      stream_(device_->create_stream()),
      group(group),
      all_reduce(group, options),
      type_(options.float32 ? DType::kF32 : DType::kBF16),
      hidden_(options.hidden) {
  const int64_t bytes = int64_t{options.max_tokens} * hidden_ * size_of(type_);
  rows_ = pinned(kMostTerms * bytes);
  add_ = pinned(bytes);
  weights_ = pinned<float>(4 * kMostTerms * options.max_tokens);
  auto* gains = pinned<float>(4 * hidden_);
  for (int column = 0; column < hidden_; ++column) gains[column] = gain_of(column);
  norm_ = {pinned(bytes), 0.25F, gains, 1e-6F, pinned(bytes), pinned(bytes), pinned<float>(bytes)};
}

void Reducer::load(const Call& call) {
  const auto fill = [&](void* to, int rank, int rows, bool weighted) {
    std::vector<float> values(int64_t{rows} * hidden_);
    for (int row = 0; row < rows; ++row) {
      const bool unread = weighted && (weights_[row] = weight_of(call, rank, row)) == 0;
      for (int c = 0; c < hidden_; ++c)
        values[row * hidden_ + c] = unread ? NAN : value_of(call, rank, row, c);
    }
    convert(values.data(), DType::kF32, to, type_, std::ssize(values));
  };
  fill(rows_, group.rank(), call.tokens * std::max(call.top_k, 1), call.top_k > 0);
  if (call.top_k >= kTermsWithAdd) fill(add_, kAdded + group.rank(), call.tokens, false);
  if (has_norm(call)) fill(norm_.residual, kResidual, call.tokens, false);
}

void Reducer::queue(const Call& call) {
  const int64_t bytes = int64_t{call.tokens} * hidden_ * size_of(type_);
  Partial partial{call.tokens, rows_, call.top_k > 0 ? weights_ : nullptr, std::max(call.top_k, 1)};
  if (call.top_k >= kTermsWithAdd) partial.add = add_;
  if (call.from_buffer && call.top_k == 0) {
    stream_->copy(all_reduce.buffer(), rows_, bytes);
    partial.rows = all_reduce.buffer();
  }
  if (has_norm(call)) {
    AddNorm norm = norm_;
    if (call.output == Output::kNorm) norm.codes = norm.scales = nullptr;
    return all_reduce.sum_add_norm(partial, norm, stream_->native_handle());
  }
  const bool in_buffer = call.output == Output::kSumInBuffer;
  all_reduce.sum(partial, in_buffer ? all_reduce.buffer() : norm_.out, stream_->native_handle());
  if (in_buffer) stream_->copy(norm_.out, all_reduce.buffer(), bytes);
}

void Reducer::check(const Call& call) {
  stream_->synchronize(Deadline(kTestTimeout));
  all_reduce.check();
  output_ = read(norm_.out, type_, call.tokens);
  if (has_norm(call)) return check_norm(call);
  for (int i = 0; i < std::ssize(output_); ++i) {
    const float expected = expected_sum(call, i / hidden_, i % hidden_);
    require(std::isnan(expected) ? std::isnan(output_[i])
                                 : std::bit_cast<uint32_t>(output_[i]) == std::bit_cast<uint32_t>(expected),
            "element ", i, " of ", call.tokens, " tokens is ", output_[i], ", not ", expected);
  }
}

void Reducer::call_and_check(const Call& call) {
  load(call);
  queue(call);
  check(call);
}

bool Reducer::wrote_only_nan(const Call& call) const {
  const auto all_nan = [](std::span<const float> values) {
    return std::ranges::all_of(values, [](float value) { return std::isnan(value); });
  };
  if (has_norm(call) && !all_nan(read(norm_.residual, type_, call.tokens))) return false;
  if (call.output == Output::kNormAndFp8) {
    const std::span scales(norm_.scales, call.tokens * ceil_div(hidden_, kScaleBlock));
    if (!all_nan(read(norm_.codes, DType::kFP8, call.tokens)) || !all_nan(scales)) return false;
  }
  return all_nan(read(norm_.out, type_, call.tokens));
}

float Reducer::rounded(float value) const {
  float stored = 0;
  convert(&value, DType::kF32, &stored, type_, 1);
  convert(&stored, type_, &value, DType::kF32, 1);
  return value;
}

std::vector<float> Reducer::read(const void* rows, DType type, int tokens) const {
  std::vector<float> values(int64_t{tokens} * hidden_);
  convert(rows, type, values.data(), DType::kF32, std::ssize(values));
  return values;
}

float Reducer::expected_sum(const Call& call, int token, int column) const {
  const int members = all_reduce.options().size == 0 ? group.ranks() : all_reduce.options().size;
  const int first = group.rank() - group.rank() % members;
  float sum = -0.0F;
  for (int rank = first; rank < first + members; ++rank) {
    float term = call.top_k == 0 ? value_of(call, rank, token, column) : 0;
    for (int pair = token * call.top_k; pair < (token + 1) * call.top_k; ++pair)
      term += weight_of(call, rank, pair) * value_of(call, rank, pair, column);
    if (call.top_k >= kTermsWithAdd) term += value_of(call, kAdded + rank, token, column);
    sum += rounded(term);
  }
  return rounded(sum);
}

void Reducer::check_norm(const Call& call) const {
  const std::vector<float> residual = read(norm_.residual, type_, call.tokens);
  const std::vector<float> codes = read(norm_.codes, DType::kFP8, call.tokens);
  for (int token = 0; token < call.tokens; ++token) {
    const int first = token * hidden_;
    double squares = 0;
    for (int c = 0; c < hidden_; ++c) {
      const float expected =
          rounded(value_of(call, kResidual, token, c) + norm_.scale * expected_sum(call, token, c));
      require(residual[first + c] == expected, "token ", token, "'s residual is ", residual[first + c],
              ", not ", expected);
      squares += double{expected} * expected;
    }
    for (int c = 0; c < hidden_; ++c) {
      const float found = output_[first + c];
      const double expected = gain_of(c) * residual[first + c] / std::sqrt(squares / hidden_ + norm_.epsilon);
      require(std::abs(found - expected) <= std::abs(expected) / 250, "token ", token, "'s norm gives ",
              found, ", not ", expected);
      if (call.output != Output::kNormAndFp8) continue;
      const float scale = norm_.scales[token * ceil_div(hidden_, kScaleBlock) + c / kScaleBlock];
      require(std::abs(codes[first + c] * scale - found) <= std::abs(found) / 15 + scale / 512, "token ",
              token, "'s FP8 copy gives ", codes[first + c] * scale, ", not ", found);
    }
  }
}

}  // namespace shunter::comm
