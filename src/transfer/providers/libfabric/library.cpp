#include "transfer/providers/libfabric/library.h"

#include <algorithm>
#include <cerrno>
#include <cstdlib>

#include "base/shared_library.h"

namespace shunter::transfer {
namespace {

constexpr const char* kFile = "libfabric.so.1";

/// Returns whether the variable had this value already.
bool force_variable(const char* name, std::string_view value) {
  const char* before = getenv(name);
  if (before != nullptr && before == value) return true;
  setenv(name, std::string(value).c_str(), 1);
  return false;
}

Libfabric load() {
  // libfabric reads its variables once, as it starts. For these two the user's own values win.
  setenv("IPATH_NO_BACKTRACE", "1", 0);        // Keeps PSM's signal handlers out of the process.
  setenv("FI_OFI_RXM_MSG_RX_SIZE", "128", 0);  // The default takes 50 MB more for each tcp endpoint.
  // Only the first setting stops a half-received tcp write. Without the second, the memory registration cache
  // would keep a closed key valid.
  const bool closed_connections = force_variable("FI_AV_REMOVE_CLEANUP", "1");
  const bool cached_no_keys = force_variable("FI_MR_CACHE_MAX_COUNT", "0");
  const bool loaded_by_another = dlopen(kFile, RTLD_NOW | RTLD_NOLOAD) != nullptr;
  const SharedLibrary file(kFile, "1.17 or later");
  decltype(&fi_version) read_version = nullptr;
  file.find(read_version, "fi_version");
  const uint32_t version = read_version();
  require(version >= FI_VERSION(1, 17), "libfabric is version ", FI_MAJOR(version), ".", FI_MINOR(version),
          ", but 1.17 or later is needed");
  // Newer versions have an endpoint option that turns off EFA's path through shared memory.
  if (version < FI_VERSION(1, 20)) setenv("FI_EFA_ENABLE_SHM_TRANSFER", "0", 0);
  // If the fabric efa cannot make an address handle for an unknown sender, it crashes on the next such
  // packet. With one packet to a read, Domain sees the failure first.
  const bool reads_one_packet = version >= FI_VERSION(2, 0);
  if (reads_one_packet) force_variable("FI_EFA_EFA_CQ_READ_SIZE", "1");
  Libfabric library{.api_version = std::min<uint32_t>(version, FI_VERSION(2, 0)),
                    .honours_revocation = !loaded_by_another || (closed_connections && cached_no_keys),
                    .reads_one_packet = reads_one_packet};
  file.find(library.getinfo, "fi_getinfo");
  file.find(library.freeinfo, "fi_freeinfo");
  file.find(library.dupinfo, "fi_dupinfo");
  file.find(library.fabric, "fi_fabric");
  file.find(library.strerror, "fi_strerror");
  return library;
}

}  // namespace

const Libfabric& libfabric() {
  static const Libfabric library = load();
  return library;
}

void forbid_dmabuf() {
  // Ranks call this from threads of their own, and setenv is not thread-safe.
  [[maybe_unused]] static const int result = setenv("FI_HMEM_CUDA_USE_DMABUF", "0", 1);
}

std::string describe_error(int error) {
  return text(libfabric().strerror(error), error == ENOMEM ? " (is `ulimit -l` unlimited?)" : "");
}

Owned<fi_info> duplicate(const fi_info* info) {
  Owned<fi_info> copy(libfabric().dupinfo(info));
  require(copy != nullptr, "libfabric is out of memory");
  return copy;
}

void check_fabric(int64_t result, const char* action) {
  if (result >= 0) return;
  throw Error(text("libfabric failed while ", action, ": ", describe_error(static_cast<int>(-result))));
}

}  // namespace shunter::transfer
