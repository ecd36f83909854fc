#include "transfer/providers/local/port.h"

#include <algorithm>
#include <cstring>
#include <map>

#include "transfer/common/encoding.h"

namespace shunter::transfer::local {
namespace {

/// The process's one switch. Port numbers are random, so an address from another process finds nothing.
struct Switch {
  std::mutex mutex;
  std::map<uint64_t, std::weak_ptr<Port>> ports;
};

Switch& the_switch() {
  static auto* const instance = new Switch;  // It is never destroyed: engines may outlive static objects.
  return *instance;
}

}  // namespace

std::shared_ptr<Port> Port::open(const Faults& faults) {
  auto port = std::make_shared<Port>(random_word(), faults);
  port->events_.reserve(1024);
  const std::lock_guard lock(the_switch().mutex);
  std::erase_if(the_switch().ports, [](const auto& entry) { return entry.second.expired(); });
  the_switch().ports[port->number()] = port;
  return port;
}

std::shared_ptr<Port> Port::find(uint64_t number) {
  const std::lock_guard lock(the_switch().mutex);
  const auto found = the_switch().ports.find(number);
  return found == the_switch().ports.end() ? nullptr : found->second.lock();
}

void Port::go_silent() {
  const std::lock_guard lock(mutex_);
  silent_ = true;
}

uint64_t Port::add_region(const MemoryRange& range) {
  const std::lock_guard lock(mutex_);
  const size_t key = std::ranges::find(regions_, nullptr, &MemoryRange::data) - regions_.begin();
  regions_.resize(std::max(regions_.size(), key + 1));
  regions_[key] = range;
  return key;
}

void Port::remove_region(uint64_t key) {
  const std::lock_guard lock(mutex_);
  regions_[key] = {.remote = false};
}

void Port::set_known(uint64_t writer, bool known) {
  const std::lock_guard lock(mutex_);
  if (known) {
    known_writers_.insert(writer);
  } else {
    known_writers_.erase(writer);
  }
}

void Port::post_receive(const Buffer& buffer, void* context) {
  const std::lock_guard lock(mutex_);
  receives_.push_back({buffer, context});
}

void Port::announce(const CompletionEvent& event) {
  events_.push_back(event);
  has_events_.store(true, std::memory_order_relaxed);
}

Delivery Port::write(uint64_t writer, const WriteRequest& request) {
  const std::lock_guard lock(mutex_);
  if (faults_.drop_after_writes && writes_++ >= *faults_.drop_after_writes) silent_ = true;
  if (silent()) return Delivery::kLost;
  if (faults_.efa_rules && !known_writers_.contains(writer)) return Delivery::kUnknownWriter;
  if (request.from.bytes > 0 || faults_.efa_rules) {
    if (request.to.key >= regions_.size()) return Delivery::kBadKey;
    const MemoryRange& region = regions_[request.to.key];
    const uint64_t offset = request.to.address - reinterpret_cast<uintptr_t>(region.data);
    const auto size = static_cast<uint64_t>(region.bytes);
    if (!region.remote || offset >= size || static_cast<uint64_t>(request.from.bytes) > size - offset) {
      return Delivery::kBadKey;
    }
    std::memmove(static_cast<std::byte*>(region.data) + offset, request.from.data, request.from.bytes);
  }
  if (request.immediate) announce({.kind = CompletionEvent::Kind::kImmediate, .value = *request.immediate});
  return Delivery::kDone;
}

Delivery Port::send(const Buffer& message) {
  const std::lock_guard lock(mutex_);
  if (silent()) return Delivery::kLost;
  if (receives_.empty()) return Delivery::kNoReceive;
  const Receive receive = receives_.back();
  receives_.pop_back();
  const int64_t bytes = std::min(message.bytes, receive.buffer.bytes);
  std::memcpy(receive.buffer.data, message.data, bytes);
  announce({.kind = CompletionEvent::Kind::kReceived,
            .value = static_cast<uint32_t>(bytes),
            .context = receive.context});
  return Delivery::kDone;
}

void Port::collect(std::vector<CompletionEvent>& events) {
  if (!has_events_.load(std::memory_order_relaxed)) return;
  const std::lock_guard lock(mutex_);
  events.insert(events.end(), events_.begin(), events_.end());
  events_.clear();
  has_events_.store(false, std::memory_order_relaxed);
}

}  // namespace shunter::transfer::local
