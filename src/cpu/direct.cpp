// Steps for ordinary parameters, whose gradient needs no sum and therefore no plan.
//
//   parameters   |         a matrix          | bias |    another matrix    |
//   chunks       |  0   |  1   |  2   |  3   |  4   |   5   |   6   |  7   |
//                |         worker 0          |          worker 1           |
//
// All the parameters share one parallel region, since a model has many that are too small to repay
// one of their own. A chunk is a range of one parameter's rows, and goes through the same loop as
// any other update (update-inl.h), which gives it the same bits.
#include "core/direct.hpp"

#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include "core/arena.hpp"
#include "core/host.hpp"
#include "core/scalar_lanes.hpp"
#include "cpu/cpu.hpp"
#include "cpu/threads.hpp"

namespace rowgrad::detail::cpu {
namespace {

constexpr int64_t worker_grain = 32768;  // elements of work that repay waking a worker
constexpr int64_t chunk_elements = 32768;
constexpr int64_t chunk_rows = 512;

// One parameter's update, cut into chunks.
struct Job {
  const DirectUpdate& update;
  const int64_t first_chunk;
  const TableLayout& table = update.layout->tables[0];
  const Unscale unscale{update.step.scaling};
  const bool converts = update.gradient.dtype != DType::fp32 || !unscale.changes_nothing();
  const int64_t elements = update.rows * table.width;
  // Where rows make no difference, chunks are ranges of elements, however narrow the rows are.
  bool is_flat = update.ids == nullptr;
  int64_t chunk_size;  // in elements
  int64_t end_chunk;
  int64_t phase_room = 0;  // the floats of scratch that the optimizer's phases need

  Job(const DirectUpdate& own, int64_t chunks_before) : update(own), first_chunk(chunks_before) {
    scalar::Optimizers::at(update.layout->optimizer, [&](auto tag) {
      using Method = typename decltype(tag)::Type;
      if (Method::sums0 + Method::sums1 > 0) phase_room = phase_scratch_floats(table.width);
      is_flat &= !scalar::differs_by_row<Method>;
    });
    // The noise of stochastic rounding depends on the row too.
    is_flat &=
        table.dtype == DType::fp32 || update.step.optimizer->rounding != Rounding::stochastic;
    const int64_t rows = std::clamp<int64_t>(chunk_elements / table.width, 1, chunk_rows);
    chunk_size = is_flat ? chunk_elements : rows * table.width;
    end_chunk = first_chunk + divide_up(elements, chunk_size);
  }

  int64_t scratch_floats() const {
    return phase_room + (converts ? lesser(elements, chunk_size) : 0);
  }

  void apply(const VectorKernels& kernels, int64_t chunk, float* scratch) const {
    const int64_t first = (chunk - first_chunk) * chunk_size;
    const auto size = static_cast<int32_t>(lesser(chunk_size, elements - first));
    float* const converted = scratch + phase_room;
    if (converts) kernels.load_gradient(update.gradient, unscale, first, size, converted);
    const float* const values =
        converts ? converted : static_cast<const float*>(update.gradient.data) + first;

    TableLayout rows = table;
    if (is_flat) {  // the chunk becomes row 0 of a table of its own
      rows.width = size;
      rows.weights.offset = rows.state[0].offset = rows.state[1].offset = first;
    }
    const int64_t first_row = is_flat ? 0 : first / table.width;
    const int32_t count = size / rows.width;
    int64_t ids[chunk_rows];
    const float* gradients[chunk_rows];
    for (int64_t row = 0; row < count; ++row) {
      ids[row] = update.ids != nullptr ? update.ids[first_row + row] : first_row + row;
      gradients[row] = values + row * rows.width;
    }
    const Rule rule = make_rule(table, update.step);
    kernels.optimizer(update.layout->optimizer, table.dtype)(
        {rows, rule, Buffers::of(update.storage)}, {ids, gradients, count, count, scratch});
  }
};

// Whether two of the jobs share memory, as tied parameters may.
bool overlap(const std::vector<Job>& jobs) {
  std::vector<std::pair<uintptr_t, uintptr_t>> ranges;
  const auto add = [&](const void* data, int64_t bytes) {
    const auto begin = reinterpret_cast<uintptr_t>(data);
    if (bytes > 0) ranges.emplace_back(begin, begin + bytes);
  };
  for (const Job& job : jobs) {
    const DirectUpdate& update = job.update;
    add(update.storage.weights.data, update.storage.weights.bytes);
    for (int state_index = 0; state_index < max_states; ++state_index) {
      const Span<float>& state = state_in(update.storage, state_index);
      add(state.data, 4 * state.size);
    }
    add(update.step.count.address, sizeof(int64_t));
    add(update.gradient.data, job.elements * size_of(update.gradient.dtype));
  }
  std::sort(ranges.begin(), ranges.end());
  return std::adjacent_find(ranges.begin(), ranges.end(), [](const auto& a, const auto& b) {
           return a.second > b.first;
         }) != ranges.end();
}

}  // namespace

void Cpu::update_directly(const Context& context, Span<const DirectUpdate> updates) const {
  const FloatMode mode;
  // Everything is allocated before any parameter changes.
  std::vector<Job> jobs;
  jobs.reserve(updates.size);
  int64_t chunks = 0, elements = 0, scratch_floats = 0;
  for (const DirectUpdate& update : updates) {
    const Job& job = jobs.emplace_back(update, chunks);
    chunks = job.end_chunk;
    elements += job.elements;
    scratch_floats = greater(scratch_floats, round_up<int64_t>(job.scratch_floats(), max_lanes));
  }
  const int most_workers =
      workers_with_chunks(workers_for(context, elements, worker_grain), chunks);
  const std::unique_ptr<std::byte[]> memory(
      new std::byte[most_workers * scratch_floats * sizeof(float) + Arena::alignment]);
  float* const scratch = Arena(memory.get()).take<float>(most_workers * scratch_floats);

  // Jobs that overlap must go one after another. A single worker does that anyway, so it can spare
  // itself the test.
  const auto together = static_cast<int64_t>(most_workers == 1 || overlap(jobs) ? 1 : jobs.size());
  for (auto begin = jobs.begin(); begin != jobs.end(); begin += together) {
    const auto end = begin + together;
    const int64_t first = begin->first_chunk, count = end[-1].end_chunk - first;
    const int workers = workers_with_chunks(most_workers, count);
    ChunkQueue queue(count, workers);
    const auto work = [&](int worker) {
      queue.drain(worker, [&](int64_t chunk) {
        std::partition_point(begin, end, [&](const Job& job) {
          return job.end_chunk <= first + chunk;
        })->apply(kernels_, first + chunk, scratch + worker * scratch_floats);
      });
    };
    run_all_or_nothing(context, workers, work, [&] {
      for (auto job = begin; job != end; ++job) ++*job->update.step.count.address;
    });
  }
}

}  // namespace rowgrad::detail::cpu
