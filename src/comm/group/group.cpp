#include "shunter/group.h"

#include "comm/group/group_state.h"

namespace shunter::comm {

Group::Group(const GroupOptions& options) : state_(std::make_shared<GroupState>(options)) {}

int Group::rank() const { return state_->options.rank; }
int Group::ranks() const { return state_->options.ranks; }
int Group::ranks_per_node() const { return state_->node_size; }

std::string Group::peer_memory() const {
  if (state_->reach == Reach::kProcess) return "pointers";
  if (state_->reach == Reach::kFabric) return "fabric handles";
  return state_->options.gpu ? "cuMem descriptors" : "shared memory";
}

std::string Group::transport() const { return state_->engine ? state_->engine->provider() : ""; }

transfer::Statistics Group::statistics() const {
  return state_->engine ? state_->engine->statistics() : transfer::Statistics{};
}

}  // namespace shunter::comm
