#include "simulator/access.hpp"

#include <cstring>
#include <vector>

#include "rowgrad/error.hpp"
#include "simulator/heap.hpp"
#include "simulator/meter.hpp"

namespace rowgrad::simulator {
namespace {

using detail::join;

struct Request {
  Access access;
  const void* address;
  int bytes;
  Site site;

  bool reads() const { return access != Access::store && access != Access::write; }
  bool writes() const { return !reads() || access == Access::atomic; }

  [[noreturn]] void refuse(const std::string& why) const {
    constexpr const char* names[] = {"load_if", "store_if",      "read",
                                     "write",   "read_constant", "an atomic"};
    fail(join(names[static_cast<int>(access)], " of ", bytes, " bytes at ", site.text(), " ", why));
  }
};

// Finds reads of what is unwritten, and races: whatever order the lanes happened to run in, an
// access must be parted by a sync from another thread's that conflicts with it.
class SharedMemory {
 public:
  void* resize(int64_t bytes) {
    // A new array each time, so that the sanitizer knows where it ends.
    data_ = std::vector<std::byte>(bytes);
    if (history_.size() < data_.size()) history_.resize(data_.size());
    return data_.data();
  }

  void begin_block() {
    std::memset(data_.data(), garbage, data_.size());
    block_start_ = block_sync_ = ++clock_;
  }
  void sync_block() { block_sync_ = ++clock_; }

  bool holds(const Request& request) const {
    return offset(request) < data_.size() && offset(request) + request.bytes <= data_.size();
  }

  void check(const Request& request) {
    const bool is_atomic = request.access == Access::atomic;
    const bool reads = request.reads();
    const bool writes = request.writes();
    History* const first = &history_[offset(request)];
    for (History* byte = first; byte < first + request.bytes; ++byte) {
      if (reads && byte->writes.last.time < block_start_) {
        request.refuse("reads unwritten shared memory");
      }
      require_ordered(request, byte->writes, "a write");
      if (writes) require_ordered(request, byte->reads, "a read");
      if (!is_atomic) require_ordered(request, byte->atomics, "an atomic");
      Stamps& own = is_atomic ? byte->atomics : (writes ? byte->writes : byte->reads);
      if (own.last.thread != position.thread) own.by_another = own.last;
      own.last = {clock_, static_cast<uint16_t>(position.thread)};
    }
  }

 private:
  struct Stamp {
    uint64_t time : 48;
    uint64_t thread : 16;
  };
  // The last access of one kind, and the last by any other thread, which it must not hide.
  struct Stamps {
    Stamp last, by_another;
  };
  struct History {
    Stamps writes, reads, atomics;
  };

  uint64_t offset(const Request& request) const {
    return reinterpret_cast<uintptr_t>(request.address) - reinterpret_cast<uintptr_t>(data_.data());
  }

  void require_ordered(const Request& request, const Stamps& stamps, const char* kind) const {
    const Stamp earlier = stamps.last.thread != position.thread ? stamps.last : stamps.by_another;
    if (earlier.time < block_sync_) return;
    request.refuse(join("races with ", kind, " in shared memory by thread ",
                        static_cast<int>(earlier.thread), ": no sync_block lies between them"));
  }

  std::vector<std::byte> data_;
  std::vector<History> history_;
  uint64_t clock_ = 0;
  uint64_t block_start_ = 0;
  uint64_t block_sync_ = 0;
};

// Compares the k-th constant of each lane since the last collective, where the call site is the
// same; and at the end of the launch, each constant with what was read.
class Constants {
 public:
  void begin_launch() {
    seen_.clear();
    values_.clear();
    begin_round();
  }

  void begin_round() {
    round_start_ = seen_.size();
    thread_ = -1;
  }

  void check(const Request& request) {
    if (thread_ != position.thread) next_ = round_start_;
    thread_ = position.thread;
    if (next_ == seen_.size()) {
      seen_.push_back(request);
      const auto* const bytes = static_cast<const std::byte*>(request.address);
      values_.insert(values_.end(), bytes, bytes + request.bytes);
    }
    const Request& other = seen_[next_++];
    if (other.address != request.address && other.site == request.site) {
      request.refuse("has an address on which the lanes disagree");
    }
  }

  void end_launch() const {
    const std::byte* value = values_.data();
    for (const Request& request : seen_) {
      if (std::memcmp(request.address, value, request.bytes) != 0) {
        request.refuse("read memory that this launch writes");
      }
      value += request.bytes;
    }
  }

 private:
  std::vector<Request> seen_;
  std::vector<std::byte> values_;
  size_t round_start_ = 0;
  size_t next_ = 0;
  int thread_ = -1;
};

SharedMemory shared;
Constants constants;

void check_global(const Request& request) {
  Region* const region = find_region(request.address, request.bytes);
  if (region == nullptr) request.refuse("is out of bounds of all device memory");
  if (request.reads() && !region->is_written(request.address, request.bytes)) {
    request.refuse("reads unwritten scratch");
  }
  if (request.writes()) region->mark_written(request.address, request.bytes);
  if (request.access == Access::constant) constants.check(request);
}

}  // namespace

void watch(Access access, bool active, const void* address, int bytes, int alignment, Site site) {
  const Request request{access, address, bytes, site};
  if (active) {
    if ((reinterpret_cast<uintptr_t>(address) & (alignment - 1)) != 0) {
      request.refuse(join("is misaligned: it needs a multiple of ", alignment));
    }
    if (shared.holds(request)) {
      if (access == Access::load || access == Access::store || access == Access::constant) {
        request.refuse("takes global memory, but was given shared memory");
      }
      shared.check(request);
      return;
    }
    check_global(request);
  }
  if (Meter::current != nullptr) Meter::current->count(access, active, address, bytes);
}

void* watch_launch(const Launch& launch) {
  constants.begin_launch();
  if (Meter::current != nullptr) Meter::current->begin_launch(launch);
  return shared.resize(launch.shared_bytes);
}

void watch_block() { shared.begin_block(); }

void watch_meeting() {
  constants.begin_round();
  if (Meter::current != nullptr) Meter::current->end_round();
}

void watch_barrier() { shared.sync_block(); }

void watch_end() { constants.end_launch(); }

}  // namespace rowgrad::simulator
