#include "kit/workload.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <iterator>
#include <map>
#include <sstream>
#include <utility>

#include "rowgrad/detail/names.hpp"
#include "rowgrad/error.hpp"

namespace rowgrad::kit {
namespace {

using detail::require;
using Words = std::vector<std::string>;

constexpr const char* definitions =
#include "workloads_ini.inc"
    ;

// Keeps the product of two row numbers within 64 bits.
constexpr int64_t largest_number = INT32_MAX;

struct Section {
  std::string name;
  std::map<std::string, Words> values;
};

std::vector<Section> read_sections(const std::string& text) {
  std::vector<Section> sections;
  Words* open_value = nullptr;
  std::istringstream lines(text);
  std::string line;
  for (int number = 1; std::getline(lines, line); ++number) {
    std::istringstream stream(line);
    const Words words(std::istream_iterator<std::string>(stream), {});
    if (words.empty() || words[0].front() == '#') continue;
    if (words.size() == 1 && words[0].front() == '[' && words[0].back() == ']') {
      sections.push_back({words[0].substr(1, words[0].size() - 2), {}});
      open_value = nullptr;
    } else if (line.front() == ' ' && open_value != nullptr) {
      open_value->insert(open_value->end(), words.begin(), words.end());
    } else {
      require(!sections.empty() && words.size() > 2 && words[1] == "=", "workloads: line ", number,
              " is neither '[name]' nor 'setting = value' below one: ", line);
      open_value = &sections.back().values[words[0]];
      open_value->assign(words.begin() + 2, words.end());
    }
  }
  return sections;
}

// Removes each setting as it is read, so that what remains at the end is unknown.
class SectionParser {
 public:
  SectionParser(Section section, Sizes sizes) : section_(std::move(section)), sizes_(sizes) {}

  Workload parse() {
    Workload workload{section_.name};
    workload.batch_size = number(take("batch")[0], "batch");
    workload.pooling = detail::parse<Pooling>(take("pooling", {"sum"})[0], "pooling");
    parse_ids(workload);
    const int64_t count = number(take("tables")[0], "tables");
    const int64_t cap = number(take("max_rows", {std::to_string(largest_number)})[0], "max_rows");
    const Words rows = take("rows");
    const Words widths = take("widths");
    const Words bags = take("bags");
    for (size_t table = 0; table < static_cast<size_t>(count); ++table) {
      const std::string& bag = bags[table % bags.size()];
      const size_t dash = bag.find('-');
      const int64_t shortest = number(bag.substr(0, dash), "bags", 0);
      workload.tables.push_back(
          {std::min(cap, number(rows[table % rows.size()], "rows")),
           number(widths[table % widths.size()], "widths"), shortest,
           dash == std::string::npos ? shortest : number(bag.substr(dash + 1), "bags", shortest)});
    }
    if (!section_.values.empty()) fail("unknown setting '", section_.values.begin()->first, "'");
    return workload;
  }

 private:
  template <class... Parts>
  [[noreturn]] void fail(const Parts&... message) const {
    throw Error(ErrorKind::argument, detail::join("workload '", section_.name, "': ", message...));
  }

  Words take(const std::string& setting, Words fallback = {}) {
    const auto plain = section_.values.extract(setting);
    const auto on_gpu = section_.values.extract("gpu_" + setting);
    if (on_gpu && sizes_ == Sizes::gpu) return on_gpu.mapped();
    if (plain) return plain.mapped();
    if (fallback.empty()) fail(setting, " is missing");
    return fallback;
  }

  int64_t number(const std::string& word, const char* setting, int64_t least = 1) const {
    int64_t value = -1;
    const char* end = word.data() + word.size();
    if (std::from_chars(word.data(), end, value).ptr != end || value < least ||
        value > largest_number) {
      fail(setting, " has '", word, "', not a whole number from ", least, " to ", largest_number);
    }
    return value;
  }

  void parse_ids(Workload& workload) {
    const Words words = take("ids");
    if (words == Words{"uniform"}) {
      workload.distribution = Distribution::uniform;
    } else if (words == Words{"same"}) {
      workload.distribution = Distribution::same;
    } else if (words.size() == 2 && words[0] == "zipf") {
      workload.distribution = Distribution::zipf;
      std::istringstream stream(words[1]);
      if (!(stream >> workload.exponent) || !stream.eof() || workload.exponent <= 0) {
        fail("the Zipf exponent is '", words[1], "', not a number above 0");
      }
    } else {
      fail("ids is '", words[0], "'; valid forms: uniform, same, zipf EXPONENT");
    }
  }

  Section section_;
  Sizes sizes_;
};

int64_t fraction_of(int64_t count, double fraction) {
  require(fraction > 0 && fraction <= 1, "the scale is ", static_cast<float>(fraction),
          ", but must be above 0 and at most 1");
  return static_cast<int64_t>(std::ceil(static_cast<double>(count) * fraction));
}

}  // namespace

std::vector<Workload> parse_workloads(const std::string& text, Sizes sizes) {
  std::vector<Workload> workloads;
  for (Section& section : read_sections(text)) {
    workloads.push_back(SectionParser(std::move(section), sizes).parse());
  }
  return workloads;
}

std::vector<Workload> standard_workloads(Sizes sizes) {
  return parse_workloads(definitions, sizes);
}

Workload standard_workload(const std::string& name, Sizes sizes) {
  std::string names;
  for (Workload& workload : standard_workloads(sizes)) {
    if (workload.name == name) return std::move(workload);
    names += " " + workload.name;
  }
  throw Error(ErrorKind::argument,
              detail::join("there is no workload '", name, "'; there are:", names));
}

Workload scaled(Workload workload, const Scale& scale) {
  for (TableShape& table : workload.tables) table.rows = fraction_of(table.rows, scale.rows);
  workload.batch_size = fraction_of(workload.batch_size, scale.batch);
  return workload;
}

Problem problem_of(const Workload& workload, const Optimizer& optimizer, DType dtype) {
  Problem problem{{}, {}, optimizer};
  for (const TableShape& shape : workload.tables) {
    problem.features.push_back({detail::count_of(problem.tables), workload.pooling});
    problem.tables.push_back({shape.rows, shape.width, dtype});
  }
  return problem;
}

HostBatch draw_batch(const Workload& workload, uint64_t seed) {
  const int64_t samples = workload.batch_size;
  HostBatch batch =
      draw_ranks(workload.tables, samples, workload.distribution, workload.exponent, seed);
  for (int64_t table = 0; table < detail::count_of(workload.tables); ++table) {
    const int64_t first = batch.offsets[table * samples];
    ranks_to_ids(workload.distribution, table, workload.tables[table].rows,
                 batch.ids.data() + first, batch.offsets[(table + 1) * samples] - first);
  }
  return batch;
}

}  // namespace rowgrad::kit
