#pragma once

#include "transfer/chain.h"
#include "transfer/libfabric/domain.h"

namespace shunter::transfer {

/// A reliable datagram endpoint of any libfabric provider.
class FabricEndpoint : public Endpoint {
 public:
  explicit FabricEndpoint(const fi_info& offer, const std::string& name = {});

  void stop() override;
  [[nodiscard]] Bytes address() const override { return address_; }
  [[nodiscard]] int64_t max_write_bytes() const override { return domain_->max_write_bytes(); }
  std::unique_ptr<Registration> register_memory(const MemoryRange& range) override {
    return domain_->register_memory(range);
  }
  void connect(Peer peer, ByteView address) override;
  void disconnect(Peer peer) override;
  [[nodiscard]] bool revokes_writes() const override {
    return libfabric().honours_revocation && !domain_->emulates_writes();
  }
  [[nodiscard]] bool knows_ended(Peer peer) const override { return links_[static_cast<size_t>(peer)].ended; }
  void drain() override;
  bool write(const WriteRequest& request, void* context) override;
  bool send(Peer peer, const Buffer& message, void* context) override;
  bool receive(const Buffer& buffer, void* context) override;
  int poll(std::span<NicEvent> events) override;

 protected:
  struct Link {
    fi_addr_t address = FI_ADDR_NOTAVAIL;
    fid_ep* endpoint = nullptr;  ///< That posts to it.
    int posts = 0;
    bool broken = false;  ///< A post has failed.
    bool ended = false;   ///< The peer's EFA device has said that its endpoint no longer exists.
    Bytes name;           ///< What `address` was made from.
  };
  struct Post {
    fi_context2 scratch{};     ///< The provider's, under FI_CONTEXT2. It must come first.
    void* context = nullptr;   ///< Null once it has ended.
    std::optional<Peer> peer;  ///< Unset in a receive.
    Post* next = nullptr;
  };

  Link& link(Peer peer) { return links_[static_cast<size_t>(peer)]; }
  void insert(Peer peer, ByteView address);
  NicEvent end(Post& post);

  Recycler<Post> posts_;  // Outlives the endpoints.
  std::shared_ptr<Domain> domain_;

 private:
  /// Only EFA needs this limit, to protect its completion queue. Elsewhere dead peers must not use it up.
  [[nodiscard]] bool has_room() const { return posts_in_flight_ < max_posts_; }
  [[nodiscard]] std::string_view provider() const { return domain_->info().fabric_attr->prov_name; }
  Post& begin(void* context, std::optional<Peer> peer);
  bool taken(Post& post, int64_t result, const char* action);
  void remove(Peer peer);
  void wait_for_silence();
  void catch_up();
  int read_error(NicEvent& event);

  size_t max_posts_;
  fid_ep* endpoint_;
  Bytes address_;
  std::vector<Link> links_;  ///< By peer.
  size_t posts_in_flight_ = 0;
  std::array<fi_cq_data_entry, 64> entries_{};
  std::string error_;
};

std::unique_ptr<Endpoint> open_shm_endpoint(const fi_info& offer);

}  // namespace shunter::transfer
