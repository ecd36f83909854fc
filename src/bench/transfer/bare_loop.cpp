#include <rdma/fi_cm.h>
#include <rdma/fi_rma.h>

#include <array>
#include <atomic>
#include <cstring>
#include <future>
#include <thread>

#include "base/check.h"
#include "base/deadline.h"
#include "bench/transfer/write_load.h"
#include "transfer/providers/libfabric/library.h"

namespace shunter::bench {
namespace {

using transfer::check_fabric;
using transfer::libfabric;
using transfer::Owned;

constexpr Seconds kLoopTimeout{30};

/// Owns what `call` opens.
template <typename Object, typename Call>
void open(Owned<Object>& owner, const char* name, const Call& call) {
  Object* object = nullptr;
  check_fabric(call(&object), name);
  owner.reset(object);
}

/// An endpoint on loopback, and one registered buffer.
struct Side {
  Side(const std::string& provider, std::vector<std::byte>& memory) {
    const Owned<fi_info> hints(libfabric().dupinfo(nullptr));
    hints->caps = FI_MSG | FI_RMA;
    hints->ep_attr->type = FI_EP_RDM;
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
    hints->fabric_attr->prov_name = strdup(provider == "tcp" ? "tcp;ofi_rxm" : provider.c_str());
    const char* source = provider == "tcp" ? "127.0.0.1" : nullptr;
    open(info, "calling fi_getinfo", [&](auto out) {
      return libfabric().getinfo(libfabric().api_version, source, nullptr, source ? FI_SOURCE : 0,
                                 hints.get(), out);
    });
    open(fabric, "calling fi_fabric",
         [&](auto out) { return libfabric().fabric(info->fabric_attr, out, nullptr); });
    open(domain, "calling fi_domain",
         [&](auto out) { return fi_domain(fabric.get(), info.get(), out, nullptr); });
    fi_av_attr table_shape{.type = FI_AV_TABLE};
    open(table, "calling fi_av_open",
         [&](auto out) { return fi_av_open(domain.get(), &table_shape, out, nullptr); });
    fi_cq_attr queue_shape{.size = 4096, .format = FI_CQ_FORMAT_DATA};
    open(queue, "calling fi_cq_open",
         [&](auto out) { return fi_cq_open(domain.get(), &queue_shape, out, nullptr); });
    open(region, "calling fi_mr_reg", [&](auto out) {
      return fi_mr_reg(domain.get(), memory.data(), memory.size(), FI_WRITE | FI_REMOTE_WRITE, 0, 1, 0, out,
                       nullptr);
    });
    open(endpoint, "calling fi_endpoint",
         [&](auto out) { return fi_endpoint(domain.get(), info.get(), out, nullptr); });
    check_fabric(fi_ep_bind(endpoint.get(), &table->fid, 0), "calling fi_ep_bind");
    check_fabric(fi_ep_bind(endpoint.get(), &queue->fid, FI_TRANSMIT | FI_RECV), "calling fi_ep_bind");
    check_fabric(fi_enable(endpoint.get()), "calling fi_enable");
    if ((info->domain_attr->mr_mode & FI_MR_VIRT_ADDR) != 0) base = reinterpret_cast<uint64_t>(memory.data());
  }

  void connect(const Side& other) {
    std::array<char, 256> name{};
    size_t length = name.size();
    check_fabric(fi_getname(&other.endpoint->fid, name.data(), &length), "calling fi_getname");
    check_fabric(fi_av_insert(table.get(), name.data(), 1, &peer, 0, nullptr), "calling fi_av_insert");
  }

  /// Returns how many completions came. It yields when there are none, as the engine does.
  [[nodiscard]] int64_t poll() const {
    std::array<fi_cq_data_entry, 64> entries;
    const ssize_t count = fi_cq_read(queue.get(), entries.data(), entries.size());
    if (count == -FI_EAGAIN) {
      std::this_thread::yield();
      return 0;
    }
    check_fabric(count, "calling fi_cq_read");
    return count;
  }

  Owned<fi_info> info;
  Owned<fid_fabric> fabric;
  Owned<fid_domain> domain;
  Owned<fid_av> table;
  Owned<fid_cq> queue;
  Owned<fid_mr> region;
  Owned<fid_ep> endpoint;
  uint64_t base = 0;
  fi_addr_t peer = FI_ADDR_UNSPEC;
};

class BareLoop {
 public:
  BareLoop(WriteLoad& load, uint64_t completion)
      : load_(load),
        completion_(completion),
        sender_(load.shape.provider, load.source),
        receiver_(load.shape.provider, load.target) {
    sender_.connect(receiver_);
    receiver_.connect(sender_);
  }

  void run(int64_t operations) {
    const Deadline deadline(kLoopTimeout);
    std::atomic<bool> sent = false;
    std::atomic<bool> received = false;
    // Each side polls until both have finished, since progress is manual.
    auto receiving = std::async(std::launch::async, [&] {
      for (int64_t immediates = 0; !(sent && received) && !deadline.passed();) {
        immediates += receiver_.poll();
        if (immediates == operations) received = true;
      }
    });
    const int64_t writes = operations * load_.slots_in_operation;
    for (int64_t posted = 0, completed = 0; !(sent && received) && !deadline.passed();) {
      while (posted < writes && posted - completed < load_.shape.depth && post(posted)) ++posted;
      completed += sender_.poll();
      if (completed == writes) sent = true;
    }
    receiving.get();
    require(sent && received, "the bare loop did not finish within ", kLoopTimeout.count(), " s");
  }

 private:
  // The immediate rides on an operation's last page. That is sound only where writes keep their order, and
  // spares this loop the round trip that the engine pays.
  bool post(int64_t write) {
    const int64_t slot = write % std::ssize(load_.slots);
    const auto bytes = static_cast<size_t>(load_.shape.bytes);
    const iovec from{&load_.source[slot * bytes], bytes};
    const fi_rma_iov to{receiver_.base + load_.places[slot] * bytes, bytes,
                        fi_mr_key(receiver_.region.get())};
    void* descriptor = fi_mr_desc(sender_.region.get());
    const fi_msg_rma message{.msg_iov = &from,
                             .desc = &descriptor,
                             .iov_count = 1,
                             .addr = sender_.peer,
                             .rma_iov = &to,
                             .rma_iov_count = 1,
                             .data = 1};
    const bool last = (write + 1) % load_.slots_in_operation == 0;
    const ssize_t status = fi_writemsg(sender_.endpoint.get(), &message,
                                       FI_COMPLETION | completion_ | (last ? FI_REMOTE_CQ_DATA : 0));
    if (status == -FI_EAGAIN) return false;
    check_fabric(status, "calling fi_writemsg");
    return true;
  }

  WriteLoad& load_;
  uint64_t completion_;
  Side sender_;
  Side receiver_;
};

}  // namespace

TimedLoop bare_libfabric_loop(WriteLoad& load, bool delivery) {
  const auto loop = std::make_shared<BareLoop>(load, delivery ? FI_DELIVERY_COMPLETE : FI_TRANSMIT_COMPLETE);
  return [loop](int64_t operations) { loop->run(operations); };
}

}  // namespace shunter::bench
