#include "comm/group/ipc_socket.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <cstring>

#include "transfer/common/encoding.h"

namespace shunter::comm {
namespace {

/// One datagram, with its sender's local rank and one descriptor.
struct FdMessage {
  FdMessage() = default;
  FdMessage(const FdMessage&) = delete;
  FdMessage& operator=(const FdMessage&) = delete;

  struct {
    uint64_t secret;
    int64_t local_rank;
  } body{};
  iovec part{&body, sizeof(body)};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{.msg_iov = &part,
                .msg_iovlen = 1,
                .msg_control = control.data(),
                .msg_controllen = CMSG_LEN(sizeof(int))};
};

}  // namespace

IpcSocket::IpcSocket() : socket_(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)) {
  address_ = {
      .name = {.sun_family = AF_UNIX}, .length = sizeof(sockaddr_un), .secret = transfer::random_word()};
  auto* name = reinterpret_cast<sockaddr*>(&address_.name);
  // Binding no name makes the kernel choose an abstract one.
  require_system(socket_ && bind(socket_.number(), name, sizeof(sa_family_t)) == 0 &&
                     getsockname(socket_.number(), name, &address_.length) == 0,
                 "cannot open a socket for passing descriptors");
}

bool IpcSocket::try_send(const Descriptor& mine, int local_rank, const Address& to) {
  FdMessage message;
  sockaddr_un name = to.name;
  message.body = {to.secret, local_rank};
  message.header.msg_name = &name;
  message.header.msg_namelen = std::min<uint32_t>(to.length, sizeof(name));
  cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  *rights = {.cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
  const int number = mine.number();
  std::memcpy(CMSG_DATA(rights), &number, sizeof(number));
  const bool sent = sendmsg(socket_.number(), &message.header, MSG_NOSIGNAL) >= 0;
  // Both errors pass: a socket queues only ten datagrams, and a user only so many descriptors.
  require_system(sent || errno == EAGAIN || errno == ETOOMANYREFS,
                 "cannot pass a descriptor to another rank");
  return sent;
}

bool IpcSocket::try_receive(std::vector<Descriptor>& theirs) {
  FdMessage message;
  const ssize_t bytes = recvmsg(socket_.number(), &message.header, MSG_CMSG_CLOEXEC);
  if (bytes < 0) return false;
  int number = -1;
  const cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS)
    std::memcpy(&number, CMSG_DATA(rights), sizeof(number));
  Descriptor received(number);
  if (bytes != sizeof(message.body) || message.body.secret != address_.secret) return true;
  require(static_cast<bool>(received),
          "cannot take another rank's descriptor; raise the limit on open files");
  theirs.at(message.body.local_rank) = std::move(received);
  return true;
}

std::vector<Descriptor> IpcSocket::exchange_descriptors(const Descriptor& mine, int local_rank,
                                                        std::span<const Address> local_ranks,
                                                        const Deadline& deadline) {
  const int count = static_cast<int>(local_ranks.size());
  std::vector<Descriptor> theirs(count);
  const auto received = [&] {
    return std::ranges::count_if(theirs, [](const auto& one) { return static_cast<bool>(one); });
  };
  for (int sent = 1; (sent < count || received() < count - 1) && !deadline.passed();) {
    if (sent < count && try_send(mine, local_rank, local_ranks[(local_rank + sent) % count])) {
      ++sent;
    } else if (!try_receive(theirs)) {
      pollfd waiting{.fd = socket_.number(), .events = POLLIN};
      poll(&waiting, 1, 1);
    }
  }
  return theirs;
}

}  // namespace shunter::comm
