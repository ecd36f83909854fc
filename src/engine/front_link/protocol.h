#pragma once

#include <cstdint>

#include "base/deadline.h"
#include "base/descriptor.h"

// A link joins one front process to the engine's process. It is three socket pairs, which have no address, so
// only a process that inherits one can use it.
namespace shunter::front_link {

struct Sockets {
  Descriptor commands;  ///< Commands go to the engine, and the replies come back.
  Descriptor outputs;   ///< The Outputs of this front process's requests.
  Descriptor handoffs;  ///< Their HandoffEvents.
};

/// A command is followed by the arguments of the Engine's method of that name.
enum class Command : uint8_t {
  // These get a reply.
  kInfo,
  kStats,
  kLoad,
  kCacheChanges,
  kSubmit,
  kFill,
  // These get none.
  kCancel,
  kGuide,
  kPause,
  kUnpause,
  kReorder,
};

/// Begins each message from the engine. kOk is followed by a value, and the others by an exception's text.
enum class Status : uint8_t { kOk, kInvalidInput, kOverloaded, kError };

/// Bounds the wait for the other end to take a command or a reply, and for the reply to come.
inline constexpr Seconds kCommandTimeout{30};

}  // namespace shunter::front_link
