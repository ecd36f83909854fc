#include "transfer/libfabric/library.h"

#include <algorithm>
#include <cstdlib>

#include "base/shared_library.h"

namespace shunter::transfer {
namespace {

Libfabric load() {
  // These are read once, as it starts, and the user's own values win.
  setenv("IPATH_NO_BACKTRACE", "1", 0);        // Keeps PSM's signal handlers out of the process.
  setenv("FI_AV_REMOVE_CLEANUP", "1", 0);      // The only way to stop a half-received tcp write.
  setenv("FI_MR_CACHE_MAX_COUNT", "0", 0);     // A cached key would stay valid after it is closed.
  setenv("FI_OFI_RXM_MSG_RX_SIZE", "128", 0);  // The default takes 50 MB more for each tcp endpoint.
  const SharedLibrary file("libfabric.so.1", "1.17 or later");
  decltype(&fi_version) read_version = nullptr;
  file.find(read_version, "fi_version");
  const uint32_t version = read_version();
  require(version >= FI_VERSION(1, 17), "libfabric is version ", FI_MAJOR(version), ".", FI_MINOR(version),
          ", but 1.17 or later is needed");
  Libfabric library{.api_version = std::min<uint32_t>(version, FI_VERSION(2, 0))};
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

void check_fabric(int64_t result, const char* action) {
  if (result >= 0) return;
  throw Error(text("libfabric failed while ", action, ": ", libfabric().strerror(static_cast<int>(-result))));
}

}  // namespace shunter::transfer
