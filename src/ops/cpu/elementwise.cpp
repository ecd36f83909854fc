// The ops that make one light pass over their rows.

#include <atomic>
#include <numeric>

#include "ops/cpu/elements.h"
#include "ops/cpu/kernels.h"

namespace shunter::cpu {
namespace {

/// Stores `out.scale` times one token's update in `out`, or adds it there.
void store_token_update(const Update& update, const GemvOutput& out, int64_t token, Scratch& scratch) {
  const Run run{token, 0, out.rows.size(1)};
  const auto [values, sum] = scratch.floats(run.count, run.count);
  sum_update(update, token, sum, values);
  if (out.adds) load(out.rows, run, values);
  for (int64_t i = 0; i < run.count; ++i) values[i] = (out.adds ? values[i] : 0) + out.scale * sum[i];
  store(values, out.rows, run);
}

}  // namespace

void sum_update(const Update& update, int64_t token, float* total, float* row) {
  const int64_t hidden = update.rows.size(1);
  if (!update.weights) {
    load(update.rows, {token, 0, hidden}, total);
    return;
  }
  const int64_t count = update.weights.size(1);
  std::fill_n(total, hidden, 0.0F);
  for (int64_t pair = token * count; pair < (token + 1) * count; ++pair) {
    const float weight = update.weights.data<float>()[pair];
    if (weight == 0) continue;
    load(update.rows, {pair, 0, hidden}, row);
    for (int64_t i = 0; i < hidden; ++i) total[i] += weight * row[i];
  }
  if (!update.shared) return;
  load(update.shared, {token, 0, hidden}, row);
  for (int64_t i = 0; i < hidden; ++i) total[i] += row[i];
}

void locate_tokens(const LocateTokens& op) {
  auto* last_token = op.last_tokens.data<int32_t>();
  for (int index = 0; index < op.batch.span_count(); ++index) {
    const Span& span = op.batch.spans.data<Span>()[index];
    for (int back = op.batch.scored().count_of(index); back > 0; --back)
      *last_token++ = span.first_token + span.token_count - back;
    for (int i = 0; i < span.token_count; ++i) {
      const int32_t position = std::max(span.length - span.token_count + i, -1);
      int32_t token_id = 0;
      int32_t cache_row = -1;
      if (position >= 0) {
        token_id = op.history.data<int32_t>()[span.slot * op.history.stride(0) + position + op.ahead];
        const int32_t page = op.batch.pages.data<int32_t>()[span.first_page + position / kPageTokens];
        cache_row = page * kPageTokens + position % kPageTokens;
      }
      op.token_ids.data<int32_t>()[span.first_token + i] = token_id;
      op.positions.data<int32_t>()[span.first_token + i] = position;
      op.cache_rows.data<int32_t>()[span.first_token + i] = cache_row;
      if (op.routed_positions)
        op.routed_positions.data<int32_t>()[span.first_token + i] =
            i < span.token_count - span.unused_drafts ? position : -1;
    }
  }
  const Span& last = op.batch.spans.data<Span>()[op.batch.span_count() - 1];
  for (int token = last.first_token + last.token_count; token < op.batch.token_count; ++token) {
    op.token_ids.data<int32_t>()[token] = 0;
    op.positions.data<int32_t>()[token] = op.cache_rows.data<int32_t>()[token] = -1;
    if (op.routed_positions) op.routed_positions.data<int32_t>()[token] = -1;
  }
}

void gather_rows(Workers& workers, const GatherRows& op) {
  const int64_t width = op.out.size(1);
  workers.for_rows(op.out.size(0), width, [&](int64_t row, Scratch& scratch) {
    const auto [values] = scratch.floats(width);
    load(op.table, {op.indices.data<int32_t>()[row], 0, width}, values);
    for (int64_t i = 0; i < width; ++i) values[i] *= op.scale;
    store(values, op.out, {row, 0, width});
  });
}

void store_update(Workers& workers, const Update& update, const GemvOutput& out) {
  workers.for_rows(out.rows.size(0), out.rows.size(1),
                   [&](int64_t token, Scratch& scratch) { store_token_update(update, out, token, scratch); });
}

void add_rms_norm(Workers& workers, const AddRmsNorm& op) {
  const int64_t hidden = op.residual.size(1);
  workers.for_rows(op.residual.size(0), hidden, [&](int64_t token, Scratch& scratch) {
    const Run run{token, 0, hidden};
    if (op.update.rows) store_token_update(op.update, {op.residual, true, op.update.scale}, token, scratch);
    const auto [values] = scratch.floats(hidden);
    load(op.residual, run, values);
    rms_normalize(values, op.weight, op.epsilon);
    store(values, op.out, run);
    if (op.quantized) store(values, op.quantized, run);
  });
}

void gate_rows(Workers& workers, const GateRows& op) {
  const int64_t width = op.rows.size(1);
  workers.for_rows(op.rows.size(0), width, [&](int64_t token, Scratch& scratch) {
    const Run run{token, 0, width};
    const auto [values, gates] = scratch.floats(width, width);
    load(op.rows, run, values);
    load(op.gates, run, gates);
    if (op.weight) {
      // This rounds as a `SharedChoice` does, so a token gets the same bits in a batch of any size.
      const float factor = sigmoid(std::inner_product(gates, gates + width, op.weight.data<float>(), 0.0F));
      for (int64_t i = 0; i < width; ++i) values[i] *= factor;
    } else {
      for (int64_t i = 0; i < width; ++i) values[i] /= 1 + std::exp(-gates[i]);
    }
    op.quantized ? store(values, op.quantized, run) : store(values, op.rows, run);
  });
}

void quantize(Workers& workers, const Quantize& op) {
  const int64_t width = op.input.size(1);
  workers.for_rows(op.input.size(0), width, [&](int64_t row, Scratch& scratch) {
    const auto [values] = scratch.floats(width);
    load(op.input, {row, 0, width}, values);
    store(values, op.out, {row, 0, width});
  });
}

void fill_random(Workers& workers, const FillRandom& op) {
  constexpr int64_t kPiece = 4096;
  const int64_t elements = op.out.shape().elements();
  workers.for_rows(ceil_div(elements, kPiece), kPiece, [&](int64_t piece, Scratch& scratch) {
    const Run run{0, piece * kPiece, std::min(kPiece, elements - piece * kPiece)};
    const auto [values] = scratch.floats(kPiece);
    const auto index_of = [&](int64_t i) {
      const int64_t at = run.column + i;
      return op.first + op.step * at + (op.gap == 0 ? 0 : at / op.out.size(-1) * op.gap);
    };
    if (op.out.dtype() == DType::kFP4Pair) {
      for (int64_t i = 0; i < run.count; ++i)
        op.out.data<uint8_t>()[run.column + i] = static_cast<uint8_t>(random_bits(op.seed, index_of(i)));
      return;
    }
    for (int64_t i = 0; i < run.count; ++i)
      values[i] = op.mean + op.deviation * random_element(op.seed, index_of(i));
    if (op.out.dtype() != DType::kE8M0) return store(values, op.out, run);
    for (int64_t i = 0; i < run.count; ++i)
      op.out.data<uint8_t>()[run.column + i] = static_cast<uint8_t>(values[i]);
  });
}

void read_through(Workers& workers, const Tensor& memory) {
  constexpr int64_t kPiece = 1 << 20;
  const int64_t bytes = memory.bytes();
  std::atomic<uint8_t> folded = 0;  // Using the result keeps the reads from being optimised away.
  workers.for_each(ceil_div(bytes, kPiece), [&](int64_t piece, Scratch& /*scratch*/) {
    folded ^= fold_bytes(memory.data<uint8_t>() + piece * kPiece, std::min(kPiece, bytes - piece * kPiece));
  });
}

}  // namespace shunter::cpu
