#include "engine/step_order.h"

#include <algorithm>

#include "base/integers.h"
#include "engine/nodes/fields.h"

namespace shunter {
namespace {

/// The pages that `chunk` completes, and with the first chunk those that were cached here.
Shipment shipment_of(const Chunk& chunk, int first_wanted) {
  const Sequence& sequence = *chunk.sequence;
  const bool last = chunk.length == sequence.known_length() - 1;
  const int first =
      std::max(first_wanted, chunk.new_slot ? 0 : (chunk.length - chunk.token_count) / kPageTokens);
  const int end = std::max(first, last ? ceil_div(chunk.length, kPageTokens) : chunk.length / kPageTokens);
  const auto pages = sequence.table.pages.begin();
  return {sequence.ticket, sequence.slot, first, {pages + first, pages + end}, last ? chunk.length : 0};
}

void add_row(StepOrder& order, const Chunk& chunk, const Capacity& capacity) {
  const Sequence& sequence = *chunk.sequence;
  order.token_count += chunk.token_count;
  if (chunk.logit_count > 0) {
    const int to_end = chunk.length - chunk.first_logit;
    (sequence.scores_prompt ? order.score_runs : order.logit_runs)
        .push_back({.first = order.token_count - to_end,
                    .count = chunk.logit_count,
                    .span = static_cast<int32_t>(order.rows.size()),
                    .tokens_after = to_end - chunk.logit_count});
  }
  const auto masks = sequence.masks.begin();
  order.masks.insert(order.masks.end(), masks, masks + int64_t{chunk.mask_count} * capacity.mask_words);
  if (chunk.new_slot)
    order.admissions.push_back({sequence.slot, sequence.sampling, sequence.tokens, sequence.biases});
  order.rows.push_back({sequence.slot, chunk.token_count, chunk.length, chunk.samples, chunk.page_count,
                        chunk.snapshots, chunk.mask_count});
  const auto pages = sequence.table.pages.begin();
  order.new_pages.insert(order.new_pages.end(), pages + chunk.known_pages, pages + chunk.page_count);
  if (sequence.reservation) order.shipments.push_back(shipment_of(chunk, sequence.reservation->first_page));
}

// Each of these lists a record's fields once, for a Writer or a Reader.

void visit_order(auto& fields, auto& order) {
  fields(order.rows, order.new_pages, order.masks, order.score_runs, order.decode_count, order.token_count,
         order.most_decode_rows, order.dp_metadata.tokens, order.dp_metadata.prefill_mode,
         order.dp_metadata.spans, order.dp_metadata.micro_batch_tokens);
  fields.each(order.admissions, [&](auto& one) { fields(one.slot, one.sampling, one.tokens, one.biases); });
  fields.each(order.shipments,
              [&](auto& one) { fields(one.ticket, one.slot, one.first_page, one.pages, one.final_length); });
}

void visit_report(auto& fields, auto& report) {
  fields(report.rank, report.has_top_logprobs, report.experts_touched, report.prompts.scores);
  fields.each(report.sampled,
              [&](auto& one) { report.has_top_logprobs ? fields(one) : fields(one.token, one.logprob); });
  fields.maybe(report.load, [&](auto& load) { fields(load.wait_seconds, load.expert_rows); });
}

}  // namespace

DpMetadata decode_dp_metadata(std::span<const int> rows, const Capacity& capacity) {
  const int64_t width = capacity.decode_width();
  const int most = std::ranges::max(rows);
  const bool halved = capacity.halving_tokens > 0 && most > 1 && most * width >= capacity.halving_tokens;
  DpMetadata dp_metadata;
  for (const int count : rows) {
    dp_metadata.spans += count;
    dp_metadata.tokens += count * width;
    if (halved) dp_metadata.micro_batch_tokens += ceil_div(count, 2) * width;
  }
  return dp_metadata;
}

std::vector<StepOrder> orders_for(std::span<const StepPlan* const> plans, const Capacity& capacity) {
  std::vector<StepOrder> orders(plans.size());
  DpMetadata dp_metadata;
  std::vector<int> rows(plans.size());
  bool only_decodes = true;
  for (size_t replica = 0; replica < plans.size(); ++replica) {
    const StepPlan* plan = plans[replica];
    if (plan == nullptr) continue;
    for (const Chunk& chunk : plan->chunks) add_row(orders[replica], chunk, capacity);
    orders[replica].decode_count = plan->decode_count;
    dp_metadata.tokens += plan->token_count;
    dp_metadata.spans += rows[replica] = static_cast<int>(plan->chunks.size());
    dp_metadata.prefill_mode =
        dp_metadata.prefill_mode || plan->token_count > capacity.sequences * capacity.decode_width();
    only_decodes = only_decodes && plan->decode_count == rows[replica] && plan->logit_count == 0 &&
                   orders[replica].score_runs.empty();
  }
  if (only_decodes) dp_metadata = decode_dp_metadata(rows, capacity);
  for (StepOrder& order : orders) {
    order.most_decode_rows = only_decodes ? std::ranges::max(rows) : 0;
    order.dp_metadata = dp_metadata;
  }
  return orders;
}

Bytes encode(int32_t replica, const StepOrder& order) {
  Writer fields;
  fields(replica);
  visit_order(fields, order);
  return fields.take();
}

Bytes encode(const StepReport& report) {
  Writer fields;
  visit_report(fields, report);
  return fields.take();
}

std::pair<int32_t, StepOrder> decode_order(ByteView bytes) {
  Reader fields(bytes);
  std::pair<int32_t, StepOrder> addressed;
  fields(addressed.first);
  visit_order(fields, addressed.second);
  return addressed;
}

StepReport decode_report(ByteView bytes) {
  Reader fields(bytes);
  StepReport report;
  visit_report(fields, report);
  return report;
}

}  // namespace shunter
