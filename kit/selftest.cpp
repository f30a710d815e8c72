#include "kit/selftest.hpp"

#include <string>
#include <utility>

#include "kit/generate.hpp"

namespace rowgrad::kit {
namespace {

using detail::join;

// Makes the calls of run_all, and keeps what each gave under a name that says which it was.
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

std::string difference_from_reference(const Context& context, const Problem& problem,
                                      uint64_t& hash) {
  const Records expected = run_all(Context{"reference"}, problem);
  try {
    const Records actual = run_all(context, problem);
    hash = digest(actual, hash);
    return first_difference(actual, expected);
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::unavailable) throw;
    return error.what();
  }
}

}  // namespace

Records run_all(const Context& context, const Problem& problem) {
  return Recorder(context, problem).run();
}

bool run_selftest(const Context& context, const SelftestOptions& options, std::ostream& log) {
  detail::require(options.cases > 0, "selftest: the number of cases is ", options.cases,
                  ", but must be at least 1");
  const std::string kernel = explain(context).kernel;
  int agreed = 0;
  uint64_t hash = 0;
  for (int index = 0; index < options.cases; ++index) {
    const uint64_t seed = options.seed + static_cast<uint64_t>(index);
    const Problem problem = generate(seed);
    const std::string difference = difference_from_reference(context, problem, hash);
    if (difference.empty()) {
      ++agreed;
    } else {
      log << "seed " << seed << " (" << describe(problem) << ")\n  " << difference << '\n';
    }
  }
  log << kernel << ": " << agreed << " of " << options.cases
      << " cases match the reference bit for bit\ndigest: " << hash << '\n';
  return agreed == options.cases;
}

}  // namespace rowgrad::kit
