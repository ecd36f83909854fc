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

struct RunnerOutput {
  int32_t rank = 0;
  std::vector<Sampled> sampled;  // As in StepResult.
  bool has_top_logprobs = false;
  int64_t experts_touched = 0;  // Since the start.
  std::optional<RankLoad> load;
  PromptPredictions prompts;  // Only from a replica's first rank.
};

transfer::Bytes encode(const RunnerOutput& output);
RunnerOutput decode_runner_output(transfer::ByteView bytes);

}  // namespace shunter
