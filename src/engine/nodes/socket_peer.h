#pragma once

#include <optional>
#include <string>

#include "base/descriptor.h"

// What the kernel knows about the other end of a TCP connection.
namespace shunter {

/// Its numeric address, for the log.
std::string peer_host(const Descriptor& socket);

/// The user that owns its socket. Nothing if that is on another host, or in another network namespace.
std::optional<uid_t> peer_user(const Descriptor& socket);

}  // namespace shunter
