#pragma once

#include <cstdint>

namespace shunter::transfer::verbs {

/// One side's part in joining its queue pairs to a peer's, by datagrams that may be lost, repeated or late.
///
/// Both sides run the same rules, so either or both may start. A queue pair can be joined only once, so each
/// fresh set of them is a numbered generation, and a peer's newer generation replaces ours as well.
class Handshake {
 public:
  struct Greeting {
    uint32_t mine = 0;   ///< The sender's generation.
    uint32_t yours = 0;  ///< The one that it is joined to, or 0.
    uint32_t up = 0;     ///< Whether it knows that the receiver is joined to it.
  };

  /// What the owner must do, in this order.
  struct Steps {
    bool renew = false;  ///< Retire its queue pairs, if it has any, and make new ones.
    bool join = false;   ///< Join them to those that the greeting came with.
    bool reply = false;  ///< Send `greeting()`.
  };

  [[nodiscard]] bool open() const { return open_; }
  /// Whether both sides are joined to each other. Until then, a side that wants to post repeats its greeting.
  [[nodiscard]] bool up() const { return up_; }
  [[nodiscard]] Greeting greeting() const { return {.mine = mine_, .yours = partner_, .up = up_}; }

  /// The owner has made new queue pairs.
  void start() {
    close();
    open_ = true;
    ++mine_;
  }

  /// The owner has retired its queue pairs. Only a generation of the peer's that is new can open it again.
  void close() {
    open_ = up_ = false;
    partner_ = 0;
  }

  Steps receive(const Greeting& theirs) {
    const bool answers_mine = open_ && theirs.yours == mine_;
    if (theirs.mine == 0 || (theirs.yours != 0 && !answers_mine)) return {};
    Steps steps{.reply = theirs.up == 0};
    if (theirs.mine != partner_) {
      if (theirs.mine < newest_ || (theirs.mine == newest_ && !answers_mine)) return {};
      newest_ = theirs.mine;
      steps.renew = !open_ || partner_ != 0;
      if (steps.renew) start();
      // Theirs is joined to what was just retired, so they must renew too.
      if (steps.renew && answers_mine) return {.renew = true, .reply = true};
      steps.join = true;
      partner_ = theirs.mine;
    }
    up_ = up_ || answers_mine;
    return steps;
  }

 private:
  uint32_t mine_ = 0;
  uint32_t partner_ = 0;
  uint32_t newest_ = 0;  // Of the peer's generations that have been seen.
  bool open_ = false;
  bool up_ = false;
};

}  // namespace shunter::transfer::verbs
