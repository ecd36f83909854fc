#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "comm/protocol/records.h"

// Finding the rank that is at fault. A rank may time out waiting for one that is only waiting for a third, so
// each says whom it was waiting for when it gave up. At fault are those that are waited for and wait for no
// one.
namespace shunter::comm {

/// By rank, for those that have given up in this epoch.
using Reports = std::map<int, Report>;

/// Ascending. Empty only if no report names anyone.
std::vector<int> culprits(const Reports& reports);

/// What follows the rank's name in an error. Empty if it stopped because of another rank.
std::string own_fault_of(const Report& report);

/// Whether no report that is still to come can change the answer.
bool is_settled(const Reports& reports, int live_ranks);

}  // namespace shunter::comm
