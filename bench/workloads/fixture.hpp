// A workload that is ready to run on any back end.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "rowgrad/rowgrad.hpp"
#include "workloads/workload.hpp"

namespace rowgrad::bench {

struct FixtureOptions {
  Optimizer optimizer{OptimizerKind::rowwise_adagrad};
  DType dtype = DType::fp32;  // of the tables; output and gradient are fp32
  int64_t batches = 8;
  uint64_t seed = 1;
  // Optional: a copy within the Context's memory, on its stream. It spares most of the upload.
  std::function<void(void* target, const void* source, int64_t bytes)> copy{};
};

struct StoredBatch {
  Buffer<int64_t> ids;
  Buffer<int64_t> offsets;

  Batch view() const { return {ids, offsets}; }
};

// Everything lies in the Context's memory. Weights, state and gradient are random, and the same
// on every back end for the same options. The calls do not wait for a GPU: see `wait`.
struct Fixture {
  Fixture(Context where, const Workload& workload, const FixtureOptions& options = {});

  void forward(size_t batch);
  Plan plan(size_t batch, Span<std::byte> scratch) const;
  void update(const Plan& ready);
  void backward(size_t batch);
  void wait() const { check(context, tables); }

  Storage storage() { return {weights, state[0], state[1], state[2]}; }
  Step step() { return {step_count.data()}; }

  Context context;
  Tables tables;
  std::vector<StoredBatch> batches;
  Buffer<std::byte> weights;
  std::array<Buffer<float>, detail::max_states> state;
  Buffer<int64_t> step_count;
  Buffer<float> output;
  Buffer<float> gradient;
  Buffer<std::byte> workspace;  // large enough for any of the batches
};

// Sizes::gpu if the Context's memory is not the host's.
Sizes sizes_for(const Context& context);

// At least what a Fixture and its Runner allocate, found without generating anything.
int64_t bytes_needed(const Context& context, const Workload& workload,
                     const FixtureOptions& options);

// Throws ErrorKind::mismatch at the first byte that differs. Its message starts with `subject`.
void require_same(const Fixture& actual, const Fixture& expected, const std::string& subject);

// Small tables, but enough ids that a hot row needs every level of the summation tree.
inline constexpr Scale comparison_scale{1.0 / 128, 1.0 / 8};

// Runs every operation here and on the reference, and throws ErrorKind::mismatch at the first
// byte that differs. It reads whole tables back, so give it a scaled-down workload.
void compare_with_reference(const Context& context, const Workload& workload,
                            FixtureOptions options);

}  // namespace rowgrad::bench
