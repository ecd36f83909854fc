#pragma once

#include <stdexcept>

namespace shunter {

/// Every failure that Shunter reports. The message names the cause and the values involved.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The caller's input was wrong: a request, an option or a checkpoint. Nothing else was affected.
class InvalidInput : public Error {
 public:
  using Error::Error;
};

/// A queue is at its stated limit. The same call may succeed later.
class Overloaded : public Error {
 public:
  using Error::Error;
};

}  // namespace shunter
