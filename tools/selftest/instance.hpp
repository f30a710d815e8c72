// A Problem loaded into a back end's memory. It reaches that memory only through Buffer.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <optional>
#include <vector>

#include "selftest/arrays.hpp"
#include "selftest/problem.hpp"

namespace rowgrad::selftest {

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
  Instance(const Context& given, const Problem& problem);
  Instance(const Instance&) = delete;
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
  TableValues state(int slot) const { return state_.at(slot).read(); }
  int64_t count() const { return count_.read()[0]; }
  Integers ids(size_t batch = 0) const { return loaded_.at(batch).ids.read(); }
  Integers winners(size_t batch = 0) const;
  const Skipped& skipped() const { return skipped_; }
  // Bytes that the calls so far have written between or around the arrays that they were given.
  int64_t stray_bytes() const;

 private:
  class IndexBuffer {
   public:
    IndexBuffer(const Context& context, const Integers& values, bool is_int64);
    Indices view() const { return is_int64_ ? Indices(wide_) : Indices(narrow_); }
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
    Arrays gradient;
    std::optional<BatchSizes> sizes;
  };

  void load_state(const Problem& problem, int slot);
  void load_batch(const Problem& problem, const HostBatch& batch);
  void load_step(const HostStep& given);
  Arrays like_weights(const TableValues& values) const;
  void check();
  TableValues collect(const Arrays& result);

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

}  // namespace rowgrad::selftest
