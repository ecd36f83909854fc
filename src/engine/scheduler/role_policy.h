#pragma once

#include <memory>

#include "engine/kv_cache/kv_cache_manager.h"
#include "engine/scheduler/scheduler_connector.h"

namespace shunter {

/// The sequences that hold cache.
struct AdmittedLoad {
  int sequences = 0;
  int prompts = 0;            // Those that have a prompt to compute here before they decode.
  int64_t prompt_tokens = 0;  // What is left of those prompts.
};

/// The decisions in which a prefiller and a decoder differ from an engine that does both. This base class is
/// that combined engine's policy.
class RolePolicy {
 public:
  virtual ~RolePolicy() = default;

  virtual void on_arrival(Sequence& /*sequence*/) {}

  /// Whether sequences are admitted before a step is planned, and not into the tokens that it has left.
  [[nodiscard]] virtual bool admits_before_step() const { return false; }
  /// If this is false for a queued sequence, those behind it may pass.
  virtual bool may_admit(Sequence& /*sequence*/, int64_t /*finished_steps*/) { return true; }
  /// Tightens the limits under which `sequence` gets its cache, beside those that are `admitted`.
  virtual void tighten_limits(AllocationLimits& /*limits*/, const Sequence& /*sequence*/,
                              const AdmittedLoad& /*admitted*/) const {}
  /// Returns the state of a sequence that has just got its cache.
  virtual SequenceState on_admitted(Sequence& /*sequence*/) { return SequenceState::kRunning; }

  /// Returns the state of a sequence that has not ended, after its KV transfer has finished.
  [[nodiscard]] virtual SequenceState after_transfer(const Sequence& sequence, bool /*complete*/) const {
    return sequence.state();
  }
  /// Tells the engine's caller that a request has failed.
  virtual void report_failure(const Sequence& sequence, const char* cause, std::vector<Output>& outputs) {
    outputs.push_back({.request = sequence.id, .token = -1, .finish = FinishReason::kError, .error = cause});
  }
};

/// `cache` and `connector` must outlive the policy.
std::unique_ptr<RolePolicy> make_role_policy(const KvTransferSettings& settings, const Capacity& capacity,
                                             const KvCacheManager& cache, SchedulerConnector& connector);

}  // namespace shunter
