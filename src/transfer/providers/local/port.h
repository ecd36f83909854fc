#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

#include "transfer/providers/provider.h"

namespace shunter::transfer::local {

enum class Delivery : uint8_t { kDone, kLost, kNoReceive, kBadKey, kUnknownWriter };

/// The side of an in-process NIC that other endpoints reach. Any thread may call it.
class Port {
 public:
  /// `find` returns the new port for as long as it lives.
  static std::shared_ptr<Port> open(const Faults& faults);
  /// Returns null if no port has that number.
  static std::shared_ptr<Port> find(uint64_t number);

  Port(uint64_t number, const Faults& faults) : number_(number), faults_(faults) {}

  [[nodiscard]] uint64_t number() const { return number_; }
  [[nodiscard]] bool silent() const { return silent_.load(std::memory_order_relaxed); }
  void go_silent();

  /// Gives the lowest free key, as real NICs may, so that tests meet reused keys.
  uint64_t add_region(const MemoryRange& range);
  void remove_region(uint64_t key);
  void set_known(uint64_t writer, bool known);
  void post_receive(const Buffer& buffer, void* context);

  Delivery write(uint64_t writer, const WriteRequest& request);
  Delivery send(const Buffer& message);
  /// Appends the completions of the messages and immediates that have arrived.
  void collect(std::vector<CompletionEvent>& events);

 private:
  struct Receive {
    Buffer buffer;
    void* context;
  };

  void announce(const CompletionEvent& event);

  const uint64_t number_;
  const Faults faults_;
  std::atomic<bool> silent_ = false;
  std::atomic<bool> has_events_ = false;
  std::mutex mutex_;
  std::vector<MemoryRange> regions_;  ///< Indexed by key. A free key's range has null data.
  std::set<uint64_t> known_writers_;
  std::vector<Receive> receives_;
  std::vector<CompletionEvent> events_;
  int64_t writes_ = 0;
};

}  // namespace shunter::transfer::local
