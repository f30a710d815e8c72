// Arrays in files, and the asking for their pages.
#include "rowgrad/files.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <filesystem>
#include <numeric>
#include <set>
#include <thread>

#include "host/allocation_count.hpp"
#include "support/support.hpp"

namespace rowgrad::test {
namespace {

namespace fs = std::filesystem;
using Array = FileArray<float>;

const int64_t page = sysconf(_SC_PAGESIZE);
const int64_t page_floats = page / 4;

Floats values_of(const Array& array) { return {array.data(), array.data() + array.size()}; }

// Stands in for a full disk.
class SizeLimit {
 public:
  explicit SizeLimit(rlim_t bytes) : handler_(std::signal(SIGXFSZ, SIG_IGN)) {
    getrlimit(RLIMIT_FSIZE, &before_);
    const rlimit limit{bytes, before_.rlim_max};
    setrlimit(RLIMIT_FSIZE, &limit);
  }
  ~SizeLimit() {
    setrlimit(RLIMIT_FSIZE, &before_);
    std::signal(SIGXFSZ, handler_);
  }

 private:
  void (*handler_)(int);
  rlimit before_{};
};

// Returns its status.
int in_child(const std::function<void()>& calls) {
  const pid_t child = fork();
  if (child == 0) {
    calls();
    _exit(0);
  }
  int status = -1;
  waitpid(child, &status, 0);
  return status;
}

class Files : public testing::Test {
 protected:
  // Not in the temporary folder, which is often in memory.
  Files() { EXPECT_NE(mkdtemp(folder.data()), nullptr); }
  ~Files() override { fs::remove_all(folder); }

  std::string path(const char* name = "rows") const { return folder + "/" + name; }

  Array filled(int64_t size, const char* name = "rows") const {
    Array array(path(name), size, FileMode::create);
    std::iota(array.data(), array.data() + size, 1.0f);
    return array;
  }

  static std::set<int64_t> resident(Array& array) {
    std::vector<unsigned char> flags((array.size() + page_floats - 1) / page_floats);
    EXPECT_EQ(mincore(array.data(), array.size() * 4, flags.data()), 0);
    std::set<int64_t> pages;
    for (size_t index = 0; index < flags.size(); ++index) {
      if ((flags[index] & 1) != 0) pages.insert(static_cast<int64_t>(index));
    }
    return pages;
  }

  // The reads may still be under way.
  static std::set<int64_t> resident_once(Array& array, size_t count) {
    for (int tries = 0; tries < 20000 && resident(array).size() < count; ++tries) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    return resident(array);
  }

  // Returns false if this file system keeps its pages.
  bool drop(Array& array, const char* name = "rows") const {
    array.sync();
    madvise(array.data(), array.size() * 4, MADV_DONTNEED);
    const int descriptor = open(path(name).c_str(), O_RDONLY);
    posix_fadvise(descriptor, 0, 0, POSIX_FADV_DONTNEED);
    close(descriptor);
    return resident(array).empty();
  }

  std::string folder = "files-XXXXXX";
  const Context context{"reference"};
};

TEST_F(Files, StartAsReservedZerosAndKeepWhatIsWritten) {
  {
    Array array(path(), 100000, FileMode::create);
    EXPECT_EQ(values_of(array), Floats(100000));
    struct stat status {};
    stat(path().c_str(), &status);
    EXPECT_EQ(status.st_size, 400000);
    EXPECT_GE(status.st_blocks * 512, 400000);
    array.data()[99999] = 7;
  }
  EXPECT_EQ(Array(path(), 100000, FileMode::open).data()[99999], 7);
  EXPECT_EQ(std::distance(fs::directory_iterator(folder), {}), 1);
}

TEST_F(Files, RefuseWhatDoesNotFitAndChangeNothing) {
  filled(3).close();
  const auto opening = [&](const std::string& name, int64_t size, FileMode mode) {
    return [=] { Array(name, size, mode); };
  };
  for (const FileMode mode : {FileMode::open, FileMode::recover}) {
    EXPECT_TRUE(throws(ErrorKind::argument, {"12 bytes, but needs 16"}, opening(path(), 4, mode)));
    EXPECT_TRUE(throws(ErrorKind::argument, {"12 bytes, but needs 8"}, opening(path(), 2, mode)));
    EXPECT_TRUE(throws(ErrorKind::unavailable, {"open", "none"}, opening(path("none"), 3, mode)));
  }
  EXPECT_TRUE(throws(ErrorKind::unavailable, {"exists"}, opening(path(), 3, FileMode::create)));
  EXPECT_TRUE(throws(ErrorKind::argument, {"size is -1"}, opening(path(), -1, FileMode::open)));
  EXPECT_TRUE(throws(ErrorKind::argument, {"empty"}, opening("", 3, FileMode::create)));
  EXPECT_EQ(values_of(Array(path(), 3, FileMode::open)), (Floats{1, 2, 3}));
}

TEST_F(Files, HaveOneWriter) {
  Array first = filled(3);
  for (const FileMode mode : {FileMode::open, FileMode::recover}) {
    EXPECT_TRUE(throws(ErrorKind::unavailable, {"open already"}, [&] { Array(path(), 3, mode); }));
  }
  EXPECT_EQ(in_child([&] { first.close(); }), 0);
  EXPECT_TRUE(fs::exists(path("rows.open")));
  EXPECT_TRUE(throws(ErrorKind::unavailable, {"open already"},
                     [&] { Array(path(), 3, FileMode::recover); }));

  Array moved = std::move(first);
  moved = filled(1, "other");
  EXPECT_EQ(values_of(Array(path(), 3, FileMode::open)), (Floats{1, 2, 3}));
  moved.close();
  EXPECT_EQ(moved.size(), 0);
  EXPECT_TRUE(throws(ErrorKind::argument, {"no file"}, [&] { moved.sync(); }));
}

TEST_F(Files, LeaveTheMarkerOfAFileThatHasTakenTheirPath) {
  Array old = filled(3);
  fs::remove(path());
  const Array young = filled(2);
  old.close();
  EXPECT_TRUE(fs::exists(path("rows.open")));
}

TEST_F(Files, TellOfAKilledWriterAndKeepItsWrites) {
  filled(3).close();
  const int status = in_child([&] {
    Array array(path(), 3, FileMode::open);
    array.data()[1] = 9;
    raise(SIGKILL);
  });
  ASSERT_TRUE(WIFSIGNALED(status));
  fs::create_symlink("rows", path("link"));
  for (const std::string& name : {path(), path("link"), path()}) {
    EXPECT_TRUE(throws(ErrorKind::unavailable, {"was not closed", "FileMode::recover"},
                       [&] { Array(name, 3, FileMode::open); }));
  }
  EXPECT_EQ(values_of(Array(path(), 3, FileMode::recover)), (Floats{1, 9, 3}));
  EXPECT_EQ(values_of(Array(path(), 3, FileMode::open)), (Floats{1, 9, 3}));
}

TEST_F(Files, GrowOrLoseNothing) {
  Array array(path(), 0, FileMode::create);
  array.grow(2);
  array.data()[1] = 5;
  {
    const SizeLimit limit(1000);
    EXPECT_TRUE(throws(ErrorKind::unavailable, {"reserve 4000 bytes"}, [&] { array.grow(1000); }));
    EXPECT_TRUE(throws(ErrorKind::unavailable, {"reserve"}, [&] { filled(1000, "other"); }));
  }
  EXPECT_FALSE(fs::exists(path("other")) || fs::exists(path("other.open")));
  EXPECT_TRUE(throws(ErrorKind::argument, {"only grow"}, [&] { array.grow(1); }));
  EXPECT_EQ(values_of(array), (Floats{0, 5}));
  EXPECT_EQ(fs::file_size(path()), 8u);
  array.grow(3);
  array.close();
  EXPECT_EQ(values_of(Array(path(), 3, FileMode::open)), (Floats{0, 5, 0}));
}

TEST_F(Files, FetchReadsJustTheBatchsPages) {
  // Rows that straddle pages, a frozen table, and one that no feature reads.
  Table frozen{3000, 100};
  frozen.frozen = true;
  const Tables tables(context, {{4000, 300}, {10, 4}, frozen}, {{0}, {2}, {0}},
                      {OptimizerKind::adagrad});
  Array weights = filled(tables.weight_size()), state = filled(tables.state_size(0), "state");
  if (!drop(weights) || !drop(state, "state")) GTEST_SKIP() << "this folder is in memory";
  const PageFetcher fetcher(context, tables, {weights, state});

  Random random(1);
  std::vector<int32_t> ids(300);
  std::set<int64_t> of_weights, of_state;
  for (size_t position = 0; position < ids.size(); ++position) {
    const int64_t id = ids[position] = static_cast<int32_t>(random.below(3000));
    const Table& table = tables.tables()[position / 100 == 1 ? 2 : 0];
    for (const int64_t column : {int64_t{0}, table.width - 1}) {
      const int64_t within = id * table.width + column;
      of_weights.insert((table.weights.offset.value_or(0) + within) / page_floats);
      if (!table.frozen) of_state.insert(within / page_floats);
    }
  }
  const Integers offsets{0, 50, 100, 100, 200, 299, 300};
  const Batch batch{ids, offsets};
  EXPECT_EQ(fetcher.fetch(batch, false), count_of(of_weights));
  EXPECT_EQ(resident_once(weights, of_weights.size()), of_weights);
  EXPECT_TRUE(resident(state).empty());
  EXPECT_EQ(fetcher.fetch(batch), count_of(of_state));
  EXPECT_EQ(resident_once(state, of_state.size()), of_state);
  EXPECT_EQ(fetcher.fetch(batch), 0);

  ASSERT_TRUE(drop(weights));
  EXPECT_EQ(fetcher.fetch(batch), count_of(of_weights));
  EXPECT_EQ(resident_once(weights, of_weights.size()), of_weights);
}

TEST_F(Files, FetchReadsAllOfALongRunInAHome) {
  const Tables tables(context, {{5, 4}, cached_table({2000, page_floats}, 3)});
  Array rows = filled(tables.home_weight_bytes() / 4);
  if (!drop(rows)) GTEST_SKIP() << "this folder is in memory";
  Integers ids = up_to(1500);
  const Integers offsets{0, 5, 1501};
  EXPECT_EQ(PageFetcher::of_home(context, tables, {rows}).fetch({ids, offsets}), 1496);
  EXPECT_EQ(resident_once(rows, 1496), std::set<int64_t>(ids.begin() + 5, ids.end()));
}

TEST_F(Files, FetchPassesOverBadDataAndDoesNotAllocate) {
  const Tables tables(context, {{4, page_floats}, {4, page_floats}});
  Array rows = filled(tables.weight_size());
  const Integers ids{-1, 4, INT64_MAX, INT64_MIN, 3};
  const auto pages = [&](const Integers& offsets) {
    const PageFetcher fetcher(context, tables, {rows});
    int64_t count = 0;
    const auto fetch = [&] { count = fetcher.fetch({ids, offsets}); };
    if (!can_count_allocations()) fetch();
    EXPECT_EQ(can_count_allocations() ? allocated_in(fetch).count : 0, 0);
    return count;
  };
  EXPECT_EQ(pages({0, 4, 4}), 0);
  EXPECT_EQ(pages({0, 4, 5}), 1);
  EXPECT_EQ(pages({INT64_MIN, INT64_MAX, -3}), 1);
  EXPECT_TRUE(throws(ErrorKind::argument, {"fetch", "offsets has 2"}, [&] { pages({0, 4}); }));
  EXPECT_TRUE(throws(ErrorKind::argument, {"PageFetcher", "weights has 8 bytes"}, [&] {
    PageFetcher(context, tables, {{rows.data(), 2}});
  }));
  EXPECT_TRUE(throws(ErrorKind::argument, {"no table is cached"},
                     [&] { PageFetcher::of_home(context, tables, {rows}); }));
}

TEST_F(Files, ThreadsShareAFetcher) {
  const Tables tables(context, {{2000, page_floats}});
  Array rows = filled(tables.weight_size());
  if (!drop(rows)) GTEST_SKIP() << "this folder is in memory";
  const PageFetcher fetcher(context, tables, {rows});
  const Integers ids = up_to(1999), first{0, 1200}, second{800, 2000};
  std::thread other([&] { fetcher.fetch({ids, first}); });
  fetcher.fetch({ids, second});
  other.join();
  EXPECT_EQ(resident_once(rows, 2000).size(), 2000u);
}

TEST_F(Files, TheManualsProgramGoesOnWhereItStopped) {
  const Integers ids{5}, offsets{0, 1};
  const Floats gradient(16, 2);
  const Batch batch{ids, offsets};
  Floats output(16);
  std::vector<std::byte> scratch(1 << 20);
  for (const FileMode mode : {FileMode::create, FileMode::open}) {
#include "manual/files.inc"
  }
  EXPECT_NEAR(output[0], -0.1, 1e-6);
  EXPECT_EQ(Array(path("sums"), 100000, FileMode::open).data()[5], 8);
}

}  // namespace
}  // namespace rowgrad::test
