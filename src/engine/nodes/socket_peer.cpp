#include "engine/nodes/socket_peer.h"

#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <array>
#include <fstream>
#include <iomanip>

namespace shunter {
namespace {

struct SocketAddress {
  /// `query` is getsockname or getpeername. If it fails, the family stays AF_UNSPEC.
  SocketAddress(const Descriptor& socket, decltype(&getsockname) query) {
    query(socket.number(), reinterpret_cast<sockaddr*>(&storage), &length);
  }

  sockaddr_storage storage{};
  socklen_t length = sizeof(storage);
};

std::string hex(uint32_t value, int digits) {
  return text(std::hex, std::uppercase, std::setfill('0'), std::setw(digits), value);
}

/// Strips the prefix of an IPv4-mapped address, because a connection can have an IPv6 socket at one end and
/// an IPv4 socket at the other.
std::string unmapped(const std::string& entry) {
  const std::string ipv4_in_ipv6 = hex(0, 16) + hex(htonl(0xFFFF), 8);
  return entry.starts_with(ipv4_in_ipv6) ? entry.substr(ipv4_in_ipv6.size()) : entry;
}

/// Formats `address` as /proc/net/tcp does: the address's words as they lie in memory, and then the port.
std::string table_entry(const SocketAddress& address) {
  if (address.storage.ss_family == AF_INET) {
    const auto& ipv4 = reinterpret_cast<const sockaddr_in&>(address.storage);
    return hex(ipv4.sin_addr.s_addr, 8) + ':' + hex(ntohs(ipv4.sin_port), 4);
  }
  const auto& ipv6 = reinterpret_cast<const sockaddr_in6&>(address.storage);
  std::string words;
  for (const uint32_t word : ipv6.sin6_addr.s6_addr32) words += hex(word, 8);
  return unmapped(words + ':' + hex(ntohs(ipv6.sin6_port), 4));
}

std::optional<uid_t> owner_in(const char* table, const std::string& from, const std::string& to) {
  constexpr std::string_view kEstablished = "01";  // A socket that is closing may be listed as root's.
  std::ifstream file(table);
  for (std::string line; std::getline(file, line);) {
    std::istringstream columns(line);
    std::array<std::string, 7> before_uid;
    for (std::string& column : before_uid) columns >> column;
    const auto& [slot, local, remote, state, queues, timer, retransmits] = before_uid;
    uid_t user = 0;
    if (columns >> user && state == kEstablished && unmapped(local) == from && unmapped(remote) == to)
      return user;
  }
  return std::nullopt;
}

}  // namespace

std::string peer_host(const Descriptor& socket) {
  const SocketAddress peer(socket, getpeername);
  std::array<char, NI_MAXHOST> host{};
  const int status = getnameinfo(reinterpret_cast<const sockaddr*>(&peer.storage), peer.length, host.data(),
                                 host.size(), nullptr, 0, NI_NUMERICHOST);
  return status == 0 ? host.data() : "an unknown address";
}

std::optional<uid_t> peer_user(const Descriptor& socket) {
  const std::string theirs = table_entry({socket, getpeername});
  const std::string ours = table_entry({socket, getsockname});
  // The kernel's table is not a snapshot, so one read can miss a row while other sockets close.
  for (int reading = 0; reading < 3; ++reading) {
    for (const char* table : {"/proc/net/tcp", "/proc/net/tcp6"}) {
      if (const std::optional<uid_t> user = owner_in(table, theirs, ours)) return user;
    }
  }
  return std::nullopt;
}

}  // namespace shunter
