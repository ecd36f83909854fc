#include "engine/kv_transfer/peer_memory/shared_cache.h"

#include <algorithm>

#include "engine/kv_transfer/peer_memory/descriptor_inbox.h"
#include "transfer/common/encoding.h"

namespace shunter {
namespace {

/// A dying process may lose its socket and its sentinel before the driver has stopped its kernels.
constexpr Seconds kTeardownTime{1};
constexpr Seconds kSentinelInterval{1};

}  // namespace

SharedCache::SentinelCheck::SentinelCheck(std::shared_ptr<PeerMemory> peer_memory,
                                          const FabricHandle& sentinel)
    : next(kSentinelInterval) {
  std::packaged_task<bool()> ask([peer_memory = std::move(peer_memory), sentinel] {
    return peer_memory->allocator().is_freed(sentinel);
  });
  is_freed = ask.get_future();
  thread.emplace(kSentinelInterval, std::move(ask));
}

SharedCache::SharedCache(std::unique_ptr<PeerMemory> peer_memory, const SharedLayout& layout, Seconds timeout)
    : peer_memory_(std::move(peer_memory)),
      layout_(layout),
      timeout_(timeout),
      identity_(transfer::random_word() | 1U) {
  try {
    shared_ = peer_memory_->allocator().allocate(layout_.bytes(), Reach::kFabric);
  } catch (const Error& error) {
    fabric_obstacle_ = error.what();
    shared_ = peer_memory_->allocator().allocate(layout_.bytes(), Reach::kHost);
  }
  peer_memory_->store(word_at(data(), layout_.identity()), identity_, Deadline(timeout_));
}

MapOffer SharedCache::offer(const MapRequest& request, int32_t slot, uint64_t ticket) {
  require((request.on_gpu != 0) == (peer_memory_->kind() == DeviceKind::kCuda),
          "only one of the two is on a GPU");
  require(!fabric_obstacle_.empty() || request.sentinel != FabricHandle{},
          "the decoder's cache has a fabric handle, but the prefiller has no IMEX channel");
  const std::scoped_lock lock(mutex_);
  const auto count = std::ssize(writers_);
  const auto known = writers_.find(request.writer);
  require(known != writers_.end() || count < SharedLayout::kMostWriters, "the decoder has been mapped by ",
          count, " ranks, which is its limit");
  Descriptor connection;
  if (!fabric_obstacle_.empty() && (known == writers_.end() || !known->second.connection)) {
    try {
      connection = send_descriptor(request.writer, identity_, shared_.descriptor);
    } catch (const Error& error) {
      throw Error(text(error.what(), ", and the decoder has no fabric handles (", fabric_obstacle_, ")"));
    }
  }
  Writer& writer = writers_.try_emplace(request.writer, Writer{count}).first->second;
  if (connection) writer = {writer.index, std::move(connection)};
  return {.identity = identity_,
          .layout = layout_,
          .on_fabric = fabric_obstacle_.empty() ? 1 : 0,
          .fabric = shared_.fabric,
          .writer_index = writer.index,
          .slot = slot,
          .ticket = ticket};
}

void SharedCache::revoke(int32_t slot, uint64_t ticket) {
  peer_memory_->store(word_at(data(), layout_.revoked(slot)), ticket, Deadline(timeout_));
}

bool SharedCache::is_writing(const MapRequest& request, uint64_t ticket) {
  std::unique_lock lock(mutex_);
  const Writer& writer = writers_.at(request.writer);
  if (writer.gone && writer.gone->passed()) return false;
  const uint64_t* words = word_at(data(), layout_.writing(writer.index));
  lock.unlock();
  std::array<uint64_t, kPageWriteParts> tickets{};
  peer_memory_->load(tickets, words, Deadline(timeout_));
  if (std::ranges::count(tickets, ticket) == 0) return false;
  // A killed kernel leaves its ticket behind, and most transports cannot tell that another host's process
  // died.
  if (fabric_obstacle_.empty()) checks_.try_emplace(request.writer, peer_memory_, request.sentinel);
  return true;
}

void SharedCache::sweep() {
  const std::scoped_lock lock(mutex_);
  for (auto& [name, writer] : writers_) {
    if (writer.connection && has_hung_up(writer.connection))
      writer = {.index = writer.index, .gone = Deadline(kTeardownTime)};
  }
  for (auto next = checks_.begin(); next != checks_.end();) {
    const auto current = next++;
    auto& [name, check] = *current;
    if (!check.next.passed() || check.is_freed.wait_for(Seconds(0)) != std::future_status::ready) continue;
    Writer& writer = writers_.at(name);
    if (check.is_freed.get() && !writer.gone) writer.gone.emplace(kTeardownTime);
    checks_.erase(current);
  }
}

}  // namespace shunter
