#pragma once

#include <optional>
#include <string>

#include "base/descriptor.h"

// What the kernel knows about the other end of a TCP connection.
namespace shunter {

/// Returns the peer's numeric address, for the log.
std::string peer_host(const Descriptor& socket);

/// Returns the user that owns the peer's socket, or nullopt if the peer is on another host or in another
/// network namespace.
std::optional<uid_t> peer_user(const Descriptor& socket);

}  // namespace shunter
