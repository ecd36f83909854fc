#pragma once

#include "base/numbers.h"
#include "comm/all_reduce/protocol/plan.h"
#include "comm/common/thread_group.h"

// The all-reduce's algorithms, for one lane. They decide which rows move and when. A back end supplies
// `Rows`:
//
// - share(token, offset) writes this rank's term for the token to every member's heap.
// - reduce(offset) sums a row over all members' heaps, and writes the sum to each.
// - fence_alias() orders `reduce` with other accesses to the same rows.
// - deliver(token, first, count, stride) sums rows of this rank's heap into the call's output.
namespace shunter::comm {

inline constexpr int64_t kAborted = -1;

/// Why the members aborted: a bit for each faulty member, and a cause in the upper half.
struct AbortWord {
  static constexpr uint64_t kLate = uint64_t{1} << 32;
  static constexpr uint64_t kLateForFirst = uint64_t{2} << 32;
  static constexpr uint64_t kUneven = uint64_t{3} << 32;

  static uint64_t cause(uint64_t abort_word) { return abort_word >> 32 << 32; }
};

/// What a lane writes to its peers at a barrier: the barrier's number in the top byte, and its token count
/// below. Members are never more than one barrier apart, so eight bits will do, and every run wraps them. No
/// value of the data itself serves as a flag.
struct BarrierFlag {
  SHUNTER_HOST_DEVICE static uint64_t of(int64_t number, int tokens) {
    return static_cast<uint64_t>(number) << 56 | static_cast<uint64_t>(tokens);
  }
  /// Returns how many barriers `theirs` is ahead of `mine`: -1, 0 or 1.
  SHUNTER_HOST_DEVICE static int lead(uint64_t theirs, uint64_t mine) {
    return static_cast<int8_t>((theirs >> 56) - (mine >> 56));
  }
};

class Lane {
 public:
  SHUNTER_HOST_DEVICE Lane(const ThreadGroup& threads, const ReducePlan& plan, const ReduceCall& call,
                           int lane)
      : threads_(threads),
        plan_(plan),
        call_(call),
        lane_(lane),
        tokens_(call.partial.tokens),
        barrier_count_(plan.barrier_counts.in(plan.heap())[lane]) {}

  template <typename Rows>
  SHUNTER_HOST_DEVICE void one_shot(Rows& rows) {
    if (!try_one_shot(rows)) [[unlikely]]
      invalidate(1);
  }

  /// The terms are in the buffers, and the sums take their place.
  template <typename Rows>
  SHUNTER_HOST_DEVICE void two_shot(Rows& rows) {
    if (!try_two_shot(rows)) [[unlikely]]
      invalidate(plan_.members);
  }

 private:
  static constexpr int64_t kAbortPollNs = 500'000;

  /// A member that has aborted writes to no inbox again, so even one that is late gets the right sums.
  template <typename Rows>
  SHUNTER_HOST_DEVICE bool try_one_shot(Rows& rows) {
    if (barrier_count_ == kAborted) return false;
    const Strided tokens{lane_, tokens_, plan_.lanes};
    for (const int token : tokens)
      rows.share(token, plan_.inbox_row(barrier_count_ + 1, plan_.member, token));
    if (!barrier(/*abort_seen=*/false)) return false;
    threads_.launch_dependents();
    for (const int token : tokens)
      rows.deliver(token, plan_.inbox_row(barrier_count_, 0, token), plan_.members, plan_.inbox_bytes());
    return true;
  }

  /// A member that has aborted goes on to overwrite its buffer, though its barrier flag still stands. So a
  /// lane checks for an abort before it touches the others' buffers, and again before it publishes its sums.
  template <typename Rows>
  SHUNTER_HOST_DEVICE bool try_two_shot(Rows& rows) {
    // This load comes before the count is needed, so that the two overlap.
    const bool abort_seen = sees_abort();
    if (barrier_count_ == kAborted || !barrier(abort_seen)) return false;
    const int first = lane_ * plan_.members;
    const int stride = plan_.lanes * plan_.members;
    rows.fence_alias();
    for (const int token : Strided{first + plan_.member, tokens_, stride})
      rows.reduce(plan_.buffer_row(token));
    rows.fence_alias();
    threads_.sync();
    if (!barrier(sees_abort())) return false;
    rows.fence_alias();
    threads_.launch_dependents();
    const bool in_place = call_.out == plan_.buffer.in(plan_.heap());
    for (const int run : Strided{first, in_place ? 0 : tokens_, stride}) {
      for (int token = run; token < run + plan_.members && token < tokens_; ++token)
        rows.deliver(token, plan_.buffer_row(token), 1, 0);
    }
    return true;
  }

  /// Makes every output of this lane's tokens NaN. The lanes take turns at runs of `length` tokens.
  SHUNTER_HOST_DEVICE void invalidate(int length) const {
    threads_.sync();  // The output may be the buffer, which must not change before the abort is published.
    for (const int first : Strided{lane_ * length, tokens_, plan_.lanes * length}) {
      const auto fill = [&](void* rows, int64_t row_bytes) {
        if (rows != nullptr)
          fill_with_nan(threads_, rows, first * row_bytes, clamped(tokens_ - first, 0, length) * row_bytes);
      };
      fill(call_.out, plan_.row_bytes);
      fill(call_.norm.residual, plan_.row_bytes);
      fill(call_.norm.out, plan_.row_bytes);
      fill(call_.norm.codes, plan_.hidden);
      fill(call_.norm.scales, int64_t{4} * ceil_div(plan_.hidden, kScaleBlock));
    }
  }

  /// Only the threads that write barrier flags check.
  [[nodiscard]] SHUNTER_HOST_DEVICE bool sees_abort() const {
    return threads_.id < plan_.members && load_after_reads(*plan_.abort_word.in(plan_.heap())) != 0;
  }

  [[nodiscard]] SHUNTER_HOST_DEVICE uint64_t* flags_in(int member) const {
    return plan_.flags.in(plan_.heaps[member]) + lane_ * kMaxReduceSize;
  }

  /// Publishes the thread group's writes to its peers, and waits for theirs. Returns false if the lane
  /// aborted, as it does at once if `abort_seen` is true in any thread.
  SHUNTER_HOST_DEVICE bool barrier(bool abort_seen) {
    const uint64_t mine = BarrierFlag::of(++barrier_count_, tokens_);
    threads_.sync();
    for (const int member : threads_.strided(abort_seen ? 0 : plan_.members))
      store_release(flags_in(member)[plan_.member], mine);
    Stopwatch stopwatch;
    bool failed = abort_seen;
    for (const int member : threads_.strided(plan_.members))
      failed = failed || !await(member, mine, stopwatch);
    failed = threads_.any(failed);
    if (!threads_.is_leader()) return !failed;
    if (lane_ == 0) add_to(*plan_.wait_counter, stopwatch.since_start_ns());
    if (failed) raise_abort(mine);
    plan_.barrier_counts.in(plan_.heap())[lane_] = failed ? kAborted : barrier_count_;
    return !failed;
  }

  [[nodiscard]] SHUNTER_HOST_DEVICE bool is_first_call() const {
    return *static_cast<volatile int64_t*>(plan_.barrier_counts.in(plan_.heap())) == 0;
  }

  /// Returns whether `member` reached the barrier with the same token count. One that is ahead has compared
  /// the counts itself.
  [[nodiscard]] SHUNTER_HOST_DEVICE bool await(int member, uint64_t mine, Stopwatch& stopwatch) const {
    for (int64_t next_look = kAbortPollNs;;) {
      const uint64_t theirs = load_acquire(flags_in(plan_.member)[member]);
      if (BarrierFlag::lead(theirs, mine) >= 0) return theirs == mine || BarrierFlag::lead(theirs, mine) > 0;
      const int64_t waited = stopwatch.elapsed_ns();
      if (waited > next_look) {
        next_look = waited + kAbortPollNs;
        if (load_acquire(*plan_.abort_word.in(plan_.heap())) != 0) return false;
        if (waited > (is_first_call() ? plan_.first_timeout_ns : plan_.timeout_ns)) return false;
      }
      pause_after(waited);
    }
  }

  /// The first member to abort tells all the others why, so that one that was late does not name them. The
  /// rest repeat it, since the first may be frozen before it has told all.
  SHUNTER_HOST_DEVICE void raise_abort(uint64_t mine) const {
    uint64_t abort_word = load_acquire(*plan_.abort_word.in(plan_.heap()));
    if (abort_word == 0) {
      uint64_t late = 0;
      uint64_t uneven = 0;
      for (int member = 0; member < plan_.members; ++member) {
        const uint64_t theirs = load_acquire(flags_in(plan_.member)[member]);
        if (BarrierFlag::lead(theirs, mine) < 0) late |= uint64_t{1} << member;
        if (BarrierFlag::lead(theirs, mine) == 0 && theirs != mine) uneven |= uint64_t{1} << member;
      }
      abort_word = uneven != 0 ? AbortWord::kUneven | uneven | uint64_t{1} << plan_.member
                               : (is_first_call() ? AbortWord::kLateForFirst : AbortWord::kLate) | late;
    }
    for (int member = 0; member < plan_.members; ++member) {
      uint64_t& word = *plan_.abort_word.in(plan_.heaps[member]);
      if (load_acquire(word) == 0) store_release(word, abort_word);
    }
    if (load_acquire(*plan_.host_abort_word) == 0) store_release(*plan_.host_abort_word, abort_word);
  }

  ThreadGroup threads_;
  const ReducePlan& plan_;
  const ReduceCall& call_;
  int lane_;
  int tokens_;
  int64_t barrier_count_;
};

}  // namespace shunter::comm
