#include <algorithm>

#include "support/attention_trial.h"

namespace shunter::test {
namespace {

/// The heads are small where the CPU would take long.
Heads mla_heads(int64_t count) {
  return OpTest::on_cpu() && count > 3 ? Heads{1, count, 40, 8} : Heads{1, count, 512, 64};
}

TEST_P(OpTest, GqaDecode) {
  for (const Heads heads : std::vector<Heads>{{2, 1, 64},
                                              {8, 2, 64},
                                              {3, 3, 64},
                                              {1, 16, 64},
                                              {2, 1, 128},
                                              {1, 3, 128},
                                              {4, 8, 128},
                                              {2, 16, 128}}) {
    run_attention(*this, decode(heads, {1, 2, 63, 0, 64, 65, 127, 128, 129, 257, 700, 0}));
  }
  for (const int32_t length : {0, 1, 17, 1024, 5000}) run_attention(*this, decode({4, 8, 128}, {length}));
  run_attention(*this, decode({2, 2, 64}, {4097, 3, 0, 2048}));
  run_attention(*this, decode({2, 8, 128}, {3000, 1, 130, 64}, 30));
  for (const int count : {64, 300}) {
    std::vector<int32_t> lengths(count);
    for (int32_t& length : lengths) length = std::max(random().between(-15, 30000 / count), 0);
    lengths[7] = 2500;
    run_attention(*this, decode({2, 8, count == 64 ? 128 : 64}, lengths));
  }
}

// The scheduler's lanes each sum a run of spans, which here is longer than a warp can search at once.
TEST_P(OpTest, GqaDecodeOfOverAThousandSequences) {
  std::vector<int32_t> lengths(1100);
  for (int32_t& length : lengths) length = std::max(random().between(-5, 80), 0);
  lengths[1050] = 2200;
  run_with_each_cache(*this, decode({1, 2, 64}, lengths));
}

TEST_P(OpTest, GqaPrefill) {
  for (const Heads heads : std::vector<Heads>{{2, 1, 64},
                                              {4, 2, 64},
                                              {3, 3, 64},
                                              {1, 16, 64},
                                              {2, 1, 128},
                                              {1, 3, 128},
                                              {2, 8, 128},
                                              {1, 16, 128}}) {
    run_attention(*this, {heads, {{1, 1}, {2, 2}, {63, 63}, {64, 64}, {65, 65}, {128, 128}, {129, 129}}});
    run_attention(*this, {heads, {{5, 66}, {100, 137}, {1, 200}, {64, 128}, {130, 321}}});
  }
  run_attention(*this, {{2, 8, 128}, {{1300, 1300}}});
  run_attention(*this, {{2, 2, 64}, {{140, 5000}}});
  run_attention(*this, {{1, 8, 128}, {{300, 300}, {70, 1025}}, 0, 30});
  AttentionCase crowd{.heads = {2, 3, 64}};
  for (int i = 0; i < 300; ++i) crowd.sequences.push_back({i % 9 + 1, i % 9 + 1 + i % 4 * 31});
  run_attention(*this, crowd);
}

TEST_P(OpTest, GqaRandomMixedBatches) {
  std::vector<int64_t> dims{64, 128, 256};
  if (on_cpu()) dims.insert(dims.end(), {6, 16, 24, 80});
  for (int round = 0; round < 30; ++round) {
    AttentionCase attention{.heads = {random().between(1, 3), random().pick<int64_t>({1, 2, 3, 4, 5, 8, 16}),
                                      random().pick(dims)},
                            .decode_count = random().between(1, 5),
                            .sharpness = random().pick<float>({1, 3}),
                            .fp8_cache = round % 2 == 1};
    for (int i = 0; i < attention.decode_count; ++i)
      attention.sequences.push_back({1, random().between(1, 600)});
    if (round % 3 == 0) attention.sequences.back() = kPadding;
    attention = with_drafts(attention, random().pick<int32_t>({1, 1, 2, 3, 8}));
    for (int left = random().between(1, 3); left > 0; --left) {
      const int32_t tokens = random().between(1, random().pick<int32_t>({1, 20, 150}));
      attention.sequences.push_back({tokens, tokens + random().between(0, 200)});
    }
    if (round % 4 == 0) attention.sequences.push_back(kPadding);
    with_each_instruction_set([&] { run_attention(*this, attention); });
  }
}

TEST_P(OpTest, Mla) {
  // A task on the GPU has 64 rows of (token, head).
  for (const int64_t count : {1, 3, 16, 64, 72, 128}) {
    const Heads heads = mla_heads(count);
    run_attention(*this, decode(heads, {1, 2, 63, 0, 64, 65, 128, 257, 700, 0}));
    run_attention(*this, {heads, {{1, 1}, {2, 2}, {63, 63}, {65, 65}, {5, 66}, {1, 200}, {30, 137}}});
    run_attention(*this, {heads, {{1, 300}, kPadding, {9, 70}, kPadding}, 2, 10});
  }
  if (on_cpu()) return;  // The rest is about how SMs share the work.
  for (const int32_t length : {0, 1, 9000}) run_attention(*this, decode({1, 128, 512, 64}, {length}));
  std::vector<int32_t> lengths(200);
  for (int32_t& length : lengths) length = std::max(random().between(-15, 300), 0);
  run_attention(*this, decode({1, 128, 512, 64}, lengths));
  run_attention(*this, {{1, 32, 512, 64}, {{700, 700}, {20, 3000}}});
}

// A task's pages may be shared among any number of blocks, and a block may have many tasks.
TEST_P(OpTest, MlaSplitsPrefillSpansOnLongContexts) {
  run_with_each_cache(*this, {mla_heads(16), {{3, 9000}}});
  run_with_each_cache(*this, {mla_heads(16), {{37, 1500}, kPadding, {2, 131}, {70, 70}}});
  run_with_each_cache(*this, {mla_heads(128), {{1, 900}, {17, 700}}, 1, 10});
  AttentionCase crowd{.heads = mla_heads(5)};
  for (int i = 0; i < (on_cpu() ? 20 : 400); ++i)
    crowd.sequences.push_back({i % 14 + 1, i % 14 + 1 + i % 3 * 31});
  run_with_each_cache(*this, crowd);
}

TEST_P(OpTest, MlaRandomMixedBatches) {
  for (int round = 0; round < 16; ++round) {
    AttentionCase attention{.heads = mla_heads(random().pick<int64_t>({2, 16, 40, 64, 128})),
                            .decode_count = random().between(1, 6),
                            .sharpness = random().pick<float>({1, 5}),
                            .fp8_cache = round % 2 == 1};
    for (int i = 0; i < attention.decode_count; ++i)
      attention.sequences.push_back({1, random().between(0, random().pick<int32_t>({3, 200, 1200}))});
    attention = with_drafts(attention, random().pick<int32_t>({1, 1, 2, 3, 5}));
    for (int left = random().between(0, 3); left > 0; --left) {
      const int32_t tokens = random().between(1, random().pick<int32_t>({1, 8, 40}));
      attention.sequences.push_back({tokens, tokens + random().between(0, 500)});
    }
    run_attention(*this, attention);
  }
}

TEST_P(OpTest, GqaWideHeads) {
  for (const Heads heads : std::vector<Heads>{{2, 8, 256}, {1, 16, 256}, {1, 3, 256}}) {
    run_with_each_cache(*this, decode(heads, {1, 2, 63, 0, 64, 65, 129, 700, 0}));
    run_with_each_cache(*this, {heads, {{1, 1}, {2, 2}, {64, 64}, {65, 65}, {5, 66}, {1, 200}, kPadding}});
  }
  run_with_each_cache(*this, decode({2, 8, 256}, {2500}, 30));
  run_with_each_cache(*this, {{1, 1, 256}, {{129, 129}, {130, 190}}});
  run_with_each_cache(*this, {{2, 8, 256}, {{300, 300}, {70, 1025}}, 0, 30});
}

TEST_P(OpTest, AttentionWithFp8Cache) {
  for (const Heads heads :
       std::vector<Heads>{{3, 3, 64}, {1, 16, 64}, {2, 1, 128}, {2, 8, 128}, mla_heads(3), mla_heads(72)}) {
    AttentionCase decoding = decode(heads, {1, 2, 63, 0, 64, 65, 128, 257, 700, 0});
    decoding.fp8_cache = true;
    run_attention(*this, decoding);
    run_attention(*this, {.heads = heads,
                          .sequences = {{1, 1}, {2, 2}, {65, 65}, {5, 66}, {1, 200}, kPadding},
                          .fp8_cache = true});
  }
  for (const Heads heads : std::vector<Heads>{{2, 8, 128}, {4, 4, 64}, mla_heads(4)})
    run_attention(*this, {.heads = heads,
                          .sequences = {{1, 2000}, {300, 300}, {130, 700}},
                          .decode_count = 1,
                          .sharpness = 10,
                          .fp8_cache = true});
}

// With one key, the result is its value, so this sees a wrong code that the slack of a long sum would hide.
TEST_P(OpTest, AttentionDequantizesEveryFp8CodeExactly) {
  constexpr int64_t kDim = 256;
  const Shape cache{3, 1, kPageTokens, kDim};
  std::vector<uint8_t> codes(cache.elements());
  for (size_t i = 0; i < codes.size(); ++i) codes[i] = i % 128 == 127 ? 0 : i % kDim;  // This skips the NaNs.
  std::vector<float> values(codes.size());
  convert(codes.data(), DType::kFP8, values.data(), DType::kF32, cache.elements());
  with_each_instruction_set([&] {
    run_case("one row decodes and one prefills", [&] {
      const Tensor both = input(values, DType::kFP8, cache).tensor;
      Batch batch = batch_of({{1, 1}}, 0).batch;
      for (batch.decode_count = 0; batch.decode_count < 2; ++batch.decode_count) {
        const Gqa op{.batch = batch,
                     .queries = random_input(act(), {1, kDim}, 0).tensor,
                     .cache = {both, both},
                     .out = poisoned(act(), {1, kDim})};
        ops().gqa(op);
        const auto got = floats(op.out);
        for (int64_t c = 0; c < kDim; ++c) check("out").equal(batch.decode_count, c, got[c], values[c]);
      }
    });
  });
}

TEST_P(OpTest, AttentionWithDrafts) {
  // On the GPU a task has 16 rows of (token, head), or 64 in MLA. A sequence's first tokens see nothing of
  // its last page if that has fewer keys than there are tokens.
  const std::vector<int32_t> lengths{1, 0, 63, 64, 65, 67, 130, 321, 0};
  for (const auto& [heads, width] : std::vector<std::pair<Heads, int32_t>>{{{2, 1, 64}, 8},
                                                                           {{3, 3, 64}, 7},
                                                                           {{2, 8, 128}, 2},
                                                                           {{1, 5, 128}, 4},
                                                                           {{2, 8, 256}, 3},
                                                                           {{1, 16, 256}, 8},
                                                                           {mla_heads(3), 5},
                                                                           {mla_heads(16), 4},
                                                                           {mla_heads(24), 7},
                                                                           {mla_heads(128), 2}}) {
    run_with_each_cache(*this, with_drafts(decode(heads, lengths), width));
  }
  for (const Heads heads : std::vector<Heads>{{2, 6, 128}, mla_heads(24)}) {
    run_with_each_cache(*this, with_drafts(decode(heads, {2049}, 30), 3));
    run_with_each_cache(*this, {heads, {{3, 129}, {3, 0}, {1, 70}, {9, 70}, kPadding}, 2});
    std::vector<int32_t> crowd(on_cpu() ? 10 : 40);
    for (int32_t& length : crowd) length = std::max(random().between(-15, 260), 0);
    run_with_each_cache(*this, with_drafts(decode(heads, crowd), 4));
  }
}

TEST_P(OpTest, AttentionInASecondMicroBatch) {
  for (const Heads heads : std::vector<Heads>{{2, 8, 128}, {1, 4, 256}, mla_heads(24)}) {
    for (const int32_t width : {1, 3}) {
      AttentionCase attention = with_drafts(decode(heads, {5, 0, 65, 300}), width);
      attention.skipped_tokens = 5 * width;
      run_with_each_cache(*this, attention);
    }
  }
}

TEST_P(OpTest, MlaOnALaterRunOfPrefillSpans) {
  for (const int64_t count : {3, 24}) {
    run_with_each_cache(*this, {.heads = mla_heads(count),
                                .sequences = {{1, 1}, {9, 70}, kPadding, {5, 600}},
                                .skipped_tokens = 77});
  }
}

// The CPU promises the same bits.
TEST_P(OpTest, AttentionGivesATokenTheSameResultInAnyChunk) {
  constexpr int32_t kLength = 150;
  for (const int32_t chunk : {1, 3, 7, 64}) {
    for (const bool fp8_cache : {false, true}) {
      run_case(text("chunks of ", chunk, fp8_cache ? " FP8" : ""), [&] {
        AttentionTrial trial(
            *this, {.heads = {2, 3, 64}, .sequences = {{kLength, kLength}}, .fp8_cache = fp8_cache});
        const Gqa whole = trial.op();
        ops().gqa(whole);
        std::vector<Span> spans;
        for (int32_t first = 0; first < kLength; first += chunk) {
          const int32_t count = std::min(chunk, kLength - first);
          spans.push_back({.first_token = first, .token_count = count, .length = first + count});
        }
        Gqa cut = trial.op();
        cut.batch.spans = upload(spans);
        if (chunk <= kMaxDrafts + 1) {
          cut.batch.decode_count = kLength / chunk;
          cut.batch.decode_width = chunk;
        }
        ops().gqa(cut);
        const auto together = floats(whole.out);
        const auto apart = floats(cut.out);
        Check& same = check("out");
        for (int64_t i = 0; i < std::ssize(apart); ++i) {
          same.near(i / cut.out.size(1), i % cut.out.size(1), apart[i], together[i], on_cpu() ? 0 : 0.04);
        }
      });
    }
  }
}

}  // namespace
}  // namespace shunter::test
