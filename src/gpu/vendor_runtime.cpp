#include "gpu/vendor_runtime.hpp"

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <sstream>

#include "rowgrad/error.hpp"

namespace rowgrad::detail::gpu {
namespace {

bool failed(Reply reply) { return reply.outcome != Outcome::success; }

bool has_code_for(const Vendor& vendor, const std::string& architecture) {
  std::istringstream targets(vendor.facts().targets);
  for (std::string target; std::getline(targets, target, ',');) {
    if (vendor.runs(target, architecture)) return true;
  }
  return false;
}

std::string why_no_devices(const VendorFacts& facts, Reply reply) {
  switch (reply.outcome) {
    case Outcome::success:
      return facts.no_device;
    case Outcome::no_device:
      return join(facts.no_device, " (", reply.error, ")");
    case Outcome::no_driver:
      return join(facts.no_driver, " (", reply.error, ")");
    default:
      return join("the ", facts.name, " runtime did not start; check the driver's installation (",
                  reply.error, ")");
  }
}

}  // namespace

const VendorRuntime::Survey& VendorRuntime::survey() const {
  std::call_once(surveyed_, [this] { survey_ = take_survey(); });
  return survey_;
}

VendorRuntime::Survey VendorRuntime::take_survey() const {
  if (const std::string clash = vendor_.clash(); !clash.empty()) return {{}, clash};
  int count = 0;
  const Reply reply = vendor_.count_devices(count);
  if (failed(reply) || count == 0) return {{}, why_no_devices(vendor_.facts(), reply)};

  Survey survey;
  for (int number = 0; number < count; ++number) survey.devices.push_back(examine(number));
  if (std::none_of(survey.devices.begin(), survey.devices.end(),
                   [](const FoundDevice& found) { return found.problem.empty(); })) {
    survey.problem = survey.devices.front().problem;
  }
  return survey;
}

// Missing code is found here, by name, since some HIP runtimes abort when they find it themselves.
VendorRuntime::FoundDevice VendorRuntime::examine(int number) const {
  FoundDevice found{};
  const Reply reply = vendor_.describe(number, found.device);
  if (failed(reply)) {
    found.problem = join(name(), " device ", number, " does not answer (", reply.error, ")");
  } else if (!has_code_for(vendor_, found.device.architecture)) {
    found.problem = lacks_code(number, found.device);
  }
  return found;
}

std::string VendorRuntime::lacks_code(int number, const Device& device) const {
  return join("this build has no code for ", name(), " device ", number, ", which is ",
              device.architecture, "; it was built for ", vendor_.facts().targets,
              ". Build again with ROWGRAD_GPU_TARGETS=native");
}

const Device& VendorRuntime::usable_device(int number) const {
  const std::vector<FoundDevice>& devices = survey().devices;
  if (devices.empty()) throw Error(ErrorKind::unavailable, survey().problem);
  if (number < 0 || number >= count_of(devices)) {
    throw Error(ErrorKind::unavailable,
                join("there is no ", name(), " device ", number,
                     ": Context::device must be from 0 to ", devices.size() - 1));
  }
  const FoundDevice& found = devices[number];
  if (!found.problem.empty()) throw Error(ErrorKind::unavailable, found.problem);
  return found.device;
}

template <class... Parts>
void VendorStream::check(Reply reply, const Parts&... what) const {
  if (!failed(reply)) return;
  std::string message = join("cannot ", what..., " on ", runtime_.name(), " device ", queue_.device,
                             ": ", reply.error);
  if (reply.outcome == Outcome::no_code) {
    message += "; " + runtime_.lacks_code(queue_.device, device_);
  }
  throw Error(reply.outcome == Outcome::other ? ErrorKind::device : ErrorKind::unavailable,
              message);
}

// Waits, so that the zeros are there for every stream.
void* VendorRuntime::allocate(Queue queue, int64_t bytes) const {
  const VendorStream stream(*this, queue);
  void* data = nullptr;
  stream.check(vendor_.allocate(data, bytes), "allocate ", bytes, " bytes");
  try {
    stream.zero(data, bytes);
    stream.wait();
  } catch (...) {
    vendor_.release(data);
    throw;
  }
  return data;
}

// A destructor cannot throw, so a failure is printed.
void VendorRuntime::release_with(Release call, Queue queue, void* data,
                                 int64_t bytes) const noexcept {
  try {
    const VendorStream stream(*this, queue);
    stream.check((vendor_.*call)(data), "free ", bytes, " bytes");
  } catch (const std::exception& error) {
    // A runtime that has shut down took the memory with it.
    int device = 0;
    if (vendor_.get_device(device).outcome == Outcome::ended) return;
    std::fprintf(stderr, "rowgrad: warning: %s\n", error.what());
  }
}

void VendorRuntime::write(Queue queue, void* target, const void* host, int64_t bytes) const {
  const VendorStream stream(*this, queue);
  stream.check(vendor_.upload(target, host, bytes, queue.stream), "write ", bytes, " bytes");
  stream.wait();
}

void VendorRuntime::read(Queue queue, const void* source, void* host, int64_t bytes) const {
  const VendorStream stream(*this, queue);
  stream.check(vendor_.download(host, source, bytes, queue.stream), "read ", bytes, " bytes");
  stream.wait();
}

void* VendorRuntime::Pinned::allocate(Queue queue, int64_t bytes) const {
  void* data = nullptr;
  const VendorStream stream(runtime_, queue);
  stream.check(runtime_.vendor_.allocate_pinned(data, bytes), "pin ", bytes,
               " bytes of host memory");
  return std::memset(data, 0, bytes);
}

void VendorRuntime::Pinned::write(Queue queue, void* target, const void* host,
                                  int64_t bytes) const {
  VendorStream(runtime_, queue).wait();
  std::memcpy(target, host, bytes);
}

void VendorRuntime::Pinned::read(Queue queue, const void* source, void* host, int64_t bytes) const {
  VendorStream(runtime_, queue).wait();
  std::memcpy(host, source, bytes);
}

VendorStream::VendorStream(const VendorRuntime& runtime, Queue queue)
    : runtime_(runtime),
      vendor_(runtime.vendor_),
      queue_(queue),
      device_(runtime.usable_device(queue.device)) {
  check(vendor_.get_device(callers_device_), "start work");
  if (callers_device_ != queue_.device) check(vendor_.set_device(queue_.device), "start work");
}

// A destructor cannot throw. If the device is lost, the caller's next call says so.
VendorStream::~VendorStream() {
  if (callers_device_ != queue_.device) vendor_.set_device(callers_device_);
}

void VendorStream::wait() const { check(vendor_.wait(queue_.stream), "wait for the stream"); }

void VendorStream::zero(void* data, int64_t bytes) const {
  if (bytes > 0) check(vendor_.zero(data, bytes, queue_.stream), "zero ", bytes, " bytes");
}

void VendorStream::launch(const char* name, const void* entry, int64_t blocks, int threads,
                          const void* kernel) const {
  require_range(blocks, 1, max_blocks, "the number of blocks of ", name);
  void* arguments[] = {const_cast<void*>(kernel)};
  check(vendor_.launch(entry, static_cast<unsigned>(blocks), threads, arguments, queue_.stream),
        "launch ", name);
}

// It asks for the size first, because some of the vendors' sorts silently overrun a small scratch.
template <class SortKey>
void VendorStream::sort(SortJob<SortKey>& job, Span<std::byte> scratch) const {
  size_t bytes = 0;
  check(vendor_.sort(job, nullptr, bytes, queue_.stream), "sort");
  if (scratch.data == nullptr || static_cast<int64_t>(bytes) > scratch.size) {
    throw Error(ErrorKind::device,
                join("the ", runtime_.name(), " library needs ", bytes,
                     " bytes of scratch to sort, but rowgrad set aside ", scratch.size,
                     "; please report this, with the toolkit's version"));
  }
  check(vendor_.sort(job, scratch.data, bytes, queue_.stream), "sort");
}

template void VendorStream::sort(SortJob<uint32_t>&, Span<std::byte>) const;
template void VendorStream::sort(SortJob<uint64_t>&, Span<std::byte>) const;

}  // namespace rowgrad::detail::gpu
