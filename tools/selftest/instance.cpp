#include "selftest/instance.hpp"

namespace rowgrad::selftest {
namespace {

using detail::count_of;

constexpr int32_t poison_index = 0x7b7b7b7b;

Context with_policy(Context context, BadIds policy) {
  context.bad_ids = policy;
  return context;
}

Integers widened(const std::vector<int32_t>& values) { return {values.begin(), values.end()}; }

}  // namespace

Instance::IndexBuffer::IndexBuffer(const Context& context, const Integers& values, bool is_int64)
    : is_int64_(is_int64) {
  if (is_int64) {
    wide_ = Buffer<int64_t>(context, values);
  } else {
    narrow_ = Buffer<int32_t>(context, std::vector<int32_t>(values.begin(), values.end()));
  }
}

Integers Instance::IndexBuffer::read() const {
  return is_int64_ ? wide_.read() : widened(narrow_.read());
}

Instance::Instance(const Context& given, const Problem& problem)
    : context(with_policy(given, problem.bad_ids)),
      tables(context, problem.tables, problem.features, problem.optimizer),
      output_(problem.output),
      weights_(like_weights(problem.weights)) {
  storage.weights = weights_.as_weights();
  for (int slot = 0; slot < detail::max_states; ++slot) load_state(problem, slot);
  if (tables.map_bytes() > 0) {
    map_ = Guarded(context, tables.map_bytes());
    map_.write(std::vector<std::byte>(map_.size()));
    storage.map = {map_.data(), map_.size()};
  }
  load_batches(problem);
  load_step(problem.step);
}

void Instance::load_batches(const Problem& problem) {
  if (workspace.data != nullptr) stray_in_results_ += workspace_.stray_bytes();
  batches.clear();
  gradients.clear();
  loaded_.clear();
  for (const HostBatch& batch : problem.batches) load_batch(problem, batch);
  // An odd address, since a workspace needs no alignment.
  workspace_ = Guarded(context, workspace_size(context, tables, batches), 1);
  workspace = {workspace_.data(), workspace_.size()};
}

Arrays Instance::like_weights(const TableValues& values) const {
  std::vector<Region> regions;
  for (const Table& table : tables.tables()) {
    regions.push_back({table.dtype, table.weights.offset.value(), table.rows, table.width,
                       table.weights.row_stride.value()});
  }
  return {context, regions, values, tables.weight_bytes()};
}

void Instance::load_state(const Problem& problem, int slot) {
  std::vector<Region> regions;
  TableValues zeros;
  for (const Table& table : tables.tables()) {
    const int64_t width = state_width(problem, table, slot);
    const Placement& place = detail::state_placement(table, slot);
    regions.push_back(width == 0 ? Region{}
                                 : Region{DType::fp32, place.offset.value(), table.rows, width,
                                          place.row_stride.value()});
    zeros.emplace_back(table.rows * width);
  }
  state_[slot] = Arrays(context, regions, problem.state[slot].empty() ? zeros : problem.state[slot],
                        tables.state_size(slot) * size_of(DType::fp32));
  detail::state_in(storage, slot) = state_[slot].as_floats();
}

void Instance::load_batch(const Problem& problem, const HostBatch& batch) {
  const detail::Shape shape = output_shape(problem, batch);
  const int64_t winner_count = detail::layout_of(tables).has_max ? shape.rows * shape.width : 0;
  loaded_.push_back({shape,
                     {context, batch.ids, batch.ids_are_int64},
                     {context, batch.offsets, batch.offsets_are_int64},
                     {context, batch.sample_weights},
                     {context, std::vector<int32_t>(winner_count, poison_index)},
                     {context, problem.gradient, shape, {batch.gradient}},
                     std::nullopt});
  LoadedBatch& loaded = loaded_.back();
  if (!batch.sizes.empty()) loaded.sizes.emplace(context, tables, batch.sizes, batch.output_starts);
  batches.push_back({loaded.ids.view(), loaded.offsets.view(), loaded.sample_weights,
                     loaded.winners, loaded.sizes ? &*loaded.sizes : nullptr});
  gradients.emplace_back(loaded.gradient.as_rows());
}

void Instance::load_step(const HostStep& given) {
  const Floats numbers = {given.factor, given.skip, given.learning_rate.value_or(0)};
  step_numbers_ = Buffer<float>(context, numbers);
  const auto number = [&](size_t index) {
    return given.by_address ? Scalar<const float>(step_numbers_.data() + index)
                            : Scalar<const float>(numbers[index]);
  };
  step.scaling = {number(0), given.clamp};
  step.skip = number(1);
  if (given.learning_rate) step.learning_rate = number(2);
  table_rates_ = Buffer<float>(context, given.table_rates);
  step.table_rates = table_rates_;
  count_ = Buffer<int64_t>(context, Integers{given.count});
  step.count = given.by_address ? Scalar<int64_t>(count_.data()) : Scalar<int64_t>(given.count);
}

void Instance::check() {
  const Skipped more = rowgrad::check(context, tables);
  skipped_.by_forward += more.by_forward;
  skipped_.by_plan += more.by_plan;
}

TableValues Instance::collect(const Arrays& result) {
  check();
  stray_in_results_ += result.stray_bytes();
  return result.read();
}

Floats Instance::forward(size_t batch) {
  Arrays output(context, output_, loaded_.at(batch).shape);
  rowgrad::forward(context, tables, storage.weights, batches[batch], output.as_rows());
  return collect(output)[0];
}

Floats Instance::sample_weight_gradient(size_t batch) {
  Arrays result(context, Format{}, {1, batches.at(batch).ids.size, true});
  rowgrad::sample_weight_gradient(context, tables, storage.weights, batches[batch],
                                  gradients[batch], result.as_floats(), step.scaling);
  return collect(result)[0];
}

Plan Instance::plan() {
  Plan result = rowgrad::plan(context, tables, batches, workspace);
  check();
  return result;
}

void Instance::update(const Plan& plan) {
  rowgrad::update(context, tables, storage, plan, gradients, step);
  check();
}

void Instance::backward() {
  rowgrad::backward(context, tables, storage, batches, gradients, workspace, step);
  check();
}

HostSparseGradient Instance::sparse_gradient(const Plan& plan, const Format& format) {
  Buffer<int64_t> rows(context, Integers(plan.max_rows(), poison_index));
  Buffer<int64_t> starts(context, Integers(tables.tables().size() + 1, poison_index));
  Arrays values(context, format, {plan.max_rows(), tables.max_width(), false});
  rowgrad::sparse_gradient(context, tables, plan, gradients, {rows, values.as_rows(), starts},
                           step.scaling);
  HostSparseGradient result{{}, starts.read(), collect(values)[0]};
  result.rows = rows.read(0, result.table_starts.back());
  result.values.resize(count_of(result.rows) * tables.max_width());
  return result;
}

TableValues Instance::dense_gradient(const Plan& plan, const TableValues& start) {
  Arrays dense = like_weights(start);
  rowgrad::dense_gradient(context, tables, plan, gradients, dense.as_weights(), step.scaling);
  return collect(dense);
}

HostNorm Instance::gradient_norm(const Plan& plan) {
  Arrays result(context, Format{}, {1, 2, true});
  float* const first = result.as_floats().data;
  rowgrad::gradient_norm(context, tables, plan, gradients, {first, first + 1, nullptr, storage.map},
                         step.scaling);
  const Floats values = collect(result)[0];
  return {values[0], values[1]};
}

Integers Instance::winners(size_t batch) const { return widened(loaded_.at(batch).winners.read()); }

int64_t Instance::stray_bytes() const {
  return stray_in_results_ + weights_.stray_bytes() + state_[0].stray_bytes() +
         state_[1].stray_bytes() + state_[2].stray_bytes() + workspace_.stray_bytes() +
         (map_.size() > 0 ? map_.stray_bytes() : 0);
}

}  // namespace rowgrad::selftest
