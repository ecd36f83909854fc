#pragma once

#include "comm/group_state.h"

namespace shunter::comm {

struct Nodes {
  int size = 1;
  Reach reach = Reach::kProcess;  ///< Of this rank's node.
  bool several_hosts = false;
};

/// Divides the ranks into nodes, as the options ask or as large as can be. All ranks call it together.
Nodes find_nodes(const GroupState& group);

}  // namespace shunter::comm
