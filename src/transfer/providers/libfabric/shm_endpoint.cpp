// libfabric's shm provider assumes that no peer dies or stalls. This endpoint copes with those that do.

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <mutex>

#include "base/check.h"
#include "base/deadline.h"
#include "transfer/common/encoding.h"
#include "transfer/providers/libfabric/endpoint.h"
#include "transfer/providers/libfabric/shm_files.h"
#include "transfer/providers/libfabric/shm_locks.h"

namespace shunter::transfer {
namespace {

/// The shm endpoints of one process use each other's mappings directly, so none is closed before the last has
/// stopped.
struct ProcessEndpoints {
  std::mutex mutex;
  std::vector<std::shared_ptr<Domain>> stopped;

  static std::shared_ptr<ProcessEndpoints> join() {
    static std::mutex joining;
    static std::weak_ptr<ProcessEndpoints> present;
    const std::lock_guard lock(joining);
    std::shared_ptr<ProcessEndpoints> shared = present.lock();
    if (!shared) present = shared = std::make_shared<ProcessEndpoints>();
    return shared;
  }
};

std::string fresh_name() { return "fi_ns://" + new_shm_file_name(); }

/// A process id is meaningful only within its PID namespace.
uint64_t pid_namespace() {
  struct stat status {};
  return stat("/proc/self/ns/pid", &status) == 0 ? status.st_ino : 0;
}

const char* as_c_string(ByteView name) { return reinterpret_cast<const char*>(name.data()); }

/// One endpoint's posts complete in order, so a silent peer would hold up all the others. Each peer therefore
/// gets an endpoint of its own to be posted from.
class ShmEndpoint final : public FabricEndpoint {
 public:
  explicit ShmEndpoint(const fi_info& offer)
      : FabricEndpoint(std::make_shared<Domain>(offer), fresh_name()),
        scratch_key_(domain_->register_memory({.data = scratch_.data(), .bytes = std::ssize(scratch_)})),
        own_lock_(ShmLock::find(as_c_string(FabricEndpoint::address()), getpid())) {}

  ~ShmEndpoint() override {
    const std::lock_guard lock(process_endpoints_->mutex);
    process_endpoints_->stopped.push_back(std::move(domain_));
  }
  void stop() override {}  // shm makes no progress unless it is polled.

  [[nodiscard]] Bytes address() const override {
    Bytes bytes;
    Encoder encoder(bytes);
    encoder.number(getpid(), 4).number(scratch_key_->remote.address).number(scratch_key_->remote.key);
    encoder.number(pid_namespace()).blob(FabricEndpoint::address());
    return bytes;
  }

  void connect(Peer peer, ByteView address) override {
    Decoder decoder(address, "NIC address");
    const auto process = static_cast<pid_t>(decoder.number(4));
    const RemoteKey scratch{.address = decoder.number(), .key = decoder.number()};
    const bool visible = decoder.number() == pid_namespace();
    const ByteView name = decoder.blob();
    require<InvalidInput>(process > 0 && !name.empty() && name.size() < 64 && name.back() == std::byte{0} &&
                              std::string_view(as_c_string(name)).starts_with("fi_ns://shunter-"),
                          "the NIC address is not an shm name");
    insert(peer, name);
    processes_.resize(std::max(processes_.size(), static_cast<size_t>(peer) + 1));
    std::erase(disconnected_, peer);
    if (process_of(peer).process != 0 && link(peer).endpoint != nullptr) return;
    link(peer).endpoint = domain_->open_endpoint(fresh_name());
    process_of(peer) = {process, visible, scratch,
                        process != getpid() ? ShmLock::find(as_c_string(name), process) : nullptr};
    if (!own_lock_ || !process_of(peer).lock) return;
    if (!breaker_) breaker_.emplace(own_lock_);
    breaker_->watch(process, process_of(peer).lock);
  }

  /// The peer itself copies from the source, so its posts can only be given up once its process has ended.
  void disconnect(Peer peer) override {
    if (std::ranges::count(disconnected_, peer) == 0) disconnected_.push_back(peer);
  }

  /// Where process_vm_readv is forbidden, as between siblings on Ubuntu, libfabric copies a write in steps
  /// through a shared buffer. It does not tell when it does so.
  [[nodiscard]] bool revokes_writes() const override { return false; }

  [[nodiscard]] bool knows_ended(Peer peer) const override {
    const PeerProcess& process = processes_[static_cast<size_t>(peer)];
    return process.visible && has_ended(process.process);
  }

  bool write(const WriteRequest& request, void* context) override {
    if (is_busy(request.peer)) return false;
    if (request.from.bytes > 0) return FabricEndpoint::write(request, context);
    // In libfabric 1.17 an empty write with FI_DELIVERY_COMPLETE never completes, so a dummy byte is written.
    const Buffer byte{&scratch_[1], 1, scratch_key_->local};
    return FabricEndpoint::write({request.peer, byte, process_of(request.peer).scratch, request.immediate},
                                 context);
  }

  bool send(Peer peer, const Buffer& message, void* context) override {
    return !is_busy(peer) && FabricEndpoint::send(peer, message, context);
  }

  int poll(std::span<CompletionEvent> events) override {
    if (breaker_) breaker_->heartbeat();
    const int count = FabricEndpoint::poll(events);
    return count == 0 && !disconnected_.empty() && next_check_.passed() ? fail_posts_to_dead_peers(events)
                                                                        : count;
  }

 private:
  struct PeerProcess {
    pid_t process = 0;
    bool visible = false;  ///< Whether `process` is an id in this process's namespace.
    RemoteKey scratch;
    std::shared_ptr<ShmLock> lock;  ///< Null unless ShmLock::find found it.
  };

  PeerProcess& process_of(Peer peer) { return processes_[static_cast<size_t>(peer)]; }

  /// While the peer's lock is held a post would spin on it, and a frozen peer never releases it.
  bool is_busy(Peer peer) { return process_of(peer).lock && process_of(peer).lock->held(); }

  int fail_posts_to_dead_peers(std::span<CompletionEvent> events) {
    next_check_ = Deadline(next_check_.budget());
    int count = 0;
    std::erase_if(disconnected_, [&](Peer peer) {
      if (!has_ended(process_of(peer).process)) return false;
      if (fid_ep* endpoint = std::exchange(link(peer).endpoint, nullptr)) {
        domain_->close_endpoint(endpoint);
        return false;  // The endpoint's last completions must be read first.
      }
      for (Post& post : posts_.all()) {
        if (post.context == nullptr || post.peer != peer || count == std::ssize(events)) continue;
        events[count++] = {.kind = CompletionEvent::Kind::kFailed,
                           .context = end(post).context,
                           .error = "its process has ended"};
      }
      return link(peer).posts == 0;
    });
    return count;
  }

  std::shared_ptr<ProcessEndpoints> process_endpoints_ = ProcessEndpoints::join();
  /// Peers write their dummy byte to [0], and [1] is the source of ours.
  std::array<std::byte, 2> scratch_{};
  std::unique_ptr<Registration> scratch_key_;
  std::shared_ptr<ShmLock> own_lock_;
  std::optional<LockBreaker> breaker_;
  std::vector<PeerProcess> processes_;  ///< Indexed by peer.
  std::vector<Peer> disconnected_;
  Deadline next_check_{Seconds(0.02)};
};

}  // namespace

std::unique_ptr<Endpoint> open_shm_endpoint(const fi_info& offer) {
  return std::make_unique<ShmEndpoint>(offer);
}

}  // namespace shunter::transfer
