#pragma once

#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>

#include <array>

// Parts of libfabric's binary interface that its 1.17 headers lack. They are spelt out so that a build
// against those headers, as Debian and Ubuntu ship them, has every feature of a newer library at run time.
namespace shunter::transfer::newer_abi {

inline constexpr int kCudaApiPermitted = FI_OPT_XPU_TRIGGER + 1;       // A bool, since 1.18.
inline constexpr int kSharedMemoryPermitted = FI_OPT_XPU_TRIGGER + 2;  // A bool.
inline constexpr int kMaxMessageSize = FI_OPT_XPU_TRIGGER + 3;         // A size_t.
inline constexpr int kMaxRmaSize = FI_OPT_XPU_TRIGGER + 5;             // A size_t.
inline constexpr int kEfaEmulatedWrite = -(0xefa << 16) + 2;           // A bool, since 1.18.

inline constexpr uint32_t kDmaBufVersion = FI_VERSION(1, 20);
inline constexpr uint64_t kDmaBufFlag = 1ULL << 40;

/// With `kDmaBufFlag`, `fi_mr_attr::mr_iov` points to this instead.
struct DmaBufRange {
  int fd;
  uint64_t offset;
  size_t len;
  void* base_addr;  ///< The address of the DMA-BUF's start, not of the range's.
};

/// A newer library reads and writes fields past the end of a structure that the headers declare.
template <typename Structure>
struct Padded {
  Structure fields{};
  std::array<uint64_t, 8> newer_fields{};
};

}  // namespace shunter::transfer::newer_abi
