#include "gpu_tune/search.hpp"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <sstream>

namespace rowgrad::gpu_tune {
namespace {

constexpr double least_gain = 1.01;

// A round's score is the geometric mean of its forward and backward speed-ups. The worst is first.
kit::Samples scores(const Trial& trial) {
  kit::Samples result = trial.forward;
  for (size_t round = 0; round < result.size(); ++round)
    result[round] = std::sqrt(result[round] * trial.backward[round]);
  std::sort(result.begin(), result.end());
  return result;
}

double score(const Trial& trial) { return kit::median(scores(trial)); }

bool is_timed(const Trial& trial) { return trial.rejection.empty() && !trial.forward.empty(); }

// A winner is faster in the median and in each round, but for one in five that noise may disturb.
bool wins(const Trial& trial) {
  return is_timed(trial) && score(trial) >= least_gain &&
         scores(trial)[trial.forward.size() / 5] > 1;
}

// The best comes first.
std::vector<Trial> winners_of(const std::vector<Trial>& trials) {
  std::vector<Trial> winners;
  std::copy_if(trials.begin(), trials.end(), std::back_inserter(winners), wins);
  std::stable_sort(winners.begin(), winners.end(),
                   [](const Trial& a, const Trial& b) { return score(a) > score(b); });
  return winners;
}

// There are up to three finalists: the best winner alone, all the winners' changes together, and,
// in case that cannot be built in time, as many of the changes as need no new kernels.
std::vector<Trial> finalists_of(const std::vector<Trial>& winners, const Row& current) {
  Row all = current, built = current;
  for (const Trial& winner : winners) {
    const bool has_kernels = kernels_of(built) != kernels_of(current);
    for (size_t field = 0; field < current.size(); ++field) {
      if (all[field] != current[field] || winner.row[field] == current[field]) continue;
      all[field] = winner.row[field];
      if (field >= compiled_fields || !has_kernels) built[field] = all[field];
    }
  }
  std::vector<Trial> finalists{{winners.front().row}};
  for (const Row& row : {built, all}) {
    if (row != finalists.back().row) finalists.push_back({row});
  }
  return finalists;
}

}  // namespace

std::string describe(const Trial& trial) {
  if (!trial.rejection.empty()) return "rejected: " + trial.rejection;
  if (!is_timed(trial)) return "not tried, for lack of time";
  std::ostringstream text;
  text << std::fixed << std::setprecision(3) << "score " << score(trial) << " ("
       << scores(trial).front() << " to " << scores(trial).back() << "), forward "
       << kit::median(trial.forward) << ", backward " << kit::median(trial.backward);
  return text.str();
}

Trial search(Lab& lab, const Row& current, const std::vector<Row>& variants, std::ostream& out) {
  double longest = 0;  // of the measurements: a build must leave time for another
  const auto run = [&](const char* title, std::vector<Trial>& trials) {
    if (trials.empty()) return;
    out << '\n' << title << std::endl;
    lab.build(trials, lab.seconds_left() - std::max(longest, lab.seconds_left() / 8));
    const double before = lab.seconds_left();
    if (before > 0) lab.measure(trials);
    longest = std::max(longest, before - lab.seconds_left());
    for (const Trial& trial : trials) {
      out << "  " << std::left << std::setw(20) << changes(trial.row, current) << "  "
          << describe(trial) << (wins(trial) ? ", faster" : "") << std::endl;
    }
  };

  std::vector<Trial> trials, compiled;
  for (const Row& row : variants)
    (kernels_of(row) == kernels_of(current) ? trials : compiled).push_back({row});
  run("Fields that the host reads", trials);
  run("Fields that are compiled in", compiled);
  trials.insert(trials.end(), compiled.begin(), compiled.end());
  const std::vector<Trial> winners = winners_of(trials);
  if (winners.empty()) return {current};

  std::vector<Trial> finalists = finalists_of(winners, current);
  run("The best again, and the winners together", finalists);
  if (const auto confirmed = winners_of(finalists); !confirmed.empty()) return confirmed.front();
  const bool was_retried = is_timed(finalists[0]) || !finalists[0].rejection.empty();
  return was_retried ? Trial{current} : winners.front();
}

}  // namespace rowgrad::gpu_tune
