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

SHUNTER_HOST_DEVICE inline uint64_t& signal_from(const Plan& plan, Signal signal, int local_rank) {
  return plan.own(&HeapLayout::signals)[plan.signal_word(signal, local_rank)];
}

/// Writes `round` to this rank's signal word on every local rank. Call it after `ThreadGroup::sync`.
SHUNTER_HOST_DEVICE inline void signal_local_ranks(const ThreadGroup& threads, const Plan& plan,
                                                   Signal signal, uint64_t round) {
  for (const int local_rank : threads.strided(plan.node_size)) {
    if (plan.is_masked(plan.first_in_node() + local_rank)) continue;
    uint64_t* words = plan.of_local_rank(local_rank, &HeapLayout::signals);
    store_release(words[plan.signal_word(signal, plan.local_rank())], round);
  }
}

/// Queues a command for the proxy, with the write that `write_for` gives for each link, and rings the
/// doorbell.
template <typename WriteFor>
SHUNTER_HOST_DEVICE void post_to_proxy(const ThreadGroup& threads, const Plan& plan, ProxyCommand command,
                                       WriteFor write_for) {
  State& state = plan.state();
  if (plan.links == 0 || state.live_links == 0) return;
  const uint32_t number = state.commands;
  const int place = static_cast<int>(number % HostLayout::kCommands);
  for (const int link : threads.strided(plan.links)) {
    plan.host_layout.writes.in(plan.host_buffer)[place * plan.links + link] =
        plan.is_masked(plan.peer_of(link)) ? LinkWrite{0, 0, -1} : write_for(link);
  }
  if (threads.is_leader()) plan.host_layout.commands.in(plan.host_buffer)[place] = command;
  threads.sync();
  // The last thread rings, so that its fence overlaps those of the first threads, which signal the local
  // ranks.
  if (threads.id != threads.size - 1) return;
  state.commands = number + 1;
  store_release(*plan.doorbell, number + 1);
}

/// Stops this rank's later stages, and sends an abort signal to all ranks. Only the leader's `report` counts.
SHUNTER_HOST_DEVICE inline void raise_abort(const ThreadGroup& threads, const Plan& plan,
                                            AbortReport report) {
  State& state = plan.state();
  if (threads.is_leader()) {
    state.aborted = 1;
    report.epoch = epoch_of(state.round);
    report.step = static_cast<int32_t>(state.step);
    plan.status().report = report;
    auto* shared = reinterpret_cast<int32_t*>(plan.own(&HeapLayout::report));
    SHUNTER_NO_UNROLL
    for (int word = sizeof(AbortReport) / 4 - 1; word >= 0; --word) {
      store_release(shared[word], reinterpret_cast<const int32_t*>(&report)[word]);
    }
    store_release(plan.status().aborted, 1U);
  }
  threads.sync();
  signal_local_ranks(threads, plan, Signal::kAbort, state.round);
  post_to_proxy(threads, plan, {Phase::kNone, 0}, [](int) { return LinkWrite{0, 0, -1}; });
}

/// What a rank waits for: a signal from some local ranks, a write over every link, or both.
struct Wait {
  int chunk = 0;
  bool in_combine = false;
  Signal signal = Signal::kNone;
  int first_local_rank = 0;
  int local_ranks = 0;
  Phase phase = Phase::kNone;
};

/// Whether a local rank has signalled an abort. Source `node_size` is the proxy, which speaks for other
/// nodes.
SHUNTER_HOST_DEVICE inline bool signalled_abort(const Plan& plan, int source, int32_t epoch) {
  if (source == plan.node_size)
    return plan.links > 0 && epoch_of(load_acquire(plan.arrivals[plan.abort_word()])) == epoch;
  const bool masked = plan.is_masked(plan.first_in_node() + source);
  return epoch_of(load_acquire(signal_from(plan, Signal::kAbort, source))) >= epoch && !masked;
}

/// Whether one of the local ranks that this thread checks, which may be this rank, signalled an abort before
/// the thread group's last read of their memory. A rank signals one before it reuses a buffer that another
/// may not have read yet.
SHUNTER_HOST_DEVICE inline bool aborted_while_reading(const ThreadGroup& threads, const Plan& plan) {
  bool abort_seen = false;
  for (const int local_rank : threads.strided(plan.node_size)) {
    // The three loads do not depend on each other, so their latencies overlap.
    const int32_t epoch = epoch_of(plan.state().round);
    const bool masked = plan.is_masked(plan.first_in_node() + local_rank);
    abort_seen |=
        epoch_of(load_after_reads(signal_from(plan, Signal::kAbort, local_rank))) >= epoch && !masked;
  }
  return abort_seen;
}

enum class Awaited : int32_t { kCame, kMovedOn, kAbort, kTimeout };

SHUNTER_HOST_DEVICE inline Awaited await_word(const Plan& plan, const uint64_t& word, uint64_t round,
                                              Stopwatch& stopwatch, int64_t timeout_ns) {
  constexpr int64_t kAbortPollNs = 500'000;
  SHUNTER_NO_UNROLL
  for (int64_t next_look = kAbortPollNs;;) {
    const uint64_t seen = load_acquire(word);
    if (seen >= round) return epoch_of(seen) == epoch_of(round) ? Awaited::kCame : Awaited::kMovedOn;
    const int64_t waited = stopwatch.elapsed_ns();
    if (waited > timeout_ns) return Awaited::kTimeout;
    if (waited > next_look) [[unlikely]] {
      next_look = waited + kAbortPollNs;
      SHUNTER_NO_UNROLL
      for (int source = 0; source <= plan.node_size; ++source) {
        if (signalled_abort(plan, source, epoch_of(round))) return Awaited::kAbort;
      }
    }
    pause_after(waited);
  }
}

/// Returns whether everything arrived. If it did not, or any rank signalled an abort, this rank has aborted.
SHUNTER_HOST_DEVICE inline bool await(const ThreadGroup& threads, const Plan& plan, const Wait& wait) {
  const State& state = plan.state();
  const uint64_t round = state.round + wait.chunk;
  const int64_t timeout_ns = state.step == state.first_step ? state.first_timeout_ns : plan.timeout_ns;
  int32_t* missing = threads.scratch + 1;
  for (const int word : threads.strided(kWaitScratch)) threads.scratch[word] = 0;
  threads.sync();

  Stopwatch stopwatch;
  const int words = wait.local_ranks + (wait.phase == Phase::kNone ? 0 : plan.links);
  for (const int i : threads.strided(words)) {
    const int link = i - wait.local_ranks;
    const int rank = link < 0 ? plan.first_in_node() + wait.first_local_rank + i : plan.peer_of(link);
    if (plan.is_masked(rank)) continue;
    const uint64_t& word = link < 0
                               ? signal_from(plan, wait.signal, wait.first_local_rank + i)
                               : plan.arrivals[plan.arrival_word(wait.phase, plan.slot_of(wait.chunk), link)];
    const Awaited outcome = await_word(plan, word, round, stopwatch, timeout_ns);
    if (outcome == Awaited::kCame) continue;
    if (outcome != Awaited::kMovedOn) set_bit(missing, rank);
    raise_to(threads.scratch[0], static_cast<int32_t>(outcome));
  }
  // A rank that was too late finds all that it waits for, and must still learn that the others have moved on.
  // The last threads check, because they had nothing to wait for, so that it costs no time.
  SHUNTER_NO_UNROLL
  for (int source = threads.size - 1 - threads.id; source <= plan.node_size; source += threads.size) {
    if (signalled_abort(plan, source, epoch_of(round)))
      raise_to(threads.scratch[0], static_cast<int32_t>(Awaited::kAbort));
  }
  threads.sync();
  if (threads.is_leader()) add_to(*plan.wait_counter, stopwatch.since_start_ns());

  const auto outcome = static_cast<Awaited>(threads.scratch[0]);
  if (outcome != Awaited::kCame) [[unlikely]] {
    AbortReport report{
        .cause = outcome == Awaited::kTimeout ? AbortReport::Cause::kTimeout : AbortReport::Cause::kAbort,
        .in_combine = wait.in_combine,
        .limit = static_cast<int32_t>(clamped<int64_t>(timeout_ns / 1'000'000, 0, INT32_MAX))};
    SHUNTER_NO_UNROLL
    for (int word = 0; word < kMaxRanks / 32; ++word) report.missing[word] = missing[word];
    raise_abort(threads, plan, report);
  }
  threads.sync();
  return outcome == Awaited::kCame;
}

}  // namespace shunter::comm
