#pragma once

#include <sys/un.h>

#include <array>
#include <span>
#include <vector>

#include "base/deadline.h"
#include "base/descriptor.h"

namespace shunter::comm {

/// Passes file descriptors between the processes of a node, through an abstract Unix socket.
class DescriptorPost {
 public:
  struct Address {
    sockaddr_un name;
    uint32_t length;
    uint64_t secret;  ///< Any local process can write to the socket, but only the ranks know this.
  };

  DescriptorPost();

  [[nodiscard]] const Address& address() const { return address_; }
  /// Sends `mine` to every other rank of `local_ranks`, and returns theirs by local rank. A descriptor that
  /// missed the deadline is empty.
  std::vector<Descriptor> trade(const Descriptor& mine, int mate, std::span<const Address> mates,
                                const Deadline& deadline);

 private:
  bool try_send(const Descriptor& mine, int mate, const Address& to);
  bool try_receive(std::vector<Descriptor>& theirs);

  Descriptor socket_;
  Address address_{};
};

}  // namespace shunter::comm
