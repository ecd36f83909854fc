#pragma once

#include <optional>
#include <vector>

#include "engine/scheduler/step_plan.h"
#include "shunter/transfer_types.h"

namespace shunter {

/// A rank's totals since the start.
struct RankLoad {
  double wait_seconds = 0;
  std::vector<int64_t> expert_rows;  // [layers, local experts]
};

/// What one rank made in one step.
struct RunnerOutput {
  int32_t rank = 0;
  std::vector<Sampled> sampled;   // [rows x Capacity::samples_each]
  bool has_top_logprobs = false;  // Without them, only tokens and log-probabilities are encoded.
  int64_t experts_touched = 0;    // It is a total since the start.
  std::optional<RankLoad> load;
  PromptPredictions prompts;  // Only TP rank 0 fills it.
};

transfer::Bytes encode(const RunnerOutput& output);
RunnerOutput decode_runner_output(transfer::ByteView bytes);

}  // namespace shunter
