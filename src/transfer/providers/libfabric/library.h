#pragma once

#include <rdma/fabric.h>

#include <memory>
#include <string>

namespace shunter::transfer {

/// The functions that libfabric exports. The rest of its interface is inline.
struct Libfabric {
  decltype(&fi_getinfo) getinfo;
  decltype(&fi_freeinfo) freeinfo;
  decltype(&fi_dupinfo) dupinfo;
  decltype(&fi_fabric) fabric;
  const char* (*strerror)(int);
  /// The API version to ask for. It follows the loaded library, not the headers, since it switches features
  /// on.
  uint32_t api_version;
  /// False if other code may have initialised libfabric with settings under which a closed key stays valid.
  bool honours_revocation;
  /// Whether EFA takes only one packet from the device in each fi_cq_read.
  bool reads_one_packet;
};

/// Loads libfabric on first use. Throws Error, with the reason, if that fails.
const Libfabric& libfabric();

/// Keeps libfabric from making DMA-BUFs of its own. It has no effect once libfabric is loaded.
void forbid_dmabuf();

/// `error` is positive.
std::string describe_error(int error);

/// Throws Error if `result` is negative.
void check_fabric(int64_t result, const char* action);

struct FabricDeleter {
  void operator()(fi_info* info) const { libfabric().freeinfo(info); }
  template <typename Object>
  void operator()(Object* object) const {
    fi_close(&object->fid);
  }
};

template <typename Object>
using Owned = std::unique_ptr<Object, FabricDeleter>;

/// Makes an empty fi_info from null.
Owned<fi_info> duplicate(const fi_info* info);

}  // namespace shunter::transfer
