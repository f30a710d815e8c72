// Times a step on tables in files whose pages have been dropped: with a PageFetcher, and on plain
// mappings of the same files. Usage: rowgrad_files_bench FOLDER [--scale=F] [WORKLOAD...]
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <filesystem>
#include <rowgrad/files.hpp>
#include <rowgrad/rowgrad.hpp>

#include "kit/arguments.hpp"
#include "kit/samples.hpp"
#include "kit/workload.hpp"

namespace rowgrad::bench {
namespace {

constexpr int cold_rounds = 3;
constexpr int warm_rounds = 15;
// Keeps the standard workloads' files under 2 GB.
constexpr double fraction_of_rows = 0.8;

// A temporary file of floats. It is written whole, since reading a hole would not touch the disk.
class Scratch {
 public:
  Scratch(const std::string& path, int64_t size) : array(path, size, FileMode::create) {
    descriptor_ = open(path.c_str(), O_RDONLY);
    std::filesystem::remove(path);
    std::filesystem::remove(path + ".open");
    std::fill_n(array.data(), size, 0.5f);
  }
  ~Scratch() { close(descriptor_); }

  void drop_pages(int advice) {
    array.sync();
    madvise(array.data(), array.size() * 4, MADV_DONTNEED);
    posix_fadvise(descriptor_, 0, 0, POSIX_FADV_DONTNEED);
    madvise(array.data(), array.size() * 4, advice);
    detail::require(resident_bytes() == 0, "the pages stay resident; name a folder on a disk");
  }

  int64_t resident_bytes() {
    const int64_t page = sysconf(_SC_PAGESIZE), bytes = array.size() * 4;
    std::vector<unsigned char> flags((bytes + page - 1) / page);
    mincore(array.data(), bytes, flags.data());
    return page * std::count_if(flags.begin(), flags.end(), [](int flag) { return flag & 1; });
  }

  FileArray<float> array;

 private:
  int descriptor_;
};

class Trainer {
 public:
  Trainer(const std::string& folder, const kit::Problem& problem)
      : tables_(context_, problem.tables, problem.features, problem.optimizer),
        weights_(folder + "/bench-weights", tables_.weight_size()),
        sums_(folder + "/bench-sums", tables_.state_size(0)),
        fetcher_(context_, tables_, {weights_.array, sums_.array}) {}

  void report(const kit::Workload& workload) {
    struct Way {
      int advice;
      bool fetches;
      std::vector<double> times{};
      int64_t bytes = 0;
    };
    std::array<Way, 3> ways{{{MADV_NORMAL, false}, {MADV_RANDOM, false}, {MADV_RANDOM, true}}};
    kit::HostBatch batch;
    for (int round = 0; round < cold_rounds; ++round) {
      batch = kit::draw_batch(workload, round);
      for (Way& way : ways) {
        weights_.drop_pages(way.advice);
        sums_.drop_pages(way.advice);
        way.times.push_back(step(batch, way.fetches));
        way.bytes = weights_.resident_bytes() + sums_.resident_bytes();
      }
    }
    std::array<std::vector<double>, 2> warm;
    for (int round = 0; round < 2 * warm_rounds; ++round) {
      warm[round % 2].push_back(step(batch, round % 2 == 1));
    }
    const double plain = kit::median(ways[0].times), ours = kit::median(ways[2].times);
    std::printf(
        "%-9s %6ld %7ld %8ld %7ld %8.0f %8.0f %7.1f %6.1f %8.2f %8.2f\n", workload.name.c_str(),
        static_cast<long>(workload.batch_size), static_cast<long>(tables_.weight_bytes() >> 20),
        static_cast<long>(ways[0].bytes >> 20), static_cast<long>(ways[2].bytes >> 20), plain,
        kit::median(ways[1].times), ours, plain / ours, kit::median(warm[0]), kit::median(warm[1]));
    std::fflush(stdout);
  }

 private:
  // In milliseconds.
  double step(const kit::HostBatch& given, bool fetches) {
    const Batch batch{given.ids, given.offsets};
    const int64_t rows = tables_.features()[0].pooling == Pooling::none
                             ? batch.ids.size
                             : (batch.offsets.size - 1) / detail::count_of(tables_.features());
    output_.resize(rows * tables_.output_width());
    gradient_.resize(output_.size(), 0.01f);
    scratch_.resize(workspace_size(context_, tables_, batch));

    const auto start = std::chrono::steady_clock::now();
    if (fetches) fetcher_.fetch(batch);
    forward(context_, tables_, weights_.array, batch, output_);
    backward(context_, tables_, {weights_.array, sums_.array}, batch, gradient_, scratch_);
    const auto end = std::chrono::steady_clock::now();
    return std::chrono::duration<double, std::milli>(end - start).count();
  }

  Context context_;
  Tables tables_;
  Scratch weights_, sums_;
  PageFetcher fetcher_;
  std::vector<float> output_, gradient_;
  std::vector<std::byte> scratch_;
};

void run(std::vector<std::string> names) {
  detail::require(!names.empty(), "usage: rowgrad_files_bench FOLDER [--scale=F] [WORKLOAD...]");
  const std::string folder = names.front();
  names.erase(names.begin());
  double scale = 1;
  if (!names.empty() && names.front().rfind("--scale=", 0) == 0) {
    scale = kit::parse_scale(names.front().substr(8));
    names.erase(names.begin());
  }
  if (names.empty()) names = {"zipf", "dlrm_v2", "kaggle"};

  std::puts(
      "                  MiB of  MiB read         ms, pages dropped       plain  ms, resident");
  std::puts(
      "workload   batch weights    plain fetched    plain   random fetched /ours    plain  "
      "fetched");
  for (const std::string& name : names) {
    const kit::Workload whole =
        kit::scaled(kit::standard_workload(name), {fraction_of_rows * scale, scale});
    Trainer trainer(folder, kit::problem_of(whole, {OptimizerKind::rowwise_adagrad}));
    // The smaller batch is as sparse as the whole one would be in larger tables.
    for (const double fraction : {1.0, 1.0 / 16}) trainer.report(kit::scaled(whole, {1, fraction}));
  }
}

}  // namespace
}  // namespace rowgrad::bench

int main(int count, char** arguments) {
  try {
    rowgrad::bench::run({arguments + 1, arguments + count});
  } catch (const std::exception& error) {
    std::fprintf(stderr, "rowgrad_files_bench: %s\n", error.what());
    return 1;
  }
}
