#pragma once

#include <map>
#include <mutex>
#include <set>

#include "engine/kv_transfer/control_messages.h"
#include "engine/kv_transfer/kv_connector.h"
#include "engine/kv_transfer/peer_memory/shared_cache.h"
#include "engine/kv_transfer/watchdog.h"

namespace shunter {

/// Lets prefillers write into a decoder's cache, and reports when a transfer's memory is safe to use again.
///
/// A sender must claim a transfer before it writes. Each TP rank's claim is granted once, and none is granted
/// after an abort. So the memory is safe once every grant's completion message has arrived, along with the
/// writes that those messages count. An aborted transfer that still lacks a completion message after a grace
/// period is *lost*: its prefiller may be dead, or only stalled and about to write. The receiver then
/// registers the cache again for later claims, and closes the old registration once only aborted transfers
/// use it. That needs no help from the prefiller.
///
/// Some fabrics cannot stop a write that has begun. There the registration stays open, so that the writes can
/// finish, and the memory is held until each sender has confirmed that it has stopped, or has exited.
///
/// A sender that was offered a mapping may write either way. So once the transport has been cut off, the
/// receiver also revokes the transfer's ticket, and holds the memory while a write through the mapping is
/// under way, or until the sender's process is known to have ended.
class KvReceiver final : public KvConnector {
 public:
  /// `shared` is the cache, and must outlive this. If it is null, prefillers that ask to map the cache are
  /// told `map_obstacle`.
  KvReceiver(Setup setup, ShutdownState& shutdown, SharedCache* shared = nullptr,
             std::string map_obstacle = {});
  ~KvReceiver() override;
  KvReceiver(const KvReceiver&) = delete;
  KvReceiver& operator=(const KvReceiver&) = delete;

  void execute(const ConnectorCommand& command) override;
  [[nodiscard]] std::vector<std::string> settings() const override { return settings_of(setup_, engine_); }

 private:
  /// A prefiller's rank that was granted its claim.
  struct Grant {
    Claim claim;
    bool was_offered_mapping = false;
    bool stopped = false;  // The sender is known to write no more.
    bool stop_request_in_flight = false;
    std::optional<Deadline> next_stop_request;
  };
  struct IncomingTransfer {
    size_t pages = 0;
    int32_t slot = 0;
    uint64_t ticket = 0;
    // The first claim sets `region` and `senders`.
    transfer::Region region;
    int senders = 0;
    std::set<int32_t> granted;  // The TP ranks whose claims were granted.
    std::map<transfer::Peer, Grant> grants;
    bool revocable = true;  // Closing `region` stops the writes of all of `grants`.
    bool logged = false;    // The warning that its memory is held has been logged.
    int senders_done = 0;
    int64_t writes = 0;
    int32_t cached_tokens = 0;
    bool has_snapshot = true;
    bool complete = true;
    bool counting = false;          // All completion messages are in, and only writes are awaited.
    std::optional<Deadline> grace;  // The end of the grace period. Set by an abort.
    std::string cut_off;            // Its failure, once nothing more can land over the transport.

    [[nodiscard]] bool uses(const transfer::Region& other) const { return region.state == other.state; }
    [[nodiscard]] bool is_lost() const { return grace && grace->passed(); }
  };

  void on_control_message(const transfer::Message& message);
  // The caller of this group of functions must hold `mutex_`.
  ClaimReply answer_claim(transfer::Peer sender, const Claim& claim);
  void on_completion_message(transfer::Peer sender, const CompletionMessage& done);
  Grant* find_grant(TransferId transfer_id, transfer::Peer sender);
  void request_stop(transfer::Peer sender, Grant& grant);
  void log_held(TransferId transfer_id, IncomingTransfer& incoming, transfer::Peer sender,
                const std::string& way);
  void await_writes_if_senders_done(TransferId transfer_id, IncomingTransfer& incoming);

  void finish_transfer(TransferId transfer_id, const std::string& failure);
  /// Call it once nothing more can land over the transport.
  void cut_off(TransferId transfer_id, const std::string& failure);
  // These run on the watchdog's thread. No other thread changes the regions, so they read them without the
  // lock.
  void sweep();
  void poll_irrevocable_senders();
  bool has_lost_transfer();
  void reregister_cache();
  void close_old_region_if_unused();
  void cut_off_peer_writes();
  bool has_peer_writes(TransferId transfer_id, transfer::Peer sender, const Grant& grant, uint64_t ticket);

  Setup setup_;
  SharedCache* shared_;
  std::string map_obstacle_;
  std::mutex mutex_;
  bool closed_ = false;
  uint64_t last_ticket_ = 0;
  std::map<TransferId, IncomingTransfer> transfers_;
  transfer::Region region_;
  /// There is at most one, because each registration takes room on the NIC.
  std::optional<transfer::Region> old_region_;
  std::optional<Deadline> next_registration_;  // When to retry a failed registration.
  transfer::TransferEngine engine_;
  std::optional<Watchdog> watchdog_;
};

}  // namespace shunter
