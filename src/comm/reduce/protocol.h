#pragma once

#include "comm/protocol/team.h"
#include "comm/reduce/plan.h"

// The all-reduce's forms, for one lane. They decide which rows move and when. A back end supplies `Rows`:
//
//   share(token, offset)                 writes this rank's term for the token to every member's heap
//   reduce(offset)                       sums a row over all members' heaps, and writes the sum to all of
//   them cross_alias()                        orders `reduce` with other accesses to the same rows
//   deliver(token, first, count, stride) sums rows of this rank's heap into the call's output
namespace shunter::comm {

inline constexpr int64_t kGaveUp = -1;

/// Why the members gave up: a bit for each that is to blame, and a cause.
struct Alarm {
  static constexpr uint64_t kLate = uint64_t{1} << 32;
  static constexpr uint64_t kLateForFirst = uint64_t{2} << 32;
  static constexpr uint64_t kUneven = uint64_t{3} << 32;

  static uint64_t cause(uint64_t alarm) { return alarm >> 32 << 32; }
};

/// What a lane tells its counterparts: its tokens, below its meeting's number. No value of the data means
/// anything. Members are never more than one meeting apart, so eight bits will do, and every run wraps them.
struct Arrival {
  SHUNTER_HOST_DEVICE static uint64_t of(int64_t meeting, int tokens) {
    return static_cast<uint64_t>(meeting) << 56 | static_cast<uint64_t>(tokens);
  }
  /// -1, 0 or 1.
  SHUNTER_HOST_DEVICE static int lead(uint64_t theirs, uint64_t mine) {
    return static_cast<int8_t>((theirs >> 56) - (mine >> 56));
  }
};

class Lane {
 public:
  SHUNTER_HOST_DEVICE Lane(const Team& team, const ReducePlan& plan, int lane, int tokens)
      : team_(team), plan_(plan), lane_(lane), tokens_(tokens), met_(plan.meetings.in(plan.heap())[lane]) {}

  template <typename Rows>
  SHUNTER_HOST_DEVICE void one_shot(Rows& rows) {
    if (met_ == kGaveUp) return;
    const Strided tokens{lane_, tokens_, plan_.lanes};
    for (const int token : tokens) rows.share(token, plan_.inbox_row(met_ + 1, plan_.member, token));
    if (!meet()) return;
    team_.admit_next_stage();
    for (const int token : tokens)
      rows.deliver(token, plan_.inbox_row(met_, 0, token), plan_.members, plan_.inbox_bytes());
  }

  /// The terms are in the buffers, and the sums take their place. With `in_place` they stay there.
  template <typename Rows>
  SHUNTER_HOST_DEVICE void two_shot(Rows& rows, bool in_place) {
    if (met_ == kGaveUp || !meet()) return;
    const int first = lane_ * plan_.members;
    const int stride = plan_.lanes * plan_.members;
    rows.cross_alias();
    for (const int token : Strided{first + plan_.member, tokens_, stride})
      rows.reduce(plan_.buffer_row(token));
    rows.cross_alias();
    if (!meet()) return;
    rows.cross_alias();
    team_.admit_next_stage();
    for (const int run : Strided{first, in_place ? 0 : tokens_, stride}) {
      for (int token = run; token < run + plan_.members && token < tokens_; ++token)
        rows.deliver(token, plan_.buffer_row(token), 1, 0);
    }
  }

 private:
  static constexpr int64_t kAlarmPeriodNs = 500'000;

  [[nodiscard]] SHUNTER_HOST_DEVICE uint64_t* flags_in(int member) const {
    return plan_.flags.in(plan_.heaps[member]) + lane_ * kMaxReduceSize;
  }

  /// Publishes the team's writes to its counterparts, and waits for theirs. False if it gave up.
  SHUNTER_HOST_DEVICE bool meet() {
    const uint64_t mine = Arrival::of(++met_, tokens_);
    team_.sync();
    for (const int member : team_.share(plan_.members)) store_release(flags_in(member)[plan_.member], mine);
    Stopwatch stopwatch;
    bool failed = false;
    for (const int member : team_.share(plan_.members)) failed = failed || !await(member, mine, stopwatch);
    failed = team_.any(failed);
    if (!team_.leads()) return !failed;
    if (lane_ == 0) add_to(*plan_.wait_counter, stopwatch.since_start_ns());
    if (failed) give_up(mine);
    plan_.meetings.in(plan_.heap())[lane_] = failed ? kGaveUp : met_;
    return !failed;
  }

  [[nodiscard]] SHUNTER_HOST_DEVICE bool is_first_call() const {
    return *static_cast<volatile int64_t*>(plan_.meetings.in(plan_.heap())) == 0;
  }

  /// A member that is ahead has compared the tokens itself.
  [[nodiscard]] SHUNTER_HOST_DEVICE bool await(int member, uint64_t mine, Stopwatch& stopwatch) const {
    for (int64_t next_look = kAlarmPeriodNs;;) {
      const uint64_t theirs = load_acquire(flags_in(plan_.member)[member]);
      if (Arrival::lead(theirs, mine) >= 0) return theirs == mine || Arrival::lead(theirs, mine) > 0;
      const int64_t waited = stopwatch.elapsed_ns();
      if (waited > next_look) {
        next_look = waited + kAlarmPeriodNs;
        if (load_acquire(*plan_.alarm.in(plan_.heap())) != 0) return false;
        if (waited > (is_first_call() ? plan_.first_timeout_ns : plan_.timeout_ns)) return false;
      }
      pause_after(waited);
    }
  }

  /// The first to give up tells all members why, so that one that was late does not blame the others.
  SHUNTER_HOST_DEVICE void give_up(uint64_t mine) const {
    uint64_t alarm = load_acquire(*plan_.alarm.in(plan_.heap()));
    if (alarm == 0) {
      uint64_t late = 0;
      uint64_t uneven = 0;
      for (int member = 0; member < plan_.members; ++member) {
        const uint64_t theirs = load_acquire(flags_in(plan_.member)[member]);
        if (Arrival::lead(theirs, mine) < 0) late |= uint64_t{1} << member;
        if (Arrival::lead(theirs, mine) == 0 && theirs != mine) uneven |= uint64_t{1} << member;
      }
      alarm = uneven != 0 ? Alarm::kUneven | uneven | uint64_t{1} << plan_.member
                          : (is_first_call() ? Alarm::kLateForFirst : Alarm::kLate) | late;
      for (int member = 0; member < plan_.members; ++member)
        store_release(*plan_.alarm.in(plan_.heaps[member]), alarm);
    }
    if (load_acquire(*plan_.verdict) == 0) store_release(*plan_.verdict, alarm);
  }

  Team team_;
  const ReducePlan& plan_;
  int lane_;
  int tokens_;
  int64_t met_;
};

}  // namespace shunter::comm
