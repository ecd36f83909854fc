#pragma once

#include <span>
#include <vector>

#include "engine/common/capacity.h"
#include "engine/kv_transfer/connector_messages.h"
#include "engine/scheduler/step_plan.h"
#include "model/prompt_rows.h"
#include "ops/collectives.h"
#include "shunter/transfer_types.h"

// What the engine's thread and the ranks tell each other about a step. It points at nothing, so it can go to
// another node.
namespace shunter {

/// A sequence that takes a slot.
struct NewSequence {
  int32_t slot = 0;
  SamplingRow sampling;
  std::vector<int32_t> tokens;
  std::vector<LogitBias> biases;
};

/// As in Chunk.
struct ScheduledRow {
  int32_t slot;
  int32_t token_count;
  int32_t length;
  int32_t samples;
  int32_t page_count;
  Snapshots snapshots;
  int32_t mask_count;
};

/// For all ranks of one replica. It has no rows if that replica only serves the others' tokens.
struct SchedulerOutput {
  std::vector<NewSequence> new_sequences;
  std::vector<ScheduledRow> rows;
  std::vector<int32_t> new_pages;  // Those that the rows reach for the first time, in order.
  TokenMasks masks;                // Of the rows, in order.
  std::vector<KvChunk> kv_chunks;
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
std::vector<SchedulerOutput> make_scheduler_outputs(std::span<const StepPlan* const> plans,
                                                    const Capacity& capacity);

transfer::Bytes encode(int32_t dp_rank, const SchedulerOutput& scheduled);
std::pair<int32_t, SchedulerOutput> decode_scheduler_output(transfer::ByteView bytes);

}  // namespace shunter
