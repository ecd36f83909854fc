#pragma once

#include <sys/un.h>

#include <array>
#include <span>
#include <vector>

#include "base/deadline.h"
#include "base/descriptor.h"

namespace shunter::comm {

/// Passes file descriptors between the processes of a node, through an abstract Unix socket.
class IpcSocket {
 public:
  struct Address {
    sockaddr_un name;
    uint32_t length;
    uint64_t secret;  ///< Any local process can write to the socket, but only the ranks know this.
  };

  IpcSocket();

  [[nodiscard]] const Address& address() const { return address_; }
  /// Sends `mine` to every other rank of `local_ranks`, and returns theirs by local rank. A descriptor that
  /// missed the deadline is empty.
  std::vector<Descriptor> exchange_descriptors(const Descriptor& mine, int local_rank,
                                               std::span<const Address> local_ranks,
                                               const Deadline& deadline);

 private:
  bool try_send(const Descriptor& mine, int local_rank, const Address& to);
  bool try_receive(std::vector<Descriptor>& theirs);

  Descriptor socket_;
  Address address_{};
};

}  // namespace shunter::comm
