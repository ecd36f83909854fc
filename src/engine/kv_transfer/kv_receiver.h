#pragma once

#include <map>
#include <mutex>
#include <set>

#include "engine/kv_transfer/control_messages.h"
#include "engine/kv_transfer/kv_connector.h"
#include "engine/kv_transfer/watchdog.h"

namespace shunter {

/// Lets prefillers write into a decoder's cache, and says when a hand-off's memory is the decoder's again.
///
/// A sender must claim a ticket before it writes. Each rank's claim is granted once, and none after the
/// hand-off is abandoned. So the memory is free when every grant's receipt has come, and the immediates that
/// they announce. If an abandoned hand-off lacks one, its prefiller may be dead, or only stalled and about to
/// write. Then the cache is registered anew for later claims. Once no wanted hand-off uses the old
/// registration, it is closed, which needs no help from the prefiller.
///
/// Some fabrics cannot stop a write that has half landed. There the registration stays open, so that the
/// writes can finish, and the memory is held until each sender has said that it has stopped, or has ended.
class KvReceiver final : public KvConnector {
 public:
  KvReceiver(Setup setup, ShutdownState& shutdown);
  ~KvReceiver() override;
  KvReceiver(const KvReceiver&) = delete;
  KvReceiver& operator=(const KvReceiver&) = delete;

  void execute(const ConnectorCommand& command) override;
  [[nodiscard]] std::vector<std::string> settings() const override { return settings_of(setup_, engine_); }

 private:
  /// A prefiller's rank that was granted its claim.
  struct Grant {
    Claim claim;
    bool stopped = false;                 // It is known to write no more.
    bool stop_request_in_flight = false;  // A refusal is on its way to it.
    std::optional<Deadline> next_stop_request;
  };
  struct IncomingTransfer {
    size_t pages = 0;
    // The first claim sets these two.
    transfer::Region region;
    int senders = 0;
    std::set<int32_t> granted;  // Ranks.
    std::map<transfer::Peer, Grant> grants;
    bool revocable = true;  // Closing `region` stops the writes of all of `grants`.
    bool logged = false;    // The operator has been told that its memory is held.
    int senders_done = 0;
    int64_t writes = 0;
    bool complete = true;
    bool counting = false;          // Only its immediates are still awaited.
    std::optional<Deadline> grace;  // Once it is abandoned.

    [[nodiscard]] bool uses(const transfer::Region& other) const { return region.state == other.state; }
    [[nodiscard]] bool is_lost() const { return grace && grace->passed(); }
  };

  void on_control_message(const transfer::Message& message);
  // These need the lock.
  ClaimReply answer_claim(transfer::Peer sender, const Claim& claim);
  void on_completion_message(transfer::Peer sender, const CompletionMessage& done);
  Grant* find_grant(TransferId transfer_id, transfer::Peer sender);
  void request_stop(transfer::Peer sender, Grant& grant);
  void log_held(TransferId transfer_id, IncomingTransfer& incoming, transfer::Peer sender);
  void await_writes_if_senders_done(TransferId transfer_id, IncomingTransfer& incoming);

  void finish_transfer(TransferId transfer_id, const std::string& failure);
  // For the patrol. Only it changes the regions, so it may read them without the lock.
  void sweep();
  void poll_irrevocable_senders();
  bool has_lost_transfer();
  void reregister_cache();
  void close_old_region_if_unused();

  Setup setup_;
  std::mutex mutex_;
  bool closed_ = false;
  std::map<TransferId, IncomingTransfer> transfers_;
  transfer::Region region_;
  std::optional<transfer::Region> old_region_;  // One at most, because each takes room on the NIC.
  std::optional<Deadline> next_registration_;   // After one has failed.
  transfer::TransferEngine engine_;
  std::optional<Watchdog> watchdog_;
};

}  // namespace shunter
