#pragma once

#include <map>
#include <memory>

#include "engine/common/settings.h"
#include "engine/nodes/link.h"

namespace shunter {

/// By the node at the other end.
using Links = std::map<int, std::unique_ptr<Link>>;

/// Links node 0 with every other node. It listens only until all have come. It drops whatever cannot prove
/// that it belongs to the job, and fails if a node that does has other `shared`. `tick` is called while
/// waiting, and may throw.
Links connect_nodes(const NodeSettings& settings, const std::vector<std::string>& shared,
                    const std::function<void()>& tick);

/// The body of a kFailure, and the exception that it stands for.
Bytes pack_failure(const std::exception& cause);
std::exception_ptr unpack_failure(ByteView body);

}  // namespace shunter
