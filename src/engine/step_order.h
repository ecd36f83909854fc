#pragma once

#include <optional>
#include <span>
#include <vector>

#include "engine/capacity.h"
#include "engine/executor.h"
#include "model/prompt_rows.h"
#include "ops/collectives.h"
#include "shunter/transfer_types.h"

// What the engine's thread and the ranks tell each other about a step. It points at nothing, so it can go to
// another node.
namespace shunter {

/// A sequence that takes a slot.
struct Admission {
  int32_t slot = 0;
  SamplingRow sampling;
  std::vector<int32_t> tokens;
  std::vector<LogitBias> biases;
};

/// As in Chunk.
struct OrderRow {
  int32_t slot;
  int32_t token_count;
  int32_t length;
  int32_t samples;
  int32_t page_count;
  Snapshots snapshots;
  int32_t mask_count;
};

/// For all ranks of one replica. It has no rows if that replica only serves the others' tokens.
struct StepOrder {
  std::vector<Admission> admissions;
  std::vector<OrderRow> rows;
  std::vector<int32_t> new_pages;  // Those that the rows reach for the first time, in order.
  TokenMasks masks;                // Of the rows, in order.
  std::vector<Shipment> shipments;
  std::vector<TokenRun> score_runs;
  std::vector<TokenRun> logit_runs;  // This and the logits themselves stay within one process.
  int32_t decode_count = 0;
  int32_t token_count = 0;
  // These are the same for every replica.
  int32_t most_decode_rows = 0;  // Of any replica, or 0 unless all only decode and sample.
  DpMetadata dp_metadata;
};

/// Of a step in which every replica only decodes, with these numbers of rows.
DpMetadata decode_dp_metadata(std::span<const int> rows, const Capacity& capacity);

/// One order for each of `plans`, which are by replica and may be null.
std::vector<StepOrder> orders_for(std::span<const StepPlan* const> plans, const Capacity& capacity);

/// A rank's totals since the start.
struct RankLoad {
  double wait_seconds = 0;
  std::vector<int64_t> expert_rows;  // [layers, local experts]
};

struct StepReport {
  int32_t rank = 0;
  std::vector<Sampled> sampled;  // As in StepResult.
  bool has_top_logprobs = false;
  int64_t experts_touched = 0;  // Since the start.
  std::optional<RankLoad> load;
  PromptPredictions prompts;  // Only from a replica's first rank.
};

transfer::Bytes encode(int32_t replica, const StepOrder& order);
transfer::Bytes encode(const StepReport& report);
std::pair<int32_t, StepOrder> decode_order(transfer::ByteView bytes);
StepReport decode_report(transfer::ByteView bytes);

}  // namespace shunter
