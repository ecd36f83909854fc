#pragma once

#include <string>

// libfabric keeps a file in /dev/shm for each shm endpoint, and removes it only when the endpoint is closed.
namespace shunter::transfer {

/// A name for a new endpoint's file. The file is removed when this process ends by `exit` or `quick_exit`. If
/// the process is killed, the next one that asks for a name removes it.
std::string new_shm_file_name();

}  // namespace shunter::transfer
