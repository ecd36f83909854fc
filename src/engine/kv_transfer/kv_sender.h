#pragma once

#include <deque>
#include <map>
#include <mutex>
#include <set>

#include "device/device.h"
#include "engine/kv_transfer/control_messages.h"
#include "engine/kv_transfer/kv_connector.h"
#include "engine/kv_transfer/peer_memory/peer_writer.h"
#include "engine/kv_transfer/watchdog.h"

namespace shunter {

/// Writes a prefiller's KV cache into decoders' caches, each layer as soon as the device has computed it.
///
/// It writes nothing until every rank of the decoder has granted its claim. The claims go out with a
/// request's first step, so they travel while the first layer is computed, and a request that is still queued
/// holds no grant. A cache that it can map is written through peer memory, and any other over the transport.
class KvSender final : public KvConnector {
 public:
  /// Without a `peer_writer` it maps no cache.
  KvSender(Setup setup, ShutdownState& shutdown, std::unique_ptr<PeerWriter> peer_writer = nullptr);
  ~KvSender() override;
  KvSender(const KvSender&) = delete;
  KvSender& operator=(const KvSender&) = delete;

  void execute(const ConnectorCommand& command) override;
  [[nodiscard]] std::vector<std::string> settings() const override { return settings_of(setup_, engine_); }

  std::function<void(int64_t layer)> begin_step(const std::vector<KvChunk>& kv_chunks,
                                                Stream& stream) override;
  /// Completion messages go out only after the step has succeeded, because after a failure the kernels skip
  /// their work but the layers are still signalled. A transfer with a chunk that was not `finite` never
  /// completes, and waits for the scheduler to abort it.
  void end_step(const std::function<bool(size_t kv_chunk)>& finite) override;

 private:
  using Clock = std::chrono::steady_clock;

  /// A rank of the decoder.
  struct Target {
    transfer::Peer peer{};
    // One of these two is set when the rank grants the claim.
    std::optional<transfer::RemoteRegion> cache;
    std::optional<MappedCache> mapped;
    int32_t writes = 0;  // The number of writes posted to this rank over the transport.

    [[nodiscard]] bool has_granted() const { return cache || mapped; }
  };
  struct OutgoingTransfer {
    Reservation reservation;
    std::vector<Target> targets;
    std::optional<Deadline> reply_deadline;          // Set when the claims are sent.
    std::deque<std::pair<PageCopy, size_t>> queued;  // Unposted writes, each with its row of `timeline`.
    int operations = 0;                              // Writes and completion messages in flight.
    bool finite = true;                              // All its chunks so far were finite.
    int32_t cached_tokens = 0;
    bool has_snapshot = false;
    bool computed = false;
    bool aborted = false;
    bool completion_sent = false;
    std::string failure;
    Clock::time_point opened = Clock::now();
    HandoffTimeline timeline;

    [[nodiscard]] bool is_stopped() const { return aborted || !failure.empty(); }
    /// Returns null if every target has granted the claim.
    [[nodiscard]] const Target* first_ungranted_target() const;
    [[nodiscard]] double age() const { return Seconds(Clock::now() - opened).count(); }
  };
  struct PeerWrite {
    uint32_t serial;  // `peer_flag_` reaches this when the write has landed.
    TransferId transfer_id;
    size_t timeline_row;
    Deadline deadline;
  };
  struct InFlightStep {
    std::vector<KvChunk> kv_chunks;
    uint32_t start = 0;  // The value of `flag_` before the step's first layer.
    int64_t layers_queued = 0;
  };

  /// Runs `change` under `mutex_`, and passes the outputs that it produced to the listener after unlocking.
  void update(const std::function<void()>& change);
  /// This runs without the lock, because mapping a cache for the first time is slow.
  std::optional<MappedCache> try_mapping(transfer::Peer decoder, const ClaimReply& reply);
  // These two run on the watchdog's thread.
  void tick();
  void ping_idle_decoders();
  // The caller of this group of functions must hold `mutex_`.
  void open(TransferId transfer_id, const Reservation& reservation);
  void claim(TransferId transfer_id);
  void on_claim_reply(transfer::Peer decoder, const ClaimReply& reply, std::optional<MappedCache> mapped);
  void on_refusal(transfer::Peer decoder, const Claim& claim);
  void fail_overdue_claims();
  void fail(TransferId transfer_id, const std::string& cause);
  void queue_layers(uint32_t flag);
  /// Posts what the transfer can post. If the transfer has ended, reports it and erases it.
  void advance(TransferId transfer_id);
  void post_writes(TransferId transfer_id, OutgoingTransfer& outgoing);
  void send_completion_messages(TransferId transfer_id, OutgoingTransfer& outgoing);
  transfer::Callback completion_callback(TransferId transfer_id, std::optional<size_t> timeline_row);
  void on_peer_writes_landed(uint32_t serial);
  void end_operation(TransferId transfer_id, std::optional<size_t> timeline_row,
                     const transfer::Status& status);

  Setup setup_;
  std::unique_ptr<PeerWriter> peer_writer_;
  std::set<std::string> logged_;  // What the log has said about mapping. Only the polling thread uses it.
  std::mutex mutex_;
  std::map<TransferId, OutgoingTransfer> transfers_;
  std::deque<InFlightStep> in_flight_;
  uint32_t next_start_ = 0;  // The next step's `start`. Only the rank's thread uses it.
  std::vector<ConnectorOutput> outputs_;
  transfer::Region source_;
  transfer::Flag flag_;
  std::deque<PeerWrite> peer_writes_;
  uint32_t last_serial_ = 0;
  transfer::Flag peer_flag_;
  std::set<transfer::Peer> pinged_;  // These have a ping in flight.
  Deadline next_pings_{Seconds(0)};
  bool closing_ = false;
  /// Declared after everything that its callbacks use, because its destructor still runs callbacks.
  transfer::TransferEngine engine_;
  std::optional<Watchdog> watchdog_;
};

}  // namespace shunter
