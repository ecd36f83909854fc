#include "transfer/topology/topology.h"

#include <gmock/gmock.h>
#include <sched.h>
#include <unistd.h>

#include <fstream>
#include <thread>

#include "base/check.h"

namespace shunter::transfer {
namespace {

using testing::ElementsAre;
using Path = std::filesystem::path;

/// A made-up sysfs. Each root complex holds one PCIe switch, and 0 to 3 are on the first of two sockets.
class Topology : public testing::Test {
 protected:
  void TearDown() override { remove_all(sysfs_); }

  /// Returns the card's PCI address.
  std::string add_card(int complex, const std::string& vendor, const std::string& kind) {
    std::string address = text("0000:", std::hex, next_bus_++, ":00.0");
    const Path folder = sysfs_ / text("devices/pci0000:0", complex, "/port/switch/port-", address) / address;
    write(folder / "vendor", vendor);
    write(folder / "class", kind);
    write(folder / "numa_node", text(complex / 4));
    write(folder / "local_cpulist", complex < 4 ? "0-1,4-5" : "2,6-7");
    create_directories(sysfs_ / "bus/pci/devices");
    create_directory_symlink(folder, sysfs_ / "bus/pci/devices" / address);
    return address;
  }

  void add_gpu(int complex) { gpus_.push_back(add_card(complex, "0x10de", "0x030200")); }

  void add_nic(int complex, const std::string& name, int gigabits = 400) {
    const std::string address = add_card(complex, "0x15b3", "0x020700");
    write(sysfs_ / "bus/pci/devices" / address / "infiniband" / name / "ports/1/rate",
          text(gigabits, " Gb/sec (4X)"));
    nics_.insert(nics_.begin(), {name, address});  // Libraries list them in no useful order.
  }

  [[nodiscard]] std::vector<std::string> near(const std::string& gpu) const {
    std::vector<std::string> names;
    for (const Nic& nic : nics_near(gpu, nics_, sysfs_)) names.push_back(nic.name);
    return names;
  }

  static void write(const Path& path, const std::string& line) {
    create_directories(path.parent_path());
    std::ofstream(path) << line << '\n';
  }

  Path sysfs_ = Path(testing::TempDir()) / text("shunter-sysfs-", getpid());
  int next_bus_ = 0xa0;
  std::vector<std::string> gpus_;
  std::vector<Nic> nics_;
};

TEST_F(Topology, EightGpusWithFourEfaNicsOnEachOnesSwitch) {
  for (int gpu = 0; gpu < 8; ++gpu) {
    for (int nic = 0; nic < 4; ++nic) add_nic(gpu, text("efa", gpu * 4 + nic), 100);
    add_gpu(gpu);
  }
  for (int gpu = 0; gpu < 8; ++gpu) {
    const auto nic = [&](int index) { return text("efa", gpu * 4 + index); };
    EXPECT_THAT(near(gpus_[gpu]), ElementsAre(nic(0), nic(1), nic(2), nic(3)));
  }
}

TEST_F(Topology, TwoGpusOnASwitchDivideItsFourNics) {
  for (int nic = 0; nic < 16; ++nic) add_nic(nic / 4 * 2, text("efa", nic), 200);
  for (int gpu = 0; gpu < 8; ++gpu) add_gpu(gpu / 2 * 2);
  for (int gpu = 0; gpu < 8; ++gpu) {
    EXPECT_THAT(near(gpus_[gpu]), ElementsAre(text("efa", 2 * gpu), text("efa", 2 * gpu + 1)));
  }
}

TEST_F(Topology, OneConnectXEachBesideSlowerStorageNics) {
  add_nic(0, "storage0", 100);
  add_nic(4, "storage1", 100);
  for (int gpu = 0; gpu < 8; ++gpu) {
    add_gpu(gpu);
    add_nic(gpu, text("mlx5_", gpu));
  }
  for (int gpu = 0; gpu < 8; ++gpu) EXPECT_THAT(near(gpus_[gpu]), ElementsAre(text("mlx5_", gpu)));
  EXPECT_THAT(near(""), ElementsAre("mlx5_0"));
}

TEST_F(Topology, ADisplayOrAnNvSwitchTakesNoShare) {
  add_card(0, "0x1a03", "0x030000");
  add_card(0, "0x10de", "0x068000");
  add_gpu(0);
  add_nic(0, "first");
  add_nic(0, "second");
  EXPECT_THAT(near(gpus_[0]), ElementsAre("first", "second"));
}

TEST_F(Topology, GpusShareTheOneNicOfTheirSocket) {
  for (const int complex : {0, 1, 4, 5}) add_gpu(complex);
  add_nic(7, "second");
  add_nic(3, "first");
  for (int gpu = 0; gpu < 4; ++gpu) EXPECT_THAT(near(gpus_[gpu]), ElementsAre(gpu < 2 ? "first" : "second"));
  EXPECT_THAT(cpus_near({nics_[0]}, sysfs_), ElementsAre(0, 1, 4, 5));
  EXPECT_THAT(cpus_near({nics_[1]}, sysfs_), ElementsAre(2, 6, 7));
}

TEST_F(Topology, WhatIsNotOnTheBusGetsOneNicAndNoCores) {
  add_gpu(0);
  nics_ = {{"rxe0", ""}, {"rxe1", ""}};
  EXPECT_THAT(near(gpus_[0]), ElementsAre("rxe0"));
  EXPECT_THAT(near("0000:53:00.0"), ElementsAre("rxe0"));
  EXPECT_THAT(cpus_near(nics_, sysfs_), ElementsAre());
}

TEST(Pinning, ConfinesTheThreadOrSaysWhyNot) {
  std::thread([] {
    const int core = sched_getcpu();
    pin_this_thread({core});
    EXPECT_THROW(pin_this_thread({-1}), InvalidInput);
    EXPECT_THROW(pin_this_thread({CPU_SETSIZE - 1}), InvalidInput);
    cpu_set_t mask;
    ASSERT_EQ(sched_getaffinity(0, sizeof(mask), &mask), 0);
    EXPECT_EQ(CPU_COUNT(&mask), 1);
    EXPECT_TRUE(CPU_ISSET(core, &mask));
  }).join();
}

}  // namespace
}  // namespace shunter::transfer
