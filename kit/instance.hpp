// A Problem loaded into a back end's memory. It reaches that memory only through Buffer, so the
// same test or benchmark runs on the CPU and on a GPU.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "kit/arrays.hpp"
#include "kit/compare.hpp"
#include "kit/problem.hpp"

namespace rowgrad::kit {

struct HostSparseGradient {
  Integers rows;
  Integers table_starts;
  Floats values;
};

struct HostNorm {
  float squared;
  float overflow;
};

class Instance {
 public:
  // For checking. The problem's batches make one step together.
  Instance(const Context& given, const Problem& problem);
  // For timing, as a Runner does. The problem needs no values and no gradients, and the workspace
  // has room for one step of the given capacity.
  Instance(const Context& given, const Problem& problem, const Capacity& capacity);
  Instance(Instance&&) = default;
  Instance& operator=(const Instance&) = delete;

  // The arguments of the library's calls. A caller may change them, or make calls of its own.
  Context context;
  Tables tables;
  Storage storage;
  std::vector<Batch> batches;
  std::vector<Input> gradients;
  Span<std::byte> workspace;
  Step step;

  // Takes the problem's batches in place of the present ones, with a new workspace.
  void load_batches(const Problem& problem);
  // Replaces a batch's ids in place, so that a captured graph sees the new ones. They must be
  // int64.
  void write_ids(size_t batch, const Integers& ids);
  void fill_randomly(Random& random, Range weights, Range state, const DeviceCopy& copy);

  // Each makes the call of its name into poisoned memory, then calls `check`, so a fault in the
  // data is thrown on every back end.
  Floats forward(size_t batch = 0);
  Floats sample_weight_gradient(size_t batch = 0);
  Plan plan();
  void update(const Plan& plan);
  void backward();
  HostSparseGradient sparse_gradient(const Plan& plan, const Format& format = {});
  TableValues dense_gradient(const Plan& plan, const TableValues& start);
  HostNorm gradient_norm(const Plan& plan);

  TableValues weights() const { return weights_.read(); }
  TableValues state(int state_index) const { return state_.at(state_index).read(); }
  int64_t count() const { return count_.read()[0]; }
  Integers ids(size_t batch = 0) const { return loaded_.at(batch).ids.read(); }
  Integers offsets(size_t batch = 0) const { return loaded_.at(batch).offsets.read(); }
  Integers winners(size_t batch = 0) const;
  const Skipped& skipped() const { return skipped_; }
  // Bytes that the calls so far have written between or around the arrays that they were given.
  int64_t stray_bytes() const;

 private:
  class IndexBuffer {
   public:
    IndexBuffer(const Context& context, const Integers& values, bool is_int64);
    Indices view() const { return is_int64_ ? Indices(wide_) : Indices(narrow_); }
    void write(const Integers& values);
    Integers read() const;

   private:
    Buffer<int64_t> wide_;
    Buffer<int32_t> narrow_;
    bool is_int64_;
  };

  struct LoadedBatch {
    detail::Shape shape;
    IndexBuffer ids;
    IndexBuffer offsets;
    Buffer<float> sample_weights;
    Buffer<int32_t> winners;
    Arrays gradient{};
    std::optional<BatchSizes> sizes{};
  };

  // Loads all but the batches and the workspace.
  Instance(const Context& given, const Problem& problem, Use use);

  void load_state(const Problem& problem, int state_index);
  LoadedBatch& load_batch(const Problem& problem, const HostBatch& batch);
  void make_workspace(int64_t bytes);
  void load_step(const HostStep& given);
  Arrays like_weights(const TableValues& values) const;
  void check();
  TableValues collect(const Arrays& result);

  Use use_;
  Format output_;
  Arrays weights_;
  std::array<Arrays, detail::max_states> state_;
  std::deque<LoadedBatch> loaded_;  // Batch points into these, so they must not move
  Guarded map_;
  Guarded workspace_;
  Buffer<int64_t> count_;
  Buffer<float> step_numbers_;
  Buffer<float> table_rates_;
  Skipped skipped_;
  int64_t stray_in_results_ = 0;
};

// Appends a record for each table, named "NAME of table N".
void add_tables(Records& records, const std::string& name, TableValues values,
                const Tables& tables);

// All that a step may change: weights, state, step count, and bytes that it should leave alone.
Records snapshot(const Instance& instance);

}  // namespace rowgrad::kit
