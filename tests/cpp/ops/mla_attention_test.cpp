#include "ops/mla_attention.h"

#include "base/format_names.h"
#include "support/cudnn_fixture.h"
#include "support/microscaled.h"
#include "support/reference.h"

namespace shunter::test {
namespace {

constexpr int64_t kExpandedDim = 128;

struct MlaCase {
  int64_t heads;
  std::vector<Sequence> sequences;
  int decode_count = 0;
  Format format = Format::kPlain;
  bool fp8_cache = false;
  bool quantizes = false;  // Whether the result is FP8.
  int32_t top_k = 0;       // If not 0, each token attends to at most this many positions.
  int64_t nope_dim = kExpandedDim;
  int64_t value_dim = kExpandedDim;
};

/// Random weights, a cache in which whatever no sequence holds is NaN, and a reference that expands it all.
class MlaTrial {
 public:
  MlaTrial(OpTest& test, const MlaCase& given)
      : test_(test),
        heads_(given.heads),
        nope_dim_(given.nope_dim),
        value_dim_(given.value_dim),
        quantizes_(given.quantizes),
        batch_(test.batch_of(given.sequences, given.decode_count)),
        key_weights_(random_weight(given.format, {1, heads_ * nope_dim_, latent_dim_})),
        value_weights_(random_weight(given.format, {heads_, value_dim_, latent_dim_})),
        latents_(random_cache(latent_dim_, given.fp8_cache ? DType::kFP8 : OpTest::act())),
        rope_keys_(random_cache(rope_dim_, OpTest::act())),
        rotary_(test.random_input(DType::kF32, {tokens(), rope_dim_}, 0.7F)),
        keys_(expand(key_weights_)),
        values_(expand(value_weights_)),
        queries_(random_queries()),
        op_{.queries = queries_.tensor.slice(1, 0, heads_ * query_dim()),
            .cache = {latents_.tensor, rope_keys_.tensor},
            .key_absorption = {transposed_key_weights()},
            .key_expansion = only_expert(key_weights_.matrix),
            .value_proj = value_weights_.matrix,
            .scale = 1 / std::sqrt(static_cast<float>(query_dim()))} {
    batch_.batch.host_spans = batch_.spans;
    if (given.top_k > 0) choose_rows(given.top_k);
    // A GPU may round each input of a quantised weight to 8 bits.
    if (given.format != Format::kPlain && !OpTest::on_cpu()) tolerance_ = 0.2;
    if (OpTest::act() == DType::kF32) tolerance_ = 1e-4;
    if (quantizes_) tolerance_ += 0.04;
  }

  /// The scratch memory with which the expanded form's chunks have about `rows` rows.
  [[nodiscard]] int64_t scratch_for(int64_t rows) const {
    const int64_t element = size_of(OpTest::act());
    return tokens() * heads_ * (value_dim_ + 2) * 4 + 8192 +
           rows * (element * (3 * latent_dim_ + rope_dim_ + heads_ * (nope_dim_ + value_dim_)) +
                   (op_.chosen ? ceil_div(tokens(), 8) : 0));
  }
  [[nodiscard]] int64_t scratch_to_absorb() const {
    return tokens() * heads_ * 12 * (latent_dim_ + nope_dim_ + value_dim_) + 8192;
  }

  /// Without `runs`, it follows the back end's plan. Returns the runs that it took.
  std::vector<MlaRun> run_and_verify(int64_t scratch_bytes, std::vector<MlaRun> runs = {}) {
    const Tensor memory = test_.poisoned(DType::kF32, {scratch_bytes / 4});
    Arena scratch(memory.data(), memory.bytes());
    const Step step{.ops = test_.ops(),
                    .scratch = &scratch,
                    .activations = OpTest::act(),
                    .batch = batch_.batch,
                    .rotary = rotary_.tensor};
    if (runs.empty()) runs = plan_mla(step, op_);
    const Matrix out =
        test_.poisoned_matrix(quantizes_ ? DType::kFP8 : OpTest::act(), tokens(), heads_ * value_dim_);
    op_.out = quantizes_ ? LinearInput{.quantized = out} : LinearInput{out.values};
    mla_attend(step, op_, runs);
    std::vector<float> got = test_.floats(out.values);
    if (quantizes_) {
      const std::vector<float> scales = test_.floats(out.scales);
      for (size_t i = 0; i < got.size(); ++i) got[i] *= scales[i / kScaleBlock];
    }
    for (const Span& span : batch_.spans) {
      for (int index = 0; index < span.token_count && span.length > 0; ++index) {
        // A wrong tile or chunk shows in many rows, so many heads take turns.
        for (int64_t head = index % ceil_div(heads_, 3); head < heads_; head += ceil_div(heads_, 3))
          verify(span, index, head, got);
      }
    }
    return runs;
  }

 private:
  [[nodiscard]] int64_t tokens() const { return batch_.batch.token_count; }
  [[nodiscard]] int64_t query_dim() const { return nope_dim_ + rope_dim_; }
  [[nodiscard]] int64_t query_stride() const { return heads_ * query_dim() + 64; }
  [[nodiscard]] const float* of_head(const std::vector<float>& expanded, const Span& span, int position,
                                     int64_t head) const {
    const int64_t dim = std::ssize(expanded) / (batch_.page_count * kPageTokens * heads_);
    return &expanded[(batch_.cache_row(span, position) * heads_ + head) * dim];
  }

  /// Whether the token at `own` attends to `position`, which is not after it.
  [[nodiscard]] bool sees(int own, int position) const {
    return !op_.chosen || (own - position) % (own / op_.chosen.rows.size(1) + 1) == 0;
  }

  void choose_rows(int32_t top_k) {
    std::vector<int32_t> rows(tokens() * top_k, -1);
    std::vector<int32_t> counts(tokens());
    op_.chosen = {test_.upload(rows).reshape({tokens(), top_k}), test_.upload(counts)};
    for (const Span& span : batch_.spans) {
      for (int index = 0; index < span.token_count; ++index) {
        const int64_t token = span.first_token + index;
        const int own = span.length - span.token_count + index;
        for (int position = 0; position <= own; ++position) {
          if (sees(own, position))
            rows[token * top_k + counts[token]++] = static_cast<int32_t>(batch_.cache_row(span, position));
        }
      }
    }
    op_.chosen = {test_.upload(rows).reshape({tokens(), top_k}), test_.upload(counts)};
  }

  Operand random_weight(Format format, const Shape& shape) {
    const float deviation = 1 / std::sqrt(static_cast<float>(latent_dim_));
    if (is_microscaled(format)) return microscaled_operand(test_, format, shape, deviation);
    return random_operand(test_, format == Format::kPlain ? OpTest::act() : DType::kFP8, shape, kScaleBlock,
                          deviation);
  }

  Tensor transposed_key_weights() {
    std::vector<float> values(key_weights_.values.size());
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      const int64_t row = i / latent_dim_;
      values[(row / nope_dim_ * latent_dim_ + i % latent_dim_) * nope_dim_ + row % nope_dim_] =
          key_weights_.values[i];
    }
    return test_.input(std::move(values), OpTest::act(), {heads_, latent_dim_, nope_dim_}).tensor;
  }

  Input random_cache(int64_t width, DType dtype) {
    const Shape shape{batch_.page_count, 1, kPageTokens, width};
    std::vector<float> values(shape.elements(), NAN);
    for (const Span& span : batch_.spans) {
      for (int position = 0; position < span.length; ++position)
        std::ranges::copy(test_.random().bells(width), &values[batch_.cache_row(span, position) * width]);
    }
    return test_.input(std::move(values), dtype, shape);
  }

  /// [cache rows, the weights' rows]
  [[nodiscard]] std::vector<float> expand(const Operand& weights) const {
    const int64_t width = std::ssize(weights.values) / latent_dim_;
    std::vector<float> rows(batch_.page_count * kPageTokens * width);
    for (int64_t i = 0; i < std::ssize(rows); ++i) {
      const float* latent = &latents_.values[i / width * latent_dim_];
      if (!std::isnan(*latent))
        rows[i] = static_cast<float>(dot(latent, &weights.values[i % width * latent_dim_], latent_dim_));
    }
    return rows;
  }

  /// A query leans towards its own key and the next, so that a mask that is off by one shows at any length.
  Input random_queries() {
    std::vector<float> values = test_.random().bells(tokens() * query_stride());
    for (const Span& span : batch_.spans) {
      for (int index = 0; index < span.token_count && span.length > 0; ++index) {
        const int own = span.length - span.token_count + index;
        const float lean =
            0.8F * std::log(static_cast<float>(own + 1)) / std::sqrt(static_cast<float>(nope_dim_));
        for (int64_t i = 0; i < heads_ * nope_dim_; ++i) {
          float& query = values[(span.first_token + index) * query_stride() + i / nope_dim_ * query_dim() +
                                i % nope_dim_];
          for (int position = own; position < std::min(own + 2, span.length); ++position)
            query += lean * of_head(keys_, span, position, 0)[i];
        }
      }
    }
    return test_.input(std::move(values), OpTest::act(), {tokens(), query_stride()});
  }

  void verify(const Span& span, int index, int64_t head, const std::vector<float>& got) {
    const int64_t token = span.first_token + index;
    const float* query = &queries_.values[token * query_stride() + head * query_dim()];
    std::vector<float> rotated;
    for (int64_t i = 0; i < rope_dim_ / 2; ++i) {
      const float* pair = query + nope_dim_ + 2 * i;
      const float cosine = rotary_.values[token * rope_dim_ + i];
      const float sine = rotary_.values[token * rope_dim_ + rope_dim_ / 2 + i];
      rotated.insert(rotated.end(), {pair[0] * cosine - pair[1] * sine, pair[1] * cosine + pair[0] * sine});
    }
    std::vector<double> sums(value_dim_);
    double total = 0;
    const int own = span.length - span.token_count + index;
    for (int position = 0; position <= own; ++position) {
      if (!sees(own, position)) continue;
      const float* rope_key = &rope_keys_.values[batch_.cache_row(span, position) * rope_dim_];
      const double weight =
          std::exp(op_.scale * (dot(query, of_head(keys_, span, position, head), nope_dim_) +
                                dot(rotated.data(), rope_key, rope_dim_)));
      const float* value = of_head(values_, span, position, head);
      for (int64_t i = 0; i < value_dim_; ++i) sums[i] += weight * value[i];
      total += weight;
    }
    double error = 0;
    double size = 0;
    for (int64_t i = 0; i < value_dim_; ++i) {
      error += std::pow(got[(token * heads_ + head) * value_dim_ + i] - sums[i] / total, 2);
      size += std::pow(sums[i] / total, 2);
    }
    test_.check("a head's relative error").near(token, head, std::sqrt(error / size), 0, tolerance_);
  }

  OpTest& test_;
  int64_t latent_dim_ = OpTest::on_cpu() ? 64 : 512;
  int64_t rope_dim_ = OpTest::on_cpu() ? 8 : 64;
  double tolerance_ = 0.03;
  int64_t heads_;
  int64_t nope_dim_;
  int64_t value_dim_;
  bool quantizes_;
  TestBatch batch_;
  Operand key_weights_;
  Operand value_weights_;
  Input latents_;
  Input rope_keys_;
  Input rotary_;
  std::vector<float> keys_;
  std::vector<float> values_;
  Input queries_;
  MlaAttend op_;
};

TEST_P(OpTest, ExpandedMlaGivesTheSameResultInChunksOfAnySize) {
  const std::vector<std::vector<Sequence>> batches{
      {{1, 1}, {127, 127}, {128, 128}, {129, 129}}, {{300, 300}}, {{5, 260}, {140, 530}, {1, 257}, {2, 129}}};
  for (const std::vector<Sequence>& sequences : batches) {
    run_case(text(sequences.size(), " sequences"), [&] {
      MlaTrial trial(*this, {.heads = on_cpu() ? 2 : 3, .sequences = sequences});
      for (const int64_t rows : {128, 384, 2048})
        trial.run_and_verify(trial.scratch_for(rows), {{0, static_cast<int>(sequences.size()), true}});
    });
  }
}

TEST_P(OpTest, MlaMixesItsFormsWithinAStep) {
  constexpr std::array kFormats{Format::kPlain, Format::kBlockFp8, Format::kPlain,
                                Format::kNvFp4, Format::kMxFp4,    Format::kMxFp8};
  for (int round = 0; round < (on_cpu() ? 6 : 12); ++round) {
    MlaCase given{.heads = random().between(1, 4),
                  .decode_count = random().between(0, 3),
                  .format = kFormats.at(round % kFormats.size()),
                  .fp8_cache = round % 4 == 2,
                  .quantizes = round % 6 == 1 || round % 6 == 2};
    std::vector<MlaRun> runs;
    for (int span = 0; span < given.decode_count; ++span)
      given.sequences.push_back({1, random().between(1, 200)});
    if (given.decode_count > 0) runs.push_back({0, given.decode_count, false});
    for (int run = 0; run < 3; ++run) {
      runs.push_back(
          {static_cast<int>(given.sequences.size()), random().between(1, 2), (run + round) % 2 == 0});
      for (int span = 0; span < runs.back().span_count; ++span) {
        const int32_t tokens = random().between(1, random().pick<int32_t>({3, 30, on_cpu() ? 60 : 200}));
        given.sequences.push_back({tokens, tokens + random().pick<int32_t>({0, 64, 250})});
      }
    }
    run_case(text("round ", round, ", ", given.format), [&] {
      MlaTrial trial(*this, given);
      trial.run_and_verify(std::max(trial.scratch_for(256), trial.scratch_to_absorb()), runs);
    });
  }
}

// On a GPU, each block gets several tasks, and the heads go in several groups.
TEST_P(OpTest, MlaExpandsWhereThatIsFaster) {
  const bool expands = !on_cpu();
  const int32_t scale = on_cpu() ? 1 : 10;
  run_case("a decoding span and two prompts", [&] {
    MlaTrial trial(*this, {.heads = on_cpu() ? 2 : 24,
                           .sequences = {{1, 70}, {150 * scale, 150 * scale}, {3, 20 * scale}},
                           .decode_count = 1});
    const std::vector<MlaRun> runs = trial.run_and_verify(trial.scratch_to_absorb());
    ASSERT_EQ(runs.size(), expands ? 2 : 1);
    EXPECT_FALSE(runs.front().is_expanded);
    EXPECT_EQ(runs.back().is_expanded, expands);
  });
  const auto choice = [&](int32_t tokens, int32_t length, int64_t value_dim = kExpandedDim) {
    return ops().expands_mla({{.token_count = tokens, .length = length}, 128, kExpandedDim, value_dim, true});
  };
  EXPECT_FALSE(choice(50, 50'000));
  EXPECT_FALSE(choice(4000, 4000, 256));
  EXPECT_EQ(choice(400, 50'000), expands);
  EXPECT_EQ(choice(100, 100), expands);
}

TEST_P(OpTest, MlaAttendsToChosenRowsInEitherForm) {
  for (int round = 0; round < 4; ++round) {
    const bool is_glm = round >= 2;
    run_case(text("round ", round), [&] {
      // With so few rows, some tokens see nothing of a tile or a chunk.
      const int32_t top_k = round % 2 == 0 ? 40 : 2;
      MlaTrial trial(
          *this, {.heads = on_cpu() ? 1 : 4,
                  .sequences = {{1, 300}, {1, 20}, {40, 40}, {41, 41}, {on_cpu() ? 30 : 300, 530}, {3, 130}},
                  .decode_count = 2,
                  .format = round == 1 ? Format::kBlockFp8 : Format::kPlain,
                  .fp8_cache = round % 2 == 1,
                  .quantizes = round == 3,
                  .top_k = top_k,
                  .nope_dim = is_glm ? 192 : kExpandedDim,
                  .value_dim = is_glm ? 256 : kExpandedDim});
      trial.run_and_verify(trial.scratch_to_absorb());
      trial.run_and_verify(trial.scratch_to_absorb(), {{0, 6, false}});
      if (GetParam().kernels != KernelSet::kNative) return;
      trial.run_and_verify(trial.scratch_to_absorb(),
                           {{0, 2, false}, {2, 1, true}, {3, 1, false}, {4, 2, true}});
      trial.run_and_verify(trial.scratch_for(256), {{0, 6, true}});
    });
  }
  const auto expands = [&](int32_t length, int64_t heads) {
    return ops().expands_mla(
        {{.token_count = 4000, .length = length}, heads, kExpandedDim, kExpandedDim, true, 2048});
  };
  const bool has_masks = !on_cpu() && GetParam().kernels == KernelSet::kNative;
  EXPECT_EQ(expands(4000, 128), has_masks);
  EXPECT_FALSE(expands(16'000, 128));
  EXPECT_EQ(expands(16'000, 16), has_masks);
}

GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(CudnnTest);  // Only a build with CUDA instantiates it.

// The chunks end before the long span's new tokens, among them, and after them.
TEST_P(CudnnTest, MlaSharesChunksWithThePortableKernel) {
  start_cudnn({.heads = 24, .kv_heads = 1, .head_dim = 64, .latent = 512});
  run_case("a long span between two short ones", [&] {
    MlaTrial trial(*this, {.heads = 24, .sequences = {{3, 140}, {1050, 1801}, {9, 9}}, .quantizes = true});
    for (const int64_t rows : {640, 4096}) trial.run_and_verify(trial.scratch_for(rows), {{0, 3, true}});
    expect_path(true);
  });
}

}  // namespace
}  // namespace shunter::test
