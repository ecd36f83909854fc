#include "engine/scheduler/scheduler_output.h"

#include <algorithm>

#include "base/integers.h"
#include "engine/common/serialization.h"

namespace shunter {
namespace {

/// A prefiller sends the pages that `chunk` completes, and with the first chunk those that it had cached.
KvChunk kv_chunk_of(const Chunk& chunk, int first_wanted) {
  const Sequence& sequence = *chunk.sequence;
  const bool last = chunk.length == sequence.known_length() - 1;
  const int first =
      std::max(first_wanted, chunk.new_slot ? 0 : (chunk.length - chunk.token_count) / kPageTokens);
  const int end = std::max(first, last ? ceil_div(chunk.length, kPageTokens) : chunk.length / kPageTokens);
  const auto pages = sequence.kv.pages.begin();
  return {sequence.transfer_id,
          sequence.kv.slot,
          first,
          {pages + first, pages + end},
          last ? chunk.length : 0,
          sequence.cached_prompt_tokens.value_or(0),
          sequence.kv.transferred_snapshot.row};
}

/// Most rows need only their chunk, and leave their sequence out of the CPU's cache.
void add_row(SchedulerOutput& scheduled, const Chunk& chunk) {
  const Sequence& sequence = *chunk.sequence;
  scheduled.token_count += chunk.token_count;
  if (chunk.logit_count > 0) {
    const int to_end = chunk.length - chunk.first_logit;
    (sequence.scores_prompt ? scheduled.score_runs : scheduled.logit_runs)
        .push_back({.first = scheduled.token_count - to_end,
                    .count = chunk.logit_count,
                    .span = static_cast<int32_t>(scheduled.rows.size()),
                    .tokens_after = to_end - chunk.logit_count});
  }
  if (chunk.new_slot)
    scheduled.new_sequences.push_back({chunk.slot, sequence.sampling, sequence.text.tokens(), sequence.biases,
                                       std::ssize(scheduled.rows) < scheduled.decode_count});
  scheduled.rows.push_back({chunk.slot, chunk.token_count, chunk.length, chunk.samples, chunk.page_count,
                            chunk.snapshots, chunk.mask_ticket});
  for (int page = chunk.known_pages; page < chunk.page_count; ++page)
    scheduled.new_pages.push_back(sequence.kv.pages[page]);
  if (chunk.sends_kv) scheduled.kv_chunks.push_back(kv_chunk_of(chunk, sequence.reservation->first_page));
}

/// Lists the fields once, for a Writer or a Reader.
void visit_scheduler_output(auto& fields, auto& scheduled) {
  fields(scheduled.rows, scheduled.new_pages, scheduled.awaited_copies, scheduled.score_runs,
         scheduled.decode_count, scheduled.token_count, scheduled.decode_width, scheduled.most_decode_rows,
         scheduled.dp_metadata.tokens, scheduled.dp_metadata.prefill_mode, scheduled.dp_metadata.spans,
         scheduled.dp_metadata.micro_batch_tokens);
  fields.each(scheduled.new_sequences,
              [&](auto& one) { fields(one.slot, one.sampling, one.tokens, one.biases, one.decodes); });
  fields.each(scheduled.masks, [&](auto& one) { visit_masks(fields, one); });
  fields.each(scheduled.kv_chunks, [&](auto& one) {
    fields(one.transfer_id, one.slot, one.first_page, one.pages, one.final_length, one.cached_tokens,
           one.snapshot_row);
  });
}

}  // namespace

DpMetadata decode_dp_metadata(std::span<const int> rows, int decode_width, const Capacity& capacity) {
  const int64_t width = decode_width;
  const int most = std::ranges::max(rows);
  const bool micro_batched =
      capacity.micro_batch_threshold > 0 && most > 1 && most * width >= capacity.micro_batch_threshold;
  DpMetadata dp_metadata;
  for (const int count : rows) {
    dp_metadata.spans += count;
    dp_metadata.tokens += count * width;
    if (micro_batched) dp_metadata.micro_batch_tokens += ceil_div(count, 2) * width;
  }
  return dp_metadata;
}

std::vector<SchedulerOutput> make_scheduler_outputs(std::span<const StepPlan* const> plans,
                                                    const Capacity& capacity) {
  std::vector<SchedulerOutput> scheduler_outputs(plans.size());
  DpMetadata dp_metadata;
  std::vector<int> rows(plans.size());
  bool only_decodes = true;
  int decode_width = 1;
  for (size_t dp_rank = 0; dp_rank < plans.size(); ++dp_rank) {
    const StepPlan* plan = plans[dp_rank];
    if (plan == nullptr) continue;
    SchedulerOutput& scheduled = scheduler_outputs[dp_rank];
    scheduled.decode_count = plan->decode_count;
    decode_width = plan->decode_width;
    scheduled.masks = plan->masks;
    scheduled.awaited_copies = plan->awaited_copies;
    scheduled.rows.reserve(plan->chunks.size());
    for (const Chunk& chunk : plan->chunks) add_row(scheduled, chunk);
    dp_metadata.tokens += plan->token_count;
    dp_metadata.spans += rows[dp_rank] = static_cast<int>(plan->chunks.size());
    dp_metadata.prefill_mode =
        dp_metadata.prefill_mode || plan->token_count > capacity.sequences * capacity.decode_width();
    only_decodes = only_decodes && plan->decode_count == rows[dp_rank] && plan->logit_count == 0 &&
                   scheduled.score_runs.empty();
  }
  if (only_decodes) dp_metadata = decode_dp_metadata(rows, decode_width, capacity);
  for (SchedulerOutput& scheduled : scheduler_outputs) {
    scheduled.decode_width = decode_width;
    scheduled.most_decode_rows = only_decodes ? std::ranges::max(rows) : 0;
    scheduled.dp_metadata = dp_metadata;
  }
  return scheduler_outputs;
}

Bytes encode(int32_t dp_rank, const SchedulerOutput& scheduled) {
  Writer fields;
  fields(dp_rank);
  visit_scheduler_output(fields, scheduled);
  return fields.take();
}

std::pair<int32_t, SchedulerOutput> decode_scheduler_output(ByteView bytes) {
  Reader fields(bytes);
  std::pair<int32_t, SchedulerOutput> addressed;
  fields(addressed.first);
  visit_scheduler_output(fields, addressed.second);
  return addressed;
}

Bytes encode(const LateMasks& late) {
  Writer fields;
  fields(late.dp_rank);
  visit_masks(fields, late.row);
  return fields.take();
}

LateMasks decode_late_masks(ByteView bytes) {
  Reader fields(bytes);
  LateMasks late;
  fields(late.dp_rank);
  visit_masks(fields, late.row);
  return late;
}

}  // namespace shunter
