#include <algorithm>
#include <bit>
#include <climits>
#include <set>
#include <tuple>
#include <utility>

#include "ops/save_states.h"
#include "support/backend.h"
#include "support/gdn_reference.h"

namespace shunter::test {
namespace {

/// What one sequence does in a step.
struct GdnSpan {
  int slot;  // Negative for padding.
  int token_count = 1;
  int right_drafts = 0;  // The drafts of a decode span that its next step accepts. The others are noise.
  Snapshots snapshots{};
  int new_text = -1;  // If not negative, the slot starts over with this text.
};

constexpr GdnSpan kPad{-1};

GdnSpan begin(int slot, int token_count) {
  return {.slot = slot, .token_count = token_count, .new_text = slot};
}

struct GdnLayer {
  GdnHeads heads;
  int rows = 1;
  int most_width = 1;
  // The first head's decay rate. It is so slow that a chunk's state matters in later ones.
  float rate = 0.004F;
  float likeness = 0;  // The share of a token that all have in common.
  bool fp8_out = false;
};

/// A layer whose state starts as NaN, and the reference that follows it from step to step.
class GdnTrial {
 public:
  GdnTrial(OpTest& test, const GdnLayer& layer)
      : test_(test),
        heads_(layer.heads),
        likeness_(layer.likeness),
        fp8_out_(layer.fp8_out),
        activation_stride_(heads_.channels() + heads_.value_width() + 8),
        scalar_stride_(2 * heads_.value_heads + 1),
        common_(test.random().bells(activation_stride_ + scalar_stride_)),
        reference_{heads_,
                   test.random().bells(heads_.channels() * kConvWidth, 0.5F),
                   a_log(layer),
                   test.random().bells(heads_.value_heads),
                   test.random().bells(heads_.value_dim, 0.3F, 1),
                   1e-6F},
        rows_(layer.rows) {
    const auto [key_heads, value_heads, key_dim, value_dim] = heads_;
    op_.conv_weight = test.input(reference_.conv_weight, DType::kF32, {heads_.channels(), kConvWidth}).tensor;
    op_.a_log = test.input(reference_.a_log, DType::kF32, {value_heads}).tensor;
    op_.dt_bias = test.input(reference_.dt_bias, DType::kF32, {value_heads}).tensor;
    op_.norm = test.input(reference_.norm, DType::kF32, {value_dim}).tensor;
    op_.epsilon = reference_.epsilon;
    op_.state.recurrent = test.poisoned(DType::kF32, {layer.rows, value_heads, value_dim, key_dim});
    op_.state.conv =
        test.poisoned(OpTest::act(), {layer.rows, GdnState::ring(layer.most_width), heads_.channels()});
    op_.state.pending =
        test.poisoned(DType::kI32, {layer.rows, value_heads, GdnState::pending_words(key_dim, value_dim)});
  }

  /// Runs one step, and checks its outputs and every row of the state.
  void step(const std::vector<GdnSpan>& decodes, const std::vector<GdnSpan>& prefills = {}, int width = 1,
            int skipped_tokens = 0) {
    ++steps_;
    spans_.clear();
    texts_.clear();
    activations_ = scalars_ = {};
    op_.batch = {.decode_count = static_cast<int>(decodes.size()),
                 .decode_width = width,
                 .skipped_tokens = skipped_tokens};
    for (const GdnSpan& move : decodes) add_span(move, width, 1 + move.right_drafts);
    for (const GdnSpan& move : prefills) add_span(move, move.token_count, move.token_count);
    run();

    const auto out = outputs();
    for (int i = 0; i < std::ssize(spans_); ++i) follow(spans_[i], i < std::ssize(decodes), out);
    const auto matrices = current_matrices();
    const auto rings = test_.floats(op_.state.conv);
    for (int row = 0; row < std::ssize(rows_); ++row) verify_row(row, matrices, rings);
  }

  /// Copies a slot to a snapshot, as the engine does in decode.
  void save(int slot, int row) {
    std::vector<StateRows> tensors;
    for (const Tensor& tensor : {op_.state.recurrent, op_.state.conv, op_.state.pending})
      tensors.push_back({tensor.data<std::byte>(), tensor[0].bytes()});
    const std::array copies{StateCopy{slot, {row, rows_[slot].length}}};
    test_.ops().save_states({test_.upload(tensors), copies});
    rows_[row] = rows_[slot];
  }

  /// How many outputs had been seen before, from the same text at the same position.
  [[nodiscard]] int repeats() const { return repeats_; }
  /// The most updates that any head has had pending, without its drafts.
  [[nodiscard]] int most_pending() const { return most_pending_; }
  /// From here on this text is NaN, and so must its outputs be.
  void spoil(int text) { spoilt_text_ = text; }

 private:
  struct Row {
    int text = -1;  // Negative until something writes the row.
    int length = 0;
    bool chunked = false;       // Whether prefill has had a part in it.
    GdnReferenceState certain;  // The state without the drafts.
    int certain_length = 0;
    GdnReferenceState current;  // The state with the accepted drafts.
  };
  using Place = std::pair<int, int>;  // A text and a position.
  static constexpr Place kNoise{-1, -1};

  static std::vector<float> a_log(const GdnLayer& layer) {
    std::vector<float> logs(layer.heads.value_heads);
    for (size_t head = 0; head < logs.size(); ++head)
      logs[head] = std::log(layer.rate * static_cast<float>(1 + head % 4 * 9));
    return logs;
  }

  /// The tolerance, relative to an element's scale. Tensor cores take their operands in BF16.
  static double slack(const Row& row) { return row.chunked && !OpTest::on_cpu() ? 4e-2 : 2e-4; }

  Check& check(const char* name) { return test_.check(text("step ", steps_, ' ', name)); }

  void add_token(Place place) {
    std::vector<float>& token = tokens_[place];
    if (token.empty() || place == kNoise) {
      token = test_.random().bells(std::ssize(common_), 1 - likeness_);
      for (size_t i = 0; i < token.size(); ++i) token[i] += likeness_ * common_[i];
    }
    if (place.first == spoilt_text_) std::ranges::fill(token, NAN);
    activations_.values.insert(activations_.values.end(), token.begin(), token.begin() + activation_stride_);
    for (int64_t i = 0; i < scalar_stride_; ++i) scalars_.values.push_back(2 * token[activation_stride_ + i]);
    texts_.push_back(place);
  }

  void add_span(const GdnSpan& move, int token_count, int right_tokens) {
    Span span{.first_token = op_.batch.skipped_tokens + op_.batch.token_count, .token_count = token_count};
    op_.batch.token_count += token_count;
    if (move.slot < 0) {
      for (int i = 0; i < token_count; ++i) add_token(kNoise);
      return spans_.push_back(span);
    }
    Row& row = rows_[move.slot];
    if (move.new_text >= 0) row = {.text = move.new_text, .current = reference_.blank()};
    if (move.snapshots.from_row != 0) row = rows_[move.snapshots.from_row];
    for (int i = 0; i < token_count; ++i)
      add_token(i < right_tokens ? Place{row.text, row.length + i} : kNoise);
    span.slot = move.slot;
    span.length = row.length + token_count;
    span.snapshots = move.snapshots;
    spans_.push_back(span);
  }

  void run() {
    const int64_t tokens = op_.batch.token_count;
    activations_ = test_.input(activations_.values, OpTest::act(), {tokens, activation_stride_});
    scalars_ = test_.input(scalars_.values, DType::kF32, {tokens, scalar_stride_});
    op_.batch.spans = test_.upload(spans_);
    op_.queries = activations_.tensor.slice(1, 0, heads_.key_width());
    op_.keys = activations_.tensor.slice(1, heads_.key_width(), heads_.key_width());
    op_.values = activations_.tensor.slice(1, 2 * heads_.key_width(), heads_.value_width());
    op_.gates = activations_.tensor.slice(1, heads_.channels(), heads_.value_width());
    op_.b = scalars_.tensor.slice(1, 0, heads_.value_heads);
    op_.a = scalars_.tensor.slice(1, heads_.value_heads, heads_.value_heads);
    op_.workspace = test_.poisoned(
        DType::kF32, {tokens, GatedDeltaRule::workspace_floats(heads_.channels(), heads_.value_heads)});
    const Matrix out =
        test_.poisoned_matrix(fp8_out_ ? DType::kFP8 : OpTest::act(), tokens, heads_.value_width());
    op_.out = out.values;
    op_.out_scales = out.scales;
    test_.ops().gated_delta_rule(op_);
  }

  std::vector<float> outputs() {
    std::vector<float> out = test_.floats(op_.out);
    if (!fp8_out_) return out;
    out_scales_ = test_.floats(op_.out_scales);
    for (int64_t run = 0; run < std::ssize(out_scales_); ++run) {
      float peak = 0;
      for (float& value : std::span(&out[run * kScaleBlock], kScaleBlock)) {
        peak = std::max(peak, std::abs(value));
        value *= out_scales_[run];
      }
      check("the largest code").that(run, 0, peak, peak == kFp8Max || peak == 0);
    }
    return out;
  }

  /// How far rounding may move an element of `outputs()`.
  [[nodiscard]] double rounding(int64_t index, double wanted) const {
    if (!fp8_out_) return precision_of(OpTest::act()) * std::abs(wanted);
    return 0x1p-4 * std::abs(wanted) + 0x1p-10 * out_scales_[index / kScaleBlock];
  }

  /// Every row's matrices, with the pending updates of the tokens that are not drafts.
  std::vector<float> current_matrices() {
    std::vector<float> matrices = test_.floats(op_.state.recurrent);
    const auto records = test_.download<float>(op_.state.pending);
    const auto [key_heads, value_heads, key_dim, value_dim] = heads_;
    for (int64_t head = 0; head < std::ssize(rows_) * value_heads; ++head) {
      const Row& row = rows_[head / value_heads];
      if (row.text < 0 || row.text == spoilt_text_) continue;
      const float* const record = &records[head * GdnState::pending_words(key_dim, value_dim)];
      const int count = row.certain_length - std::bit_cast<int32_t>(*record);
      check("pending counts").that(head, 0, count, count >= 0 && count <= GdnState::kMaxPending);
      most_pending_ = std::max(most_pending_, count);
      for (int index = 0; index < std::min(count, GdnState::kMaxPending); ++index) {
        const float* const key =
            record + GdnState::kHeaderWords + index * GdnState::update_floats(key_dim, value_dim);
        const float* const delta = key + key_dim;
        for (int64_t i = 0; i < value_dim; ++i) {
          float* const row = &matrices[(head * value_dim + i) * key_dim];
          for (int64_t j = 0; j < key_dim; ++j) row[j] = delta[value_dim] * row[j] + delta[i] * key[j];
        }
      }
    }
    return matrices;
  }

  /// Takes the reference through a span, and compares the outputs.
  void follow(const Span& span, bool decodes, const std::vector<float>& out) {
    const int64_t width = heads_.value_width();
    const int64_t first_token = span.first_token - op_.batch.skipped_tokens;
    if (span.length == 0) {
      Check& zero = check("padding");
      for (int64_t i = first_token * width; i < (first_token + span.token_count) * width; ++i)
        zero.equal(i / width, i % width, out[i], 0);
      return;
    }
    Row& row = rows_[span.slot];
    if (row.text == spoilt_text_) {
      Check& spoilt = check("NaN rows");
      for (int64_t i = first_token * width; i < (first_token + span.token_count) * width; ++i)
        spoilt.that(i / width, i % width, out[i], std::isnan(out[i]));
      row.length = span.length;
      return;
    }
    row.chunked |= !decodes;
    const int certain_count = decodes ? 1 : span.token_count;
    GdnReferenceState memory = row.current;
    for (int i = 0; i < span.token_count; ++i) {
      const int64_t token = first_token + i;
      const float* activations = &activations_.values[token * activation_stride_];
      const float* scalars = &scalars_.values[token * scalar_stride_];
      const auto wanted = reference_.absorb(
          memory, {activations, activations + heads_.channels(), scalars, scalars + heads_.value_heads});
      Check& near = check(decodes ? "decode rows" : "prefill rows");
      for (int64_t c = 0; c < width; ++c) {
        near.near(token, c, out[token * width + c], wanted[c].value,
                  slack(row) * wanted[c].scale + rounding(token * width + c, wanted[c].value));
      }
      if (texts_[token] == kNoise) continue;
      verify_repeat(token, std::span(&out[token * width], width), row.chunked);
      ++row.length;
      if (i + 1 >= certain_count) row.current = memory;
      if (i + 1 == certain_count) std::tie(row.certain, row.certain_length) = std::tie(memory, row.length);
      for (const SnapshotTarget& to : span.snapshots.to) {
        if (to.row != 0 && row.length == to.length)
          rows_[to.row] = {row.text, row.length, true, memory, row.length, memory};
      }
    }
  }

  /// The CPU promises the same bits, however a text is cut. So does the GPU, for a text that it only decodes.
  void verify_repeat(int64_t token, std::span<const float> out, bool chunked) {
    if (chunked) chunked_texts_.insert(texts_[token].first);
    const auto [first, is_new] = first_outputs_.try_emplace(texts_[token], out.begin(), out.end());
    if (is_new) return;
    ++repeats_;
    if (!OpTest::on_cpu() && chunked_texts_.contains(texts_[token].first)) return;
    Check& same = check("the same bits");
    for (int64_t c = 0; c < std::ssize(out); ++c) same.equal(token, c, out[c], first->second[c]);
  }

  void verify_row(int index, const std::vector<float>& matrices, const std::vector<float>& rings) {
    const Row& row = rows_[index];
    if (row.text == spoilt_text_) return;
    const int64_t elements = op_.state.recurrent.stride(0);
    const float* got = &matrices[index * elements];
    const float* ring = &rings[index * op_.state.conv.stride(0)];
    if (row.text < 0) {
      Check& untouched = check("unused rows");
      for (int64_t i = 0; i < elements; ++i) untouched.that(index, i, got[i], std::isnan(got[i]));
      for (int64_t i = 0; i < op_.state.conv.stride(0); ++i)
        untouched.that(index, i, ring[i], std::isnan(ring[i]));
      return;
    }
    Check& near = check("matrices");
    for (int64_t first = 0; first < elements; first += heads_.matrix()) {
      const double* wanted = &row.certain.matrices[first];
      const double usual_size = root_mean_square(wanted, heads_.matrix());
      for (int64_t i = 0; i < heads_.matrix(); ++i)
        near.near(index, first + i, got[first + i], wanted[i],
                  slack(row) * (2 * usual_size + std::abs(wanted[i])));
    }
    Check& same = check("rings");
    const int64_t channels = heads_.channels();
    for (int64_t i = 0; i < std::ssize(row.certain.inputs); ++i) {
      const int64_t position = row.certain_length - (kConvWidth - 1) + i / channels;
      if (position < 0) continue;
      same.equal(index, i, ring[position % op_.state.conv.size(1) * channels + i % channels],
                 row.certain.inputs[i]);
    }
  }

  OpTest& test_;
  GdnHeads heads_;
  float likeness_;
  bool fp8_out_;
  int64_t activation_stride_;  // Queries, keys, values, gates and a gap.
  int64_t scalar_stride_;      // b, a and a gap.
  std::vector<float> common_;
  GdnReference reference_;
  std::vector<Row> rows_;
  GatedDeltaRule op_;
  std::map<Place, std::vector<float>> tokens_;
  std::map<Place, std::vector<float>> first_outputs_;
  std::set<int> chunked_texts_;
  int spoilt_text_ = INT_MIN;
  int most_pending_ = 0;
  int steps_ = 0;
  int repeats_ = 0;

  // These belong to the current step.
  std::vector<Span> spans_;
  std::vector<Place> texts_;
  Input activations_;
  Input scalars_;
  std::vector<float> out_scales_;
};

/// The heads are small and uneven on the CPU, which takes any size by the same path.
GdnHeads heads(int64_t key_heads, int64_t value_heads) {
  return OpTest::on_cpu() ? GdnHeads{key_heads, value_heads, 22, 13} : GdnHeads{key_heads, value_heads};
}

void run_layer(OpTest& test, const GdnLayer& layer, const std::function<void(GdnTrial&)>& steps) {
  const auto [key_heads, value_heads, key_dim, value_dim] = layer.heads;
  const std::string label =
      text("heads=", key_heads, '/', value_heads, 'x', key_dim, '/', value_dim, " width=", layer.most_width,
           " rate=", layer.rate, " likeness=", layer.likeness);
  test.run_case(label, [&] {
    GdnTrial trial(test, layer);
    steps(trial);
  });
}

TEST_P(OpTest, GdnPrefill) {
  for (const GdnHeads sizes : {heads(1, 1), heads(2, 4)}) {
    run_layer(*this, {sizes, 9}, [](GdnTrial& trial) {
      trial.step({}, {begin(3, 1), begin(0, 2), begin(7, 63), begin(1, 64), begin(5, 65), begin(2, 129),
                      begin(6, 17)});
      trial.step({}, {{0, 1}, {7, 66}, {3, 3}, {1, 64}, {5, 62}, {6, 130}});
      trial.step({}, {{5, 1}, begin(7, 3), {0, 2}, kPad});
    });
  }
  run_layer(*this, {heads(1, 2)}, [](GdnTrial& trial) { trial.step({}, {begin(0, 700)}); });
}

TEST_P(OpTest, GdnWithStrongDecayOrSimilarTokens) {
  for (const auto& [rate, likeness] : {std::pair{0.3F, 0.0F}, {16.0F, 0.0F}, {0.004F, 0.9F}}) {
    run_layer(*this, {heads(1, 2), 1, 3, rate, likeness}, [](GdnTrial& trial) {
      trial.step({}, {begin(0, 150)});
      trial.step({}, {{0, 50}});
      trial.step({{.slot = 0, .right_drafts = 2}}, {}, 3);
      trial.step({{0}}, {}, 3);
    });
  }
}

TEST_P(OpTest, GdnDecode) {
  for (const GdnHeads sizes : {heads(1, 1), heads(1, 2), heads(2, 4)}) {
    run_layer(*this, {sizes, 4}, [](GdnTrial& trial) {
      trial.step({begin(2, 1)});
      trial.step({{2}, kPad, begin(0, 1)}, {begin(3, 5)});
      for (int i = 0; i < 6; ++i) trial.step({{3}, {0}, {2}, kPad}, {}, 1, i % 2 * 5);
      trial.step({begin(3, 1), {2}}, {{0, 4}, kPad});
    });
  }
}

TEST_P(OpTest, GdnDrafts) {
  for (const int width : {2, 3, 4, 8}) {
    run_layer(*this, {width == 4 ? heads(2, 4) : heads(1, 2), 4, width}, [&](GdnTrial& trial) {
      trial.step({{.slot = 1, .right_drafts = width - 1, .new_text = 1}, begin(3, 1)}, {begin(0, 61)}, width);
      for (int i = 0; i < width + 2; ++i) {
        trial.step({{.slot = 0, .right_drafts = i % width},
                    kPad,
                    {.slot = 3, .right_drafts = random().between(0, width - 1)},
                    {.slot = 1, .right_drafts = width - 1}},
                   {}, width, i % 2 * 3 * width);
      }
      trial.step({{0}, {1}, {3}});
      trial.step({{0}, {1}, {3}}, {}, width);
    });
  }
}

TEST_P(OpTest, GdnSnapshots) {
  const auto resume = [](int slot, int token_count, Snapshots snapshots) {
    return GdnSpan{.slot = slot, .token_count = token_count, .snapshots = snapshots};
  };
  for (const int width : {1, 3}) {
    run_layer(*this, {heads(width == 1 ? 1 : 2, 2), 9, width}, [&](GdnTrial& trial) {
      trial.step(
          {}, {{0, 150, 0, {0, {{4, 128}}}, 0}, {1, 64, 0, {0, {{5, 64}}}, 1}, begin(2, 63), begin(3, 62)});
      // These snapshots need conv state that the same spans overwrite.
      trial.step({resume(0, 1, {5})},
                 {resume(2, 9, {0, {{6, 64}}}), resume(3, 2, {0, {{7, 64}}}), resume(1, 1, {4})});
      trial.step({{0}, {1}, resume(2, 1, {7})}, {resume(3, 70, {6, {{8, 128}}})}, width);
      trial.step({{2}, {3}}, {resume(0, 2, {8}), resume(1, 2, {8})}, width);
      trial.step({{0}}, {{1, 3}});
    });
  }
}

TEST_P(OpTest, GdnLeavesSeveralSnapshotsInOneSpan) {
  run_layer(*this, {heads(1, 2), 8}, [](GdnTrial& trial) {
    trial.step({}, {begin(0, 63)});
    trial.step({}, {{0, 200, 0, {0, {{4, 192}, {5, 64}, {6, 256}, {7, 128}}}}});
    trial.step({{0, 1, 0, {4}}, {1, 1, 0, {5}}}, {{2, 2, 0, {6}}, {3, 2, 0, {7}}});
  });
}

// The copy also has the updates and the inputs of the later drafts, which were wrong.
TEST_P(OpTest, GdnResumesFromACopyOfADecodingSlot) {
  for (const int width : {1, 4, 8}) {
    run_layer(*this, {heads(1, 2), 4, width}, [&](GdnTrial& trial) {
      trial.step({}, {begin(0, 20)});
      for (int step = 0; step < 8; ++step) {
        trial.step({{.slot = 0, .right_drafts = step % width}}, {}, width);
        trial.save(0, 3);
        trial.step({{1, 1, 0, {3}}}, {{2, 2, 0, {3}}}, step % 2 == 0 ? 1 : width);
      }
    });
  }
}

TEST_P(OpTest, GdnManySpans) {
  constexpr int kCount = 70;
  run_layer(*this, {heads(1, 1), 2 * kCount}, [&](GdnTrial& trial) {
    const auto slots = random().permutation(2 * kCount);
    std::vector<GdnSpan> first;
    std::vector<GdnSpan> decodes;
    std::vector<GdnSpan> later;
    for (int i = 0; i < kCount; ++i) {
      first.push_back(begin(slots[i], i % 23 == 5 ? 67 : i % 5 + 1));
      decodes.push_back({slots[i]});
      later.push_back(i % 9 == 4 ? kPad : begin(slots[kCount + i], i % 3 + 1));
    }
    trial.step({}, first);
    trial.step(decodes, later);
  });
}

TEST_P(OpTest, GdnWithManyValueHeadsToAKeyHead) {
  run_layer(*this, {heads(2, 10), 2}, [](GdnTrial& trial) {
    trial.step({}, {begin(0, 70), begin(1, 19)});
    trial.step({{0}}, {{1, 3}});
  });
}

TEST_P(OpTest, GdnQuantizesItsOutput) {
  run_layer(*this, {.heads = {1, 3}, .rows = 3, .most_width = 2, .fp8_out = true}, [](GdnTrial& trial) {
    trial.step({begin(2, 1), kPad}, {begin(0, 67), kPad, begin(1, 5)}, 2);
    trial.step({{0}, kPad, {2}}, {}, 2, 4);
  });
}

TEST_P(OpTest, GdnKeepsANanToItsSequence) {
  run_layer(*this, {heads(1, 2), 3}, [](GdnTrial& trial) {
    trial.spoil(1);
    trial.step({}, {begin(0, 70), begin(1, 80), begin(2, 3)});
    trial.step({{0}, {1}, {2}});
    trial.step({}, {{2, 5}, {1, 64}, {0, 2}});
    trial.step({{.slot = 1, .new_text = 3}});
    trial.step({{1}});
  });
}

/// On a part of a GPU, there are enough heads and slots for decode to choose its small blocks, and for more
/// than one wave of them.
GdnLayer crowded_layer(int width) { return {heads(2, 8), OpTest::on_cpu() ? 4 : 10, width}; }

TEST_P(OpTest, GdnDecodesTheSameBitsInAnyBatch) {
  const GdnLayer layer = crowded_layer(1);
  run_layer(*this, layer, [&](GdnTrial& trial) {
    constexpr int kSteps = 2 * GdnState::kMaxPending + 3;
    for (const int slots : {1, layer.rows}) {
      for (int step = 0; step < kSteps; ++step) {
        std::vector<GdnSpan> decodes(slots);
        for (int slot = 0; slot < slots; ++slot)
          decodes[slot] = {.slot = slot, .new_text = step == 0 ? 0 : -1};
        trial.step(decodes);
      }
    }
    check("repeated tokens").equal(0, 0, trial.repeats(), kSteps * layer.rows);
    check("most pending").equal(0, 0, trial.most_pending(), on_cpu() ? 0 : GdnState::kMaxPending);
  });
}

// Sequences decode in large and small batches, pause, prefill, start over and resume from a snapshot.
TEST_P(OpTest, GdnUnderARandomSchedule) {
  for (const int width : {1, 2, 4}) {
    GdnLayer layer = crowded_layer(width);
    const int snapshot = layer.rows++;
    run_layer(*this, layer, [&](GdnTrial& trial) {
      trial.step({}, {{0, kPageTokens, 0, {0, {{snapshot, kPageTokens}}}, 0}});
      std::vector<int> accepted(snapshot, -1);  // It is negative until the slot has a text.
      for (int step = 0; step < 14; ++step) {
        std::vector<GdnSpan> decodes;
        std::vector<GdnSpan> prefills;
        for (int slot = 0; slot < snapshot; ++slot) {
          const int move = random().between(0, 15);
          if (move == 0 || (step % 7 == 6 && slot > 0)) continue;
          GdnSpan span{slot};
          if (move == 1 || accepted[slot] < 0) span.new_text = 1 + step * snapshot + slot;
          if (move == 2) span = {.slot = slot, .snapshots = {snapshot}};
          if (move == 3) {
            span.token_count = random().between(1, 5);
            prefills.push_back(span);
          } else {
            span.right_drafts = random().between(0, width - 1);
            decodes.push_back(span);
          }
          accepted[slot] = span.right_drafts;
        }
        decodes.push_back(kPad);
        trial.step(decodes, prefills, width);
      }
      check("some were pending").that(0, 0, trial.most_pending(), on_cpu() || trial.most_pending() > 1);
    });
  }
}

TEST_P(OpTest, GdnAtFullSize) {
  constexpr int kTokens = 74;
  for (const GdnHeads sizes : {GdnHeads{1, 2}, {16, 32}, {16, 64}}) {
    if (4 * kTokens * sizes.value_heads * sizes.matrix() > kMostProducts) continue;
    run_layer(*this, {sizes, 2, 2}, [](GdnTrial& trial) {
      trial.step({{.slot = 0, .right_drafts = 1, .new_text = 0}}, {begin(1, kTokens - 6)}, 2);
      trial.step({{1}, {0}}, {}, 2);
    });
  }
}

TEST_P(OpTest, GdnGivesATokenTheSameResultInAnySpan) {
  with_each_instruction_set([&] {
    run_layer(*this, {heads(1, 2), 4, 4}, [&](GdnTrial& trial) {
      trial.step({}, {{0, 100, 0, {0, {{3, 64}}}, 0}});
      trial.step({}, {{.slot = 1, .token_count = 7, .new_text = 0}, {2, 5, 0, {3}}});
      trial.step({{2}}, {{1, 60}});
      for (const int right : {3, 0, 1, 2, 0})
        trial.step({{.slot = 1, .right_drafts = right}, {.slot = 2, .right_drafts = 3 - right}}, {}, 4);
      check("repeated tokens").equal(0, 0, trial.repeats(), 98);
    });
  });
}

}  // namespace
}  // namespace shunter::test
