#pragma once

#include <deque>
#include <map>
#include <mutex>

#include "device/device.h"
#include "engine/handoff/courier.h"
#include "engine/handoff/notes.h"
#include "engine/handoff/patrol.h"

namespace shunter {

/// Writes a prefiller's cache into decoders', each layer as soon as the device says that it is cached.
///
/// It writes nothing until every rank of the decoder has granted its claim. The claims go out with an order's
/// first step: they travel while a layer is computed, and an order that is only queued binds no decoder.
class Sender final : public Courier {
 public:
  Sender(Setup setup, Ending& ending);

  void obey(const HandoffCommand& command) override;
  [[nodiscard]] std::vector<std::string> settings() const override { return settings_of(setup_, engine_); }

  // For the rank's thread, once each for every step.
  /// Call the result with each layer's number, after queuing on `stream` the work that caches it. It is empty
  /// if there are no shipments.
  std::function<void(int64_t layer)> begin_step(const std::vector<Shipment>& shipments, Stream& stream);
  /// The oldest step has ended well. Only now can a receipt go out: after a failure, kernels skip their work
  /// but the layers are still signalled. A shipment that was not `finite` never completes, and waits for the
  /// scheduler to abandon it.
  void end_step(const std::function<bool(size_t shipment)>& finite);

 private:
  using Clock = std::chrono::steady_clock;

  /// A rank of the decoder.
  struct Target {
    transfer::Peer peer{};
    std::optional<transfer::RemoteRegion> cache;  // Once it has granted the claim.
    int32_t writes = 0;                           // Posted.
  };
  struct DispatchBuffer {
    Reservation reservation;
    std::vector<Target> targets;
    std::optional<Deadline> verdicts_due;       // Once it is claimed.
    std::deque<std::pair<Cut, size_t>> queued;  // With its row of the timeline.
    int operations = 0;                         // Posted, and unfinished.
    bool finite = true;                         // Of all its steps so far.
    bool computed = false;
    bool abandoned = false;
    bool receipts_sent = false;
    std::string failure;
    Clock::time_point opened = Clock::now();
    HandoffTimeline timeline;

    [[nodiscard]] bool is_stopped() const { return abandoned || !failure.empty(); }
    /// The first that has not granted the claim, or null.
    [[nodiscard]] const Target* awaited_target() const;
    [[nodiscard]] double age() const { return Seconds(Clock::now() - opened).count(); }
  };
  struct Flight {
    std::vector<Shipment> shipments;
    uint32_t start = 0;  // The flag's value before its first layer.
    int64_t layers_queued = 0;
  };

  /// Runs `change` under the lock, and then gives the reports that came of it.
  void update(const std::function<void()>& change);
  // These need the lock.
  void open(Ticket ticket, const Reservation& reservation);
  void claim(Ticket ticket);
  void take_verdict(const transfer::Message& message);
  void take_refusal(transfer::Peer decoder, const Claim& claim);
  void fail_overdue_claims();
  void fail(Ticket ticket, const std::string& cause);
  void queue_layers(uint32_t flag);
  void advance(Ticket ticket);
  void post_writes(Ticket ticket, DispatchBuffer& buffer);
  void send_receipts(Ticket ticket, DispatchBuffer& buffer);
  transfer::Callback when_done(Ticket ticket, std::optional<size_t> timeline_row);

  Setup setup_;
  std::mutex mutex_;
  std::map<Ticket, DispatchBuffer> parcels_;
  std::deque<Flight> flights_;
  uint32_t next_start_ = 0;  // Only the rank's thread uses it.
  std::vector<HandoffReport> reports_;
  transfer::Region source_;
  transfer::Flag flag_;
  transfer::TransferEngine engine_;  // After what its callbacks use, because its destructor still runs some.
  std::optional<Patrol> patrol_;
};

}  // namespace shunter
