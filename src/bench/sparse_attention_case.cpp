#include <algorithm>
#include <cmath>
#include <complex>
#include <numeric>
#include <random>
#include <vector>

#include "base/check.h"
#include "bench/cases.h"
#include "bench/harness.h"
#include "ops/attention_backend.h"
#include "ops/cuda_limits.h"
#include "ops/sparse_attention.h"

namespace shunter::bench {
namespace {

constexpr int64_t kRowWidth = cuda::kMlaLatentDim;
constexpr int64_t kRopeWidth = cuda::kMlaRopeDim;

/// One table's lists on the host, all of one length.
struct HostLists {
  int64_t length = 0;
  std::vector<int32_t> rows;
};

/// Each token takes one row at random from each of `chosen` equal parts of its sequence's rows.
HostLists chosen_lists(const SparseAttentionCase& shape) {
  HostLists lists{shape.chosen};
  std::minstd_rand random;
  for (int64_t token = 0; token < shape.sequences * shape.new_tokens; ++token) {
    for (int64_t part = 0; part < shape.chosen; ++part) {
      const int64_t first = part * shape.rows / shape.chosen;
      const int64_t count = (part + 1) * shape.rows / shape.chosen - first;
      const auto row = first + static_cast<int64_t>(random()) % count;
      lists.rows.push_back(static_cast<int32_t>(token / shape.new_tokens * shape.rows + row));
    }
  }
  return lists;
}

HostLists window_lists(const SparseAttentionCase& shape) {
  HostLists lists{shape.window};
  for (int64_t token = 0; token < shape.sequences * shape.new_tokens; ++token) {
    const int64_t first = token + token / shape.new_tokens * (shape.window - 1);
    for (int64_t i = 0; i < shape.window; ++i) lists.rows.push_back(static_cast<int32_t>(first + i));
  }
  return lists;
}

/// Applies interleaved RoPE, or with a `direction` of -1 its inverse, to a head's last channels.
void turn_head(float* head, const std::vector<float>& rotary, float direction) {
  for (int64_t i = 0; i < std::ssize(rotary) / 2; ++i) {
    float* pair = head + kRowWidth - kRopeWidth + 2 * i;
    const auto turned =
        std::complex(pair[0], pair[1]) * std::complex(rotary[i], direction * rotary[kRopeWidth / 2 + i]);
    pair[0] = turned.real();
    pair[1] = turned.imag();
  }
}

/// One token's reference output for all heads.
std::vector<float> attend_to_lists(Harness& harness, const SparseAttention& op,
                                   const std::array<HostLists, 2>& lists, int64_t token) {
  const auto fetch = [&](const Tensor& tensor, int64_t row) {
    return tensor ? harness.download(tensor[row]) : std::vector<float>();
  };
  std::vector<std::array<std::vector<float>, 2>> rows;
  for (int table = 0; table < 2; ++table) {
    for (int64_t i = 0; i < lists[table].length; ++i) {
      const int32_t row = lists[table].rows[token * lists[table].length + i];
      rows.push_back({fetch(op.tables[table].values, row), fetch(op.tables[table].rope_keys, row)});
    }
  }
  std::vector<float> heads = fetch(op.queries, token);
  const std::vector<float> rope_queries = fetch(op.rope_queries, token);
  const std::vector<float> rotary = fetch(op.rotary, token);
  const std::vector<float> sinks = op.sinks ? harness.download(op.sinks) : std::vector<float>();
  for (int64_t index = 0; index < std::ssize(heads) / kRowWidth; ++index) {
    float* head = &heads[index * kRowWidth];
    const double squares = std::inner_product(head, head + kRowWidth, head, 0.0);
    const double rms = op.normalizes_queries ? std::sqrt(squares / kRowWidth) : 1;
    turn_head(head, rotary, 1);
    std::vector<double> sums(kRowWidth);
    double total = op.sinks ? std::exp(sinks[index]) : 0;
    for (const auto& [value, rope_key] : rows) {
      double score = std::inner_product(value.begin(), value.end(), head, 0.0) / rms;
      if (op.rope_queries)
        score += std::inner_product(rope_key.begin(), rope_key.end(), &rope_queries[index * kRopeWidth], 0.0);
      const double odds = std::exp(score * op.scale);
      for (int64_t i = 0; i < kRowWidth; ++i) sums[i] += odds * value[i];
      total += odds;
    }
    for (int64_t i = 0; i < kRowWidth; ++i) head[i] = static_cast<float>(sums[i] / total);
    turn_head(head, rotary, -1);
  }
  return heads;
}

}  // namespace

Measurement measure_sparse_attention(const std::string& device, const SparseAttentionCase& shape) {
  require<InvalidInput>(shape.chosen <= shape.rows, "cannot choose ", shape.chosen, " of ", shape.rows,
                        " rows");
  Harness harness(device);
  // cuDNN has no part in this op, so it is not told of a model.
  if (shape.portable) prepare_attention(harness.ops(), {}, AttentionBackend::kPortable);
  const int64_t tokens = shape.sequences * shape.new_tokens;
  const DType type = shape.fp8 ? DType::kFP8 : DType::kBF16;
  const std::array lists{chosen_lists(shape), window_lists(shape)};
  const auto table_of = [&](const HostLists& host, int64_t rows) -> RowTable {
    return {.values = harness.random(type, {shape.sequences * rows, kRowWidth}, 1),
            .chosen = {harness.upload(host.rows).reshape({tokens, host.length}),
                       harness.upload(std::vector(tokens, static_cast<int32_t>(host.length)))}};
  };
  // Scores with a deviation of 2 favour a few rows, so a lost tile shows in the output.
  SparseAttention op{.queries = harness.random(DType::kBF16, {tokens, shape.heads * kRowWidth}, 1),
                     .tables = {table_of(lists[0], shape.rows)},
                     .scale = 2 / std::sqrt(float{kRowWidth}),
                     .out = {harness.zeros(DType::kBF16, {tokens, shape.heads * kRowWidth})}};
  const int64_t window_rows = shape.window > 0 ? shape.window + shape.new_tokens - 1 : 0;
  if (shape.window > 0) {
    op.tables[1] = table_of(lists[1], window_rows);
    op.sinks = harness.random(DType::kF32, {shape.heads}, 1, 5);
    op.normalizes_queries = true;
    op.rotary = harness.random(DType::kF32, {tokens, kRopeWidth}, std::sqrt(0.5F));
  } else {
    op.rope_queries = harness.random(DType::kBF16, {tokens, shape.heads * kRopeWidth}, 1);
    op.tables[0].rope_keys = harness.random(DType::kBF16, {shape.sequences * shape.rows, kRopeWidth}, 1);
  }

  const int64_t rope_width = op.rope_queries ? kRopeWidth : 0;
  const int64_t rows_read = std::min(shape.rows, shape.new_tokens * shape.chosen) + window_rows;
  Measurement measured{
      .bytes = shape.sequences * rows_read * (kRowWidth * size_of(type) + 2 * rope_width) +
               tokens * shape.heads * 2 * (2 * kRowWidth + rope_width),
      .flops = 2.0 * static_cast<double>(tokens * shape.heads * (shape.chosen + shape.window) *
                                         (2 * kRowWidth + rope_width)),
      .path = attention_path(harness.ops())};
  // Only the rows that are read can stay in a cache, but each copy takes the memory of them all.
  constexpr int64_t kMostBytes = int64_t{16} << 30;
  const int64_t copies = std::clamp<int64_t>(kMostBytes / op.tables[0].values.bytes(), 1,
                                             Harness::copies_to_defeat_caches(measured.bytes));
  std::vector<SparseAttention> ops(copies, op);
  for (int64_t copy = 1; copy < copies; ++copy) {
    for (RowTable& table : ops[copy].tables) {
      if (table.values) table.values = harness.clone(table.values);
      if (table.rope_keys) table.rope_keys = harness.clone(table.rope_keys);
    }
  }
  const auto run = [&](int copy) { harness.ops().sparse_attention(ops[copy]); };
  run(static_cast<int>(copies) - 1);
  for (const int64_t token : spread_over(tokens, 2)) {
    measured.error = std::max(measured.error, relative_error(harness.download(op.out.values[token]),
                                                             attend_to_lists(harness, op, lists, token)));
  }
  require_agreement("sparse attention", measured.error, 0.01);
  measured.seconds = harness.time(static_cast<int>(copies), run).median.count();
  return measured;
}

}  // namespace shunter::bench
