// Gated DeltaNet, one token after another. Every token takes the same path, whether it is prefilled, decoded
// or replayed, so the bits do not depend on how a sequence is chunked. Only drafts are left pending.

#include <array>
#include <cmath>
#include <tuple>

#include "ops/cpu/elements.h"
#include "ops/cpu/kernels.h"
#include "ops/cpu/simd/multiply.h"
#include "ops/gdn.h"

namespace shunter::cpu {
namespace {

constexpr int kPastTaps = kConvWidth - 1;

float softplus(float x) { return std::max(x, 0.0F) + std::log1p(std::exp(-std::abs(x))); }

void l2_normalize(float* values, int64_t count, float scale) {
  const float squares = sum_of_squares(values, count) + 1e-6F;
  const float factor = scale / std::sqrt(squares) + nan_unless_finite(squares);
  for (int64_t i = 0; i < count; ++i) values[i] *= factor;
}

/// A run of the queries, the keys or the values.
struct Channels {
  const Tensor& tensor;
  int64_t offset;  // The index of the tensor's first column among all C channels.
  int64_t column;
  int64_t count;
};

/// Where one span's tokens and state lie.
struct Place {
  Place(const GatedDeltaRule& op, int64_t index)
      : op(op),
        span(records<Span>(op.batch.spans)[index]),
        start(span.length - span.token_count),
        certain_length(index < op.batch.decode_count ? start + 1 : span.length),
        source_row(span.snapshots.from_row != 0 ? span.snapshots.from_row : span.slot) {}

  [[nodiscard]] int64_t token(int position) const {
    return span.first_token - op.batch.skipped_tokens + position - start;
  }

  [[nodiscard]] std::byte* in_ring(int row, int position, const Channels& channels) const {
    const Tensor& conv_state = op.state.conv;
    return address(conv_state, row,
                   position % conv_state.size(1) * conv_state.size(2) + channels.offset + channels.column);
  }

  /// The convolution's input, in the activation type.
  [[nodiscard]] const std::byte* input(int position, const Channels& channels) const {
    return position < start ? in_ring(source_row, position, channels)
                            : address(channels.tensor, token(position), channels.column);
  }

  const GatedDeltaRule& op;
  Span span;
  int start;
  int certain_length;  // Drafts lie beyond it.
  int source_row;
};

/// Takes one value head through one span.
class Recurrence {
 public:
  Recurrence(const Place& place, int64_t head, Scratch& scratch)
      : op_(place.op),
        place_(place),
        head_(head),
        key_dim_(op_.state.recurrent.size(3)),
        value_dim_(op_.state.recurrent.size(2)),
        matrix_(matrix_in(place.span.slot)) {
    const int64_t widest = std::max(key_dim_, value_dim_);
    std::tie(query_, update_, value_, row_, ones_, draft_matrix_) = std::tuple_cat(scratch.floats(
        key_dim_, GdnState::update_floats(key_dim_, value_dim_), value_dim_, widest, widest, elements()));
    std::fill_n(ones_, widest, 1.0F);
  }

  void run() {
    const Span& span = place_.span;
    resume();
    for (int position = place_.start; position < span.length; ++position) {
      if (position == place_.certain_length) {
        std::copy_n(matrix_, elements(), draft_matrix_);
        matrix_ = draft_matrix_;
      }
      absorb(position, position < place_.certain_length
                           ? update_
                           : pending(span.slot, position - place_.certain_length));
      write_output(place_.token(position));
      for (const SnapshotTarget& to : span.snapshots.to) {
        if (to.row == 0 || position + 1 != to.length) continue;
        std::copy_n(matrix_, elements(), matrix_in(to.row));
        folded_in(to.row) = to.length;
      }
    }
  }

 private:
  [[nodiscard]] int64_t elements() const { return value_dim_ * key_dim_; }
  [[nodiscard]] float* matrix_in(int row) const { return op_.state.recurrent[row][head_].data<float>(); }
  [[nodiscard]] int32_t& folded_in(int row) const { return *op_.state.pending[row][head_].data<int32_t>(); }
  [[nodiscard]] float* pending(int row, int index) const {
    return op_.state.pending[row][head_].data<float>() + GdnState::kHeaderWords +
           index * GdnState::update_floats(key_dim_, value_dim_);
  }

  void resume() {
    const int source = place_.source_row;
    if (place_.start == 0) {
      std::fill_n(matrix_, elements(), 0.0F);
    } else {
      if (source != place_.span.slot) std::copy_n(matrix_in(source), elements(), matrix_);
      for (int index = 0; index < place_.start - folded_in(source); ++index) {
        float* const key = pending(source, index);
        decay(key[key_dim_ + value_dim_]);
        add_outer_product(key + key_dim_, key);
      }
    }
    folded_in(place_.span.slot) = place_.certain_length;
  }

  /// Leaves the token's key, delta and decay in `update`.
  void absorb(int position, float* update) {
    float* const key = update;
    float* const delta = update + key_dim_;
    const int64_t key_width = op_.keys.size(1);
    const int64_t key_column = head_ / (op_.state.recurrent.size(1) / (key_width / key_dim_)) * key_dim_;
    convolve(position, {op_.queries, 0, key_column, key_dim_}, query_);
    convolve(position, {op_.keys, key_width, key_column, key_dim_}, key);
    convolve(position, {op_.values, 2 * key_width, head_ * value_dim_, value_dim_}, value_);
    l2_normalize(query_, key_dim_, 1 / std::sqrt(static_cast<float>(key_dim_)));
    l2_normalize(key, key_dim_, 1);

    const auto of_token = [&](const Tensor& tensor) {
      return tensor.data<float>()[place_.token(position) * tensor.stride(0) + head_];
    };
    constexpr float kNegligible = -69;  // 1e-30. Smaller decays would lead to slow subnormals.
    const float log_decay = -std::exp(op_.a_log.data<float>()[head_]) *
                            softplus(of_token(op_.a) + op_.dt_bias.data<float>()[head_]);
    const float factor = update[key_dim_ + value_dim_] = log_decay < kNegligible ? 0 : std::exp(log_decay);
    const float beta = sigmoid(of_token(op_.b));

    decay(factor);
    read_out(key, delta);
    for (int64_t i = 0; i < value_dim_; ++i) delta[i] = beta * (value_[i] - delta[i]);
    add_outer_product(delta, key);
  }

  void convolve(int position, const Channels& channels, float* out) const {
    const float* weights = op_.conv_weight.data<float>() + (channels.offset + channels.column) * kConvWidth;
    std::fill_n(out, channels.count, 0.0F);
    for (int tap = std::max(kPastTaps - position, 0); tap < kConvWidth; ++tap) {
      convert(place_.input(position - kPastTaps + tap, channels), channels.tensor.dtype(), row_, DType::kF32,
              channels.count);
      for (int64_t i = 0; i < channels.count; ++i) out[i] += weights[i * kConvWidth + tap] * row_[i];
    }
    gate(out, ones_, channels.count);
  }

  void decay(float factor) {
    for (float& element : std::span(matrix_, elements())) element *= factor;
  }

  /// out = S key
  void read_out(const float* key, float* out) const {
    std::copy_n(key, key_dim_, row_);
    reorder_for(DType::kF32, row_, key_dim_);
    multiply({row_, 0}, 1, {.data = matrix_, .rows = value_dim_, .width = key_dim_}, {out, 0});
  }

  void add_outer_product(float* delta, const float* key) {
    add_weighted({delta, 1}, value_dim_, {.data = key, .rows = 1, .width = key_dim_, .lookahead = 0},
                 {matrix_, key_dim_});
  }

  void write_output(int64_t token) const {
    const Run run{token, head_ * value_dim_, value_dim_};
    read_out(query_, value_);
    rms_normalize(value_, op_.norm, op_.epsilon);
    load(op_.gates, run, row_);
    gate(row_, value_, value_dim_);
    store(row_, Matrix{op_.out, op_.out_scales}, run);
  }

  const GatedDeltaRule& op_;
  const Place& place_;
  int64_t head_;
  int64_t key_dim_;
  int64_t value_dim_;
  float* matrix_;  // It points to the slot's state until the drafts begin, and then to a copy.
  float* query_ = nullptr;
  float* update_ = nullptr;
  float* value_ = nullptr;
  float* row_ = nullptr;
  float* ones_ = nullptr;
  float* draft_matrix_ = nullptr;
};

/// Gives `row` the inputs at the positions from kPastTaps before `length` up to `end`.
void save_conv_state(const Place& place, int row, int length, int end) {
  const GatedDeltaRule& op = place.op;
  const int64_t key_width = op.keys.size(1);
  const std::array<Channels, 3> parts{{{op.queries, 0, 0, key_width},
                                       {op.keys, key_width, 0, key_width},
                                       {op.values, 2 * key_width, 0, op.values.size(1)}}};
  const int first_missing = row == place.source_row ? place.start : 0;
  for (int position = std::max(length - kPastTaps, first_missing); position < end; ++position) {
    for (const Channels& part : parts) {
      std::copy_n(place.input(position, part), part.count * size_of(part.tensor.dtype()),
                  place.in_ring(row, position, part));
    }
  }
}

}  // namespace

void gated_delta_rule(Workers& workers, const GatedDeltaRule& op) {
  const int64_t span_count = op.batch.spans.size(0);
  const int64_t heads = op.state.recurrent.size(1);
  workers.for_each(span_count * heads, [&](int64_t task, Scratch& scratch) {
    const Place place(op, task / heads);
    if (place.span.length > 0) Recurrence(place, task % heads, scratch).run();
  });

  // Value heads share the conv state's queries and keys, so it changes only after all have run.
  workers.for_rows(span_count, kPastTaps * op.state.conv.size(2), [&](int64_t index, Scratch& scratch) {
    const Place place(op, index);
    const Span& span = place.span;
    if (span.length == 0) {
      const int64_t width = op.out.size(1);
      const auto [zeros] = scratch.floats(width);
      std::fill_n(zeros, width, 0.0F);
      for (int position = place.start; position < 0; ++position)
        store(zeros, Matrix{op.out, op.out_scales}, {place.token(position), 0, width});
      return;
    }
    for (const SnapshotTarget& to : span.snapshots.to) {
      if (to.row != 0) save_conv_state(place, to.row, to.length, to.length);
    }
    save_conv_state(place, span.slot, place.certain_length, span.length);
  });
}

}  // namespace shunter::cpu
