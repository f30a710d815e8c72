// The logic that CUDA and HIP share, over a vendor that records its calls and fails on request.
#include "gpu/vendor_runtime.hpp"

#include <array>
#include <map>

#include "support/support.hpp"

namespace rowgrad::test {
namespace {

namespace gpu = detail::gpu;
using gpu::Outcome;
using gpu::Reply;
using Log = std::vector<std::string>;

class FakeVendor final : public gpu::Vendor {
 public:
  std::vector<std::string> architectures{"chip1", "chip2", "chip9"};
  std::map<std::string, Outcome> failures;
  std::string clashes_with;
  size_t scratch_needed = 8;
  mutable int current = 0;
  mutable Log log;
  mutable std::array<char, 4> pinned{1, 2, 3, 4};

  gpu::VendorFacts facts() const override {
    return {"fake", "chip1,chip2", "install the driver", "plug one in"};
  }
  std::string clash() const override { return clashes_with; }
  bool runs(std::string_view target, std::string_view found) const override {
    return target == found;
  }
  Reply count_devices(int& count) const override {
    count = static_cast<int>(architectures.size());
    return call("count");
  }
  Reply describe(int number, gpu::Device& device) const override {
    device.architecture = architectures.at(number);
    return call("describe");
  }
  Reply set_device(int number) const override {
    const Reply reply = call("set");
    if (reply.outcome == Outcome::success) current = number;
    return reply;
  }
  Reply get_device(int& number) const override {
    number = current;
    return call("get");
  }
  Reply allocate(void*& data, size_t) const override {
    data = &current;
    return call("allocate");
  }
  Reply release(void*) const override { return call("release"); }
  Reply allocate_pinned(void*& data, size_t) const override {
    data = pinned.data();
    return call("pin");
  }
  Reply release_pinned(void*) const override { return call("unpin"); }
  Reply wait(void* stream) const override { return call("wait", stream); }
  Reply zero(void*, size_t, void* stream) const override { return call("zero", stream); }
  Reply upload(void*, const void*, size_t, void* stream) const override {
    return call("upload", stream);
  }
  Reply download(void*, const void*, size_t, void* stream) const override {
    return call("download", stream);
  }
  Reply launch(const void*, unsigned, unsigned, void**, void* stream) const override {
    return call("launch", stream);
  }
  Reply sort(gpu::SortJob<uint32_t>&, void* scratch, size_t& bytes, void* stream) const override {
    return library("sort", scratch, bytes, stream);
  }
  Reply sort(gpu::SortJob<uint64_t>&, void* scratch, size_t& bytes, void* stream) const override {
    return library("sort64", scratch, bytes, stream);
  }

 private:
  // A stream is its own name. Work on one is logged with it, and with the current device.
  Reply call(const std::string& name, void* stream = nullptr) const {
    log.push_back(stream ? join(name, " ", static_cast<char*>(stream), current) : name);
    const auto failure = failures.find(name);
    return failure == failures.end() ? Reply{} : Reply{failure->second, "fakeError"};
  }
  Reply library(const char* name, void* scratch, size_t& bytes, void* stream) const {
    if (scratch != nullptr) return call(name, stream);
    bytes = scratch_needed;
    return call("ask");
  }
};

struct Idle {
  static constexpr const char* name = "idle";
  static constexpr int threads = 64;
};

void entry(Idle) {}

class VendorRuntimeTest : public testing::Test {
 protected:
  detail::Queue on(int device) { return {device, stream_name_.data()}; }

  void step(int device) {
    const gpu::VendorStream stream(runtime, on(device));
    stream.zero(scratch.data(), 4);
    gpu::SortJob<uint32_t> narrow{};
    gpu::SortJob<uint64_t> wide{};
    stream.sort(narrow, scratch);
    stream.sort(wide, scratch);
    stream.launch_entry(entry, 1, Idle{});
  }

  void use_memory(int device) {
    void* const data = runtime.allocate(on(device), 4);
    runtime.write(on(device), data, scratch.data(), 4);
    runtime.read(on(device), data, scratch.data(), 4);
    runtime.release(on(device), data, 4);
  }

  void expect_unavailable(const std::vector<std::string>& parts) {
    EXPECT_TRUE(contains(runtime.probe(), parts));
    EXPECT_TRUE(throws(ErrorKind::unavailable, parts, [&] { step(0); }));
  }

  FakeVendor vendor;
  gpu::VendorRuntime runtime{vendor};
  std::array<std::byte, 8> scratch{};

 private:
  std::string stream_name_ = "s";
};

TEST_F(VendorRuntimeTest, AsksTheDriverOnceAndOnlyWhenNeeded) {
  EXPECT_STREQ(runtime.name(), "fake");
  EXPECT_EQ(vendor.log, Log{});
  EXPECT_STREQ(runtime.probe(), "");
  EXPECT_STREQ(runtime.probe(), "");
  EXPECT_EQ(vendor.log, (Log{"count", "describe", "describe", "describe"}));
}

TEST_F(VendorRuntimeTest, AStepOnlyQueuesWorkOnTheCallersStreamAndDevice) {
  runtime.probe();
  vendor.log.clear();
  step(1);
  EXPECT_EQ(vendor.log, (Log{"get", "set", "zero s1", "ask", "sort s1", "ask", "sort64 s1",
                             "launch s1", "set"}));
  EXPECT_EQ(vendor.current, 0);
}

TEST_F(VendorRuntimeTest, AClashStopsEveryCallBeforeTheDriverStarts) {
  vendor.clashes_with = "another runtime";
  EXPECT_STREQ(runtime.probe(), "another runtime");
  EXPECT_TRUE(throws(ErrorKind::unavailable, {"another runtime"}, [&] { step(0); }));
  EXPECT_EQ(vendor.log, Log{});
}

TEST_F(VendorRuntimeTest, CopiesAndNewMemoryWaitForTheStream) {
  runtime.probe();
  vendor.log.clear();
  use_memory(0);
  EXPECT_EQ(vendor.log, (Log{"get", "allocate", "zero s0", "wait s0", "get", "upload s0", "wait s0",
                             "get", "download s0", "wait s0", "get", "release"}));
}

TEST_F(VendorRuntimeTest, EveryFailedCallThrowsAndRestoresTheDevice) {
  for (const char* call : {"get", "set", "zero", "ask", "sort", "sort64", "launch", "allocate",
                           "wait", "upload", "download"}) {
    SCOPED_TRACE(call);
    vendor.failures = {{call, Outcome::other}};
    EXPECT_TRUE(throws(ErrorKind::device, {"fake device 1", "fakeError"}, [&] {
      step(1);
      use_memory(1);
    }));
    EXPECT_EQ(vendor.current, 0);
  }
}

TEST_F(VendorRuntimeTest, MemoryThatCannotBeZeroedIsReleased) {
  vendor.failures = {{"zero", Outcome::other}};
  EXPECT_TRUE(throws(ErrorKind::device, {"zero 4 bytes"}, [&] { use_memory(0); }));
  EXPECT_EQ(vendor.log.back(), "release");
}

TEST_F(VendorRuntimeTest, AFailedReleaseIsReportedUnlessTheRuntimeHasEnded) {
  const auto printed = [&] {
    testing::internal::CaptureStderr();
    runtime.release(on(0), scratch.data(), 4);
    return testing::internal::GetCapturedStderr();
  };
  vendor.failures = {{"release", Outcome::other}};
  EXPECT_TRUE(contains(printed(), {"cannot free 4 bytes", "fakeError"}));
  vendor.failures = {{"get", Outcome::ended}};
  EXPECT_EQ(printed(), "");
}

TEST_F(VendorRuntimeTest, PinnedMemoryIsZerosThatTheHostCopiesAfterWaiting) {
  const detail::Memory& memory = runtime.pinned();
  void* const data = memory.allocate(on(0), 3);
  EXPECT_EQ(vendor.pinned, (std::array<char, 4>{0, 0, 0, 4}));
  vendor.log.clear();
  char value = 7;
  memory.write(on(0), data, &value, 1);
  memory.read(on(0), &vendor.pinned[3], &value, 1);
  memory.release(on(0), data, 3);
  EXPECT_EQ(vendor.pinned[0], 7);
  EXPECT_EQ(value, 4);
  EXPECT_EQ(vendor.log, (Log{"get", "wait s0", "get", "wait s0", "get", "unpin"}));

  vendor.failures = {{"pin", Outcome::no_memory}};
  EXPECT_TRUE(throws(ErrorKind::unavailable, {"pin 4 bytes of host memory", "fakeError"},
                     [&] { memory.allocate(on(0), 4); }));
}

TEST_F(VendorRuntimeTest, AFullDeviceIsUnavailable) {
  vendor.failures = {{"allocate", Outcome::no_memory}};
  EXPECT_TRUE(throws(ErrorKind::unavailable, {"allocate 4 bytes"}, [&] { use_memory(0); }));
}

TEST_F(VendorRuntimeTest, SaysThatThereIsNoDriver) {
  vendor.failures = {{"count", Outcome::no_driver}};
  expect_unavailable({"install the driver", "fakeError"});
}

TEST_F(VendorRuntimeTest, SaysThatThereIsNoDevice) {
  vendor.failures = {{"count", Outcome::no_device}};
  expect_unavailable({"plug one in", "fakeError"});
}

TEST_F(VendorRuntimeTest, TakesACountOfZeroForNoDevice) {
  vendor.architectures.clear();
  expect_unavailable({"plug one in"});
}

TEST_F(VendorRuntimeTest, SaysThatThereIsNoCodeForAnyDevice) {
  vendor.architectures = {"chip"};
  expect_unavailable({"no code", "which is chip;", "chip1,chip2", "ROWGRAD_GPU_TARGETS=native"});
}

TEST_F(VendorRuntimeTest, SaysWhichDeviceCannotBeUsed) {
  EXPECT_TRUE(throws(ErrorKind::unavailable, {"no code", "device 2", "chip9"}, [&] { step(2); }));
  for (const int device : {-1, 3}) {
    EXPECT_TRUE(throws(ErrorKind::unavailable, {join("no fake device ", device), "from 0 to 2"},
                       [&] { step(device); }));
  }
}

TEST_F(VendorRuntimeTest, ExplainsALaunchThatFindsNoCode) {
  vendor.failures = {{"launch", Outcome::no_code}};
  EXPECT_TRUE(
      throws(ErrorKind::unavailable, {"launch idle", "ROWGRAD_GPU_TARGETS"}, [&] { step(0); }));
}

TEST_F(VendorRuntimeTest, RefusesToSortInTooLittleScratch) {
  vendor.scratch_needed = 9;
  EXPECT_TRUE(throws(ErrorKind::device, {"needs 9 bytes", "set aside 8"}, [&] { step(0); }));
  EXPECT_EQ(vendor.log.back(), "ask");
}

TEST_F(VendorRuntimeTest, RefusesAGridPastTheLimits) {
  const gpu::VendorStream stream(runtime, on(0));
  for (const int64_t blocks : {int64_t{0}, gpu::max_blocks + 1}) {
    EXPECT_TRUE(throws(ErrorKind::argument, {"blocks of idle"},
                       [&] { stream.launch_entry(entry, blocks, Idle{}); }));
  }
}

constexpr gpu::Tuning with_row_blocks(int blocks) {
  gpu::Tuning tuning{};
  tuning.row_blocks = blocks;
  return tuning;
}

TEST(Tuning, TakesTheFirstRowThatMatchesOrElseTheLast) {
  constexpr gpu::TuningRow table[] = {
      {"gfx908", with_row_blocks(1)}, {"gfx9", with_row_blocks(2)}, {"", with_row_blocks(3)}};
  EXPECT_EQ(gpu::tuning_for("gfx908", table).row_blocks, 1);
  EXPECT_EQ(gpu::tuning_for("gfx942", table).row_blocks, 2);
  EXPECT_EQ(gpu::tuning_for("gfx1100", table).row_blocks, 3);
}

}  // namespace
}  // namespace rowgrad::test
