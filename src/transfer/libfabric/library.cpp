#include "transfer/libfabric/library.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>

#include "base/check.h"

namespace shunter::transfer {
namespace {

template <typename Function>
Function find(void* library, const char* name) {
  void* symbol = dlsym(library, name);
  require(symbol != nullptr, "libfabric.so.1 lacks ", name);
  return reinterpret_cast<Function>(symbol);
}

Libfabric load() {
  // These are read once, as it starts, and the user's own values win.
  setenv("IPATH_NO_BACKTRACE", "1", 0);        // Keeps PSM's signal handlers out of the process.
  setenv("FI_AV_REMOVE_CLEANUP", "1", 0);      // The only way to stop a half-received tcp write.
  setenv("FI_MR_CACHE_MAX_COUNT", "0", 0);     // A cached key would stay valid after it is closed.
  setenv("FI_OFI_RXM_MSG_RX_SIZE", "128", 0);  // The default takes 50 MB more for each tcp endpoint.
  void* library = dlopen("libfabric.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) throw Error(text("libfabric cannot be loaded: ", dlerror()));
  const uint32_t version = find<decltype(&fi_version)>(library, "fi_version")();
  require(version >= FI_VERSION(1, 17), "libfabric is version ", FI_MAJOR(version), ".", FI_MINOR(version),
          ", but 1.17 or later is needed");
  return {.getinfo = find<decltype(&fi_getinfo)>(library, "fi_getinfo"),
          .freeinfo = find<decltype(&fi_freeinfo)>(library, "fi_freeinfo"),
          .dupinfo = find<decltype(&fi_dupinfo)>(library, "fi_dupinfo"),
          .fabric = find<decltype(&fi_fabric)>(library, "fi_fabric"),
          .strerror = find<const char* (*)(int)>(library, "fi_strerror"),
          .api_version = std::min<uint32_t>(version, FI_VERSION(2, 0))};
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
