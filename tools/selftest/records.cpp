#include "selftest/records.hpp"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <utility>

namespace rowgrad::selftest {
namespace {

using detail::join;

void add_tables(Records& records, const std::string& name, TableValues values,
                const Tables& tables) {
  for (size_t index = 0; index < values.size(); ++index) {
    const int64_t rows = std::max<int64_t>(tables.tables()[index].rows, 1);
    const int64_t width = detail::count_of(values[index]) / rows;
    records.push_back({join(name, " of table ", index), std::move(values[index]), {}, width});
  }
}

class Recorder {
 public:
  Recorder(const Context& context, const Problem& problem)
      : problem_(problem), instance_(context, problem) {}

  Records run() && {
    forward_all("step 1");
    attempt("plan", [&] { reduce_all(instance_.plan()); });
    add_snapshot("step 1");
    forward_all("step 2");
    attempt("backward", [&] { instance_.backward(); });
    add_snapshot("step 2");
    for (size_t batch = 0; batch < problem_.batches.size(); ++batch) {
      records_.push_back({join("ids of batch ", batch), {}, instance_.ids(batch)});
    }
    const Skipped& skipped = instance_.skipped();
    records_.push_back(
        {"skipped (by forward, by plan)", {}, {skipped.by_forward, skipped.by_plan}});
    return std::move(records_);
  }

 private:
  template <class Calls>
  void attempt(const std::string& name, Calls calls) {
    try {
      calls();
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::bad_id && error.kind() != ErrorKind::bad_offsets) throw;
      const Fault& fault = error.fault();
      records_.push_back({name + ": fault (kind, batch, feature, position, value)",
                          {},
                          {static_cast<int64_t>(error.kind()), fault.batch, fault.feature,
                           fault.position, fault.value}});
    }
  }

  void forward_all(const char* step) {
    for (size_t batch = 0; batch < problem_.batches.size(); ++batch) {
      const std::string name = join(step, ", batch ", batch);
      const int64_t width = output_shape(problem_, problem_.batches[batch]).width;
      attempt(name, [&] {
        records_.push_back({name + ": output", instance_.forward(batch), {}, width});
        records_.push_back({name + ": winners", {}, instance_.winners(batch), width});
        if (!takes_sample_weights(problem_)) return;
        records_.push_back(
            {name + ": sample weight gradient", instance_.sample_weight_gradient(batch)});
      });
    }
  }

  void reduce_all(const Plan& plan) {
    const HostSparseGradient sparse = instance_.sparse_gradient(plan, problem_.output);
    records_.push_back({"sparse gradient: table starts", {}, sparse.table_starts});
    records_.push_back({"sparse gradient: rows", {}, sparse.rows});
    records_.push_back(
        {"sparse gradient: values", sparse.values, {}, instance_.tables.max_width()});
    add_tables(records_, "dense gradient", instance_.dense_gradient(plan, problem_.weights),
               instance_.tables);
    const HostNorm norm = instance_.gradient_norm(plan);
    records_.push_back({"gradient norm (squared, overflow)", {norm.squared, norm.overflow}});
    instance_.update(plan);
  }

  void add_snapshot(const char* step) {
    for (Record& record : snapshot(instance_)) {
      record.name = join(step, ": ", record.name);
      records_.push_back(std::move(record));
    }
  }

  const Problem& problem_;
  Instance instance_;
  Records records_;
};

uint32_t bits_of(float value) {
  uint32_t bits = 0;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

bool same(int64_t a, int64_t b) { return a == b; }
bool same(float a, float b) { return bits_of(a) == bits_of(b) || (std::isnan(a) && std::isnan(b)); }

std::string text_of(int64_t value) { return std::to_string(value); }
std::string text_of(float value) {
  char text[48];
  std::snprintf(text, sizeof text, "%.9g (0x%08x)", static_cast<double>(value), bits_of(value));
  return text;
}

template <class T>
std::string difference(const std::vector<T>& actual, const std::vector<T>& expected,
                       int64_t width) {
  if (actual.size() != expected.size()) {
    return join(" has ", actual.size(), " values, expected ", expected.size());
  }
  for (int64_t index = 0; index < detail::count_of(actual); ++index) {
    if (same(actual[index], expected[index])) continue;
    const std::string place = width > 0 ? join("row ", index / width, ", column ", index % width)
                                        : join("element ", index);
    return join(", ", place, " is ", text_of(actual[index]), ", expected ",
                text_of(expected[index]));
  }
  return "";
}

}  // namespace

Records snapshot(const Instance& instance) {
  Records records;
  add_tables(records, "weights", instance.weights(), instance.tables);
  for (int slot = 0; slot < detail::max_states; ++slot) {
    add_tables(records, detail::state_names[slot], instance.state(slot), instance.tables);
  }
  records.push_back({"step count", {}, {instance.count()}});
  records.push_back({"count of bytes written out of place", {}, {instance.stray_bytes()}});
  return records;
}

Records run_all(const Context& context, const Problem& problem) {
  return Recorder(context, problem).run();
}

std::string first_difference(const Records& actual, const Records& expected) {
  for (size_t index = 0; index < std::min(actual.size(), expected.size()); ++index) {
    const Record& got = actual[index];
    const Record& wanted = expected[index];
    if (got.name != wanted.name) return join("got '", got.name, "', expected '", wanted.name, "'");
    const std::string text = difference(got.floats, wanted.floats, wanted.width) +
                             difference(got.integers, wanted.integers, wanted.width);
    if (!text.empty()) return got.name + text;
  }
  if (actual.size() == expected.size()) return "";
  return join("there are ", actual.size(), " results, expected ", expected.size());
}

uint64_t digest(const Records& records, uint64_t earlier) {
  uint64_t hash = earlier;
  const auto add = [&hash](uint64_t value) {
    hash = ((hash ^ value) + 1) * 0x9e3779b97f4a7c15;
    hash ^= hash >> 32;
  };
  for (const Record& record : records) {
    for (const float value : record.floats) add(std::isnan(value) ? UINT32_MAX : bits_of(value));
    for (const int64_t value : record.integers) add(static_cast<uint64_t>(value));
  }
  return hash;
}

}  // namespace rowgrad::selftest
