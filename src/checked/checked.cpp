// Every operation here has one form. A Twin copies the arguments to the host, the reference runs on
// the copies, the real kernel runs on the originals, and the Twin compares what both wrote.
#include "checked/checked.hpp"

#include <utility>

#include "checked/twin.hpp"
#include "core/host.hpp"

namespace rowgrad::detail {
namespace {

constexpr Twin::Use read = Twin::Use::read;
constexpr Twin::Use written = Twin::Use::written;

// A plan's batches as they were when it was made.
struct KeptBatches {
  Twin owner;
  std::vector<BatchView> batches;
  Touched rows;

  KeptBatches(const Call& call, const Memory& memory, const PlanData& plan) : owner(call, memory) {
    for (const BatchView& batch : batches_of(plan)) batches.push_back(owner.batch(batch));
    rows = owner.touched(batches);
  }
};

// The reference's own plan and gradients for one call.
struct TwinReduction {
  const KeptBatches& kept;
  std::vector<std::byte> workspace;
  PlanData plan;
  Reduction reduction;

  TwinReduction(Twin& twin, const Reduction& real, const Backend& reference)
      : kept(kept_by(real.plan)),
        workspace(reference.workspace_size(twin.call(), real.plan.size)),
        plan(real.plan),
        reduction{plan, {}, twin.scaling(real.scaling)} {
    plan.workspace = workspace;
    for (size_t index = 0; index < kept.batches.size(); ++index) {
      const Shape& shape = plan.shapes[index];
      plan.batches[index] = kept.batches[index];
      plan.batches[index].winners =
          twin.array(real.plan.batches[index].winners, shape.rows * shape.width, read);
      reduction.gradients[index] = twin.values(real.gradients[index], shape, read);
    }
    // The policy for bad ids that counts is the one that the plan was made under.
    reference.plan(kept.owner.call(), plan);
  }

  static const KeptBatches& kept_by(const PlanData& plan) {
    require(plan.debug_copy != nullptr, "checked: the plan was made without 'checked'");
    return *static_cast<const KeptBatches*>(plan.debug_copy.get());
  }
};

class Checked final : public Backend {
 public:
  Checked(const char* name, const Backend& inner, const Backend& reference)
      : name_(name), inner_(inner), reference_(reference) {}

  const Memory& memory() const override { return inner_.memory(); }

  int64_t workspace_size(const Call& call, const Capacity& capacity) const override {
    return inner_.workspace_size(call, capacity);
  }

  int64_t least_workspace_size(const Call& call, const Capacity& capacity) const override {
    return inner_.least_workspace_size(call, capacity);
  }

  std::string architecture(const Context& context) const override {
    return inner_.architecture(context);
  }

  void forward(const Call& call, const void* weights, const BatchView& batch,
               const Output& output) const override {
    Twin twin(call, memory());
    BatchView copy = twin.batch(batch);
    const Shape shape = shape_of(call.layout, copy);
    copy.winners = twin.array(batch.winners, shape.rows * shape.width, written, "winners");
    const void* const rows = twin.rows(0, weights, twin.touched({&copy, 1}), read);
    reference_.forward(twin.call(), rows, copy, twin.values(output, shape, written, "output"));
    inner_.forward(call, weights, batch, output);
    twin.compare("forward", name_);
  }

  void sample_weight_gradient(const Call& call, const void* weights, const BatchView& batch,
                              const Input& gradient, const Scaling& scaling,
                              float* result) const override {
    Twin twin(call, memory());
    const BatchView copy = twin.batch(batch);
    const void* const rows = twin.rows(0, weights, twin.touched({&copy, 1}), read);
    reference_.sample_weight_gradient(
        twin.call(), rows, copy, twin.values(gradient, shape_of(call.layout, copy), read),
        twin.scaling(scaling), twin.array(result, batch.id_count, written, "the result"));
    inner_.sample_weight_gradient(call, weights, batch, gradient, scaling, result);
    twin.compare("sample_weight_gradient", name_);
  }

  void plan(const Call& call, PlanData& plan) const override {
    plan.debug_copy = std::make_shared<KeptBatches>(call, memory(), plan);
    inner_.plan(call, plan);
  }

  void update(const Call& call, const Reduction& reduction, const Storage& storage,
              const Step& step) const override {
    Twin twin(call, memory());
    const TwinReduction copy(twin, reduction, reference_);
    Storage rows;
    rows.weights.data = twin.rows(0, storage.weights.data, copy.kept.rows, written, "weights");
    for (int index = 0; index < max_states; ++index) {
      state_in(rows, index).data = static_cast<float*>(twin.rows(
          index + 1, state_in(storage, index).data, copy.kept.rows, written, state_names[index]));
    }
    rows.map = twin.keys(storage.map, copy.kept.rows);
    const int64_t tables = call.layout.view.table_count;
    reference_.update(twin.call(), copy.reduction, rows,
                      {twin.scalar(step.count, written, "the step count"),
                       twin.scalar(step.learning_rate),
                       {twin.array(step.table_rates.data, tables, read), tables},
                       copy.reduction.scaling,
                       twin.scalar(step.skip),
                       step.optimizer});
    inner_.update(call, reduction, storage, step);
    twin.compare("update", name_);
  }

  void dense_gradient(const Call& call, const Reduction& reduction, void* dense) const override {
    Twin twin(call, memory());
    const TwinReduction copy(twin, reduction, reference_);
    reference_.dense_gradient(twin.call(), copy.reduction,
                              twin.rows(0, dense, copy.kept.rows, written, "the dense gradient"));
    inner_.dense_gradient(call, reduction, dense);
    twin.compare("dense_gradient", name_);
  }

  void sparse_gradient(const Call& call, const Reduction& reduction,
                       const SparseGradient& result) const override {
    // Packed rows have no shape to compare by.
    const bool is_packed = call.value_starts != nullptr || result.values.data == nullptr;
    if (is_packed) return inner_.sparse_gradient(call, reduction, result);
    Twin twin(call, memory());
    const TwinReduction copy(twin, reduction, reference_);
    const int64_t rows = reduction.plan.max_rows;
    const int64_t starts = call.layout.view.table_count + 1;
    reference_.sparse_gradient(
        twin.call(), copy.reduction,
        {{twin.array(result.rows.data, rows, written, "rows"), rows},
         twin.values(result.values, {rows, call.layout.max_width, false}, written, "values"),
         {twin.array(result.table_starts.data, starts, written, "table_starts"), starts}});
    inner_.sparse_gradient(call, reduction, result);
    twin.compare("sparse_gradient", name_);
  }

  void gradient_norm(const Call& call, const Reduction& reduction,
                     const Norm& result) const override {
    Twin twin(call, memory());
    const TwinReduction copy(twin, reduction, reference_);
    reference_.gradient_norm(
        twin.call(), copy.reduction,
        {twin.array(result.squared, 1, written, "the squared norm"),
         twin.array(result.overflow, 1, written, "the overflow flag"),
         twin.array(result.root, 1, written, "the norm"), twin.keys(result.map, copy.kept.rows)});
    inner_.gradient_norm(call, reduction, result);
    twin.compare("gradient_norm", name_);
  }

  // Back ends may give a key different slots, so these have nothing to compare.
  void map_keys(const Call& call, const MapRequest& request) const override {
    inner_.map_keys(call, request);
  }

  void flush(const Call& call, const Storage& storage, const Storage& home) const override {
    inner_.flush(call, storage, home);
  }

 private:
  // `batch` is a host copy.
  static Shape shape_of(const Layout& layout, const BatchView& batch) {
    const int64_t flat_size = batch.feature_bags != nullptr
                                  ? batch.feature_bags[layout.view.feature_count].output_start
                                  : -1;
    return output_shape(layout, batch.id_count, batch.batch_size, flat_size);
  }

  const char* name_;
  const Backend& inner_;
  const Backend& reference_;
};

}  // namespace

std::unique_ptr<const Backend> make_checked(const char* name, const Backend& inner,
                                            const Backend& reference) {
  return std::make_unique<Checked>(name, inner, reference);
}

}  // namespace rowgrad::detail
