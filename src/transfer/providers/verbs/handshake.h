#pragma once

#include <cstdint>
#include <utility>

namespace shunter::transfer::verbs {

/// One side of the handshake that connects two sets of RC queue pairs, by datagrams that may be lost,
/// repeated or late.
///
/// Both sides run the same rules, so either or both may start. A queue pair can be connected only once, so
/// each fresh set of them is a numbered generation, and a peer's newer generation replaces ours as well.
class Handshake {
 public:
  struct Hello {
    uint32_t mine = 0;   ///< The sender's generation.
    uint32_t yours = 0;  ///< The receiver's generation that the sender is connected to, or 0.
    uint32_t up = 0;     ///< Whether the sender knows that the receiver is connected to it.
  };

  /// What the owner must do, in this order.
  struct Steps {
    bool renew = false;    ///< Retire its queue pairs, if it has any, and make new ones.
    bool connect = false;  ///< Connect them to the queue pairs that the hello names.
    bool reply = false;    ///< Send `hello()`.
  };

  [[nodiscard]] bool open() const { return open_; }
  /// Whether both sides are connected to each other. Until then, a side that wants to post repeats its hello.
  [[nodiscard]] bool up() const { return up_; }
  [[nodiscard]] Hello hello() const { return {.mine = mine_, .yours = partner_, .up = up_}; }

  /// The owner calls this when it has made new queue pairs.
  void start() {
    close();
    open_ = true;
    ++mine_;
  }

  /// The owner calls this when it has retired its queue pairs. Only a new generation of the peer's reopens
  /// it.
  void close() {
    open_ = up_ = false;
    partner_ = 0;
  }

  Steps receive(const Hello& theirs) {
    const auto answers_mine = [&] { return open_ && theirs.yours == mine_; };
    const bool is_new = theirs.mine > newest_;
    const bool is_current =
        theirs.mine != 0 && theirs.mine == newest_ && (answers_mine() || theirs.mine == partner_);
    if (!is_new && !is_current) return {};
    newest_ = theirs.mine;

    const bool renew = is_new && (!open_ || partner_ != 0);
    if (renew) start();
    // The peer is connected to a generation of ours that has been retired. Our hello makes it renew.
    if (theirs.yours != 0 && !answers_mine()) return {.renew = renew, .reply = true};
    const bool connect = std::exchange(partner_, theirs.mine) == 0;
    up_ = up_ || answers_mine();
    return {.renew = renew, .connect = connect, .reply = theirs.up == 0};
  }

 private:
  uint32_t mine_ = 0;
  uint32_t partner_ = 0;
  uint32_t newest_ = 0;  // The newest of the peer's generations that has been seen.
  bool open_ = false;
  bool up_ = false;
};

}  // namespace shunter::transfer::verbs
