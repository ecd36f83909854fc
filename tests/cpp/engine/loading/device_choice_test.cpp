// The device "auto" on made-up hosts whose libraries are missing. test_device_choice.py has the libraries.

#include "device/device_choice.h"

#include <gmock/gmock.h>

#include <fstream>

#include "engine/support/fixtures.h"

namespace shunter {
namespace {

using testing::HasSubstr;

constexpr const char* kVisibleDevices = "CUDA_VISIBLE_DEVICES";

class DeviceChoice : public testing::Test {
 protected:
  DeviceChoice() {
    if (const char* value = getenv(kVisibleDevices)) visible_before_ = value;
    unsetenv(kVisibleDevices);
    write("proc/self/mounts", "sysfs /sys sysfs rw 0 0\nudev /dev devtmpfs rw 0 0");
    add_card("0000:01:00.0", "0x2330", "0x030000", "0x1a03");  // The board's own display adapter.
    add_card("0000:02:00.0", "0x22a3", "0x068000");            // An NVSwitch.
  }
  void TearDown() override {
    visible_before_ ? setenv(kVisibleDevices, visible_before_->c_str(), 1) : unsetenv(kVisibleDevices);
  }

  void write(const std::filesystem::path& file, const std::string& line) const {
    create_directories((root.path() / file).parent_path());
    std::ofstream(root.path() / file) << line << '\n';
  }

  void add_card(const std::string& address, const char* id, const char* kind = "0x030200",
                const char* vendor = "0x10de") const {
    for (const auto& [file, value] : {std::pair{"/device", id}, {"/class", kind}, {"/vendor", vendor}})
      write("sys/bus/pci/devices/" + address + file, value);
  }

  [[nodiscard]] std::string reason() const {
    return reason_for_cpu("the driver is old",
                          {.driver = "absent.so", .nvml = "absent.so", .root = root.path()});
  }
  [[nodiscard]] std::string why_it_stops() const {
    return refusal([&] { std::ignore = reason(); });
  }

  ModelFolder root;

 private:
  std::optional<std::string> visible_before_;
};

TEST_F(DeviceChoice, AHopperOrABlackwellThatCannotBeUsedStopsWithTheReason) {
  add_card("0000:03:00.0", "0x20b0");  // An A100 beside it changes nothing.
  // H100, H200, GH200, H20, B200, B300 and GB300.
  for (const char* id : {"0x2330", "0x2335", "0x2342", "0x2329", "0x2901", "0x3182", "0x31c2"}) {
    add_card("0000:18:00.0", id);
    EXPECT_THAT(why_it_stops(),
                HasSubstr("at PCI address 0000:18:00.0 cannot be used: the driver is old. To run "
                          "on the CPU all the same, give --device cpu"))
        << id;
  }
  EXPECT_EQ(reason_for_cpu("", {.root = root.path()}), "");
}

TEST_F(DeviceChoice, AnyOtherHostRunsOnTheCpuAndSaysWhy) {
  EXPECT_EQ(reason(), "no NVIDIA GPU was found, and the driver is old");
  for (const char* id : {"0x20b0", "0x26b9", "0x2b85", "0x2e12"}) {  // A100, L40S, RTX 5090 and GB10.
    add_card("0000:18:00.0", id);
    EXPECT_THAT(reason(), HasSubstr("0000:18:00.0 is neither a Hopper nor a Blackwell")) << id;
  }
}

TEST_F(DeviceChoice, AContainerStopsOnlyIfItWasGivenTheGpu) {
  add_card("0000:18:00.0", "0x2330");
  write("proc/self/mounts", "udev /dev devtmpfs rw 0 0\ntmpfs /dev tmpfs rw 0 0");
  write("dev/nvidiactl", "");
  EXPECT_EQ(
      reason(),
      "this host has the NVIDIA Hopper at PCI address 0000:18:00.0, but this container was not given it");
  write("dev/nvidia3", "");
  EXPECT_THAT(why_it_stops(), HasSubstr("cannot be used"));
}

TEST_F(DeviceChoice, AGpuThatIsHiddenOnPurposeStopsNothing) {
  add_card("0000:18:00.0", "0x2330");
  for (const std::string hiding : {"", "-1", "NoDevFiles", "1,0"}) {
    setenv(kVisibleDevices, hiding.c_str(), 1);
    EXPECT_THAT(reason(), HasSubstr("but CUDA_VISIBLE_DEVICES is \"" + hiding + '"'));
  }
  for (const char* showing : {"0", "0,-1", "GPU-8932f937"}) {
    setenv(kVisibleDevices, showing, 1);
    EXPECT_THAT(why_it_stops(), HasSubstr("cannot be used")) << showing;
  }
  create_symlink("../../drivers/vfio-pci", root.path() / "sys/bus/pci/devices/0000:18:00.0/driver");
  EXPECT_THAT(reason(), HasSubstr("it is reserved for a virtual machine"));
}

}  // namespace
}  // namespace shunter
