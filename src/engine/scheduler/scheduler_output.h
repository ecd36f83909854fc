#pragma once

#include <span>
#include <vector>

#include "engine/common/capacity.h"
#include "engine/kv_transfer/connector_messages.h"
#include "engine/scheduler/step_plan.h"
#include "model/prompt_rows.h"
#include "ops/collectives.h"
#include "shunter/transfer_types.h"

// What the engine loop tells the workers about a step. It holds no pointers, so it can go to another node.
namespace shunter {

/// A sequence that takes a slot in this step.
struct NewSequence {
  int32_t slot = 0;
  SamplingRow sampling;
  std::vector<int32_t> tokens;
  std::vector<LogitBias> biases;
  bool decodes = false;  // Its first span is one of decoding, so the device needs drafts for it.
};

/// The part of a Chunk that the workers need.
struct ScheduledRow {
  int32_t slot;
  int32_t token_count;
  int32_t length;
  int32_t samples;
  int32_t page_count;
  Snapshots snapshots;
  uint32_t mask_ticket;
};

/// One DP rank's step, for all its TP ranks. It has no rows if their experts only serve others' tokens.
struct SchedulerOutput {
  std::vector<NewSequence> new_sequences;
  std::vector<ScheduledRow> rows;
  std::vector<int32_t> new_pages;  // The pages that the rows reach for the first time, in order.
  std::vector<SlotMasks> masks;    // Those of other guided rows follow as LateMasks.
  std::vector<KvChunk> kv_chunks;
  std::vector<CopyId> awaited_copies;
  std::vector<TokenRun> score_runs;
  std::vector<TokenRun> logit_runs;  // These are not encoded: prompt logits need a single process.
  int32_t decode_count = 0;
  int32_t token_count = 0;
  // These are the same for every DP rank.
  int32_t decode_width = 1;
  int32_t most_decode_rows = 0;  // The most rows of any DP rank, or 0 unless all only decode and sample.
  DpMetadata dp_metadata;
};

/// Describes a step in which every DP rank only decodes. `rows` has the number of sequences of each.
DpMetadata decode_dp_metadata(std::span<const int> rows, int decode_width, const Capacity& capacity);

/// Returns one output for each of `plans`, which are by DP rank and may be null.
std::vector<SchedulerOutput> make_scheduler_outputs(std::span<const StepPlan* const> plans,
                                                    const Capacity& capacity);

transfer::Bytes encode(int32_t dp_rank, const SchedulerOutput& scheduled);
std::pair<int32_t, SchedulerOutput> decode_scheduler_output(transfer::ByteView bytes);
transfer::Bytes encode(const LateMasks& late);
LateMasks decode_late_masks(transfer::ByteView bytes);

}  // namespace shunter
