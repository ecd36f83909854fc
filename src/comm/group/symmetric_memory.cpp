#include "comm/group/symmetric_memory.h"

#include "comm/group/ipc_socket.h"

namespace shunter::comm {
namespace {

struct Offer {
  void* pointer;
  FabricHandle fabric;
  DescriptorPost::Address post;
};

/// Lets a rank share the ownership of a buffer that another rank of its process allocated.
class Noticeboard {
 public:
  void pin(const std::shared_ptr<void>& memory) {
    const std::lock_guard lock(mutex_);
    std::erase_if(buffers_, [](const auto& entry) { return entry.second.expired(); });
    buffers_[memory.get()] = memory;
  }

  /// Returns null if the owner has freed the buffer meanwhile.
  std::shared_ptr<void> find(void* pointer) {
    const std::lock_guard lock(mutex_);
    return buffers_[pointer].lock();
  }

 private:
  std::mutex mutex_;
  std::map<void*, std::weak_ptr<void>> buffers_;
};

Noticeboard& noticeboard() {
  static Noticeboard board;
  return board;
}

}  // namespace

NodeMemory::NodeMemory(const GroupState& group, SharedAllocator& allocator, int64_t bytes, Reach reach)
    : buffers_(group.node_size), mate_(group.options.rank % group.node_size) {
  Shareable mine;
  std::optional<DescriptorPost> post;
  const std::vector<Bytes> blobs = group.gather([&] {
    mine = allocator.allocate(bytes, reach);
    if (reach == Reach::kProcess) noticeboard().pin(mine.memory);
    if (reach == Reach::kHost) post.emplace();
    return to_bytes(
        Offer{mine.memory.get(), mine.fabric, post ? post->address() : DescriptorPost::Address{}});
  });
  buffers_[mate_] = mine.memory;

  group.together([&] {
    std::vector<Offer> offers;
    std::vector<DescriptorPost::Address> addresses(group.node_size);
    for (int mate = 0; mate < group.node_size; ++mate) {
      addresses[mate] = offers.emplace_back(from_bytes<Offer>(blobs[group.first_mate() + mate])).post;
    }
    const Deadline deadline(group.options.startup_timeout);
    const auto descriptors =
        post ? post->trade(mine.descriptor, mate_, addresses, deadline) : std::vector<Descriptor>();
    for (int mate = 0; mate < group.node_size; ++mate) {
      if (mate == mate_) continue;
      std::shared_ptr<void>& buffer = buffers_[mate];
      if (reach == Reach::kProcess) buffer = noticeboard().find(offers[mate].pointer);
      if (reach == Reach::kFabric) buffer = allocator.map_fabric(offers[mate].fabric, bytes);
      if (post && descriptors[mate]) buffer = allocator.map(descriptors[mate], bytes);
      require(buffer != nullptr, "start-up: rank ", group.first_mate() + mate, " did not share its memory");
      if (reach == Reach::kProcess) allocator.admit(buffer.get());
    }
  });
}

std::vector<std::byte*> NodeMemory::pointers() const {
  std::vector<std::byte*> pointers;
  pointers.reserve(buffers_.size());
  for (const auto& buffer : buffers_) pointers.push_back(static_cast<std::byte*>(buffer.get()));
  return pointers;
}

}  // namespace shunter::comm
