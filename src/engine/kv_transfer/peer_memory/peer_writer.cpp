#include "engine/kv_transfer/peer_memory/peer_writer.h"

#include <algorithm>

namespace shunter {
namespace {

/// No GPU is so large, and within this no offset can overflow.
constexpr int64_t kLargestSharedCache = int64_t{1} << 44;

bool is_below(int64_t value, int64_t end) { return value >= 0 && value < end; }

bool lie_within(const transfer::Pages& pages, int64_t page_bytes, int64_t bytes) {
  if (!is_below(pages.offset, bytes - page_bytes + 1) || pages.stride < 0) return false;
  const int64_t last = pages.stride == 0 ? INT32_MAX : (bytes - page_bytes - pages.offset) / pages.stride;
  return std::ranges::all_of(pages.indices, [&](int32_t index) { return is_below(index, last + 1); });
}

}  // namespace

PeerWriter::PeerWriter(std::unique_ptr<PeerMemory> peer_memory, Seconds timeout)
    : peer_memory_(std::move(peer_memory)), timeout_(timeout) {
  try {
    sentinel_ = peer_memory_->allocator().allocate(1, Reach::kFabric);
  } catch (const Error&) {  // A decoder that needs the sentinel answers that this rank has no fabric handles.
  }
}

MapRequest PeerWriter::request() const {
  return {.writer = inbox_.name(),
          .on_gpu = peer_memory_->kind() == DeviceKind::kCuda ? 1 : 0,
          .sentinel = sentinel_.fabric};
}

MappedCache PeerWriter::map(transfer::Peer decoder, const MapOffer& offer) {
  require(is_below(offer.layout.cache_bytes, kLargestSharedCache) &&
              is_below(offer.layout.slots, INT32_MAX) && is_below(offer.slot, offer.layout.slots) &&
              is_below(offer.writer_index, SharedLayout::kMostWriters),
          "the decoder's offer is malformed");
  std::unique_lock lock(mutex_);
  if (!mappings_.contains(offer.identity)) {
    lock.unlock();
    Mapping opened = open(decoder, offer);
    lock.lock();
    mappings_[offer.identity] = std::move(opened);
  }
  const Mapping& mapping = mappings_.at(offer.identity);
  require(mapping.failure.empty(), mapping.failure);
  return {mapping.memory, offer};
}

PeerWriter::Mapping PeerWriter::open(transfer::Peer decoder, const MapOffer& offer) {
  std::optional<DescriptorInbox::Delivery> delivery;
  if (offer.on_fabric == 0) {
    const std::scoped_lock lock(mutex_);
    delivery = inbox_.take(offer.identity);
    require(delivery.has_value(), "the decoder's descriptor did not arrive; check the limit on open files");
  }
  Mapping mapping{.decoder = decoder,
                  .connection = delivery ? std::move(delivery->connection) : Descriptor()};
  try {
    SharedAllocator& allocator = peer_memory_->allocator();
    const std::shared_ptr<void> memory = delivery ? allocator.map(delivery->memory, offer.layout.bytes())
                                                  : allocator.map_fabric(offer.fabric, offer.layout.bytes());
    uint64_t identity = 0;
    peer_memory_->load({&identity, 1}, word_at(memory.get(), offer.layout.identity()), Deadline(timeout_));
    require(identity == offer.identity, "the decoder's cache reads wrongly through its mapping");
    mapping.memory = memory;
  } catch (const Error& error) {
    mapping.failure = error.what();
  }
  return mapping;
}

void PeerWriter::write(std::span<const std::byte> from, const transfer::Pages& from_pages,
                       const MappedCache& to, const transfer::Pages& to_pages, int64_t page_bytes) {
  const SharedLayout& layout = to.offer.layout;
  require(from_pages.indices.size() == to_pages.indices.size() &&
              lie_within(from_pages, page_bytes, std::ssize(from)) &&
              lie_within(to_pages, page_bytes, layout.cache_bytes),
          "the prefill request has pages outside the decoder's cache");
  peer_memory_->write({.from = from.data() + from_pages.offset,
                       .from_pages = from_pages.indices,
                       .from_stride = from_pages.stride,
                       .to = static_cast<std::byte*>(to.memory.get()) + to_pages.offset,
                       .to_pages = to_pages.indices,
                       .to_stride = to_pages.stride,
                       .page_bytes = page_bytes,
                       .revoked = word_at(to.memory.get(), layout.revoked(to.offer.slot)),
                       .writing = word_at(to.memory.get(), layout.writing(to.offer.writer_index)),
                       .ticket = to.offer.ticket});
}

void PeerWriter::sweep() {
  const std::scoped_lock lock(mutex_);
  inbox_.collect();
  std::erase_if(mappings_, [](const auto& entry) {
    return entry.second.connection && has_hung_up(entry.second.connection);
  });
}

std::vector<transfer::Peer> PeerWriter::idle_fabric_decoders() {
  const std::scoped_lock lock(mutex_);
  std::vector<transfer::Peer> decoders;
  for (const auto& [identity, mapping] : mappings_) {
    if (!mapping.connection && mapping.memory.use_count() == 1) decoders.push_back(mapping.decoder);
  }
  return decoders;
}

void PeerWriter::unmap(transfer::Peer decoder) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(mappings_, [&](const auto& entry) { return entry.second.decoder == decoder; });
}

}  // namespace shunter
