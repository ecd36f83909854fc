#pragma once

#include "comm/common/thread_group.h"
#include "comm/expert_parallel/protocol/plan.h"

// How a rank signals that data is ready, waits for such signals, and aborts.
namespace shunter::comm {

/// The scratch words that `await` uses. It leaves them 0 if it succeeds.
inline constexpr int kWaitScratch = 1 + kMaxRanks / 32;

SHUNTER_HOST_DEVICE inline int32_t epoch_of(uint64_t round) {
  return static_cast<int32_t>(round >> kEpochShift);
}

SHUNTER_HOST_DEVICE inline uint64_t& signal_from(const Plan& plan, Signal signal, int mate) {
  return plan.own(&HeapLayout::signals)[plan.signal_word(signal, mate)];
}

/// Writes `round` to this rank's signal word on every local rank. Call it after `ThreadGroup::sync`.
SHUNTER_HOST_DEVICE inline void signal_mates(const Team& team, const Plan& plan, Signal signal,
                                             uint64_t round) {
  for (const int mate : team.share(plan.node_size)) {
    if (plan.is_masked(plan.first_mate() + mate)) continue;
    uint64_t* words = plan.of_mate(mate, &HeapLayout::signals);
    store_release(words[plan.signal_word(signal, plan.mate())], round);
  }
}

/// Queues a command for the proxy, with the write that `write_for` gives for each link, and rings the
/// doorbell.
template <typename WriteFor>
SHUNTER_HOST_DEVICE void post(const Team& team, const Plan& plan, Post order, WriteFor write_for) {
  State& state = plan.state();
  if (plan.links == 0 || state.live_links == 0) return;
  const uint32_t number = state.posts;
  const int place = static_cast<int>(number % BoardLayout::kPosts);
  for (const int link : team.share(plan.links)) {
    plan.board_layout.writes.in(plan.board)[place * plan.links + link] =
        plan.is_masked(plan.peer_of(link)) ? LinkWrite{0, 0, -1} : write_for(link);
  }
  if (team.leads()) plan.board_layout.posts.in(plan.board)[place] = order;
  team.sync();
  // The last thread rings, so that its fence overlaps those of the first threads, which signal the local
  // ranks.
  if (team.id != team.size - 1) return;
  state.posts = number + 1;
  store_release(*plan.doorbell, number + 1);
}

/// Stops this rank's later stages, and sends an abort signal to all ranks. Only the leader's `report` counts.
SHUNTER_HOST_DEVICE inline void give_up(const Team& team, const Plan& plan, Report report) {
  State& state = plan.state();
  if (team.leads()) {
    state.aborted = 1;
    report.epoch = epoch_of(state.round);
    report.step = static_cast<int32_t>(state.step);
    plan.status().report = report;
    auto* shared = reinterpret_cast<int32_t*>(plan.own(&HeapLayout::report));
    for (int word = sizeof(Report) / 4 - 1; word >= 0; --word) {
      store_release(shared[word], reinterpret_cast<const int32_t*>(&report)[word]);
    }
    store_release(plan.status().aborted, 1U);
  }
  team.sync();
  signal_mates(team, plan, Signal::kAlarm, state.round);
  post(team, plan, {Phase::kNone, 0}, [](int) { return LinkWrite{0, 0, -1}; });
}

/// What a rank waits for: a signal from some local ranks, a write over every link, or both.
struct Wait {
  int chunk = 0;
  bool in_combine = false;
  Signal signal = Signal::kNone;
  int first_mate = 0;
  int mates = 0;
  Phase phase = Phase::kNone;
};

/// Whether a local rank has signalled an abort. Source `node_size` is the proxy, which speaks for other
/// nodes.
SHUNTER_HOST_DEVICE inline bool raised_alarm(const Plan& plan, int source, int32_t epoch) {
  if (source == plan.node_size)
    return plan.links > 0 && epoch_of(load_acquire(plan.arrivals[plan.alarm_word()])) == epoch;
  const bool masked = plan.is_masked(plan.first_mate() + source);
  return epoch_of(load_acquire(signal_from(plan, Signal::kAlarm, source))) >= epoch && !masked;
}

/// Whether one of the local ranks that this thread checks, which may be this rank, signalled an abort before
/// the thread group's last read of their memory. A rank signals one before it reuses a buffer that another
/// may not have read yet.
SHUNTER_HOST_DEVICE inline bool alarmed_while_reading(const Team& team, const Plan& plan) {
  bool alarmed = false;
  for (const int mate : team.share(plan.node_size)) {
    // The three loads do not depend on each other, so their latencies overlap.
    const int32_t epoch = epoch_of(plan.state().round);
    const bool masked = plan.is_masked(plan.first_mate() + mate);
    alarmed |= epoch_of(load_after_reads(signal_from(plan, Signal::kAlarm, mate))) >= epoch && !masked;
  }
  return alarmed;
}

enum class Awaited : int32_t { kCame, kMovedOn, kAlarm, kTimeout };

SHUNTER_HOST_DEVICE inline Awaited await_word(const Plan& plan, const uint64_t& word, uint64_t round,
                                              Stopwatch& stopwatch, int64_t patience_ns) {
  constexpr int64_t kAlarmPeriodNs = 500'000;
  for (int64_t next_look = kAlarmPeriodNs;;) {
    const uint64_t seen = load_acquire(word);
    if (seen >= round) return epoch_of(seen) == epoch_of(round) ? Awaited::kCame : Awaited::kMovedOn;
    const int64_t waited = stopwatch.elapsed_ns();
    if (waited > patience_ns) return Awaited::kTimeout;
    if (waited > next_look) {
      next_look = waited + kAlarmPeriodNs;
      for (int source = 0; source <= plan.node_size; ++source) {
        if (raised_alarm(plan, source, epoch_of(round))) return Awaited::kAlarm;
      }
    }
    pause_after(waited);
  }
}

/// Returns whether everything arrived. If it did not, or any rank signalled an abort, this rank has aborted.
SHUNTER_HOST_DEVICE inline bool await(const Team& team, const Plan& plan, const Wait& wait) {
  const State& state = plan.state();
  const uint64_t round = state.round + wait.chunk;
  const int64_t patience = state.step == state.first_step ? state.first_patience_ns : plan.timeout_ns;
  int32_t* missing = team.scratch + 1;
  for (const int word : team.share(kWaitScratch)) team.scratch[word] = 0;
  team.sync();

  Stopwatch stopwatch;
  const int words = wait.mates + (wait.phase == Phase::kNone ? 0 : plan.links);
  for (const int i : team.share(words)) {
    const int link = i - wait.mates;
    const int rank = link < 0 ? plan.first_mate() + wait.first_mate + i : plan.peer_of(link);
    if (plan.is_masked(rank)) continue;
    const uint64_t& word = link < 0
                               ? signal_from(plan, wait.signal, wait.first_mate + i)
                               : plan.arrivals[plan.arrival_word(wait.phase, plan.slot_of(wait.chunk), link)];
    const Awaited outcome = await_word(plan, word, round, stopwatch, patience);
    if (outcome == Awaited::kCame) continue;
    if (outcome != Awaited::kMovedOn) set_bit(missing, rank);
    raise_to(team.scratch[0], static_cast<int32_t>(outcome));
  }
  // A rank that was too late finds all that it waits for, and must still learn that the others have moved on.
  // The last threads check, because they had nothing to wait for, so that it costs no time.
  for (int source = team.size - 1 - team.id; source <= plan.node_size; source += team.size) {
    if (raised_alarm(plan, source, epoch_of(round)))
      raise_to(team.scratch[0], static_cast<int32_t>(Awaited::kAlarm));
  }
  team.sync();
  if (team.leads()) add_to(*plan.wait_counter, stopwatch.since_start_ns());

  const auto outcome = static_cast<Awaited>(team.scratch[0]);
  if (outcome != Awaited::kCame) {
    Report report{.cause = outcome == Awaited::kTimeout ? Report::Cause::kTimeout : Report::Cause::kAlarm,
                  .in_combine = wait.in_combine,
                  .limit = static_cast<int32_t>(clamped<int64_t>(patience / 1'000'000, 0, INT32_MAX))};
    for (int word = 0; word < kMaxRanks / 32; ++word) report.missing[word] = missing[word];
    give_up(team, plan, report);
  }
  team.sync();
  return outcome == Awaited::kCame;
}

}  // namespace shunter::comm
