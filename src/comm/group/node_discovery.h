#pragma once

#include "comm/group/group_state.h"

namespace shunter::comm {

struct Nodes {
  int size = 1;
  Reach reach = Reach::kProcess;  ///< How the ranks of this node share memory.
  bool several_hosts = false;
};

/// Divides the ranks into nodes, of the size that the options ask or else the largest possible. It is
/// collective.
Nodes find_nodes(const GroupState& group);

}  // namespace shunter::comm
