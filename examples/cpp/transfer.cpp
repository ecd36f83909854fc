// One process writes pages into another's memory. Give a provider, such as verbs, or get tcp on loopback.

#include <shunter/transfer.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <iostream>

namespace {

namespace transfer = shunter::transfer;

constexpr uint32_t kPagesSent = 7;  // The immediate: any number that the two sides agree on.
using Page = std::array<float, 4096>;

void send_pages(const std::string& provider, int pipe) {
  std::array<std::byte, 4096> descriptor{};
  const ssize_t length = read(pipe, descriptor.data(), descriptor.size());
  if (length <= 0) throw shunter::Error("the receiver sent no descriptor");

  std::vector<Page> pages(3);
  for (int page = 0; page < 3; ++page) pages[page].fill(10 * (page + 1));
  transfer::TransferEngine engine({.provider = provider, .name = "sender"});
  const transfer::Region from = engine.register_memory(pages.data(), pages.size() * sizeof(Page));
  const transfer::RemoteRegion to = engine.import_region(std::span(descriptor).first(length));

  transfer::Completion written;
  engine.write_pages({.from = from,
                      .from_pages = {.indices = std::array{0, 1, 2}, .stride = sizeof(Page)},
                      .to = to,
                      .to_pages = {.indices = std::array{5, 0, 3}, .stride = sizeof(Page)},
                      .page_bytes = sizeof(Page),
                      .immediate = kPagesSent},
                     written.callback());
  written.wait();
}

void receive_pages(const std::string& provider, int pipe) {
  std::vector<Page> cache(6);
  transfer::TransferEngine engine({.provider = provider, .name = "receiver"});
  const transfer::Region region = engine.register_memory(cache.data(), cache.size() * sizeof(Page));
  // A descriptor is plain bytes. Here it goes down a pipe; any channel will do.
  if (write(pipe, region.descriptor().data(), region.descriptor().size()) < 0)
    throw shunter::Error("the pipe is closed");

  transfer::Completion arrived;
  engine.expect({.immediate = kPagesSent}, arrived.callback());
  arrived.wait();
  std::cout << "pages now hold";
  for (const Page& page : cache) std::cout << ' ' << page.back();
  std::cout << '\n';

  int status = 0;
  if (wait(&status) < 0 || status != 0) throw shunter::Error("the sender failed");
}

}  // namespace

int main(int argc, char** argv) try {
  const std::string provider = argc > 1 ? argv[1] : "tcp";
  std::array<int, 2> ends{};
  if (pipe(ends.data()) != 0) throw shunter::Error("cannot make a pipe");
  if (fork() == 0) {  // Before there is an engine, whose thread a child would not have.
    close(ends[1]);
    send_pages(provider, ends[0]);
  } else {
    receive_pages(provider, ends[1]);
  }
} catch (const shunter::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
