#pragma once

#include "transfer/providers/verbs/port.h"

namespace shunter::transfer::verbs {

class QueuePair;

/// What a work request's wr_id points to. A failed completion has no other valid field that identifies it.
struct WorkTag {
  enum class Kind : uint8_t { kOutgoing, kMessage, kImmediate, kHelloSent, kHelloReceived };

  Kind kind = Kind::kOutgoing;
  void* context = nullptr;
  QueuePair* pair = nullptr;  ///< Only kOutgoing sets this.

  [[nodiscard]] uint64_t id() const { return reinterpret_cast<uint64_t>(this); }
  static WorkTag& of(const ibv_wc& completion) { return *reinterpret_cast<WorkTag*>(completion.wr_id); }
};

/// What the other end of a reliable connection must know of this one.
struct QueuePairAddress {
  uint32_t number = 0;
  uint32_t psn = 0;
};

/// A reliable connection (RC) queue pair. Its work requests are posted as one linked list, with one doorbell.
class QueuePair {
 public:
  /// `access` is what the other end may do to registered memory.
  QueuePair(const Port& port, ibv_cq* completion_queue, ibv_srq* receives, int depth, int access);

  [[nodiscard]] QueuePairAddress address() const { return {pair_->qp_num, psn_}; }
  void connect(const Port& port, const PortAddress& remote_port, const QueuePairAddress& remote);
  /// Enters the error state: no more writes land through it, and posted requests complete with an error.
  void enter_error_state();

  [[nodiscard]] bool full() const { return added_ - completed_ == requests_.size(); }
  [[nodiscard]] bool idle() const { return added_ == completed_; }
  [[nodiscard]] size_t unposted() const { return added_ - posted_; }

  /// Appends a work request to the unposted list, for the caller to finish. The queue must not be full.
  ibv_send_wr& add(ibv_wr_opcode opcode, const Buffer& from, void* context);
  /// Posts the list, and appends to `refused` the contexts of any requests that the driver does not take.
  void post(std::vector<void*>& refused);
  /// Notes that the oldest posted request has completed.
  void complete() { ++completed_; }

 private:
  struct Request {
    ibv_send_wr work{};
    ibv_sge source{};
    WorkTag tag;
  };

  Request& at(size_t count) { return requests_[count % requests_.size()]; }

  Owned<ibv_qp> pair_;
  uint32_t psn_;
  std::vector<Request> requests_;  // A ring, indexed by the counts below.
  size_t added_ = 0;
  size_t posted_ = 0;
  size_t completed_ = 0;
};

}  // namespace shunter::transfer::verbs
