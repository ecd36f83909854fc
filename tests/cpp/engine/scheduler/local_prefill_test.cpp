// Which prompts a decoder computes itself, and what it then reports as cached.

#include <gtest/gtest.h>

#include <numeric>

#include "engine/scheduler/scheduler.h"

namespace shunter {
namespace {

struct TurnOutcome {
  std::optional<int> first_remote_page;  // Unset if there was no hand-off.
  int computed_tokens = 0;
  int cached_tokens = 0;
};

constexpr int kPrefillerHits = 5;

/// Every prompt is the start of any longer one.
void add_turn(Scheduler& decoder, int length, int max_local_prefill_tokens) {
  std::vector<int32_t> prompt(length);
  std::iota(prompt.begin(), prompt.end(), 0);
  Sequence sequence{HashedTokens(prompt)};
  sequence.id = length;
  sequence.max_length = length + 1;
  sequence.sampling.prompt_length = length;
  sequence.max_local_prefill_tokens = max_local_prefill_tokens;
  decoder.add(std::move(sequence));
}

/// Serves a prompt of `length` tokens alone.
TurnOutcome serve_turn(Scheduler& decoder, int length, int max_local_prefill_tokens) {
  add_turn(decoder, length, max_local_prefill_tokens);
  TurnOutcome outcome;
  std::vector<Output> outputs;
  for (int turn = 0; turn < 100 && outputs.empty(); ++turn) {
    if (const StepPlan* plan = decoder.schedule()) {
      outcome.computed_tokens += plan->token_count;
      decoder.update_from_output(std::vector<Sampled>(1), outputs);
    }
    for (const TransferCommand& load : decoder.take_transfer_commands()) {
      outcome.first_remote_page = load.command.reservation.first_page;
      decoder.finish_transfer(load.command.transfer_id, true, kPrefillerHits);
    }
  }
  outcome.cached_tokens = outputs.at(0).cached_tokens;
  return outcome;
}

Scheduler decoder_with_steps_of(int tokens) {
  return Scheduler({.sequence_length = 1024, .sequences = 2, .step_tokens = tokens, .pages = 32}, {},
                   {.role = EngineRole::kDecode});
}

TEST(LocalPrefill, OnlyAShortContinuationOfACachedPrefixRunsOnTheDecoder) {
  Scheduler decoder = decoder_with_steps_of(16);
  EXPECT_EQ(serve_turn(decoder, 70, 100).first_remote_page, 0);

  const TurnOutcome local = serve_turn(decoder, kPageTokens + 100, 100);
  EXPECT_FALSE(local.first_remote_page);
  EXPECT_EQ(std::pair(local.computed_tokens, local.cached_tokens), std::pair(100, kPageTokens));

  const TurnOutcome remote = serve_turn(decoder, 2 * kPageTokens + 101, 100);
  EXPECT_EQ(remote.first_remote_page, 2);
  EXPECT_EQ(std::pair(remote.computed_tokens, remote.cached_tokens), std::pair(1, kPrefillerHits));
}

TEST(LocalPrefill, AContinuationThatWouldTakeManyStepsIsHandedOff) {
  Scheduler decoder = decoder_with_steps_of(2);
  serve_turn(decoder, 70, 100);
  EXPECT_EQ(serve_turn(decoder, kPageTokens + 100, 100).first_remote_page, 1);
}

TEST(LocalPrefill, AContinuationThatWouldWaitBehindOthersIsHandedOff) {
  Scheduler decoder = decoder_with_steps_of(5);  // Its 32 steps have room for either of these turns.
  serve_turn(decoder, 70, 100);
  add_turn(decoder, kPageTokens + 100, 100);
  add_turn(decoder, kPageTokens + 99, 100);
  ASSERT_NE(decoder.schedule(), nullptr);
  EXPECT_EQ(decoder.take_transfer_commands().size(), 1U);
}

}  // namespace
}  // namespace shunter
