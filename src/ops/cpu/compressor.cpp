#include "ops/cpu/compressor.h"

#include <cstring>
#include <limits>

#include "ops/cpu/elements.h"
#include "ops/cpu/rope.h"

namespace shunter::cpu {
namespace {

using PlannedSequence = CompressorPlan::Sequence;

/// Rings and pages as one table of rows.
Tensor as_rows(const Tensor& cache) { return cache.reshape({cache.size(0) * cache.size(2), cache.size(3)}); }

/// Leaves the entry that `position` completes in `entry`. `work` has room for two more.
void pool_entry(const CompressAndCache& op, const Compressor& compressor, const PlannedSequence& sequence,
                int position, float* entry, float* work) {
  const int64_t width = compressor.norm.size(0);
  const int own_run = position + 1 - op.ratio;
  const Tensor ring = op.cache.projected[sequence.earlier_state()][0];
  const auto for_each_channel = [&](const auto& visit) {
    for (int at = std::max(position + 1 - pooled_tokens(op.ratio), 0); at <= position; ++at) {
      const int64_t half = at >= own_run ? compressor.bias.size(1) - width : 0;
      const Tensor row = at >= sequence.start ? op.projected[sequence.row_of(at)] : ring[at % ring.size(0)];
      const float* values = row.data<float>() + compressor.value_column + half;
      const float* gates = row.data<float>() + compressor.gate_column + half;
      const float* bias = compressor.bias[at % op.ratio].data<float>() + half;
      for (int64_t i = 0; i < width; ++i) visit(i, values[i], gates[i] + bias[i]);
    }
  };
  float* const peaks = work;
  float* const totals = work + width;
  std::fill_n(peaks, width, -std::numeric_limits<float>::infinity());
  std::fill_n(totals, width, 0.0F);
  std::fill_n(entry, width, 0.0F);
  for_each_channel([&](int64_t i, float /*value*/, float gate) { peaks[i] = std::max(peaks[i], gate); });
  for_each_channel([&](int64_t i, float value, float gate) {
    const float weight = std::exp(gate - peaks[i]) + nan_unless_finite(gate);
    totals[i] += weight;
    entry[i] += weight * value;
  });
  for (int64_t i = 0; i < width; ++i) entry[i] /= totals[i];
  rms_normalize(entry, compressor.norm, op.epsilon);

  const int64_t pairs = op.frequencies.size(0);
  for (int64_t i = 0; i < pairs; ++i) {
    const float angle = static_cast<float>(own_run) * op.frequencies.data<float>()[i];
    work[i] = op.rope_scale * std::cos(angle);
    work[pairs + i] = op.rope_scale * std::sin(angle);
  }
  rotate<true>(entry + width - 2 * pairs, {work, DType::kF32, {1, 2 * pairs}}, 0);
}

void compress_token(const CompressAndCache& op, const CompressorPlan& plan, int token, Scratch& scratch) {
  const int64_t width = op.keys.size(1);
  const int64_t index_width = op.indexer ? op.index_keys.size(1) : 0;
  const Run query_run{token, 0, op.queries.size(1)};
  const int64_t widest = std::max(width, index_width);
  const auto [query, row, work] = scratch.floats(query_run.count, widest, 2 * widest);
  const PlannedSequence sequence = plan.sequence_of(token);
  plan.write_lists(sequence, token, 0, 1);

  float fault = 0;
  const auto keep = [&, row = row](const Tensor& rows, int64_t at) {
    fault += nan_unless_all_finite(row, rows.size(1));
    store(row, rows, {at, 0, rows.size(1)});
  };
  load(op.keys, {token, 0, width}, row);
  rms_normalize(row, op.key_norm, op.epsilon);
  rotate<true>(row + width - op.rotary.size(1), op.rotary, token);
  keep(op.staged, token);
  if (plan.completes_entry(sequence, token)) {
    const int position = sequence.position_of(token);
    pool_entry(op, op.entries, sequence, position, row, work);
    keep(as_rows(op.cache.entries), plan.entry_row(sequence, position));
    if (op.indexer) {
      pool_entry(op, op.indexer, sequence, position, row, work);
      keep(op.index_keys, token);
    }
  }
  load(op.queries, query_run, query);
  rms_normalize(query, op.query_norm, op.epsilon);
  query[0] += fault;
  store(query, op.normed_queries, query_run);
}

/// Brings a sequence's `rings`, and its snapshots', up to date from the step's `rows`.
void update_ring(const PlannedSequence& sequence, const Tensor& rows, const Tensor& rings) {
  const auto ring = static_cast<int>(rings.size(2));
  const auto update = [&](int state, int length) {
    for (int entry = 0; entry < ring; ++entry) {
      const int row = sequence.row_for(entry, ring, length);
      if (row < 0 && state == sequence.earlier_state()) continue;
      const Tensor from = row >= 0 ? rows[row] : rings[sequence.earlier_state()][0][entry];
      const Tensor to = rings[state][0][entry];
      std::memcpy(to.data(), from.data(), to.bytes());
    }
  };
  for (const SnapshotTarget& to : sequence.span.snapshots.to) {
    if (to.row != 0) update(to.row, to.length);
  }
  update(sequence.span.slot, sequence.end);
}

}  // namespace

void compress_and_cache(Workers& workers, const CompressAndCache& op) {
  const CompressorPlan plan(op);
  workers.for_rows(
      op.batch.token_count, op.queries.size(1) + 4 * op.keys.size(1),
      [&](int64_t token, Scratch& scratch) { compress_token(op, plan, static_cast<int>(token), scratch); });
  workers.for_each(op.batch.span_count(), [&](int64_t index, Scratch& /*scratch*/) {
    const PlannedSequence sequence = plan.sequence(static_cast<int>(index));
    if (sequence.end == 0) return;
    if (op.is_staged()) {
      const Tensor earlier = op.cache.window[sequence.earlier_state()];
      std::memcpy(address(op.staged, plan.staged_row(sequence, 0)), earlier.data(), earlier.bytes());
    }
    update_ring(sequence, op.staged, op.cache.window);
    if (op.ratio > 0) update_ring(sequence, op.projected, op.cache.projected);
  });
}

}  // namespace shunter::cpu
