// The checks that the host can make. They run before anything is written.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string_view>

#include "rowgrad/batch.hpp"
#include "rowgrad/detail/backend.hpp"
#include "rowgrad/detail/extent.hpp"
#include "rowgrad/detail/names.hpp"
#include "rowgrad/detail/select.hpp"
#include "rowgrad/limits.hpp"
#include "rowgrad/step.hpp"

namespace rowgrad::detail {

// These are compiled into the library, since a consumer's -ffast-math would remove tests for NaN.
void validate_numbers(const char* operation, const Scaling& scaling);
void validate_numbers(const char* operation, const Step& step);
// `owner` opens the message, up to the name of the setting.
void validate_settings(const Optimizer& optimizer, std::string_view owner);
// Whether an update reads Step::count, for tables that have 16 bits or not.
bool needs_step_count(const Optimizer& settings, bool has_16_bits);

// The opening of every public call. It resolves the kernel, and then each of its functions checks
// the kind of argument that it is named for. They throw in the name of the operation, and allocate
// nothing unless they throw.
class Dispatch {
 public:
  Dispatch(const char* operation, const Context& context, const Tables& tables)
      : call{context, layout_of(tables)}, choice(resolve(context)), operation_(operation) {
    in_range(context.threads, 0, limits::threads, "Context::threads");
    require_named(context.bad_ids, operation_, ": Context::bad_ids");
    same_memory(*layout().uploaded, "Tables");
  }

  const Call call;
  const Choice choice;

  const Backend& backend() const { return choice.backend(); }
  const Layout& layout() const { return call.layout; }

  template <class... Parts>
  void require(bool condition, const Parts&... message) const {
    detail::require(condition, operation_, ": ", message...);
  }

  void in_range(int64_t value, int64_t least, int64_t most, const char* what) const {
    require_range(value, least, most, operation_, ": ", what);
  }

  void array(const void* data, int64_t size, int64_t needed, int64_t alignment, const char* what,
             const char* unit = " elements") const {
    require(size >= needed, what, " has ", size, unit, ", but needs ", needed);
    require(data != nullptr || needed == 0, what, " is a null pointer");
    require(reinterpret_cast<uintptr_t>(data) % static_cast<uintptr_t>(alignment) == 0, what,
            " is not aligned to its elements of ", alignment, " bytes");
  }

  template <class T>
  void array(Span<T> span, int64_t needed, const char* what) const {
    array(span.data, span.size, needed, sizeof(T), what);
  }

  void weights(const ConstWeights& buffer, const char* what) const {
    if (buffer.dtype && buffer.dtype != layout().common_dtype) {
      require(false, what, " holds ", name_of(*buffer.dtype), ", but the tables are ",
              layout().common_dtype ? name_of(*layout().common_dtype)
                                    : "of mixed dtypes: pass it as std::byte");
    }
    array(buffer.data, buffer.bytes, layout().used.end[0], layout().element_bytes, what, " bytes");
  }

  // Returns the view with its row stride filled in.
  template <class Void>
  Values<Void> rows(Values<Void> values, const Shape& shape, const char* what) const {
    require_named(values.dtype, operation_, ": the dtype of ", what);
    if (values.row_stride == 0) {
      values.row_stride = shape.width;
    } else {
      require(!shape.flat, what, " has a row stride of ", values.row_stride,
              ", but is flat when there is a batch size for each feature");
      require_range(values.row_stride, shape.width, limits::row_stride, operation_,
                    ": the row stride of ", what);
    }
    const int64_t needed = shape.rows == 0 ? 0 : (shape.rows - 1) * values.row_stride + shape.width;
    array(values.data, values.size, needed, size_of(values.dtype), what);
    return values;
  }

  void capacity(const Capacity& size) const {
    in_range(size.ids, 0, limits::ids, "the number of ids");
    in_range(size.bags, 0, limits::bags, "the number of bags");
    in_range(size.batches, 1, limits::batches, "the number of batches");
  }

  Capacity capacity(const Batch& given) const {
    require(given.offsets.size > 0, "offsets has ", given.offsets.size,
            " elements, but needs one more than there are bags");
    const Capacity size{given.ids.size, given.offsets.size - 1};
    capacity(size);
    return size;
  }

  Capacity capacity(const OneOrMore<Batch>& batches) const {
    Capacity total{0, 0, batches.size()};
    capacity(total);
    for (int64_t index = 0; index < batches.size(); ++index) {
      const Capacity size = capacity(batches[index]);
      total.ids += size.ids;
      total.bags += size.bags;
    }
    capacity(total);
    return total;
  }

  // The shape of a batch's output, once the batch has been checked.
  Shape shape(const Batch& given) const {
    return output_shape(layout(), given.ids.size,
                        (given.offsets.size - 1) / layout().view.feature_count,
                        given.sizes != nullptr ? layout_of(*given.sizes)->output_size : -1);
  }

  const FeatureBags* bags(const BatchSizes* sizes, int64_t count) const {
    if (sizes == nullptr) {
      require(!layout().has_sequences,
              "these tables have a sequence, so they need a batch size for each feature: a "
              "sequence has a bag for each of its ids");
      require(count % layout().view.feature_count == 0, "offsets has ", count + 1,
              " elements, but needs 1 more than a multiple of the ", layout().view.feature_count,
              " features");
      return nullptr;
    }
    const SizesLayout& laid = *layout_of(*sizes);
    require(laid.fingerprint == layout().fingerprint, "BatchSizes was built for other tables");
    same_memory(laid.uploaded, "BatchSizes");
    require(count == laid.bags, "offsets has ", count + 1, " elements, but the batch sizes need ",
            laid.bags + 1);
    return laid.list;
  }

  // Checks only the ids and the bags, which is all that map_keys reads.
  BatchView keys(const Batch& given) const {
    const Capacity size = capacity(given);
    indices(given.ids, "ids");
    indices(given.offsets, "offsets");
    const FeatureBags* feature_bags = bags(given.sizes, size.bags);
    return {given.ids.data,
            given.offsets.data,
            nullptr,
            nullptr,
            feature_bags,
            static_cast<int32_t>(size.ids),
            static_cast<int32_t>(size.bags),
            static_cast<int32_t>(size.bags / layout().view.feature_count),
            given.ids.is_int64,
            given.offsets.is_int64,
            feature_bags == nullptr || layout_of(*given.sizes)->are_aligned};
  }

  BatchView batch(const Batch& given) const {
    BatchView view = keys(given);
    if (given.sample_weights.data != nullptr || given.sample_weights.size != 0) {
      require(layout().takes_sample_weights, "sample weights do not go with pooling '",
              layout().unpooled ? "none" : "max", "'");
      array(given.sample_weights, given.ids.size, "sample_weights");
      view.sample_weights = given.sample_weights.data;
    }
    if (layout().has_max) {
      const Shape output = shape(given);
      array(given.winners, output.rows * output.width, "winners, which max pooling needs,");
      view.winners = given.winners.data;
    }
    return view;
  }

  Reduction reduction(const PlanData& plan, const OneOrMore<Input>& gradients,
                      const Scaling& scaling) const {
    require(plan.backend != nullptr, "the plan is empty: get one from plan()");
    require(plan.fingerprint == layout().fingerprint, "the plan was made for other tables");
    require(std::string_view(plan.backend) == choice.kernel->backend, "the plan was made by '",
            plan.backend, "', so '", choice.kernel->backend, "' cannot read it");
    require(gradients.size() == plan.size.batches, "the plan has ", plan.size.batches,
            " batches, but there are ", gradients.size(), " gradients");
    validate_numbers(operation_, scaling);
    Reduction result{plan, {}, scaling};
    for (size_t index = 0; index < static_cast<size_t>(gradients.size()); ++index) {
      const Input& gradient = gradients[static_cast<int64_t>(index)];
      require(gradient.dtype == gradients[0].dtype, "gradient ", index, " is ",
              name_of(gradient.dtype), ", but gradient 0 is ", name_of(gradients[0].dtype));
      result.gradients[index] = rows(gradient, plan.shapes[index], "the gradient");
      outside(plan, result.gradients[index], plan.shapes[index], "the gradient");
    }
    return result;
  }

  void map(Span<const std::byte> given, const char* what = "the map") const {
    if (layout().map_bytes > 0)
      array(given.data, given.size, layout().map_bytes, 16, what, " bytes");
  }

  void storage(const Storage& given) const {
    weights(given.weights, "weights");
    states(given, layout().used, storage_names);
    map(given.map);
    apart(extents_of(given, layout()));
  }

  void home(const Storage& given) const {
    if (!layout().has_cached) return;
    int64_t unit = 2;
    for (const MappingLayout& mapping : layout().mappings) {
      if (!mapping.is_cached) continue;
      const DType dtype = mapping.home.dtype;
      require(given.weights.dtype.value_or(dtype) == dtype, "the home's weights are not ",
              name_of(dtype), ", as a cached table is; pass mixed dtypes as std::byte");
      unit = std::max(unit, size_of(dtype));
    }
    array(given.weights.data, given.weights.bytes, layout().used_at_home.end[0], unit,
          home_names[0], " bytes");
    states(given, layout().used_at_home, home_names);
  }

  // Rows move both ways between a cache and its home, so any overlap would corrupt some.
  void apart_from_home(const Storage& cache, const Storage& home) const {
    const Extents at_home = home_extents(home);
    apart(at_home);
    apart(at_home, extents_of(cache, layout()));
  }

  // map_keys writes the slots and the workspace while it still reads the batch and the map. Unless
  // it `touches_rows`, the weights and states may be missing, so their addresses mean nothing.
  void apart_for_map(const Batch& given, const int64_t* slots, Span<std::byte> workspace,
                     const Storage& cache, const Storage& home, bool touches_rows) const {
    const std::array written{Extent("slots", slots, 0, given.ids.size * 8),
                             Extent("the workspace", workspace.data, 0, workspace.size)};
    const std::array read{Extent("the ids", given.ids), Extent("the offsets", given.offsets)};
    apart(written);
    apart(written, read);
    const UsedBytes used = touches_rows ? layout().used : UsedBytes{};
    apart(written, extents_of(cache, used, storage_names, layout().map_bytes));
    if (!layout().has_cached) return;
    apart_from_home(cache, home);
    apart(home_extents(home), std::array{written[0], written[1], read[0], read[1]});
  }

  // The backward calls write a plan's workspace, so none of their arrays may have a byte in it.
  void outside(const PlanData& plan, const Extent& other) const {
    require_outside(!workspace_of(plan).overlaps(other), other.name);
  }

  template <class Void>
  void outside(const PlanData& plan, const Values<Void>& values, const Shape& shape,
               const char* what) const {
    require_outside(
        !workspace_of(plan).touches_rows(values.data, {0, values.row_stride}, shape.rows,
                                         shape.width, size_of(values.dtype)),
        what);
  }

  void outside(const PlanData& plan, const BatchView& given, const Shape& output) const {
    outside(plan, {"the ids", given.ids, 0, given.id_count * int64_t{given.ids_are_int64 ? 8 : 4}});
    outside(plan, {"the offsets", given.offsets, 0,
                   (given.bag_count + int64_t{1}) * (given.offsets_are_int64 ? 8 : 4)});
    if (given.sample_weights != nullptr) {
      outside(plan, {"sample_weights", given.sample_weights, 0, given.id_count * int64_t{4}});
    }
    if (given.winners != nullptr) {
      outside(plan, {"winners", given.winners, 0, output.rows * output.width * 4});
    }
  }

  void outside(const PlanData& plan, const void* tables, size_t buffer, const char* what) const {
    require_outside(!touches_tables(workspace_of(plan), layout(), tables, buffer), what);
  }

  void outside(const PlanData& plan, const Storage& given) const {
    for (size_t buffer = 0; buffer < row_buffers; ++buffer) {
      outside(plan, buffer_in(given, static_cast<int>(buffer)), buffer, storage_names[buffer]);
    }
    outside(plan, {"map", given.map.data, 0, layout().map_bytes});
  }

  // For `grow`, whose target has another layout.
  void apart_from_target(const Storage& own, const Layout& other_layout,
                         const Storage& other) const {
    for (const Extent& a : extents_of(own, layout())) {
      for (const Extent& b : extents_of(other, other_layout)) {
        require(!a.overlaps(b), "the source's ", a.name, " and the target's ", b.name, " overlap");
      }
    }
  }

  void step(const Storage& buffers, const Step& given) const {
    storage(buffers);
    validate_numbers(operation_, given);
    if (given.optimizer != nullptr) {
      require(given.optimizer->kind == layout().optimizer, "Step::optimizer is ",
              name_of(given.optimizer->kind), ", but the tables' is ", name_of(layout().optimizer));
    }
    const auto needs_count = [&] {
      return given.optimizer != nullptr
                 ? needs_step_count(*given.optimizer, layout().trains_16_bits)
                 : layout().needs_step_count;
    };
    require(given.count.given || !needs_count(),
            "Step::count is not set, but Adam, LAMB and stochastic rounding need it; give the "
            "address of a counter, or a number that you advance yourself");
    in_range(given.count.value, 0, INT64_MAX - 1, "Step::count");
    if (given.table_rates.data != nullptr || given.table_rates.size != 0) {
      require(!given.learning_rate.given, "give Step::learning_rate or table_rates, not both");
      array(given.table_rates, layout().view.table_count, "Step::table_rates");
    }
    log_choice(call, choice);
  }

 private:
  static Extent workspace_of(const PlanData& plan) {
    return {"the workspace", plan.workspace.data, 0, plan.workspace.size};
  }

  void require_outside(bool is_outside, const char* what) const {
    require(is_outside, "the workspace and ", what, " overlap");
  }

  Extents home_extents(const Storage& home) const {
    return extents_of(home, layout().used_at_home, home_names, 0);
  }

  void apart(const Extent& a, const Extent& b) const {
    require(!a.overlaps(b), a.name, " and ", b.name,
            " overlap; each needs a range of memory to itself, with no interleaving");
  }

  template <size_t Count>
  void apart(const std::array<Extent, Count>& all) const {
    for (size_t a = 0; a < Count; ++a) {
      for (size_t b = a + 1; b < Count; ++b) apart(all[a], all[b]);
    }
  }

  template <size_t Some, size_t Others>
  void apart(const std::array<Extent, Some>& some, const std::array<Extent, Others>& others) const {
    for (const Extent& a : some) {
      for (const Extent& b : others) apart(a, b);
    }
  }

  void states(const Storage& given, const UsedBytes& used, const BufferNames& names) const {
    array(given.state1, used.end[1] / 4, names[1]);
    array(given.state2, used.end[2] / 4, names[2]);
    array(given.state3, used.end[3] / 4, names[3]);
  }

  void indices(const Indices& values, const char* what) const {
    array(values.data, values.size, values.size, values.is_int64 ? 8 : 4, what);
  }

  void same_memory(const Allocation& uploaded, const char* what) const {
    require(uploaded.serves(backend().memory(), call.context), what, " was built for ",
            uploaded.memory().name(), " device ", uploaded.device(), ", but the Context names ",
            backend().memory().name(), " device ", call.context.device);
  }

  const char* operation_;
};

}  // namespace rowgrad::detail
