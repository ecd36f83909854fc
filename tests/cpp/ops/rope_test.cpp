#include <algorithm>
#include <complex>

#include "support/backend.h"
#include "support/reference.h"

namespace shunter::test {
namespace {

TEST_P(OpTest, RotaryTable) {
  for (const int64_t half : {32, 64}) {
    run_case(text("head_dim=", 2 * half), [&] {
      std::vector<int32_t> positions{0, 1, -1, 63, 40959, 262143};
      for (int i = 0; i < 300; ++i) positions.push_back(random().between(0, 8000));
      std::vector<float> frequencies(half);
      for (int64_t i = 0; i < half; ++i) {
        frequencies[i] = std::pow(1e6F, -static_cast<float>(i) / static_cast<float>(half));
      }
      const RotaryTable op{.positions = upload(positions),
                           .frequencies = input(frequencies, DType::kF32, {half}).tensor,
                           .scale = half == 32 ? 1 : 1.14F,
                           .out = poisoned(DType::kF32, {std::ssize(positions), 2 * half})};
      ops().rotary_table(op);
      const auto got = floats(op.out);
      for (int64_t i = 0; i < std::ssize(positions) * half; ++i) {
        const int64_t row = i / half;
        // The angle is rounded to float32, as it was when the models were trained.
        const double angle = static_cast<float>(positions[row]) * frequencies[i % half];
        check("cosines").near(row, i % half, got[row * half + i], op.scale * std::cos(angle), 1e-5);
        check("sines").near(row, i % half, got[(row + 1) * half + i], op.scale * std::sin(angle), 1e-5);
      }
    });
  }
}

struct Rotation {
  int64_t tokens;
  int64_t heads;
  int64_t kv_heads;
  int64_t dim;
  int64_t rope_dim;
};

/// What a cache of `dtype` should hold for `values`, before rounding.
std::vector<double> saturated(std::vector<double> values, DType dtype) {
  if (dtype != DType::kFP8) return values;
  for (double& value : values) value = std::clamp<double>(value, -kFp8Max, kFp8Max);
  return values;
}

/// An FP8 cache gets some numbers beyond its range.
Input random_norm(OpTest& test, int64_t width, DType cache_type) {
  auto gains = test.random().bells(width, 0.3F, 1);
  if (cache_type == DType::kFP8) gains.back() = 1000;
  return test.input(std::move(gains), DType::kF32, {width});
}

/// `norm` may be empty.
std::vector<double> rotated(const float* head, const Input& norm, double epsilon, const float* rotary,
                            const Rotation& sizes) {
  const auto source =
      norm.tensor ? rms_normalized(head, norm.values, epsilon) : std::vector<double>(head, head + sizes.dim);
  std::vector<double> result = source;
  for (int64_t low = 0, high = sizes.rope_dim / 2; high < sizes.rope_dim; ++low, ++high) {
    result[low] = source[low] * rotary[low] - source[high] * rotary[high];
    result[high] = source[high] * rotary[low] + source[low] * rotary[high];
  }
  return result;
}

void run_rotation(OpTest& test, const Rotation& sizes, bool normalize, DType cache_type) {
  const auto [tokens, heads, kv_heads, dim, rope_dim] = sizes;
  const DType act = OpTest::act();
  const int64_t width = (heads + 2 * kv_heads) * dim;
  const Shape cache{ceil_div(tokens, kPageTokens) + 2, kv_heads, kPageTokens, dim};
  auto cache_rows = test.random().permutation(cache[0] * kPageTokens);
  cache_rows.resize(tokens);
  for (int64_t token = 2; token < tokens; token += 7) cache_rows[token] = -1;
  auto qkv = test.random().bells(tokens * width, 2);
  qkv[width - 1] = -1000;  // A value beyond FP8.
  const Input fused = test.input(std::move(qkv), act, {tokens, width});
  const Input rotary = test.random_input(DType::kF32, {tokens, rope_dim}, 0.5F);
  const Input query_norm = normalize ? test.random_input(DType::kF32, {dim}, 0.3F, 1) : Input();
  const Input key_norm = normalize ? random_norm(test, dim, cache_type) : Input();
  const RopeAndCache op{.queries = fused.tensor.slice(1, 0, heads * dim),
                        .keys = fused.tensor.slice(1, heads * dim, kv_heads * dim),
                        .values = fused.tensor.slice(1, (heads + kv_heads) * dim, kv_heads * dim),
                        .query_norm = query_norm.tensor,
                        .key_norm = key_norm.tensor,
                        .epsilon = 0.25F,
                        .rotary = rotary.tensor,
                        .cache_rows = test.upload(cache_rows),
                        .cache = {test.poisoned(cache_type, cache), test.poisoned(cache_type, cache)}};
  test.ops().rope_and_cache(op);

  const auto queries = test.floats(fused.tensor);
  const auto keys = test.floats(op.cache.keys);
  const auto values = test.floats(op.cache.values);
  const auto compare = [&](Check& check, int64_t token, int64_t head, const float* got,
                           const std::vector<double>& wanted, double precision) {
    for (int64_t c = 0; c < sizes.dim; ++c) {
      check.near(token, head * sizes.dim + c, got[c], wanted[c], precision * (1 + std::abs(wanted[c])));
    }
  };
  const auto rounded = test.input(fused.values, cache_type, {tokens, width}).values;
  int64_t cached = 0;
  for (int64_t token = 0; token < tokens; ++token) {
    if (cache_rows[token] < 0) continue;
    const float* row = &fused.values[token * width];
    const float* angles = &rotary.values[token * rope_dim];
    for (int64_t head = 0; head < heads; ++head) {
      compare(test.check("queries"), token, head, &queries[token * width + head * dim],
              rotated(row + head * dim, query_norm, op.epsilon, angles, sizes), precision_of(act));
    }
    for (int64_t head = 0; head < kv_heads; ++head, cached += dim) {
      const int64_t at = cache_offset(cache, cache_rows[token], head);
      const float* value = &rounded[token * width + (heads + kv_heads + head) * dim];
      compare(test.check("keys"), token, head, &keys[at],
              saturated(rotated(row + (heads + head) * dim, key_norm, op.epsilon, angles, sizes), cache_type),
              precision_of(cache_type));
      compare(test.check("values"), token, head, &values[at], {value, value + dim}, 0);
    }
  }
  for (const auto* part : {&keys, &values}) {
    const auto written = std::ranges::count_if(*part, [](float value) { return !std::isnan(value); });
    test.check("elements written to the cache")
        .equal(0, 0, static_cast<double>(written), static_cast<double>(cached));
  }
}

TEST_P(OpTest, RopeAndCache) {
  for (const Rotation sizes : std::vector<Rotation>{{1, 1, 1, 64, 64},
                                                    {1, 32, 4, 128, 128},
                                                    {5, 9, 3, 64, 64},
                                                    {70, 16, 8, 64, 64},
                                                    {300, 16, 1, 128, 128},
                                                    {70, 16, 2, 256, 64},
                                                    {3, 3, 1, 256, 256},
                                                    {5, 2, 1, 256, 240},
                                                    {9, 3, 3, 128, 48},
                                                    {5, 4, 2, 64, 16}}) {
    for (const bool normalize : {false, true}) {
      for (const DType cache_type : {act(), DType::kFP8}) {
        run_case(text("T=", sizes.tokens, " heads=", sizes.heads, '/', sizes.kv_heads, 'x', sizes.dim,
                      " R=", sizes.rope_dim, normalize ? " normalized" : "", " cache=", cache_type),
                 [&] { run_rotation(*this, sizes, normalize, cache_type); });
      }
    }
  }
}

std::vector<double> rotated_pairs(const float* values, const float* rotary, int64_t width) {
  std::vector<double> result(width);
  for (int64_t i = 0; i < width / 2; ++i) {
    const auto roped = std::complex<double>(values[2 * i], values[2 * i + 1]) *
                       std::complex<double>(rotary[i], rotary[width / 2 + i]);
    result[2 * i] = roped.real();
    result[2 * i + 1] = roped.imag();
  }
  return result;
}

void compare_row(Check& check, int64_t row, const float* got, const std::vector<double>& wanted,
                 DType dtype = OpTest::act()) {
  for (int64_t c = 0; c < std::ssize(wanted); ++c)
    check.near(row, c, got[c], wanted[c], precision_of(dtype) * (1 + std::abs(wanted[c])));
}

constexpr int64_t kLatent = 512;
constexpr int64_t kRopeDim = 64;

void run_mla_rope_and_cache(OpTest& test, int64_t tokens, int64_t rank, DType cache_type) {
  const DType act = OpTest::act();
  const int64_t width = rank + kLatent + kRopeDim;
  const int64_t pages = ceil_div(tokens, kPageTokens) + 1;
  auto cache_rows = test.random().permutation(pages * kPageTokens);
  cache_rows.resize(tokens);
  for (int64_t token = 2; token < tokens; token += 7) cache_rows[token] = -1;
  const Input fused = test.random_input(act, {tokens, width}, 2);
  const Input rotary = test.random_input(DType::kF32, {tokens, kRopeDim}, 0.5F);
  const Input key_norm = random_norm(test, kLatent, cache_type);
  const Input query_norm = rank > 0 ? test.random_input(DType::kF32, {rank}, 0.3F, 1) : Input();
  const MlaRopeAndCache op{.keys = fused.tensor.slice(1, rank, kLatent + kRopeDim),
                           .key_norm = key_norm.tensor,
                           .queries = rank > 0 ? fused.tensor.slice(1, 0, rank) : Tensor(),
                           .query_norm = query_norm.tensor,
                           .epsilon = 0.25F,
                           .rotary = rotary.tensor,
                           .cache_rows = test.upload(cache_rows),
                           .cache = {test.poisoned(cache_type, {pages, 1, kPageTokens, kLatent}),
                                     test.poisoned(act, {pages, 1, kPageTokens, kRopeDim})},
                           .normed_queries = test.poisoned(act, {tokens, std::max<int64_t>(rank, 1)})};
  test.ops().mla_rope_and_cache(op);

  const auto queries = test.floats(op.normed_queries);
  const auto latents = test.floats(op.cache.latents);
  const auto keys = test.floats(op.cache.rope_keys);
  int64_t cached = 0;
  for (int64_t token = 0; token < tokens; ++token) {
    const float* row = &fused.values[token * width];
    compare_row(test.check("queries"), token, &queries[token * rank],
                rms_normalized(row, query_norm.values, op.epsilon));
    if (cache_rows[token] < 0) continue;
    ++cached;
    compare_row(test.check("latents"), token, &latents[cache_rows[token] * kLatent],
                saturated(rms_normalized(row + rank, key_norm.values, op.epsilon), cache_type), cache_type);
    compare_row(test.check("rotated"), token, &keys[cache_rows[token] * kRopeDim],
                rotated_pairs(row + rank + kLatent, &rotary.values[token * kRopeDim], kRopeDim));
  }
  const auto written = [](float value) { return !std::isnan(value); };
  EXPECT_EQ(std::ranges::count_if(latents, written), cached * kLatent);
  EXPECT_EQ(std::ranges::count_if(keys, written), cached * kRopeDim);
}

TEST_P(OpTest, MlaRopeAndCache) {
  for (const int64_t tokens : {1, 70}) {
    for (const int64_t rank : {0, 144, 1536}) {
      for (const DType cache_type : {act(), DType::kFP8}) {
        run_case(text("T=", tokens, " rank=", rank, " cache=", cache_type),
                 [&] { run_mla_rope_and_cache(*this, tokens, rank, cache_type); });
      }
    }
  }
}

void run_split_queries(OpTest& test, int32_t tokens, int32_t heads, int64_t nope_dim) {
  const int64_t width = nope_dim + kRopeDim;
  const int64_t stride = heads * width + 576;
  const int32_t rows = tokens * heads;
  const Input queries = test.random_input(OpTest::act(), {tokens, stride});
  const Input rotary = test.random_input(DType::kF32, {tokens, kRopeDim}, 0.5F);
  const SplitQueries op{.queries = queries.tensor.slice(1, 0, heads * width),
                        .rotary = rotary.tensor,
                        .nope = test.poisoned(OpTest::act(), {rows, nope_dim}),
                        .rope = test.poisoned(OpTest::act(), {rows, kRopeDim}),
                        .groups = test.poisoned(DType::kI32, {heads, kWords<ExpertGroup>}),
                        .rows = test.poisoned(DType::kI32, {rows})};
  test.ops().split_queries(op);

  const auto nope = test.floats(op.nope);
  const auto roped = test.floats(op.rope);
  const auto groups = test.download<ExpertGroup>(op.groups);
  const auto order = test.download(op.rows);
  for (int32_t row = 0; row < rows; ++row) {
    const int32_t token = row / heads;
    const int32_t head = row % heads;
    const float* query = &queries.values[token * stride + head * width];
    compare_row(test.check("plain"), row, &nope[row * nope_dim], {query, query + nope_dim});
    compare_row(test.check("rotated"), row, &roped[row * kRopeDim],
                rotated_pairs(query + nope_dim, &rotary.values[token * kRopeDim], kRopeDim));
    const ExpertGroup& group = groups[head];
    ASSERT_EQ(std::tuple(group.expert, group.first_row, group.row_count),
              std::tuple(head, head * tokens, tokens));
    test.check("rows").equal(token, head, order[group.first_row + token], row);
  }
}

TEST_P(OpTest, SplitQueries) {
  run_case("one token", [&] { run_split_queries(*this, 1, 128, 128); });
  run_case("one head", [&] { run_split_queries(*this, 5, 1, 128); });
  run_case("narrow heads", [&] { run_split_queries(*this, 300, 7, 48); });
}

}  // namespace
}  // namespace shunter::test
