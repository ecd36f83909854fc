#pragma once

#include <cstdint>
#include <span>

#include "engine/common/capacity.h"

namespace shunter {

/// What one DP rank's step has shown about drafts.
struct DraftOutlook {
  int sequences = 0;  // Those that sampled and go on.
  int pages = 0;      // The pages that they hold.
  int checked = 0;    // Those whose drafts the step verified.
  int accepted = 0;
  int drafting = 0;     // Those that have new drafts.
  double expected = 0;  // How many of the new drafts are likely to be right, by each sequence's own record.
};

/// How often one sequence's latest drafts were right, whether or not a step verified them.
class DraftRecord {
 public:
  void note(bool was_right) { precision_ += ((was_right ? 1.0F : 0.0F) - precision_) / 8; }
  /// The drafts that the next step to be planned is likely to accept, if the latest step has made some.
  [[nodiscard]] double expected_of(int drafts) const;

 private:
  float precision_ = 0.6F;
};

/// Decides whether the next step verifies drafts, for all DP ranks together. It does if the tokens that it
/// expects to gain outweigh the longer step that `Capacity::step_cost` predicts.
///
/// N-gram drafts are made in every step, and the host sees if they would have been right. So steps follow the
/// text, a few tokens late, as it starts and stops repeating. MTP drafts are too costly to make in vain, so
/// while they are off, a few steps now and then try them again.
class DraftPolicy {
 public:
  explicit DraftPolicy(const Capacity& capacity);

  [[nodiscard]] bool wants_drafts() const { return wants_drafts_; }
  /// Takes the outlook of each DP rank after a step.
  void update(std::span<const DraftOutlook> ranks);

 private:
  /// `most` has the largest counts of any DP rank, and `total` their sums.
  [[nodiscard]] bool pays(const DraftOutlook& most, const DraftOutlook& total) const;
  bool wants_mtp_drafts(const DraftOutlook& most, DraftOutlook total);

  Capacity capacity_;
  bool wants_drafts_;
  // These are for MTP. The sums forget a little in every step.
  double checked_ = 0;
  double accepted_ = 0;
  int64_t steps_ = 0;
  int64_t steps_off_ = 0;
};

}  // namespace shunter
