// Where a module's tables and their state lie in its flat tensors.
#pragma once

#include <optional>
#include <rowgrad/rowgrad.hpp>
#include <string>
#include <vector>

namespace rowgrad::python {

// Where each table's part lies in one flat tensor, in elements.
struct Packing {
  std::vector<int64_t> offsets;              // of each table, and then the end of the last
  std::vector<std::vector<int64_t>> shapes;  // of each table's part

  int64_t size() const { return offsets.back(); }
};

class Layout {
 public:
  // Each table starts at a multiple of `alignment` elements. With `any_width`, which is for dense
  // parameters, a row may pass limits::width.
  Layout(std::vector<Table> tables, std::vector<Feature> features, int64_t alignment,
         bool any_width);

  // For error messages.
  const std::string& label() const { return label_; }
  const Packing& weights() const { return weights_; }
  Packing state(OptimizerKind kind, int state_index) const;
  // The same for the home of the cached tables. Plain tables have room there too, so that it can
  // serve as a checkpoint's tensor. Keyed ones have only row 0, as in a checkpoint.
  const Packing& home_weights() const { return home_weights_; }
  Packing home_state(OptimizerKind kind, int state_index) const;
  // What holds on every device, for every dtype and optimizer.
  const detail::Layout& common() const { return detail::layout_of(unplaced_); }

  Tables tables_for(const Context& context, DType dtype, OptimizerKind kind, uint32_t* alarm) const;

 private:
  Packing pack(StateShape shape, bool has_frozen_tables, bool is_home) const;

  int64_t alignment_;
  int64_t most_width_;
  Tables unplaced_;
  Packing weights_;
  Packing home_weights_;
  std::string label_;
};

}  // namespace rowgrad::python
