#pragma once

#include <cstdint>
#include <vector>

#include "engine/scheduler/sequence.h"

namespace shunter {

/// One sequence's share of a step.
struct Chunk {
  Sequence* sequence;
  int slot;
  int token_count;
  int length;           // The sequence's length with this chunk, if no draft in flight is accepted.
  bool samples;         // The chunk reaches the sequence's last token, and a token is drawn.
  bool new_slot;        // The device does not have the sequence's tokens and biases yet.
  int known_pages;      // How many of the sequence's pages earlier steps reached.
  int page_count;       // How many this step may reach.
  Snapshots snapshots;  // A decoding chunk has at most one to write, and only if it passes its length.
  int first_logit;      // The first position that returns prompt logits.
  int logit_count;
  uint32_t mask_ticket;  // It is 0 unless the chunk samples under masks.
  bool sends_kv;         // A prefiller sends what the chunk computes.
};

/// One DP rank's step. It points at the scheduler's sequences, so the workers get a SchedulerOutput instead.
struct StepPlan {
  std::vector<Chunk> chunks;
  std::vector<SlotMasks> masks;        // The masks that had come when the step was planned.
  std::vector<CopyId> awaited_copies;  // No layer may run until these are done with its cache.
  int late_mask_rows = 0;              // The chunks whose masks had not.
  int decode_count = 0;                // This many leading chunks decode.
  int decode_width = 1;                // The tokens of each of those.
  int token_count = 0;
  int logit_count = 0;  // The rows of prompt logits, without the positions that are only scored.
};

/// Each prompt position that a plan's chunks ask about has an entry in one of these lists, in order.
struct PromptPredictions {
  std::vector<std::vector<float>> logits;
  std::vector<Sampled> scores;
};

/// What all DP ranks made in one step.
struct StepResult {
  std::vector<std::vector<Sampled>> sampled;  // [DP rank][chunks x Capacity::samples_each]
  int64_t experts_touched = 0;                // It is a total since the start.
  std::vector<PromptPredictions> prompts;     // [DP rank], or empty if there are none.
};

}  // namespace shunter
