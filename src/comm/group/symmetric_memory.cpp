#include "comm/group/symmetric_memory.h"

#include "comm/group/ipc_socket.h"

namespace shunter::comm {
namespace {

struct ExportedBuffer {
  void* pointer;
  FabricHandle fabric;
  IpcSocket::Address socket;
};

/// Lets a rank share the ownership of a buffer that another rank of its process allocated.
class BufferRegistry {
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

BufferRegistry& buffer_registry() {
  static BufferRegistry registry;
  return registry;
}

}  // namespace

SymmetricMemory::SymmetricMemory(const GroupState& group, SharedAllocator& allocator, int64_t bytes,
                                 Reach reach)
    : buffers_(group.node_size), local_rank_(group.options.rank % group.node_size) {
  Shareable mine;
  std::optional<IpcSocket> socket;
  const std::vector<Bytes> blobs = group.gather([&] {
    mine = allocator.allocate(bytes, reach);
    if (reach == Reach::kProcess) buffer_registry().pin(mine.memory);
    if (reach == Reach::kHost) socket.emplace();
    return to_bytes(
        ExportedBuffer{mine.memory.get(), mine.fabric, socket ? socket->address() : IpcSocket::Address{}});
  });
  buffers_[local_rank_] = mine.memory;

  group.run_collectively([&] {
    std::vector<ExportedBuffer> offers;
    std::vector<IpcSocket::Address> addresses(group.node_size);
    for (int local_rank = 0; local_rank < group.node_size; ++local_rank) {
      addresses[local_rank] =
          offers.emplace_back(from_bytes<ExportedBuffer>(blobs[group.first_in_node() + local_rank])).socket;
    }
    const Deadline deadline(group.options.startup_timeout);
    const auto descriptors =
        socket ? socket->exchange_descriptors(mine.descriptor, local_rank_, addresses, deadline)
               : std::vector<Descriptor>();
    for (int local_rank = 0; local_rank < group.node_size; ++local_rank) {
      if (local_rank == local_rank_) continue;
      std::shared_ptr<void>& buffer = buffers_[local_rank];
      if (reach == Reach::kProcess) buffer = buffer_registry().find(offers[local_rank].pointer);
      if (reach == Reach::kFabric) buffer = allocator.map_fabric(offers[local_rank].fabric, bytes);
      if (socket && descriptors[local_rank]) buffer = allocator.map(descriptors[local_rank], bytes);
      require(buffer != nullptr, "start-up: rank ", group.first_in_node() + local_rank,
              " did not share its memory");
      if (reach == Reach::kProcess) allocator.admit(buffer.get());
    }
  });
}

std::vector<std::byte*> SymmetricMemory::pointers() const {
  std::vector<std::byte*> pointers;
  pointers.reserve(buffers_.size());
  for (const auto& buffer : buffers_) pointers.push_back(static_cast<std::byte*>(buffer.get()));
  return pointers;
}

}  // namespace shunter::comm
