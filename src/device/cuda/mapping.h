#pragma once

#include <memory>

#include "device/cuda/driver.h"
#include "device/sharing.h"

namespace shunter::cuda {

inline CUmemAllocationHandleType handle_type(Reach reach) {
  return reach == Reach::kHost ? CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR : CU_MEM_HANDLE_TYPE_FABRIC;
}

/// A cuMem allocation or multicast object, and where this process maps it. The destructor undoes whichever
/// steps succeeded.
struct Mapping {
  Mapping() = default;
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  /// Fills in the descriptor or the fabric handle.
  void export_to(Shareable& shareable, Reach reach) const;
  void import(const Descriptor& descriptor);
  void import(FabricHandle fabric);
  /// Maps it at an address that `gpu` can read and write. An `alignment` of 0 is the driver's default.
  void* place(int gpu, size_t alignment = 0);

  CUmemGenericAllocationHandle handle = 0;
  size_t bytes = 0;

 private:
  CUdeviceptr address_ = 0;
  bool mapped_ = false;
  // These are looked up ahead, because a destructor cannot throw.
  decltype(cuMemUnmap)* unmap_ = SHUNTER_DRIVER(cuMemUnmap);
  decltype(cuMemAddressFree)* free_address_ = SHUNTER_DRIVER(cuMemAddressFree);
  decltype(cuMemRelease)* release_ = SHUNTER_DRIVER(cuMemRelease);
};

}  // namespace shunter::cuda
