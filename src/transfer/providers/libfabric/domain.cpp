#include "transfer/providers/libfabric/domain.h"

#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <sys/uio.h>

#include <algorithm>
#include <string_view>
#include <tuple>

#include "base/check.h"
#include "transfer/common/encoding.h"
#include "transfer/providers/libfabric/newer_abi.h"

namespace shunter::transfer {
namespace {

// EFA does not guard its completion queue against overrun, and immediates consume no posted receive that
// would limit their number.
constexpr size_t kEfaImmediatesBetweenPolls = 16384;
/// Each empty round takes this many reads, and a 1 MiB write has 120 packets.
constexpr int kEmulatedPacketsInRound = 16;

struct FabricRegistration final : Registration {
  bool close() override { return fi_close(&region.release()->fid) == 0; }

  Owned<fid_mr> region;
};

template <typename Object, typename Open>
Owned<Object> make(const char* action, Open open) {
  Object* object = nullptr;
  check_fabric(open(&object), action);
  return Owned<Object>(object);
}

int switch_off(fid_ep* endpoint, int option) {
  const bool permitted = false;
  return fi_setopt(&endpoint->fid, FI_OPT_ENDPOINT, option, &permitted, sizeof permitted);
}

/// Returns `otherwise` if the provider does not know the option.
template <typename Value>
Value read_option(fid_ep* endpoint, int option, Value otherwise) {
  Value value{};
  size_t length = sizeof value;
  return fi_getopt(&endpoint->fid, FI_OPT_ENDPOINT, option, &value, &length) == 0 ? value : otherwise;
}

/// Whether an error is a peer's silence or absence. That peer's own operations then fail or time out.
bool concerns_a_peer(const fi_eq_err_entry& entry) {
  // Older versions say only FI_EIO, with the device's status. These run from a bad remote address to an
  // unreachable host.
  if (entry.prov_errno >= 7 && entry.prov_errno <= 15) return true;
  const int error = std::abs(entry.err);
  return error == FI_ECONNABORTED || error == FI_EHOSTUNREACH || error == FI_ENOTCONN;
}

}  // namespace

Domain::Domain(const fi_info& offer) : info_(duplicate(&offer)) {
  fabric_ = make<fid_fabric>("opening the fabric",
                             [&](auto out) { return libfabric().fabric(info_->fabric_attr, out, nullptr); });
  domain_ = make<fid_domain>("opening the NIC",
                             [&](auto out) { return fi_domain(fabric_.get(), info_.get(), out, nullptr); });
  open_queues();
}

Domain::Domain(const fi_info& offer, const Domain& sibling)
    : info_(duplicate(&offer)), fabric_(sibling.fabric_), domain_(sibling.domain_) {
  open_queues();
}

void Domain::open_queues() {
  max_write_bytes_ = static_cast<int64_t>(std::min<size_t>(info_->ep_attr->max_msg_size, INT32_MAX));
  if ((info_->caps & FI_HMEM) == 0) why_no_gpu_ = "libfabric has no CUDA support for this NIC";
  if (is_efa()) {  // Without an event queue, EFA aborts the process on an error that belongs to no post.
    fi_eq_attr events{.wait_obj = FI_WAIT_NONE};
    event_queue_ = make<fid_eq>("opening an event queue",
                                [&](auto out) { return fi_eq_open(fabric_.get(), &events, out, nullptr); });
  }
  fi_av_attr table{.type = FI_AV_TABLE};
  address_vector_ = make<fid_av>("opening an address vector",
                                 [&](auto out) { return fi_av_open(domain_.get(), &table, out, nullptr); });
  fi_cq_attr queue{.size = max_posts() + (is_efa() ? kEfaImmediatesBetweenPolls : info_->rx_attr->size),
                   .format = FI_CQ_FORMAT_DATA,
                   .wait_obj = FI_WAIT_NONE};
  completion_queue_ = make<fid_cq>("opening a completion queue",
                                   [&](auto out) { return fi_cq_open(domain_.get(), &queue, out, nullptr); });
}

bool Domain::is_efa() const { return std::string_view(info_->fabric_attr->prov_name) == "efa"; }

bool Domain::is_efa_direct() const { return std::string_view(info_->fabric_attr->name) == "efa-direct"; }

fid_ep* Domain::open_endpoint(const std::string& name) {
  auto endpoint = make<fid_ep>(
      "opening an endpoint", [&](auto out) { return fi_endpoint(domain_.get(), info_.get(), out, nullptr); });
  if (std::string copy = name; !copy.empty()) {
    check_fabric(fi_setname(&endpoint->fid, copy.data(), copy.size() + 1), "naming an endpoint");
  }
  check_fabric(fi_ep_bind(endpoint.get(), &address_vector_->fid, 0), "binding the address vector");
  check_fabric(fi_ep_bind(endpoint.get(), &completion_queue_->fid, FI_TRANSMIT | FI_RECV),
               "binding the completion queue");
  if (is_efa()) configure_efa(endpoint.get());
  const int enabled = fi_enable(endpoint.get());
  // 1.17 may have destroyed the queue pair, and closing the endpoint would do so again. Leaking is safe.
  if (enabled != 0 && is_efa() && libfabric().api_version < FI_VERSION(1, 20))
    std::ignore = endpoint.release();
  check_fabric(enabled, "enabling an endpoint");
  if (is_efa()) read_limits(endpoint.get());
  return endpoints_.emplace_back(std::move(endpoint)).get();
}

void Domain::configure_efa(fid_ep* endpoint) {
  check_fabric(fi_ep_bind(endpoint, &event_queue_->fid, 0), "binding the event queue");
  // EFA's shm path and its cudaMemcpy fallback could both wait for a kernel that waits for this NIC. A
  // libfabric without the first option has only FI_EFA_ENABLE_SHM_TRANSFER. One that refuses the second has
  // no GPUDirect RDMA.
  switch_off(endpoint, newer_abi::kSharedMemoryPermitted);
  if (why_no_gpu_.empty() && switch_off(endpoint, newer_abi::kCudaApiPermitted) != 0)
    why_no_gpu_ = "libfabric finds no GPUDirect RDMA for this NIC";
}

int64_t Domain::read_completions(std::span<fi_cq_data_entry> entries) {
  if (!event_queue_ || !libfabric().reads_one_packet) return read_once(entries);
  // Most packets of an emulated write complete nothing, so there an empty read does not show an empty queue.
  int empty_reads_left = emulates_writes_ ? kEmulatedPacketsInRound : 1;
  size_t count = 0;
  while (true) {
    const int64_t read = read_once(entries.subspan(count));
    if (read > 0) count += read;
    const bool has_more = read > 0 || ((read == 0 || read == -FI_EAGAIN) && --empty_reads_left > 0);
    // An error stays in the queue, for the next round to find.
    if (!has_more || (count > 0 && count == entries.size()))
      return count > 0 ? static_cast<int64_t>(count) : read;
  }
}

int64_t Domain::read_once(std::span<fi_cq_data_entry> entries) {
  require(failure_.empty(), failure_);
  const int64_t read = fi_cq_read(completion_queue_.get(), entries.data(), entries.size());
  if (event_queue_) read_event_queue();
  require(failure_.empty(), failure_);
  return read;
}

void Domain::read_event_queue() {
  uint32_t kind = 0;
  fi_eq_entry event{};
  while (fi_eq_read(event_queue_.get(), &kind, &event, sizeof event, 0) == -FI_EAVAIL) {
    fi_eq_err_entry entry{};
    check_fabric(fi_eq_readerr(event_queue_.get(), &entry, 0), "reading the event queue");
    if (concerns_a_peer(entry)) continue;
    failure_ = text("libfabric reported a failure of ", info_->domain_attr->name, ": ",
                    describe_error(std::abs(entry.err)), " (EFA's code ", entry.prov_errno, ")");
    return;
  }
}

/// efa-direct has one limit for messages and another for writes, and `max_msg_size` tells only one.
void Domain::read_limits(fid_ep* endpoint) {
  const size_t message_bytes =
      read_option(endpoint, newer_abi::kMaxMessageSize, info_->ep_attr->max_msg_size);
  require(message_bytes >= kWireMessageBytes, info_->domain_attr->name, " sends at most ", message_bytes,
          " bytes, but messages have up to ", kWireMessageBytes);
  const size_t write_bytes = read_option<size_t>(endpoint, newer_abi::kMaxRmaSize, max_write_bytes_);
  require(write_bytes > 0, info_->domain_attr->name,
          " has no RDMA write; use the provider efa, which emulates it");
  max_write_bytes_ = static_cast<int64_t>(std::min<size_t>(write_bytes, INT32_MAX));
  // efa-direct emulates nothing, and a version without the option emulates every write.
  emulates_writes_ = !is_efa_direct() && read_option(endpoint, newer_abi::kEfaEmulatedWrite, true);
}

void Domain::close_endpoint(fid_ep* endpoint) {
  std::erase_if(endpoints_, [&](const Owned<fid_ep>& open) { return open.get() == endpoint; });
}

std::unique_ptr<Registration> Domain::register_memory(const MemoryRange& range) {
  if (range.gpu && !why_no_gpu_.empty()) {
    const std::string_view provider = info_->fabric_attr->prov_name;
    if (provider == "shm" || provider.starts_with("tcp")) return nullptr;
    throw Error(why_no_gpu_);
  }
  const int mode = info_->domain_attr->mr_mode;
  const iovec pages{range.data, static_cast<size_t>(range.bytes)};
  newer_abi::Padded<fi_mr_attr> padded;
  fi_mr_attr& attributes = padded.fields;
  attributes.mr_iov = &pages;
  attributes.iov_count = 1;
  attributes.access = FI_WRITE | FI_SEND | FI_RECV | (range.remote ? FI_REMOTE_WRITE : 0);
  // Where the application chooses the key, a random one cannot be known to a peer that wrote to an earlier
  // process at this address.
  if ((mode & FI_MR_PROV_KEY) == 0) {
    attributes.requested_key =
        random_word() >> (65 - 8 * std::clamp<size_t>(info_->domain_attr->mr_key_size, 1, 8));
  }
  if (range.gpu) {
    attributes.iface = FI_HMEM_CUDA;
    attributes.device.cuda = *range.gpu;
  }

  fid_mr* region = nullptr;
  int result = -FI_ENOSYS;
  std::string action = text("registering ", range.bytes, " bytes");
  if (range.dmabuf && libfabric().api_version >= newer_abi::kDmaBufVersion) {
    const newer_abi::DmaBufRange dmabuf{range.dmabuf->fd, range.dmabuf->offset, pages.iov_len,
                                        static_cast<std::byte*>(range.data) - range.dmabuf->offset};
    attributes.mr_iov = reinterpret_cast<const iovec*>(&dmabuf);
    result = fi_mr_regattr(domain_.get(), &attributes, newer_abi::kDmaBufFlag, &region);
    attributes.mr_iov = &pages;
    if (result != 0) action += text(" as a DMA-BUF (", describe_error(-result), ") and then by address");
  }
  // GPU memory without a DMA-BUF is registered through the nvidia-peermem kernel module.
  if (result != 0) result = fi_mr_regattr(domain_.get(), &attributes, 0, &region);
  check_fabric(result, action.c_str());

  auto registration = std::make_unique<FabricRegistration>();
  registration->region.reset(region);
  if ((mode & FI_MR_ENDPOINT) != 0) {
    check_fabric(fi_mr_bind(region, &endpoints_.front()->fid, 0), "binding memory to the endpoint");
    check_fabric(fi_mr_enable(region), "enabling memory");
  }
  registration->local = reinterpret_cast<uintptr_t>(fi_mr_desc(region));
  registration->remote = {
      .address = (mode & FI_MR_VIRT_ADDR) != 0 ? reinterpret_cast<uintptr_t>(range.data) : 0,
      .key = fi_mr_key(region)};
  return registration;
}

}  // namespace shunter::transfer
