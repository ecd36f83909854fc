#pragma once

#include <map>
#include <memory>

#include "engine/common/settings.h"
#include "engine/nodes/link.h"

namespace shunter {

/// The key is the peer's node rank.
using Links = std::map<int, std::unique_ptr<Link>>;

/// Connects node 0 with every other node. Node 0 listens only until all have joined. It drops connections
/// that fail to authenticate, and fails if an authenticated node's `shared` settings differ from its own.
/// `tick` is called while waiting, and may throw.
Links connect_nodes(const NodeSettings& settings, const std::vector<std::string>& shared,
                    const std::function<void()>& tick);

/// These convert between an exception and the body of a kFailure.
Bytes pack_failure(const std::exception& cause);
std::exception_ptr unpack_failure(ByteView body);

}  // namespace shunter
