#include "engine/scheduler/scheduler.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "engine/support/fixtures.h"
#include "engine/support/scheduler_rig.h"

namespace shunter {
namespace {

constexpr Capacity kRoomy{.sequence_length = 512, .sequences = 8, .step_tokens = 100, .pages = 64};

using Rig = SchedulerRig;
using Counts = std::vector<int>;

TEST(Scheduler, DecodesGoFirstAndPromptsFillTheStep) {
  Rig rig(kRoomy);
  rig.scheduler.add(toy_sequence(0, random_prompt(10, 0), 9));
  rig.scheduler.add(toy_sequence(1, random_prompt(200, 1), 9));
  rig.scheduler.add(toy_sequence(2, random_prompt(150, 2), 9));
  EXPECT_EQ(rig.launch(), (Counts{10, 90}));
  EXPECT_EQ(rig.launch(), (Counts{1, 99}));
  EXPECT_EQ(rig.launch(), Counts{});
  rig.collect();
  EXPECT_EQ(rig.launch(), (Counts{1, 11, 88}));
}

TEST(Scheduler, AnAbortedPrefillRequestCountsUntilItsTransferFinishes) {
  Scheduler scheduler(kRoomy, {}, {.role = EngineRole::kDecode});
  scheduler.add(toy_sequence(0, random_prompt(10, 0), 9));
  scheduler.schedule();
  const TransferId transfer_id = scheduler.take_transfer_commands().at(0).command.transfer_id;
  scheduler.cancel(0);
  EXPECT_EQ(scheduler.stats().waiting, 1);
  scheduler.finish_transfer(transfer_id, false);
  EXPECT_EQ(scheduler.stats().waiting, 0);
}

TEST(Scheduler, AReorderedRequestGetsOtherMemoryWhileTheOldTransferIsOpen) {
  Scheduler scheduler(kRoomy, {}, {.role = EngineRole::kDecode});
  scheduler.add(toy_sequence(0, random_prompt(10, 0), 9));
  scheduler.schedule();
  scheduler.reorder(0);
  scheduler.schedule();
  const std::vector<TransferCommand> commands = scheduler.take_transfer_commands();
  ASSERT_EQ(commands.size(), 3);
  const ConnectorCommand& old = commands[0].command;
  const ConnectorCommand& fresh = commands[2].command;
  EXPECT_TRUE(commands[1].command.abort && commands[1].command.transfer_id == old.transfer_id);
  EXPECT_TRUE(fresh.reservation.pages != old.reservation.pages &&
              fresh.reservation.slot != old.reservation.slot);

  scheduler.finish_transfer(old.transfer_id, true);
  EXPECT_EQ(scheduler.schedule(), nullptr);
  EXPECT_EQ(scheduler.stats().pages_in_use, 1);
  scheduler.finish_transfer(fresh.transfer_id, true);
  EXPECT_NE(scheduler.schedule(), nullptr);
}

TEST(Scheduler, APrefillerForgetsAQueuedRequestThatIsCancelledOrWhoseTransferFails) {
  Scheduler scheduler(kRoomy, {}, {.role = EngineRole::kPrefill});
  for (const RequestId id : {0, 1}) {
    Sequence sequence = toy_sequence(id, random_prompt(10, id), 1);
    sequence.reservation.emplace();
    scheduler.add(std::move(sequence));
  }
  const std::vector<TransferCommand> opened = scheduler.take_transfer_commands();
  scheduler.cancel(0);
  EXPECT_TRUE(scheduler.take_transfer_commands().at(0).command.abort);
  for (const TransferCommand& one : opened) scheduler.finish_transfer(one.command.transfer_id, false);
  EXPECT_TRUE(scheduler.idle());
}

TEST(Scheduler, IdenticalPromptsShareOnePrefill) {
  Rig rig(kRoomy);
  for (int id = 0; id < 3; ++id) rig.scheduler.add(toy_sequence(id, random_prompt(70, 0), 9));
  EXPECT_EQ(rig.launch(), (Counts{70, 6, 6}));
  EXPECT_EQ(rig.scheduler.stats().pages_in_use, 4);
}

TEST(Scheduler, NoSpanDecodesFromAPageThatItsOwnStepFills) {
  Capacity capacity = kRoomy;
  capacity.step_tokens = kPageTokens - 1;
  Rig rig(capacity);
  const std::vector<int32_t> longer = random_prompt(kPageTokens + 1, 0);
  rig.scheduler.add(toy_sequence(0, {longer.begin(), longer.end() - 1}, 9));
  rig.scheduler.add(toy_sequence(1, longer, 9));
  EXPECT_EQ(rig.launch(), Counts{kPageTokens - 1});
  EXPECT_EQ(rig.launch(), (Counts{1, 1}));
  rig.collect();
  EXPECT_EQ(rig.collect().at(1).token, ToyDevice::next_token(longer));
}

TEST(Scheduler, RecurrentStateIsReusedWhereASnapshotWasKept) {
  Capacity capacity = kRoomy;
  capacity.step_tokens = 400;
  capacity.recurrent = true;
  capacity.snapshots = 4;
  Rig rig(capacity);
  const auto cached = [&](std::vector<int32_t> prompt, const std::vector<int32_t>& suffix) {
    prompt.insert(prompt.end(), suffix.begin(), suffix.end());
    rig.scheduler.add(toy_sequence(0, prompt, 1));
    rig.launch();
    return rig.collect().at(0).cached_tokens;
  };
  const std::vector<int32_t> system = random_prompt(140, 0);
  EXPECT_EQ(cached(system, random_prompt(100, 1)), 0);
  EXPECT_EQ(cached(system, random_prompt(150, 1)), 192);  // This is a next turn.
  // It parts where there is no snapshot, so it resumes from an earlier one, and leaves one there.
  EXPECT_EQ(cached(system, random_prompt(100, 2)), 64);
  EXPECT_EQ(cached(system, random_prompt(100, 3)), 128);
}

TEST(Scheduler, ASequenceThatWaitsForMasksDoesNotResumeFromAStaleSnapshot) {
  Capacity capacity = kRoomy;
  capacity.mask_words = 1;
  capacity.recurrent = true;
  capacity.snapshots = 1;
  Rig rig(capacity);
  const auto run = [&](Sequence sequence) {
    rig.scheduler.add(std::move(sequence));
    rig.launch();
    rig.collect();
  };
  const std::vector<int32_t> tokens = random_prompt(kPageTokens + 1, 0);
  run(toy_sequence(0, tokens, 1));
  // A preempted guided sequence comes back like this, with a snapshot of all but its last token.
  Sequence guided = toy_sequence(1, tokens, 1);
  guided.guided = true;
  run(guided);
  for (const RequestId id : {2, 3}) run(toy_sequence(id, random_prompt(kPageTokens + 1, id), 1));

  rig.guide({1, toy_masks(tokens)});
  rig.launch();
  EXPECT_EQ(rig.collect().at(0).token, ToyDevice::next_token(tokens));
}

TEST(Scheduler, ACancelledSequenceKeepsItsPagesUntilItsStepsFinish) {
  Rig rig(kRoomy);
  rig.scheduler.add(toy_sequence(0, random_prompt(10, 0), 9));
  rig.launch();
  rig.launch();
  rig.scheduler.cancel(0);
  EXPECT_TRUE(rig.collect().empty());
  EXPECT_EQ(rig.launch(), Counts{});
  EXPECT_EQ(rig.scheduler.stats().pages_in_use, 1);
  EXPECT_TRUE(rig.collect().empty());
  EXPECT_EQ(rig.scheduler.stats().pages_in_use, 0);
}

TEST(Scheduler, AFailedSequenceTakesNoOtherWithIt) {
  Rig rig(kRoomy);
  const std::vector<int32_t> good = random_prompt(70, 0);
  std::vector<int32_t> bad = good;
  bad.back() = ToyDevice::kPoison;
  rig.scheduler.add(toy_sequence(0, bad, 9));
  rig.scheduler.add(toy_sequence(1, good, 1));
  EXPECT_EQ(rig.launch(), (Counts{70, 6}));
  const std::vector<Output> failures = rig.collect();
  ASSERT_EQ(failures.size(), 1);
  EXPECT_EQ(std::pair(failures[0].request, failures[0].finish),
            std::pair(RequestId{0}, FinishReason::kError));
  EXPECT_EQ(rig.launch(), Counts{70});
  const Output output = rig.collect().at(0);
  EXPECT_EQ(std::tuple(output.token, output.logprob, output.cached_tokens),
            std::tuple(ToyDevice::next_token(good), 0, 0));
}

TEST(Scheduler, APrefillerSharesOnlyPagesWhoseStepHasFinished) {
  Rig rig(kRoomy, true, EngineRole::kPrefill);
  RequestId id = 0;
  for (const int length : {71, 71, 11}) {
    Sequence sequence = toy_sequence(id++, random_prompt(length, length), 1);
    sequence.reservation.emplace();
    rig.scheduler.add(std::move(sequence));
  }
  EXPECT_EQ(rig.launch(), (Counts{70, 10}));
  EXPECT_EQ(rig.launch(), Counts{});
  rig.collect();
  EXPECT_EQ(rig.launch(), Counts{6});
}

TEST(Scheduler, ADecoderOrdersAgainWhatItTookFromAFailedSequence) {
  Scheduler scheduler(kRoomy, {}, {.role = EngineRole::kDecode});
  const auto next_order = [&] {
    scheduler.schedule();
    return scheduler.take_transfer_commands().at(0).command;
  };
  const std::vector<int32_t> longer = random_prompt(2 * kPageTokens, 0);
  scheduler.add(toy_sequence(0, {longer.begin(), longer.begin() + kPageTokens}, 1));
  scheduler.finish_transfer(next_order().transfer_id, true);
  ASSERT_NE(scheduler.schedule(), nullptr);  // Its last token completes the page.
  scheduler.add(toy_sequence(1, longer, 1));
  const ConnectorCommand outstanding = next_order();
  EXPECT_EQ(outstanding.reservation.first_page, 1);

  std::vector<Output> outputs;
  scheduler.update_from_output(std::vector{Sampled{.logprob = NAN}}, outputs);
  EXPECT_EQ(outputs.at(0).finish, FinishReason::kError);
  EXPECT_EQ(scheduler.stats().pages_in_use, 2);  // A prefiller may be writing to them.
  scheduler.finish_transfer(outstanding.transfer_id, true);
  EXPECT_EQ(next_order().reservation.first_page, 0);
}

/// Random arrivals, priorities, pauses, cancellations, failures, late masks and timing on a small cache.
/// Every token must be the model's own.
class Trial {
 public:
  Trial(int seed, bool drafts, bool recurrent)
      : random_(seed), capacity_(random_capacity(drafts, recurrent)), rig_(capacity_, seed % 4 != 0) {}

  EngineStats run() {
    for (int turn = 0; turn < 600; ++turn) {
      for (bool arrives = below(30) == 0; arrives; arrives = below(4) == 0) submit();
      if (below(40) == 0 && !clients_.empty()) cancel(below(static_cast<int>(clients_.size())));
      if (below(2) == 0) send_masks();
      if (below(10) == 0 && !clients_.empty())
        rig_.scheduler.set_paused(below(static_cast<int>(clients_.size())), below(3) == 0, Seconds(-1));
      if (below(3) == 0 || rig_.launch(/*with_drafts=*/below(4) > 0).empty()) receive();
    }
    for (RequestId id = 0; id < std::ssize(clients_); ++id) rig_.scheduler.set_paused(id, false);
    while (!rig_.scheduler.idle()) {
      send_masks();
      if (!rig_.launch().empty()) continue;
      require(rig_.scheduler.steps_in_flight() > 0, "the scheduler is stuck");
      receive();
    }
    require(std::ranges::all_of(clients_, &Client::done), "a request was lost");
    return rig_.scheduler.stats();
  }

 private:
  struct Client {
    std::vector<int32_t> tokens;
    int max_length;
    std::vector<int32_t> stop_tokens;
    bool done = false;
  };

  int below(int limit) { return static_cast<int>(random_() % limit); }

  Capacity random_capacity(bool drafts, bool recurrent) {
    Capacity capacity{.sequences = 1 + below(6),
                      .pages = 4 + below(8),
                      .drafts = drafts ? 1 + below(kMaxDrafts / 2) : 0,
                      .mask_words = 1,
                      .recurrent = recurrent,
                      .snapshots = recurrent ? below(5) : 0,
                      .has_ngram_drafts = drafts && below(2) == 0};
    capacity.sequence_length = std::min(4 * kPageTokens, capacity.pages * kPageTokens - capacity.slack());
    capacity.step_tokens = capacity.sequences * capacity.decode_width() + below(150);
    return capacity;
  }

  void submit() {
    // Lengths crowd around the ends of pages, and most prompts start like an earlier conversation.
    const int length = std::max(1, below(4) * kPageTokens + (below(2) == 0 ? below(3) - 1 : below(50)));
    std::vector<int32_t> prompt;
    if (!clients_.empty() && below(3) > 0) prompt = clients_[below(static_cast<int>(clients_.size()))].tokens;
    prompt.resize(length, below(ToyDevice::kVocabulary));
    std::ranges::replace(prompt, ToyDevice::kPoison, 0);
    if (below(8) == 0) prompt[below(length)] = ToyDevice::kPoison;
    const int max_tokens = 1 + below(capacity_.sequence_length - length);
    Sequence sequence = toy_sequence(std::ssize(clients_), prompt, max_tokens);
    for (int count = below(30); count > 0; --count)
      sequence.stop_tokens.push_back(below(ToyDevice::kVocabulary));
    sequence.priority = below(4) == 0 ? below(3) - 1 : 0;
    sequence.guided = below(4) == 0;
    if (sequence.guided) sequence.masks = toy_masks(prompt, {});
    clients_.push_back({prompt, sequence.max_length, sequence.stop_tokens});
    rig_.scheduler.add(std::move(sequence));
  }

  void send_masks() {
    for (Guidance& guidance : std::exchange(unsent_, {})) rig_.guide(guidance);
  }

  void cancel(RequestId id) {
    rig_.scheduler.cancel(id);
    clients_[id].done = true;
  }

  void receive() {
    for (const Output& output : rig_.collect()) {
      Client& client = clients_[output.request];
      require(!client.done, "request ", output.request, " got a token after its end");
      client.done = std::ranges::count(client.tokens, ToyDevice::kPoison) > 0;
      require(client.done == (output.finish == FinishReason::kError), "request ", output.request,
              client.done ? " did not fail" : " failed");
      if (client.done) continue;
      require(output.logprob == 0, "request ", output.request, " read what a failed one had computed");
      require(output.token == ToyDevice::next_token(client.tokens), "request ", output.request,
              " went wrong");
      client.tokens.push_back(output.token);
      FinishReason finish =
          std::ssize(client.tokens) == client.max_length ? FinishReason::kLength : FinishReason::kNone;
      if (std::ranges::count(client.stop_tokens, output.token) > 0) finish = FinishReason::kStop;
      require(output.finish == finish, "request ", output.request, " has the wrong finish reason");
      client.done = finish != FinishReason::kNone;
      if (output.next_drafts)
        unsent_.push_back({output.request, toy_masks(client.tokens, *output.next_drafts)});
    }
  }

  std::mt19937 random_;
  Capacity capacity_;
  Rig rig_;
  std::vector<Client> clients_;
  std::vector<Guidance> unsent_;
};

void run_trials(int count, bool drafts, bool recurrent) {
  EngineStats totals{.accepted_by_position = {0}};
  for (int seed = 0; seed < count; ++seed) {
    EngineStats stats;
    ASSERT_NO_THROW(stats = Trial(seed, drafts, recurrent).run()) << "seed " << seed;
    totals.drafts += stats.drafts;
    if (drafts) totals.accepted_by_position[0] += stats.accepted_by_position[0];
    ASSERT_EQ(stats.pages_in_use, 0) << "seed " << seed;
    totals.preemptions += stats.preemptions;
    totals.cached_prompt_tokens += stats.cached_prompt_tokens;
  }
  EXPECT_GT(totals.preemptions, count / 4);
  EXPECT_GT(totals.cached_prompt_tokens, 50 * count);
  EXPECT_EQ(totals.drafts > 0, drafts);
  EXPECT_NEAR(totals.accepted_by_position[0], totals.drafts * 2.0 / 3, totals.drafts / 20.0);
}

TEST(Scheduler, NoScheduleChangesATokenOrLeaksAPage) { run_trials(200, false, false); }
TEST(Scheduler, NorDoesOneWithDrafts) { run_trials(80, true, false); }
TEST(Scheduler, NorDoesOneWithRecurrentState) { run_trials(80, false, true); }
TEST(Scheduler, NorDoesOneWithBoth) { run_trials(80, true, true); }

}  // namespace
}  // namespace shunter
