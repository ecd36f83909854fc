#pragma once

#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>

#include <span>
#include <vector>

#include "transfer/providers/libfabric/library.h"
#include "transfer/providers/provider.h"

namespace shunter::transfer {

/// One NIC's libfabric objects (fabric, domain, address vector, completion queue) and its provider's limits.
class Domain {
 public:
  explicit Domain(const fi_info& offer);
  /// Has an address vector and queues of its own, but can use the registrations of `sibling`.
  Domain(const fi_info& offer, const Domain& sibling);

  [[nodiscard]] const fi_info& info() const { return *info_; }
  [[nodiscard]] bool is_efa() const;  ///< True for both of its fabrics.
  [[nodiscard]] bool is_efa_direct() const;
  [[nodiscard]] fid_av* address_vector() const { return address_vector_.get(); }
  [[nodiscard]] fid_cq* completion_queue() const { return completion_queue_.get(); }
  /// How many writes and sends may be posted at once.
  [[nodiscard]] size_t max_posts() const { return info_->tx_attr->size; }
  [[nodiscard]] int64_t max_write_bytes() const { return max_write_bytes_; }
  /// Whether libfabric makes a write out of several messages, because the EFA device has no RDMA write.
  [[nodiscard]] bool emulates_writes() const { return emulates_writes_; }

  /// All endpoints share the address vector and the completion queue. Receives are posted to the first one.
  /// Only shm needs a `name`.
  fid_ep* open_endpoint(const std::string& name = {});
  void close_endpoint(fid_ep* endpoint);
  /// This must come before the last registrations are destroyed.
  void close_endpoints() { endpoints_.clear(); }
  std::unique_ptr<Registration> register_memory(const MemoryRange& range);
  /// Makes one round of progress, and returns fi_cq_read's result. Once EFA has reported a failure that
  /// belongs to no post and no peer, it only throws that Error, since libfabric may crash on the next packet.
  int64_t read_completions(std::span<fi_cq_data_entry> entries);

 private:
  int64_t read_once(std::span<fi_cq_data_entry> entries);
  void read_event_queue();
  void open_queues();
  void configure_efa(fid_ep* endpoint);
  void read_limits(fid_ep* endpoint);

  Owned<fi_info> info_;
  std::shared_ptr<fid_fabric> fabric_;
  std::shared_ptr<fid_domain> domain_;
  Owned<fid_eq> event_queue_;  ///< Only EFA has one.
  Owned<fid_av> address_vector_;
  Owned<fid_cq> completion_queue_;
  std::vector<Owned<fid_ep>> endpoints_;
  std::string why_no_gpu_;  ///< Empty if GPU memory can be registered.
  std::string failure_;
  bool emulates_writes_ = false;
  int64_t max_write_bytes_ = 0;
};

}  // namespace shunter::transfer
