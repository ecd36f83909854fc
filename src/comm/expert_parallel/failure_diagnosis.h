#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "comm/expert_parallel/protocol/records.h"

// Finds the rank that is at fault. A rank may time out waiting for one that is only waiting for a third, so
// each reports whom it was waiting for when it aborted. The faulty ranks are those that are waited for and
// wait for no one.
namespace shunter::comm {

/// The reports of the ranks that have aborted in this epoch, by rank.
using AbortReports = std::map<int, AbortReport>;

/// Returns the faulty ranks in ascending order. It is empty only if no report names anyone.
std::vector<int> faulty_ranks(const AbortReports& reports);

/// Returns the words that follow the rank's name in an error, or none if it stopped because of another rank.
std::string own_fault_of(const AbortReport& report);

/// Whether no report that is still to come can change the answer.
bool is_settled(const AbortReports& reports, int live_ranks);

}  // namespace shunter::comm
