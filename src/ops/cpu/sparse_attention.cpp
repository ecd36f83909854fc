#include "ops/sparse_attention.h"

#include <cstring>

#include "base/check.h"
#include "ops/cpu/elements.h"
#include "ops/cpu/kernels.h"
#include "ops/cpu/rope.h"
#include "ops/cpu/simd/multiply.h"

// The arithmetic is that of attention.cpp, on copies of the chosen rows. A list of all of a sequence's rows
// in order therefore gives the bits that `Mla` does.
namespace shunter::cpu {
namespace {

constexpr int64_t kTaskHeads = 48;
constexpr int64_t kGatheredRows = kPageTokens;

/// A token's rows of both tables, one list after the other.
class ChosenRows {
 public:
  ChosenRows(const SparseAttention& op, int64_t token) : op_(op), token_(token) {
    for (int table = 0; table < 2; ++table) {
      const RowLists& lists = op.tables[table].chosen;
      counts_[table] = lists ? lists.counts.data<int32_t>()[token] : 0;
    }
  }

  [[nodiscard]] int64_t count() const { return counts_[0] + counts_[1]; }

  /// Copies up to kGatheredRows rows of `part`, from row `first` on, to `to`.
  Panel gather(Tensor RowTable::*part, int64_t first, void* to) const {
    const Tensor& model = op_.tables[0].*part;
    const Panel panel{.data = to,
                      .dtype = model.dtype(),
                      .rows = std::min(kGatheredRows, count() - first),
                      .width = model.size(-1)};
    const int64_t row_bytes = panel.width * size_of(panel.dtype);
    for (int64_t i = 0; i < panel.rows; ++i) {
      const bool is_second = first + i >= counts_[0];
      const RowTable& table = op_.tables[is_second ? 1 : 0];
      const int64_t row = item_of(table.chosen, first + i - (is_second ? counts_[0] : 0));
      const Tensor& from = table.*part;
      require(row >= 0 && row * row_bytes < from.bytes(), "token ", token_, " attends to row ", row, " of ",
              from.shape());
      std::memcpy(static_cast<std::byte*>(to) + i * row_bytes, from.data<std::byte>() + row * row_bytes,
                  row_bytes);
    }
    return panel;
  }

 private:
  [[nodiscard]] int32_t item_of(const RowLists& lists, int64_t item) const {
    const int64_t start = lists.starts ? lists.starts.data<int32_t>()[token_] : token_ * lists.rows.stride(0);
    return lists.rows.data<int32_t>()[start + item * lists.step];
  }

  const SparseAttention& op_;
  int64_t token_;
  std::array<int64_t, 2> counts_{};
};

/// The inverse of a rotation is the same rotation between two reflections.
void rotate_back(float* values, const Tensor& rotary, int64_t token) {
  const auto reflect = [&] {
    for (int64_t i = 1; i < rotary.size(1); i += 2) values[i] = -values[i];
  };
  reflect();
  rotate<true>(values, rotary, token);
  reflect();
}

void load_query(const SparseAttention& op, const Run& run, float* query) {
  load(op.queries, run, query);
  if (op.normalizes_queries) {
    const float mean = sum_of_squares(query, run.count) / static_cast<float>(run.count);
    const float factor = norm_factor(mean + op.epsilon);
    for (int64_t i = 0; i < run.count; ++i) query[i] *= factor;
  }
  if (op.rotary) rotate<true>(query + run.count - op.rotary.size(1), op.rotary, run.row);
}

void attend_heads(const SparseAttention& op, int64_t token, int64_t first_head, int64_t heads,
                  Scratch& scratch) {
  const RowTable& table = op.tables[0];
  const ChosenRows rows(op, token);
  const int64_t width = table.values.size(-1);
  const int64_t rope_width = op.rope_queries ? table.rope_keys.size(-1) : 0;
  const int64_t stride = round_up(rows.count(), kGatheredRows) + Scratch::kLineFloats;
  const auto [queries, rope_queries, rope_scores, gathered, sums, totals, scores] =
      scratch.floats(heads * width, heads * rope_width, heads * kGatheredRows,
                     kGatheredRows * std::max(width, rope_width), heads * width, heads, heads * stride);
  const auto run_of = [&](int64_t head, int64_t count) {
    return Run{token, (first_head + head) * count, count};
  };
  const auto prepare = [&](float* query, int64_t count, const Tensor& keys) {
    for (int64_t i = 0; i < count; ++i) query[i] *= op.scale;
    reorder_for(keys.dtype(), query, count);
  };

  for (int64_t head = 0; head < heads; ++head) {
    load_query(op, run_of(head, width), queries + head * width);
    prepare(queries + head * width, width, table.values);
    if (rope_width == 0) continue;
    load(op.rope_queries, run_of(head, rope_width), rope_queries + head * rope_width);
    prepare(rope_queries + head * rope_width, rope_width, table.rope_keys);
  }
  for (int64_t first = 0; first < rows.count(); first += kGatheredRows) {
    multiply({queries, width}, heads, rows.gather(&RowTable::values, first, gathered),
             {scores + first, stride});
    if (rope_width == 0) continue;
    const Panel keys = rows.gather(&RowTable::rope_keys, first, gathered);
    multiply({rope_queries, rope_width}, heads, keys, {rope_scores, kGatheredRows});
    for (int64_t head = 0; head < heads; ++head) {
      for (int64_t i = 0; i < keys.rows; ++i)
        scores[head * stride + first + i] += rope_scores[head * kGatheredRows + i];
    }
  }

  for (int64_t head = 0; head < heads; ++head) {
    float* row = scores + head * stride;
    const float peak = largest(row, rows.count());
    totals[head] = exponentiate(row, rows.count(), {.peak = peak}, row);
    if (op.sinks) totals[head] += std::exp(op.sinks.data<float>()[first_head + head] - peak);
  }

  std::fill_n(sums, heads * width, 0.0F);
  for (int64_t first = 0; first < rows.count(); first += kGatheredRows) {
    add_weighted({scores + first, stride}, heads, rows.gather(&RowTable::values, first, gathered),
                 {sums, width});
  }
  for (int64_t head = 0; head < heads; ++head) {
    float* row = sums + head * width;
    if (rows.count() > 0) {
      const float factor = 1 / totals[head];
      for (int64_t i = 0; i < width; ++i) row[i] *= factor;
      if (op.rotary) rotate_back(row + width - op.rotary.size(1), op.rotary, token);
    }
    store(row, op.out, run_of(head, width));
  }
}

}  // namespace

void sparse_attention(Workers& workers, const SparseAttention& op) {
  const int64_t heads = op.queries.size(1) / op.tables[0].values.size(-1);
  const int64_t token_tasks = ceil_div(heads, kTaskHeads);
  workers.for_each(op.queries.size(0) * token_tasks, [&](int64_t task, Scratch& scratch) {
    const int64_t first_head = task % token_tasks * kTaskHeads;
    attend_heads(op, task / token_tasks, first_head, std::min(kTaskHeads, heads - first_head), scratch);
  });
}

}  // namespace shunter::cpu
