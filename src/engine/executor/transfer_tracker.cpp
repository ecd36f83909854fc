#include "engine/executor/transfer_tracker.h"

namespace shunter {

void TransferTracker::on_command(const TransferCommand& transfer_command) {
  const ConnectorCommand& command = transfer_command.command;
  const std::scoped_lock lock(mutex_);
  if (!transfer_command.failure.empty()) {
    queue_->announce({.kind = HandoffEvent::Kind::kFailed,
                      .request = transfer_command.request,
                      .cause = transfer_command.failure,
                      .worth_retrying = false});
    // The ranks will report the transfer as cancelled, which the caller need not hear too.
    if (const auto found = transfers_.find({command.dp_rank, command.transfer_id}); found != transfers_.end())
      found->second.failed = true;
  }
  if (command.abort) return;
  Transfer& entry = transfers_[{command.dp_rank, command.transfer_id}];
  entry = {.request = transfer_command.request,
           .prefill = {.tokens = transfer_command.tokens,
                       .cache_salt = transfer_command.cache_salt,
                       .priority = transfer_command.priority,
                       .reservation = command.reservation},
           .page_hashes = transfer_command.page_hashes};
  entry.prefill.reservation.addresses.resize(ranks_);
}

void TransferTracker::on_output(ConnectorOutput output) {
  const std::pair key{output.rank / ranks_, output.transfer_id};
  const std::scoped_lock lock(mutex_);
  Transfer& entry = transfers_.at(key);
  if (!output.finished) return complete_prefill_request(entry, std::move(output));
  ++entry.finished;
  const bool failed = !output.failure.empty();
  entry.has_snapshot = entry.has_snapshot && output.has_snapshot;
  const int32_t cached_tokens = output.cached_tokens;
  if (role_ == EngineRole::kPrefill && !entry.failed) count_sent(entry, std::move(output));
  entry.failed = entry.failed || failed;
  if (entry.finished < ranks_) return;
  queue_->finish_transfer({key.first, key.second, !entry.failed, cached_tokens, entry.has_snapshot});
  transfers_.erase(key);
}

void TransferTracker::complete_prefill_request(Transfer& entry, ConnectorOutput output) {
  Reservation& reservation = entry.prefill.reservation;
  reservation.addresses[output.rank % ranks_] = std::move(output.address);
  if (++entry.opened < ranks_) return;
  reservation.layouts = std::move(output.layouts);
  entry.prefill.settings = std::move(output.settings);
  queue_->announce({.kind = HandoffEvent::Kind::kOrdered,
                    .request = entry.request,
                    .order = encode(entry.prefill),
                    .tokens = static_cast<int>(entry.prefill.tokens.size()),
                    .prefixes = std::move(entry.page_hashes)});
}

void TransferTracker::count_sent(Transfer& entry, ConnectorOutput output) {
  if (!output.failure.empty()) {
    queue_->cancel(entry.request);  // The other ranks' work is of no use now.
    return queue_->announce(
        {.kind = HandoffEvent::Kind::kFailed, .request = entry.request, .cause = std::move(output.failure)});
  }
  for (const LayerTransfer& layer : output.timeline.layers) entry.bytes += layer.bytes;
  if (entry.finished < ranks_) return;
  queue_->announce({.kind = HandoffEvent::Kind::kSent,
                    .request = entry.request,
                    .bytes = entry.bytes,
                    .timeline = std::move(output.timeline)});
}

}  // namespace shunter
