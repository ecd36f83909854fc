#include "device/cuda/mapping.h"

namespace shunter::cuda {

static_assert(sizeof(FabricHandle) == sizeof(CUmemFabricHandle));

Mapping::~Mapping() {
  if (mapped_) unmap_(address_, bytes);
  if (address_ != 0) free_address_(address_, bytes);
  if (handle != 0) release_(handle);
}

void Mapping::export_to(Shareable& shareable, Reach reach) const {
  int descriptor = -1;
  void* exported = reach == Reach::kHost ? static_cast<void*>(&descriptor) : shareable.fabric.data();
  check(SHUNTER_DRIVER(cuMemExportToShareableHandle)(exported, handle, handle_type(reach), 0),
        "exporting memory");
  shareable.descriptor = Descriptor(descriptor);
}

// The driver takes a descriptor by value, and a fabric handle by address.

void Mapping::import(const Descriptor& descriptor) {
  auto* number = reinterpret_cast<void*>(static_cast<intptr_t>(descriptor.number()));
  check(SHUNTER_DRIVER(cuMemImportFromShareableHandle)(&handle, number, handle_type(Reach::kHost)),
        "importing another rank's memory");
}

void Mapping::import(FabricHandle fabric) {
  check(SHUNTER_DRIVER(cuMemImportFromShareableHandle)(&handle, fabric.data(), handle_type(Reach::kFabric)),
        "importing another rank's memory");
}

void* Mapping::place(int gpu, size_t alignment) {
  check(SHUNTER_DRIVER(cuMemAddressReserve)(&address_, bytes, alignment, 0, 0), "reserving addresses");
  check(SHUNTER_DRIVER(cuMemMap)(address_, bytes, 0, handle, 0), "mapping memory");
  mapped_ = true;
  const CUmemAccessDesc access{.location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = gpu},
                               .flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  check(SHUNTER_DRIVER(cuMemSetAccess)(address_, bytes, &access, 1),
        text("giving GPU ", gpu, " access to mapped memory").c_str());
  return reinterpret_cast<void*>(address_);
}

}  // namespace shunter::cuda
