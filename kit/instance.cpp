#include "kit/instance.hpp"

#include <algorithm>
#include <utility>

namespace rowgrad::kit {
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

void Instance::IndexBuffer::write(const Integers& values) {
  detail::require(is_int64_ && wide_.size() == count_of(values), "the ids do not fit the batch");
  wide_.write(values);
}

Integers Instance::IndexBuffer::read() const {
  return is_int64_ ? wide_.read() : widened(narrow_.read());
}

Instance::Instance(const Context& given, const Problem& problem, Use use)
    : context(with_policy(given, problem.bad_ids)),
      tables(context, problem.tables, problem.features, problem.optimizer),
      use_(use),
      output_(problem.output),
      weights_(like_weights(problem.weights)) {
  storage.weights = weights_.as_weights();
  for (int state_index = 0; state_index < detail::max_states; ++state_index) {
    load_state(problem, state_index);
  }
  if (tables.map_bytes() > 0) {
    map_ = Guarded(context, tables.map_bytes(), 0, use);
    // A map must start as zeros, and not as poison.
    if (use == Use::checking) map_.write(std::vector<std::byte>(map_.size()));
    storage.map = {map_.data(), map_.size()};
  }
  load_step(problem.step);
}

Instance::Instance(const Context& given, const Problem& problem)
    : Instance(given, problem, Use::checking) {
  load_batches(problem);
}

Instance::Instance(const Context& given, const Problem& problem, const Capacity& capacity)
    : Instance(given, problem, Use::timing) {
  for (const HostBatch& batch : problem.batches) load_batch(problem, batch);
  make_workspace(workspace_size(context, tables, capacity));
  step = {step.count};  // a plain step, with nothing to scale or to skip
}

void Instance::load_batches(const Problem& problem) {
  if (workspace.data != nullptr) stray_in_results_ += workspace_.stray_bytes();
  batches.clear();
  gradients.clear();
  loaded_.clear();
  for (const HostBatch& batch : problem.batches) {
    LoadedBatch& loaded = load_batch(problem, batch);
    loaded.gradient = Arrays(context, problem.gradient, loaded.shape, {batch.gradient});
    gradients.emplace_back(loaded.gradient.as_rows());
  }
  make_workspace(workspace_size(context, tables, batches));
}

void Instance::make_workspace(int64_t bytes) {
  // A check gives it an odd address, since the library promises that it needs no alignment.
  workspace_ = Guarded(context, bytes, use_ == Use::checking ? 1 : 0, use_);
  workspace = {workspace_.data(), workspace_.size()};
}

void Instance::write_ids(size_t batch, const Integers& ids) { loaded_.at(batch).ids.write(ids); }

void Instance::fill_randomly(Random& random, Range weights, Range state, const DeviceCopy& copy) {
  weights_.fill_randomly(random, weights, copy);
  for (Arrays& values : state_) values.fill_randomly(random, state, copy);
}

Arrays Instance::like_weights(const TableValues& values) const {
  std::vector<Region> regions;
  for (const Table& table : tables.tables()) {
    regions.push_back({table.dtype, table.weights.offset.value(), table.rows, table.width,
                       table.weights.row_stride.value()});
  }
  return {context, regions, values, tables.weight_bytes(), use_};
}

void Instance::load_state(const Problem& problem, int state_index) {
  std::vector<Region> regions;
  TableValues values = problem.state[state_index];
  const bool needs_zeros = values.empty() && use_ == Use::checking;
  for (const Table& table : tables.tables()) {
    const int64_t width = state_width(problem.optimizer, table, state_index);
    const Placement& place = detail::state_placement(table, state_index);
    regions.push_back(width == 0 ? Region{}
                                 : Region{DType::fp32, place.offset.value(), table.rows, width,
                                          place.row_stride.value()});
    if (needs_zeros) values.emplace_back(table.rows * width);
  }
  state_[state_index] =
      Arrays(context, regions, values, tables.state_size(state_index) * size_of(DType::fp32), use_);
  detail::state_in(storage, state_index) = state_[state_index].as_floats();
}

Instance::LoadedBatch& Instance::load_batch(const Problem& problem, const HostBatch& batch) {
  const detail::Shape shape = output_shape(problem, batch);
  const int64_t winner_count = detail::layout_of(tables).has_max ? shape.rows * shape.width : 0;
  loaded_.push_back({shape,
                     {context, batch.ids, batch.ids_are_int64},
                     {context, batch.offsets, batch.offsets_are_int64},
                     {context, batch.sample_weights},
                     {context, std::vector<int32_t>(winner_count, poison_index)}});
  LoadedBatch& loaded = loaded_.back();
  if (!batch.sizes.empty()) loaded.sizes.emplace(context, tables, batch.sizes, batch.output_starts);
  batches.push_back({loaded.ids.view(), loaded.offsets.view(), loaded.sample_weights,
                     loaded.winners, loaded.sizes ? &*loaded.sizes : nullptr});
  return loaded;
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

void add_tables(Records& records, const std::string& name, TableValues values,
                const Tables& tables) {
  for (size_t index = 0; index < values.size(); ++index) {
    const int64_t rows = std::max<int64_t>(tables.tables()[index].rows, 1);
    const int64_t width = count_of(values[index]) / rows;
    records.push_back(
        {detail::join(name, " of table ", index), std::move(values[index]), {}, width});
  }
}

Records snapshot(const Instance& instance) {
  Records records;
  add_tables(records, "weights", instance.weights(), instance.tables);
  for (int state_index = 0; state_index < detail::max_states; ++state_index) {
    add_tables(records, detail::state_names[state_index], instance.state(state_index),
               instance.tables);
  }
  records.push_back({"step count", {}, {instance.count()}});
  records.push_back({"count of bytes written out of place", {}, {instance.stray_bytes()}});
  return records;
}

}  // namespace rowgrad::kit
