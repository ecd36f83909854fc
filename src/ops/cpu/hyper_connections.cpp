#include "ops/hyper_connections.h"

#include "ops/cpu/elements.h"
#include "ops/cpu/kernels.h"

namespace shunter::cpu {
namespace {

/// Divides each of a square matrix's rows, or each of its columns, by its sum.
void divide_by_sums(float* matrix, int64_t size, bool of_rows, float epsilon) {
  for (int64_t line = 0; line < size; ++line) {
    const auto at = [&](int64_t i) -> float& { return matrix[of_rows ? line * size + i : i * size + line]; };
    float sum = 0;
    for (int64_t i = 0; i < size; ++i) sum += at(i);
    for (int64_t i = 0; i < size; ++i) at(i) /= sum + epsilon;
  }
}

void sinkhorn(const HyperWeights& weights, const float* logits, int64_t size, float* comb) {
  for (int64_t first = 0; first < size * size; first += size) {
    const float peak = *std::max_element(logits + first, logits + first + size);
    for (int64_t i = first; i < first + size; ++i) comb[i] = std::exp(logits[i] - peak);
  }
  divide_by_sums(comb, size, /*of_rows=*/true, 0);
  for (int64_t i = 0; i < size * size; ++i) comb[i] += weights.epsilon;
  for (int pass = 1; pass < 2 * weights.iterations; ++pass)
    divide_by_sums(comb, size, /*of_rows=*/pass % 2 == 0, weights.epsilon);
}

void mix_streams(const HyperConnect& op, int64_t token, Scratch& scratch) {
  const int64_t count = op.stream_count();
  const int64_t hidden = op.norm.out.size(1);
  const auto [update, row, streams] = scratch.floats(hidden, hidden, count * hidden);
  sum_update(op.norm.update, token, update, row);
  if (op.state != StreamState::kEmpty) load(op.norm.residual, {token, 0, count * hidden}, streams);
  const float* post = op.coefficients.data<float>() + token * op.coefficients.stride(0);
  const float* comb = post + count;
  const bool mixes = op.state == StreamState::kConnected;
  for (int64_t to = 0; to < count; ++to) {
    const float gain = op.norm.update.scale * (mixes ? post[to] : 1);
    for (int64_t i = 0; i < hidden; ++i) row[i] = gain * update[i];
    for (int64_t from = 0; from < count; ++from) {
      if (!mixes && (from != to || op.state == StreamState::kEmpty)) continue;
      const float share = mixes ? comb[from * count + to] : 1;
      for (int64_t i = 0; i < hidden; ++i) row[i] += share * streams[from * hidden + i];
    }
    store(row, op.norm.residual, {token, to * hidden, hidden});
  }
}

void collapse_streams(const HyperConnect& op, int64_t token, const float* products, Scratch& scratch) {
  const int64_t count = op.stream_count();
  const int64_t hidden = op.norm.out.size(1);
  const HyperWeights& weights = op.weights;
  const int64_t logit_count = weights.projection.size(0);
  const auto [row, streams, logits] = scratch.floats(hidden, count * hidden, logit_count);
  load(op.norm.residual, {token, 0, count * hidden}, streams);
  const float factor = norm_factor(
      sum_of_squares(streams, count * hidden) / static_cast<float>(count * hidden) + op.norm.epsilon);
  for (int64_t i = 0; i < logit_count; ++i) {
    const float scale = weights.scales.data<float>()[std::min<int64_t>(i / count, 2)];
    logits[i] = products[i] * factor * scale + weights.bias.data<float>()[i];
  }
  // A sigmoid or a softmax would turn an overflow into a plausible coefficient.
  std::fill_n(row, hidden, nan_unless_all_finite(logits, logit_count));
  for (int64_t from = 0; from < count; ++from) {
    const float pre = sigmoid(logits[from]) + weights.epsilon;
    for (int64_t i = 0; i < hidden; ++i) row[i] += pre * streams[from * hidden + i];
  }
  rms_normalize(row, op.norm.weight, op.norm.epsilon);
  store(row, op.norm.out, {token, 0, hidden});
  if (op.norm.quantized) store(row, op.norm.quantized, {token, 0, hidden});
  if (op.is_head()) return;

  float* post = op.coefficients.data<float>() + token * op.coefficients.stride(0);
  for (int64_t to = 0; to < count; ++to) post[to] = 2 * sigmoid(logits[count + to]);
  sinkhorn(weights, logits + 2 * count, count, post + count);
}

}  // namespace

void hyper_connect(Workers& workers, const HyperConnect& op) {
  const Tensor& streams = op.norm.residual;
  const int64_t tokens = streams.size(0);
  const int64_t logit_count = op.weights.projection.size(0);
  workers.for_rows(tokens, streams.size(1),
                   [&](int64_t token, Scratch& scratch) { mix_streams(op, token, scratch); });
  std::vector<float> products(tokens * logit_count);
  gemm(workers, {.input = {streams},
                 .weight = {op.weights.projection},
                 .out = {{products.data(), DType::kF32, {tokens, logit_count}}}});
  workers.for_rows(tokens, streams.size(1), [&](int64_t token, Scratch& scratch) {
    collapse_streams(op, token, &products[token * logit_count], scratch);
  });
}

}  // namespace shunter::cpu
