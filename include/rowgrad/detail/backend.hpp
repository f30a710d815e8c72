// The interface of a back end, and what the public calls hand to it. All of that has been
// validated, but for the contents of ids and offsets, and row strides are filled in.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string>

#include "rowgrad/context.hpp"
#include "rowgrad/detail/layout.hpp"
#include "rowgrad/detail/memory.hpp"
#include "rowgrad/limits.hpp"
#include "rowgrad/step.hpp"

namespace rowgrad::detail {

// A Batch as a kernel takes it.
struct BatchView {
  const void* ids;
  const void* offsets;
  const float* sample_weights;
  int32_t* winners;
  const FeatureBags* feature_bags;  // null if every feature has batch_size bags
  int32_t id_count;
  int32_t bag_count;
  int32_t batch_size;
  bool ids_are_int64;
  bool offsets_are_int64;
  bool has_aligned_bags = false;  // each feature's output starts at a multiple of 4
};

// The size of a batch's output, or of its gradient.
struct Shape {
  int64_t rows;
  int64_t width;
  bool flat;  // one row, which takes no stride
};

// `flat_size` is that of a batch with a size for each feature, and otherwise -1.
inline Shape output_shape(const Layout& layout, int64_t ids, int64_t samples, int64_t flat_size) {
  if (layout.unpooled) return {ids, layout.output_width, false};
  if (flat_size >= 0) return {1, flat_size, true};
  return {samples, layout.output_width, false};
}

// What the host keeps of a Plan. The sorted lookups lie in the workspace, in the back end's format.
struct PlanData {
  std::array<BatchView, limits::batches> batches;
  std::array<Shape, limits::batches> shapes;
  // These keep the batches' `feature_bags` alive.
  std::array<std::shared_ptr<const SizesLayout>, limits::batches> sizes;
  Capacity size;
  Span<std::byte> workspace;
  const char* backend = nullptr;  // the back end that can read the workspace
  uint64_t fingerprint = 0;
  uint64_t serial = 0;  // also in the workspace, until another plan overwrites it
  int64_t max_rows = 0;
  bool in_second_pair = false;             // which of its two buffers a GPU's sort ended in
  std::shared_ptr<const void> debug_copy;  // `checked` keeps the batches here
};

// A plan with a gradient for each of its batches, all of one dtype.
struct Reduction {
  const PlanData& plan;
  std::array<Input, limits::batches> gradients;
  Scaling scaling;
};

// The arguments of map_keys: see MapOptions.
struct MapRequest {
  BatchView batch;
  int64_t* slots;
  std::byte* workspace;
  const Storage& storage;
  const Storage& home;
  bool trains;
  int64_t held;
  bool renews = false;
};

// The first argument of every operation.
struct Call {
  const Context& context;
  const Layout& layout;

  // The rest is optional, is in the back end's memory, and serves the Python package.

  // A GPU's `forward` sets it if the batch has bad data.
  bool* faulted = nullptr;
  // With these, `sparse_gradient` pads no row: a row of table t goes to value_starts[t], plus its
  // rank among all rows times its width. With null values it gives only the rows.
  const int64_t* value_starts = nullptr;
  // Without pooling, a GPU's `forward` then writes zeros to the rows outside the offsets.
  bool clears_unused_rows = false;
};

// One implementation of the public calls, whose names its operations have. It keeps no state
// between calls, so any thread may use it.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual const Memory& memory() const { return host_memory(); }
  // Names the Context's device, such as "cpu", "sm_90" or "gfx942".
  virtual std::string architecture(const Context&) const { return "cpu"; }
  // The size must never fall as the capacity grows.
  virtual int64_t workspace_size(const Call& call, const Capacity& capacity) const = 0;
  // What `plan` insists on, where less than the above only costs speed.
  virtual int64_t least_workspace_size(const Call& call, const Capacity& capacity) const {
    return workspace_size(call, capacity);
  }

  virtual void forward(const Call& call, const void* weights, const BatchView& batch,
                       const Output& output) const = 0;
  virtual void sample_weight_gradient(const Call& call, const void* weights, const BatchView& batch,
                                      const Input& gradient, const Scaling& scaling,
                                      float* result) const = 0;

  virtual void plan(const Call& call, PlanData& plan) const = 0;
  virtual void update(const Call& call, const Reduction& reduction, const Storage& storage,
                      const Step& step) const = 0;
  virtual void dense_gradient(const Call& call, const Reduction& reduction, void* dense) const = 0;
  virtual void sparse_gradient(const Call& call, const Reduction& reduction,
                               const SparseGradient& result) const = 0;
  virtual void gradient_norm(const Call& call, const Reduction& reduction,
                             const Norm& result) const = 0;

  virtual void map_keys(const Call& call, const MapRequest& request) const = 0;
  virtual void flush(const Call& call, const Storage& storage, const Storage& home) const = 0;
};

}  // namespace rowgrad::detail
