// Steps without a plan. A chunk is a stretch of one table's rows, or of its elements where the rows
// make no difference.
#include "core/direct.hpp"

#include <algorithm>
#include <memory>
#include <numeric>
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

struct Scratch {
  float* fold;
  float* gradients;

  Scratch(Arena& arena, int64_t fold_floats, int64_t gradient_floats)
      : fold(arena.take<float>(fold_floats)), gradients(arena.take<float>(gradient_floats)) {}
};

class Job {
 public:
  explicit Job(const DirectUpdate& update)
      : update_(update), table_(update.layout->tables[0]), unscale_(update.step.scaling) {
    bool differs_by_row = false;
    scalar::Optimizers::at(update.layout->optimizer, [&](auto tag) {
      using Method = typename decltype(tag)::Type;
      measures_ = Method::sums0 + Method::sums1 > 0;
      differs_by_row = scalar::differs_by_row<Method>;
    });
    const bool hashes_rows =
        table_.dtype != DType::fp32 && update.step.optimizer->rounding == Rounding::stochastic;
    is_flat_ = update.ids == nullptr && !differs_by_row && !hashes_rows;
    units_ = is_flat_ ? elements() : update.rows;
    chunk_units_ = is_flat_ ? chunk_elements
                            : std::clamp<int64_t>(chunk_elements / table_.width, 1, chunk_rows);
  }

  const DirectUpdate& update() const { return update_; }
  int64_t elements() const { return update_.rows * table_.width; }
  int64_t chunks() const { return divide_up(units_, chunk_units_); }
  int64_t fold_floats() const { return measures_ ? 2 * phase_capacity(table_.width) : 0; }
  int64_t gradient_floats() const {
    return converts() ? lesser(units_, chunk_units_) * (is_flat_ ? 1 : table_.width) : 0;
  }

  void run(const VectorKernels& kernels, int64_t chunk, const Scratch& scratch) const {
    const int64_t first = chunk * chunk_units_;
    auto count = static_cast<int32_t>(lesser(chunk_units_, units_ - first));
    const int64_t first_element = is_flat_ ? first : first * table_.width;
    TableLayout table = table_;
    int64_t ids[chunk_rows];
    if (is_flat_) {  // the chunk as the one row of a table of its own
      table.width = std::exchange(count, 1);
      table.weights.offset = table.state[0].offset = table.state[1].offset = first;
      ids[0] = 0;
    } else if (update_.ids == nullptr) {
      std::iota(ids, ids + count, first);
    }

    const float* const values = read(kernels, first_element, count * table.width, scratch);
    const float* gradients[chunk_rows];
    for (int64_t row = 0; row < count; ++row) gradients[row] = values + row * table.width;
    const Rule rule = make_rule(table_, update_.step);
    kernels.optimizer(update_.layout->optimizer, table.dtype)(
        {table, rule, update_.storage}, {update_.ids != nullptr ? update_.ids + first : ids,
                                         gradients, count, count, scratch.fold});
  }

 private:
  bool converts() const {
    return update_.gradient.dtype != DType::fp32 || !unscale_.changes_nothing();
  }

  // A stretch of the gradient, as the optimizer takes it.
  const float* read(const VectorKernels& kernels, int64_t first, int32_t count,
                    const Scratch& scratch) const {
    const Input& gradient = update_.gradient;
    if (!converts()) return static_cast<const float*>(gradient.data) + first;
    const auto number = static_cast<uint64_t>(first);
    Source source{reinterpret_cast<uintptr_t>(gradient.data), size_of(gradient.dtype), &number};
    source.count = 1;
    source.dtype = gradient.dtype;
    source.unscale = unscale_.changes_nothing() ? nullptr : &unscale_;
    const Sum copy{0, 1, scratch.gradients};
    kernels.sum_rows(source, &copy, 1, count);
    return scratch.gradients;
  }

  const DirectUpdate& update_;
  const TableLayout& table_;
  const Unscale unscale_;
  bool measures_ = false;
  bool is_flat_;
  int64_t units_;
  int64_t chunk_units_;
};

// Whether two of them share memory, as tied parameters may.
bool overlap(const std::vector<Job>& jobs) {
  std::vector<std::pair<uintptr_t, uintptr_t>> ranges;
  const auto add = [&](const void* data, int64_t bytes) {
    const auto begin = reinterpret_cast<uintptr_t>(data);
    if (bytes > 0) ranges.emplace_back(begin, begin + bytes);
  };
  for (const Job& job : jobs) {
    const DirectUpdate& update = job.update();
    add(update.storage.weights.data, update.storage.weights.bytes);
    for (int state_index = 0; state_index < max_states; ++state_index) {
      const Span<float>& state = state_in(update.storage, state_index);
      add(state.data, 4 * state.size);
    }
    add(update.step.count.address, sizeof(int64_t));
    add(update.gradient.data, job.elements() * size_of(update.gradient.dtype));
  }
  std::sort(ranges.begin(), ranges.end());
  return std::adjacent_find(ranges.begin(), ranges.end(), [](const auto& a, const auto& b) {
           return a.second > b.first;
         }) != ranges.end();
}

class Sweep {
 public:
  // All that it allocates, it allocates here.
  Sweep(const VectorKernels& kernels, const Context& context, Span<const DirectUpdate> updates)
      : kernels_(kernels), context_(context), jobs_(updates.begin(), updates.end()) {
    int64_t elements = 0;
    first_chunks_.reserve(jobs_.size() + 1);
    first_chunks_.push_back(0);
    for (const Job& job : jobs_) {
      elements += job.elements();
      first_chunks_.push_back(first_chunks_.back() + job.chunks());
      fold_floats_ = greater(fold_floats_, job.fold_floats());
      gradient_floats_ = greater(gradient_floats_, job.gradient_floats());
    }
    workers_ = static_cast<int>(
        std::clamp<int64_t>(first_chunks_.back(), 1, workers_for(context, elements, worker_grain)));
    one_by_one_ = workers_ == 1 || overlap(jobs_);
    Arena measure;
    scratch_in(measure);
    worker_bytes_ = measure.bytes();
    memory_.reset(new std::byte[workers_ * worker_bytes_]);
  }

  void run() {
    if (!one_by_one_) return run(0, jobs_.size());
    for (size_t job = 0; job < jobs_.size(); ++job) run(job, job + 1);
  }

 private:
  Scratch scratch_in(Arena& arena) const { return {arena, fold_floats_, gradient_floats_}; }

  void run(size_t begin, size_t end) {
    const int64_t first = first_chunks_[begin], count = first_chunks_[end] - first;
    const auto workers = static_cast<int>(std::clamp<int64_t>(count, 1, workers_));
    ChunkQueue chunks(count, workers);
    std::atomic<bool> has_run{false};
    const auto count_steps = [&] {
      for (size_t job = begin; has_run && job < end; ++job) {
        ++*jobs_[job].update().step.count.address;
      }
    };
    try {
      run_workers(context_, workers, [&](int worker) {
        has_run.store(true, std::memory_order_relaxed);
        Arena arena(memory_.get() + worker * worker_bytes_);
        const Scratch scratch = scratch_in(arena);
        chunks.drain(worker, [&](int64_t chunk) {
          const size_t job = first_where(
              begin, end, [&](size_t each) { return first_chunks_[each + 1] > first + chunk; });
          jobs_[job].run(kernels_, first + chunk - first_chunks_[job], scratch);
        });
      });
    } catch (...) {
      // From the caller's parallel-for. A worker that has started finishes all the work.
      count_steps();
      throw;
    }
    count_steps();
  }

  const VectorKernels& kernels_;
  const Context& context_;
  const std::vector<Job> jobs_;
  std::vector<int64_t> first_chunks_;
  int64_t fold_floats_ = 0;
  int64_t gradient_floats_ = 0;
  int workers_;
  bool one_by_one_;
  int64_t worker_bytes_;
  std::unique_ptr<std::byte[]> memory_;
};

}  // namespace

void Cpu::update_directly(const Context& context, Span<const DirectUpdate> updates) const {
  const FloatMode mode;
  Sweep(kernels_, context, updates).run();
}

}  // namespace rowgrad::detail::cpu
