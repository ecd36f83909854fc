// The test program's entry point, and what it does when it is started as a peer.

#include <glob.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>

#include "base/check.h"
#include "harness.h"

namespace shunter::transfer {
namespace {

/// Encodes bytes for a command line, as two letters each.
std::string to_letters(ByteView bytes) {
  std::string letters;
  for (const std::byte byte : bytes) {
    letters += static_cast<char>('a' + std::to_integer<int>(byte) / 16);
    letters += static_cast<char>('a' + std::to_integer<int>(byte) % 16);
  }
  return letters;
}

Bytes from_letters(const std::string& letters) {
  Bytes bytes;
  for (size_t i = 0; i + 1 < letters.size(); i += 2) {
    bytes.push_back(static_cast<std::byte>((letters[i] - 'a') * 16 + letters[i + 1] - 'a'));
  }
  return bytes;
}

/// The arguments are the role, the parent's descriptor, the provider and the NICs. The signals are raised
/// from callbacks, which puts them in the middle of the traffic on any machine.
int act_as_peer(const std::vector<std::string>& arguments) {
  constexpr int64_t kBytes = PeerProcess::kBytes;
  constexpr uint32_t kImmediate = PeerProcess::kImmediate;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  const std::string& role = arguments[0];
  const Fabric fabric{
      arguments[2], static_cast<int>(arguments.size()) - 3, {arguments.begin() + 3, arguments.end()}};
  std::atomic<int> completed = 0;
  Node node(fabric.options("child"), role == "flood" ? pattern(kBytes, 5) : Bytes(kBytes));
  const RemoteRegion parent = node.engine.import_region(from_letters(arguments[1]));
  const Result sent;
  node.engine.send(parent.peer(), node.region.descriptor(), sent);
  if (!sent.ok()) return 1;

  if (role == "echo") {
    if (!node.await(kImmediate).ok()) return 2;
    if (!node.write({.from = node.region, .to = parent, .bytes = kBytes, .immediate = kImmediate}).ok())
      return 3;
  }
  if (role == "flood") {
    if (!node.engine.receive(kTestTimeout)) return 4;
    {
      const Stall queue_them_all(node.engine);
      for (int i = 0; i < 200; ++i) {
        node.engine.write({.from = node.region, .to = parent, .bytes = kBytes, .timeout = Seconds(20)},
                          [&](const Status&) {
                            if (++completed == 3) raise(SIGSTOP);
                          });
      }
    }
  }
  return node.engine.receive(kTestTimeout) ? 0 : 5;
}

}  // namespace

PeerProcess::PeerProcess(const Fabric& fabric, Node& parent, const std::string& role) {
  std::vector<std::string> arguments{"transfer_test", "--peer", role, to_letters(parent.region.descriptor()),
                                     fabric.provider};
  arguments.insert(arguments.end(), parent.engine.nics().begin(), parent.engine.nics().end());
  std::vector<char*> pointers(arguments.size() + 1);
  for (size_t i = 0; i < arguments.size(); ++i) pointers[i] = arguments[i].data();
  require(posix_spawn(&process_, "/proc/self/exe", nullptr, nullptr, pointers.data(), environ) == 0,
          "cannot start a peer");
  const std::optional<Message> descriptor = parent.engine.receive(kTestTimeout);
  require(descriptor.has_value(), "the peer process sent no descriptor");
  region = parent.engine.import_region(descriptor->bytes);
}

PeerProcess::~PeerProcess() {
  if (!ended_) {
    kill(process_, SIGKILL);
    waitpid(process_, nullptr, 0);
  }
  for (const std::string& file : shm_files()) unlink(file.c_str());
}

std::vector<std::string> PeerProcess::shm_files() const {
  glob_t found{};
  glob(text("/dev/shm/shunter-", process_, "-*").c_str(), 0, nullptr, &found);
  std::vector<std::string> files(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  globfree(&found);
  return files;
}

int PeerProcess::wait() {
  int status = 0;
  require(eventually([&] { return waitpid(process_, &status, WNOHANG | WUNTRACED) == process_; }),
          "the peer process neither ended nor stopped");
  ended_ = !WIFSTOPPED(status);
  return status;
}

void PeerProcess::signal(int number) const { kill(process_, number); }

}  // namespace shunter::transfer

int main(int count, char** arguments) try {
  setenv("FI_UNIVERSE_SIZE", "8", 0);  // Otherwise verbs;ofi_rxm asks for a longer queue than Soft-RoCE has.
  if (count > 5 && std::string(arguments[1]) == "--peer") {
    return shunter::transfer::act_as_peer({arguments + 2, arguments + count});
  }
  testing::InitGoogleTest(&count, arguments);
  return RUN_ALL_TESTS();
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
