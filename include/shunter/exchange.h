#pragma once

#include <span>

#include "shunter/exchange_types.h"
#include "shunter/group.h"

namespace shunter::comm {

/// Takes each token to the ranks of its experts, and brings the results back.
///
/// Every rank calls the four halves in order, from one thread at a time. On a GPU they only queue kernels, so
/// a whole step can be captured in a CUDA graph, and nothing runs between the halves. Each half must be
/// ordered after the one before it, by one stream or by events. For two batches in flight, use two exchanges.
///
/// A bad argument throws InvalidInput, and the call has no effect. What only the device can see is thrown by
/// `check`, which `combine_receive` also calls when it has queued its work.
class Exchange {
 public:
  /// Every rank of the group constructs it together. If one fails, or their options differ, all throw.
  Exchange(const Group& group, const ExchangeOptions& options);
  /// Waits for this rank's kernels and writes, but not for other ranks.
  ~Exchange();
  Exchange(const Exchange&) = delete;
  Exchange& operator=(const Exchange&) = delete;

  [[nodiscard]] const ExchangeOptions& options() const;
  /// L. The last ranks may have fewer experts, and the rest of theirs get no rows.
  [[nodiscard]] int local_experts() const;
  [[nodiscard]] int64_t max_rows() const;
  /// [max_rows, H] of ACT, for the experts' output. It is the caller's from `dispatch_receive` to
  /// `combine_send`.
  [[nodiscard]] void* results() const;
  [[nodiscard]] BufferSizes buffer_sizes() const;

  /// In prefill mode, `tokens` is read until `dispatch_receive` has run. If the last dispatch was received
  /// but never combined, a barrier takes the place of its combine. A graph has one only if it was due at
  /// capture, and a replay that lacks it is a RankFailure.
  void dispatch_send(const Tokens& tokens, StreamHandle stream = nullptr);
  /// Optional, between the halves of dispatch, for sizing its output. It blocks, so it cannot be captured.
  Arrivals wait_for_counts(StreamHandle stream = nullptr);
  /// More rows than fit are a RankFailure on every rank.
  void dispatch_receive(const ExpertRows& rows, StreamHandle stream = nullptr);
  void combine_send(const Results& results, StreamHandle stream = nullptr);
  void combine_receive(const Combined& combined, StreamHandle stream = nullptr);

  /// Throws what the work that has run so far found. It does not wait for the stream.
  /// InvalidInput comes once: an expert id or a live count was out of range, and its tokens' output is NaN.
  /// RankFailure comes until `mask`. Meanwhile queued steps wait for no one, deliver no rows and output NaN.
  void check();
  /// Throws only the RankFailure. Any thread may call it at any time, so one can watch over replayed graphs.
  void check_ranks();
  /// Starts afresh without `ranks`, for good. All other ranks call it with the same list, which may be empty;
  /// it waits for its stream and up to 6 s for silent nodes, but not for their calls. A masked rank's experts
  /// add nothing to a sum, and the tokens that it would send for its replicas are NaN. Captured graphs stay
  /// valid. In prefill mode, a node that has a masked rank is cut off from the other nodes.
  void mask(std::span<const int> ranks, StreamHandle stream = nullptr);
  [[nodiscard]] std::vector<int> masked() const;

  /// How long the steps that have run so far waited for other ranks. It blocks for one small copy.
  [[nodiscard]] Seconds waited() const;
  /// The kernels, the proxy's work and the writes of the last `timeline_steps`. It waits for the stream.
  [[nodiscard]] std::vector<TimelineEvent> timeline(StreamHandle stream = nullptr);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

/// A JSON trace that Perfetto opens, from each rank's timeline.
std::string perfetto_trace(std::span<const std::vector<TimelineEvent>> by_rank);

}  // namespace shunter::comm
