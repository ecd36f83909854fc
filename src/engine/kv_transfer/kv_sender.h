#pragma once

#include <deque>
#include <map>
#include <mutex>

#include "device/device.h"
#include "engine/kv_transfer/control_messages.h"
#include "engine/kv_transfer/kv_connector.h"
#include "engine/kv_transfer/watchdog.h"

namespace shunter {

/// Writes a prefiller's cache into decoders', each layer as soon as the device says that it is cached.
///
/// It writes nothing until every rank of the decoder has granted its claim. The claims go out with an order's
/// first step: they travel while a layer is computed, and an order that is only queued binds no decoder.
class KvSender final : public KvConnector {
 public:
  KvSender(Setup setup, ShutdownState& shutdown);

  void execute(const ConnectorCommand& command) override;
  [[nodiscard]] std::vector<std::string> settings() const override { return settings_of(setup_, engine_); }

  std::function<void(int64_t layer)> begin_step(const std::vector<KvChunk>& kv_chunks,
                                                Stream& stream) override;
  /// The oldest step has ended well. Only now can a receipt go out: after a failure, kernels skip their work
  /// but the layers are still signalled. A shipment that was not `finite` never completes, and waits for the
  /// scheduler to abandon it.
  void end_step(const std::function<bool(size_t kv_chunk)>& finite) override;

 private:
  using Clock = std::chrono::steady_clock;

  /// A rank of the decoder.
  struct Target {
    transfer::Peer peer{};
    std::optional<transfer::RemoteRegion> cache;  // Once it has granted the claim.
    int32_t writes = 0;                           // Posted.
  };
  struct OutgoingTransfer {
    Reservation reservation;
    std::vector<Target> targets;
    std::optional<Deadline> reply_deadline;          // Once it is claimed.
    std::deque<std::pair<PageCopy, size_t>> queued;  // With its row of the timeline.
    int operations = 0;                              // Posted, and unfinished.
    bool finite = true;                              // Of all its steps so far.
    bool computed = false;
    bool aborted = false;
    bool completion_sent = false;
    std::string failure;
    Clock::time_point opened = Clock::now();
    HandoffTimeline timeline;

    [[nodiscard]] bool is_stopped() const { return aborted || !failure.empty(); }
    /// The first that has not granted the claim, or null.
    [[nodiscard]] const Target* first_ungranted_target() const;
    [[nodiscard]] double age() const { return Seconds(Clock::now() - opened).count(); }
  };
  struct InFlightStep {
    std::vector<KvChunk> kv_chunks;
    uint32_t start = 0;  // The flag's value before its first layer.
    int64_t layers_queued = 0;
  };

  /// Runs `change` under the lock, and then gives the reports that came of it.
  void update(const std::function<void()>& change);
  // These need the lock.
  void open(TransferId transfer_id, const Reservation& reservation);
  void claim(TransferId transfer_id);
  void on_claim_reply(const transfer::Message& message);
  void on_refusal(transfer::Peer decoder, const Claim& claim);
  void fail_overdue_claims();
  void fail(TransferId transfer_id, const std::string& cause);
  void queue_layers(uint32_t flag);
  void advance(TransferId transfer_id);
  void post_writes(TransferId transfer_id, OutgoingTransfer& outgoing);
  void send_completion_messages(TransferId transfer_id, OutgoingTransfer& outgoing);
  transfer::Callback completion_callback(TransferId transfer_id, std::optional<size_t> timeline_row);

  Setup setup_;
  std::mutex mutex_;
  std::map<TransferId, OutgoingTransfer> transfers_;
  std::deque<InFlightStep> in_flight_;
  uint32_t next_start_ = 0;  // Only the rank's thread uses it.
  std::vector<ConnectorOutput> outputs_;
  transfer::Region source_;
  transfer::Flag flag_;
  transfer::TransferEngine engine_;  // After what its callbacks use, because its destructor still runs some.
  std::optional<Watchdog> watchdog_;
};

}  // namespace shunter
