// A Gpu over the calls that CUDA and HIP have in common. An Api only names them.
#pragma once

#include <cstddef>
#include <memory>
#include <type_traits>

#include "kit/gpu/gpu.hpp"
#include "rowgrad/error.hpp"

namespace rowgrad::kit {

std::unique_ptr<Gpu> open_cuda(int device);
std::unique_ptr<Gpu> open_hip(int device);

template <class Api>
class VendorGpu final : public Gpu {
 public:
  explicit VendorGpu(int device) : device_(device) {
    check(Api::set_device(device), "choose the device");
    typename Api::Stream stream{};
    check(Api::create_stream(&stream, Api::non_blocking), "create a stream");
    stream_ = own(stream, Api::destroy_stream);
    start_ = new_event();
    stop_ = new_event();
  }

  GpuFacts facts() const override {
    typename Api::Properties properties{};
    check(Api::get_properties(&properties, device_), "describe the device");
    int runtime = 0;
    int driver = 0;
    check(Api::runtime_version(&runtime), "read the runtime's version");
    check(Api::driver_version(&driver), "read the driver's version");
    return {properties.name, Api::versions(runtime, driver), properties.multiProcessorCount};
  }

  int64_t free_bytes() const override {
    size_t free = 0;
    size_t total = 0;
    check(Api::memory_info(&free, &total), "measure the free memory");
    return static_cast<int64_t>(free);
  }

  void* stream() const override { return stream_.get(); }

  void copy(void* target, const void* source, int64_t bytes) override {
    check(Api::copy(target, source, static_cast<size_t>(bytes), Api::within_device, stream_.get()),
          "copy within the device");
  }

  double seconds(const std::function<void()>& work) override {
    check(Api::record(start_.get(), stream_.get()), "record an event");
    work();
    check(Api::record(stop_.get(), stream_.get()), "record an event");
    check(Api::wait_for(stop_.get()), "wait for an event");
    float milliseconds = 0;
    check(Api::elapsed(&milliseconds, start_.get(), stop_.get()), "read the time");
    return milliseconds / 1e3;
  }

  Replay capture(const std::function<void(void*)>& work) override {
    check(Api::begin_capture(stream_.get(), Api::strictest_capture), "begin a capture");
    typename Api::Graph graph{};
    try {
      work(stream_.get());
    } catch (...) {
      // Or the stream would refuse all later work.
      if (succeeded(Api::end_capture(stream_.get(), &graph))) own(graph, Api::destroy_graph);
      throw;
    }
    check(Api::end_capture(stream_.get(), &graph), "end the capture");
    const auto source = own(graph, Api::destroy_graph);
    typename Api::Executable executable{};
    check(Api::instantiate(&executable, graph, 0), "instantiate the graph");
    return [source, ready = own(executable, Api::destroy_executable), stream = stream_] {
      check(Api::launch(ready.get(), stream.get()), "launch the graph");
    };
  }

 private:
  template <class Handle>
  using Owned = std::shared_ptr<std::remove_pointer_t<Handle>>;

  // A failure is cleared, or the vendor's sort would find it later and take it for its own.
  static bool succeeded(typename Api::Status status) {
    if (status != Api::success) static_cast<void>(Api::take_last_error());
    return status == Api::success;
  }

  static void check(typename Api::Status status, const char* what) {
    if (succeeded(status)) return;
    throw Error(ErrorKind::device, detail::join("cannot ", what, ": ", Api::error_name(status)));
  }

  template <class Handle, class Destroy>
  static Owned<Handle> own(Handle handle, Destroy destroy) {
    return {handle, [destroy](Handle held) { succeeded(destroy(held)); }};
  }

  static Owned<typename Api::Event> new_event() {
    typename Api::Event event{};
    check(Api::create_event(&event), "create an event");
    return own(event, Api::destroy_event);
  }

  int device_;
  Owned<typename Api::Stream> stream_;
  Owned<typename Api::Event> start_;
  Owned<typename Api::Event> stop_;
};

}  // namespace rowgrad::kit
