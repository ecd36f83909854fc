#include "engine/handoff/desk.h"

namespace shunter {
namespace {

std::vector<uint64_t> prefix_hashes(const PrefillOrder& order) {
  const std::vector<int32_t>& tokens = order.tokens;
  std::vector<uint64_t> hashes;
  uint64_t hash = 0;
  for (const unsigned char byte : order.cache_salt) hash = scramble(hash + byte);
  for (size_t position = 0; position < tokens.size(); ++position) {
    hash = scramble(hash + static_cast<uint64_t>(tokens[position]));
    if ((position + 1) % kPageTokens == 0) hashes.push_back(hash);
  }
  return hashes;
}

}  // namespace

void Desk::note(const Errand& errand) {
  const HandoffCommand& command = errand.command;
  const std::scoped_lock lock(mutex_);
  if (!errand.failure.empty()) {
    mailbox_->announce({.kind = HandoffEvent::Kind::kFailed,
                        .request = errand.request,
                        .cause = errand.failure,
                        .worth_retrying = false});
    // The ranks will report it as cancelled, which the caller need not hear too.
    if (const auto found = files_.find({command.replica, command.ticket}); found != files_.end())
      found->second.failed = true;
  }
  if (command.abandon) return;
  File& file = files_[{command.replica, command.ticket}];
  file = {.request = errand.request,
          .order = {
              .tokens = errand.tokens, .cache_salt = errand.cache_salt, .reservation = command.reservation}};
  file.order.reservation.addresses.resize(ranks_);
}

void Desk::hear(HandoffReport report) {
  const std::pair key{report.rank / ranks_, report.ticket};
  const std::scoped_lock lock(mutex_);
  File& file = files_.at(key);
  if (!report.settled) return complete_order(file, std::move(report));
  ++file.settled;
  const bool failed = !report.failure.empty();
  if (role_ == EngineRole::kPrefill && !file.failed) count_sent(file, std::move(report));
  file.failed = file.failed || failed;
  if (file.settled < ranks_) return;
  mailbox_->settle({key.first, key.second, !file.failed});
  files_.erase(key);
}

void Desk::complete_order(File& file, HandoffReport report) {
  Reservation& reservation = file.order.reservation;
  reservation.addresses[report.rank % ranks_] = std::move(report.address);
  if (++file.opened < ranks_) return;
  reservation.placements = std::move(report.placements);
  file.order.settings = std::move(report.settings);
  mailbox_->announce({.kind = HandoffEvent::Kind::kOrdered,
                      .request = file.request,
                      .order = encode(file.order),
                      .tokens = static_cast<int>(file.order.tokens.size()),
                      .prefixes = prefix_hashes(file.order)});
}

void Desk::count_sent(File& file, HandoffReport report) {
  if (!report.failure.empty()) {
    mailbox_->cancel(file.request);  // The other ranks' work is of no use now.
    return mailbox_->announce(
        {.kind = HandoffEvent::Kind::kFailed, .request = file.request, .cause = std::move(report.failure)});
  }
  for (const LayerTransfer& layer : report.timeline.layers) file.bytes += layer.bytes;
  if (file.settled < ranks_) return;
  mailbox_->announce({.kind = HandoffEvent::Kind::kSent,
                      .request = file.request,
                      .bytes = file.bytes,
                      .timeline = std::move(report.timeline)});
}

}  // namespace shunter
