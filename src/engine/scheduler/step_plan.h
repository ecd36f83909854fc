#pragma once

#include <cstdint>
#include <vector>

#include "engine/scheduler/sequence.h"

namespace shunter {

/// One sequence's share of a step.
struct Chunk {
  Sequence* sequence;
  int token_count;
  int length;       // As in Span, if no draft in flight is accepted.
  bool samples;     // It reaches the sequence's last token.
  bool new_slot;    // The device does not have the sequence's tokens and biases yet.
  int known_pages;  // Of the sequence's table: those that earlier steps reached, and those that this may.
  int page_count;
  Snapshots snapshots;
  int first_logit;  // The first position that returns prompt logits.
  int logit_count;
  int mask_count;  // Of the sequence's masks: those that this step uses.
};

struct StepPlan {
  std::vector<Chunk> chunks;
  int decode_count = 0;  // As in Batch.
  int token_count = 0;
  int logit_count = 0;  // Without those that are only scored.
};

/// An entry in one list or the other for each position that a plan's chunks ask for, in order.
struct PromptPredictions {
  std::vector<std::vector<float>> logits;
  std::vector<Sampled> scores;
};

struct StepResult {
  std::vector<std::vector<Sampled>> sampled;  // By replica: `samples_each` for each chunk of its plan.
  int64_t experts_touched = 0;                // Since the start.
  std::vector<PromptPredictions> prompts;     // By replica. An executor without any may leave it empty.
};

}  // namespace shunter
