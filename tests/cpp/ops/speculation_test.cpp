#include <algorithm>
#include <numeric>

#include "ops/ngram_drafts.h"
#include "ops/save_states.h"
#include "ops/speculation.h"
#include "support/backend.h"

namespace shunter::test {
namespace {

constexpr int32_t kDrafts = 2;
constexpr int64_t kHistory = 64;
constexpr int64_t kVocabulary = 500;

/// Three decode spans, padding among them, and two prompts. Position p of every history holds p.
struct MixedStep {
  explicit MixedStep(OpTest& test)
      : made(test.batch_of({{3, 20}, {3, 30}, {3, 40}, {3, 0}, {5, 9}, {4, 4}}, 4)), texts(6 * kHistory) {
    made.batch.decode_width = kDrafts + 1;
    for (int64_t i = 0; i < std::ssize(texts); ++i) texts[i] = static_cast<int32_t>(i % kHistory);
    history = test.upload(texts).reshape({6, kHistory});
    for (const int wanted : {1, 1, 1, 0, 1, 0})
      settings.push_back({.seed = 7, .wanted = wanted, .temperature = 1, .frequency_penalty = 2});
  }

  TestBatch made;
  std::vector<int32_t> texts;
  Tensor history;
  std::vector<SamplingRow> settings;
};

TEST_P(OpTest, LocateTokensOfDrafts) {
  run_case("one ahead", [&] {
    const MixedStep step(*this);
    const LocateTokens op{step.made.batch,
                          step.history,
                          poisoned(DType::kI32, {21}),
                          poisoned(DType::kI32, {21}),
                          poisoned(DType::kI32, {21}),
                          poisoned(DType::kI32, {14}),
                          1};
    ops().locate_tokens(op);
    EXPECT_EQ(download(op.last_tokens), (std::vector{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 16, 20}));
    EXPECT_EQ(download(op.positions.slice(0, 6, 7)), (std::vector{37, 38, 39, -1, -1, -1, 4}));
    EXPECT_EQ(download(op.token_ids.slice(0, 6, 7)), (std::vector{38, 39, 40, 0, 0, 0, 5}));
  });
}

TEST_P(OpTest, SampleDrawsEachRowOfASpanAsAtItsOwnPosition) {
  run_case("against spans of one token", [&] {
    const MixedStep step(*this);
    Sample op{.logits = random_input(DType::kF32, {14, kVocabulary}).tensor,
              .spans = step.made.batch.spans,
              .settings = upload(step.settings),
              .biases = poisoned(DType::kI32, {6, 1, 2}),
              .history = step.history,
              .out = poisoned(DType::kI32, {14, kWords<Sampled>}),
              .scored = step.made.batch.scored(),
              .stores = false};
    ops().sample(op);
    const auto together = download<Sampled>(op.out);
    EXPECT_EQ(download(step.history), step.texts);

    std::vector<Span> spans;
    std::vector<SamplingRow> settings;
    for (int index = 0; index < 6; ++index) {
      for (int back = index < 4 ? kDrafts : 0; back >= 0; --back) {
        spans.push_back(
            {.slot = step.made.spans[index].slot, .length = step.made.spans[index].length - back - 1});
        settings.push_back(step.settings[index]);
      }
    }
    op = {op.logits,
          upload(spans),
          upload(settings),
          op.biases,
          op.history,
          poisoned(DType::kI32, op.out.shape()),
          {},
          1,
          false};
    ops().sample(op);
    const auto apart = download<Sampled>(op.out);
    for (int row = 0; row < 14; ++row) {
      check("token").equal(row, 0, together[row].token, apart[row].token);
      check("drawn if wanted").equal(row, 0, together[row].token >= 0 ? 1 : 0, settings[row].wanted);
    }
  });
}

TEST_P(OpTest, SampleKeepsEachRowToItsOwnMask) {
  for (const int64_t vocabulary : {500, 151936}) {
    run_case(text("against impossible logits, vocabulary=", vocabulary), [&] {
      MixedStep step(*this);
      const ScoredRows scored = step.made.batch.scored();
      const int64_t words = ceil_div(vocabulary, 32);
      std::vector<int32_t> masks(6 * words * (kDrafts + 1));
      for (int32_t& word : masks) word = static_cast<int32_t>(random().bits() & random().bits());
      for (const auto [index, count] : {std::array{0, 3}, {1, 2}, {4, 1}}) {
        step.settings[index].mask_count = count;
        step.settings[index].top_k = 2 * index;
        step.settings[index].temperature = index == 0 ? 0 : 1;
      }
      std::vector<float> logits = random().bells(14 * vocabulary, 2, 0);
      Sample op{.logits = input(logits, DType::kF32, {14, vocabulary}).tensor,
                .spans = step.made.batch.spans,
                .settings = upload(step.settings),
                .biases = poisoned(DType::kI32, {6, 1, 2}),
                .history = step.history,
                .out = poisoned(DType::kI32, {14, kWords<Sampled>}),
                .scored = scored,
                .stores = false,
                .masks = upload(masks).reshape({6, kDrafts + 1, words})};
      ops().sample(op);
      const auto masked = download<Sampled>(op.out);

      for (int row = 0; row < 14; ++row) {
        const int span = scored.span_of(row);
        const int place = row - scored.first_of(span);
        const int32_t* mask = &masks[(step.made.spans[span].slot * (kDrafts + 1) + place) * words];
        for (int token = 0; place < step.settings[span].mask_count && token < vocabulary; ++token) {
          if ((mask[token / 32] >> token % 32 & 1) == 0) logits[row * vocabulary + token] = -INFINITY;
        }
      }
      op.logits = input(logits, DType::kF32, {14, vocabulary}).tensor;
      op.masks = {};
      ops().sample(op);
      const auto expected = download<Sampled>(op.out);
      for (int row = 0; row < 14; ++row) check("token").equal(row, 0, masked[row].token, expected[row].token);
    });
  }
}

TEST_P(OpTest, SampleScoresGivenTokens) {
  run_case("three from within a prompt that is not wanted", [&] {
    const MixedStep step(*this);
    const std::vector<float> logits = random().bells(3 * kVocabulary, 2, 0);
    const Sample op{.logits = input(logits, DType::kF32, {3, kVocabulary}).tensor,
                    .spans = step.made.batch.spans.slice(0, 4, 1),
                    .settings = upload(std::vector{SamplingRow{.wanted = 0, .top_logprobs = 1}}),
                    .biases = poisoned(DType::kI32, {6, 1, 2}),
                    .history = step.history,
                    .out = poisoned(DType::kI32, {3, kWords<Sampled>}),
                    .scored = {.decode_count = 1, .decode_width = 3},
                    .ahead = -1,
                    .given = true};
    ops().sample(op);
    const auto out = download<Sampled>(op.out);
    for (int row = 0; row < 3; ++row) {
      const auto own = std::span(logits).subspan(row * kVocabulary, kVocabulary);
      double total = 0;
      for (const float logit : own) total += std::exp(logit);
      const auto better = std::ranges::count_if(own, [&](float logit) { return logit > own[6 + row]; });
      check("rank").equal(row, 0, out[row].token, better + 1);
      check("logprob").near(row, 0, out[row].logprob, own[6 + row] - std::log(total), 2e-4);
      check("best").near(row, 0, out[row].top_logprobs[0], std::ranges::max(own) - std::log(total), 2e-4);
    }
    EXPECT_EQ(download(step.history), step.texts);
  });
}

TEST_P(OpTest, AcceptDraftsAndResume) {
  run_case("none, one and both right", [&] {
    MixedStep step(*this);
    const std::vector<Span>& spans = step.made.spans;
    std::vector<Sampled> sampled;
    for (const int32_t token : {99, 19, 99, 28, 98, 99, 38, 39, 97, 0, 0, 0, 96, 0})
      sampled.push_back({.token = token});
    const AcceptDrafts op{.batch = step.made.batch,
                          .settings = upload(step.settings),
                          .sampled = upload(sampled),
                          .history = step.history,
                          .speculation_states = poisoned(DType::kI32, {6, kWords<SpeculationState>}),
                          .last_tokens = poisoned(DType::kI32, {6}),
                          .draft_spans = poisoned(DType::kI32, {int64_t{kDrafts} * 6, kWords<Span>})};
    ops().accept_drafts(op);

    std::vector<int32_t> kept;
    for (const Sampled& row : download<Sampled>(op.sampled)) kept.push_back(row.token);
    EXPECT_EQ(kept, (std::vector{99, -1, -1, 28, 98, -1, 38, 39, 97, 0, 0, 0, 96, 0}));
    for (const auto [index, position, token] : {std::array{0, 18, 99}, {1, 29, 98}, {2, 40, 97}, {4, 9, 96}})
      step.texts[spans[index].slot * kHistory + position] = token;
    EXPECT_EQ(download(step.history), step.texts);
    EXPECT_EQ(download(op.last_tokens), (std::vector{0, 4, 8, 11, 16, 20}));
    std::vector<int32_t> lengths;
    for (const Span& span : download<Span>(op.draft_spans)) lengths.push_back(span.length);
    EXPECT_EQ(lengths, (std::vector{18, 29, 40, 0, 9, 0, 19, 30, 41, 0, 10, 0}));

    ops().resume_spans({op.batch, op.speculation_states});
    std::vector<std::pair<int32_t, int32_t>> resumed;
    for (const Span& span : download<Span>(op.batch.spans))
      resumed.emplace_back(span.length, span.unused_drafts);
    EXPECT_EQ(resumed, (decltype(resumed){{21, 0}, {32, 0}, {43, 0}, {0, 0}, {9, 0}, {4, 0}}));
  });
}

TEST_P(OpTest, UnusedDraftsAreNeverAcceptedAndReachNoExpert) {
  run_case("one sequence without drafts, and one with", [&] {
    MixedStep step(*this);
    std::vector<SpeculationState> states(6, {.length = 28, .drafts = kDrafts});
    states[step.made.spans[0].slot] = {.length = 18};
    const Tensor speculation_states = upload(states);
    ops().resume_spans({step.made.batch, speculation_states});
    const auto ints = [&](int64_t count) { return poisoned(DType::kI32, {count}); };
    const LocateTokens locate{step.made.batch, step.history, ints(21), ints(21),
                              ints(21),        ints(14),     0,        ints(21)};
    ops().locate_tokens(locate);
    EXPECT_EQ(download(locate.positions.first(6)), (std::vector{17, 18, 19, 27, 28, 29}));
    EXPECT_EQ(download(locate.routed_positions.first(6)), (std::vector{17, -1, -1, 27, 28, 29}));

    std::vector<Sampled> sampled;
    for (const int32_t token : {18, 19, 99, 28, 29, 98, 0, 0, 0, 0, 0, 0, 0, 0})
      sampled.push_back({.token = token});
    ops().accept_drafts({.batch = step.made.batch,
                         .settings = upload(step.settings),
                         .most_drafts = kDrafts,
                         .sampled = upload(sampled),
                         .history = step.history,
                         .speculation_states = speculation_states,
                         .last_tokens = ints(6),
                         .draft_spans = ints(kWords<Span>).reshape({1, kWords<Span>}).first(0)});
    states = download<SpeculationState>(speculation_states);
    EXPECT_EQ(states[step.made.spans[0].slot].length, 19);
    EXPECT_EQ(states[step.made.spans[1].slot].length, 31);
    EXPECT_EQ(states[step.made.spans[1].slot].drafts, 0);
    EXPECT_EQ(download(step.history[step.made.spans[1].slot].slice(0, 29, 5)),
              (std::vector{29, 98, 98, 98, 33}));
  });
}

/// Tries each n-gram from the longest, and each place from the latest.
std::vector<int32_t> look_up(std::vector<int32_t> text, int shortest, int longest, int drafts) {
  const auto length = static_cast<int>(text.size());
  for (int size = std::min(longest, length - 1); size >= shortest; --size) {
    for (int end = length - 1; end >= size; --end) {
      if (!std::equal(text.end() - size, text.end(), text.begin() + end - size)) continue;
      for (int draft = 0; draft < drafts; ++draft) text.push_back(text[end + draft]);
      return {text.begin() + length, text.end()};
    }
  }
  return {};
}

TEST_P(OpTest, NgramDraftsFollowTheLongestAndLatestMatch) {
  const std::vector<int32_t> lengths{1, 2, 3, 5, 64, 1025, 777, 16385, 100'003};
  const auto count = static_cast<int>(lengths.size());
  const int64_t stride = lengths.back() + kMaxDrafts;
  for (const std::array<int, 4> sizes :
       {std::array{1, 1, 64, 7}, {2, 1, 1, 1}, {3, 2, 16, 4}, {12, 3, 5, 4}, {150'000, 2, 3, 3}}) {
    const int tokens = sizes[0];
    const int shortest = sizes[1];
    const int longest = sizes[2];
    const int drafts = sizes[3];
    run_case(text(tokens, " tokens, ", shortest, " to ", longest), [&] {
      std::vector<int32_t> texts(count * stride);
      for (int32_t& token : texts) token = random().between(0, tokens - 1);
      std::vector<Span> spans;
      std::vector<SamplingRow> settings(count);
      std::vector<SpeculationState> states(count);
      for (int index = 0; index < count; ++index) {
        spans.push_back({.slot = count - 1 - index});
        states[spans.back().slot].length = lengths[index];
      }
      std::copy_n(&texts[0], 3, &texts[lengths.back() - 3]);  // The longest text ends as it starts.
      settings[6].wanted = 0;
      const NgramDrafts op{.spans = upload(spans),
                           .settings = upload(settings),
                           .shortest = shortest,
                           .longest = longest,
                           .history = upload(texts).reshape({count, stride}),
                           .speculation_states = upload(states),
                           .out = poisoned(DType::kI32, {int64_t{drafts} * count, kWords<Sampled>})};
      ops().ngram_drafts(op);

      const auto out = download<Sampled>(op.out);
      states = download<SpeculationState>(op.speculation_states);
      for (int index = 0; index < count; ++index) {
        const auto own = texts.begin() + spans[index].slot * stride;
        std::vector<int32_t> expected;
        if (settings[index].wanted != 0)
          expected = look_up({own, own + lengths[index]}, shortest, longest, drafts);
        std::ranges::copy(expected, own + lengths[index]);
        EXPECT_EQ(states[spans[index].slot].drafts, std::ssize(expected));
        expected.resize(drafts, -1);
        for (int draft = 0; draft < drafts; ++draft)
          check("draft").equal(index, draft, out[draft * count + index].token, expected[draft]);
      }
      EXPECT_TRUE(download(op.history) == texts);
    });
  }
}

TEST_P(OpTest, SaveStatesCopiesOnlyTheSlotsThatPassedTheirLength) {
  constexpr int kSlots = 37;
  for (const bool has_drafts : {false, true}) {
    run_case(has_drafts ? "with drafts" : "without", [&] {
      std::vector<StateCopy> copies;
      std::vector<SpeculationState> states;
      for (int slot = 0; slot < kSlots; ++slot) {
        copies.push_back({slot, {2 * kSlots - 1 - slot, 64}});
        states.push_back({.length = 63 + slot % 6, .accepted = slot / 6 % 3});
      }
      std::vector<std::vector<int32_t>> values;
      std::vector<Tensor> tensors;
      std::vector<StateRows> table;
      for (const int64_t words : {4, 1028, on_cpu() ? 5001 : 140'004}) {
        values.emplace_back(2 * words * kSlots);
        std::iota(values.back().begin(), values.back().end(), 0);
        table.push_back({tensors.emplace_back(upload(values.back())).data<std::byte>(), 4 * words});
      }
      ops().save_states({upload(table), copies, has_drafts ? upload(states) : Tensor()});

      for (size_t index = 0; index < values.size(); ++index) {
        const int64_t words = table[index].row_bytes / 4;
        for (const auto& [slot, to] : copies) {
          const int after = states[slot].length - 1;
          const int before = after - 1 - states[slot].accepted;
          if (!has_drafts || (before < 64 && after >= 64))
            std::copy_n(&values[index][slot * words], words, &values[index][to.row * words]);
        }
        EXPECT_TRUE(download(tensors[index]) == values[index]);
      }
    });
  }
}

TEST_P(OpTest, FetchMasksTakesOnlyThoseThatHaveTheirRowsTicket) {
  for (const int64_t words : {1, 4748}) {
    run_case(text(words, " words"), [&] {
      constexpr int64_t kWidth = kDrafts + 1;
      // Slot 2 has two masks in time, slot 0 has those of an earlier step, and slot 1 is not guided.
      const std::vector<MaskHeader> headers{
          {.ticket = 5, .count = 1}, {.ticket = 7, .count = 1}, {.ticket = 7, .count = 2}};
      const auto masks = random().permutation(3 * kWidth * words);
      const Memory host_headers = device().allocate_host(3 * sizeof(MaskHeader));
      const Memory host_masks = device().allocate_host(4 * std::ssize(masks));
      std::ranges::copy(headers, static_cast<MaskHeader*>(host_headers.get()));
      std::ranges::copy(masks, static_cast<int32_t*>(host_masks.get()));
      const FetchMasks op{
          .spans = upload(std::vector<Span>{{.slot = 2}, {.slot = 0}, {.slot = 1}}),
          .settings = upload(std::vector<SamplingRow>{{.mask_ticket = 7}, {.mask_ticket = 7}, {}}),
          .headers = {host_headers.get(), DType::kI32, {3, kWords<MaskHeader>}},
          .host_masks = {host_masks.get(), DType::kI32, {3, kWidth, words}},
          .masks = poisoned(DType::kI32, {3, kWidth, words})};
      ops().fetch_masks(op);

      std::vector<int32_t> expected(masks.size(), -1);
      std::copy_n(masks.begin() + 2 * kWidth * words, 2 * words, expected.begin() + 2 * kWidth * words);
      EXPECT_TRUE(download(op.masks) == expected);
      const auto settings = download<SamplingRow>(op.settings);
      EXPECT_EQ(std::tuple(settings[0].mask_count, settings[1].mask_count, settings[2].mask_count),
                std::tuple(2, 0, 0));
      const auto* after = op.headers.data<MaskHeader>();
      EXPECT_EQ(std::tuple(after[0].fetched, after[1].fetched, after[2].fetched), std::tuple(0, 0, 7));
    });
  }
}

}  // namespace
}  // namespace shunter::test
