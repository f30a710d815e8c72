#include "random/decode.hpp"

#include <algorithm>
#include <cmath>
#include <initializer_list>

namespace rowgrad::test {
namespace {

using namespace kit;  // NOLINT(google-build-using-namespace)
using detail::count_of;

// Each makes one mistake in the arguments. None lets a view reach past its array.
void (*const spoilers[])(Instance&) = {
    [](Instance& in) { --in.storage.weights.bytes; },
    [](Instance& in) { --in.storage.state1.size; },
    [](Instance& in) { in.storage.state2 = in.storage.state1; },
    [](Instance& in) { in.storage.weights.data = nullptr; },
    [](Instance& in) { --in.batches.back().ids.size; },
    [](Instance& in) { --in.batches.back().offsets.size; },
    [](Instance& in) { --in.batches.back().sample_weights.size; },
    [](Instance& in) { --in.batches.back().winners.size; },
    [](Instance& in) { --in.gradients.back().size; },
    [](Instance& in) { --in.gradients.back().row_stride; },
    [](Instance& in) { in.gradients.pop_back(); },
    [](Instance& in) { in.step.count = {}; }};

class Decoder {
 public:
  Decoder(const uint8_t* data, size_t size) : next_(data), end_(data + size) {}

  Decoded run() && {
    const size_t kernel = byte();
    const uint8_t spoiler = byte();
    problem_.optimizer = optimizer(named<OptimizerKind>());
    problem_.bad_ids = flag() ? BadIds::skip : BadIds::fail;
    problem_.output = format();
    problem_.gradient = format();
    problem_.step.count = number(0, 9);
    problem_.step.factor = amount(1);
    problem_.step.clamp = amount(0);
    problem_.step.by_address = false;  // numbers behind an address are not judged
    for (int64_t left = between(1, 4); left > 0; --left) problem_.tables.push_back(table());
    const bool unpooled = rarely();
    for (int64_t left = between(1, 5); left > 0; --left) {
      const int64_t index = number(0, count_of(problem_.tables) - 1);
      problem_.features.push_back({index, unpooled ? Pooling::none : pooling()});
    }
    for (int64_t left = between(1, 3); left > 0; --left) problem_.batches.push_back(batch());
    const int64_t which = 255 - spoiler;
    return {kernel, std::move(problem_), which < count_of(spoilers) ? spoilers[which] : nullptr};
  }

 private:
  static constexpr uint8_t first_wild = 253;

  uint8_t byte() { return next_ == end_ ? 0 : *next_++; }
  bool flag() { return byte() % 2 == 1; }
  bool rarely() { return byte() >= 208; }
  int64_t between(int64_t least, int64_t most) { return least + byte() % (most - least + 1); }

  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[byte() % choices.size()];
  }

  // Usually within the range; else at or beside a limit, or just outside the range.
  int64_t number(int64_t least, int64_t most) {
    const uint8_t first = byte();
    if (first < first_wild) return least + first % (std::max(most, least) - least + 1);
    const auto edge = static_cast<uint64_t>(
        pick<int64_t>({least, most, limits::width, limits::row_stride, int64_t{1} << 32,
                       limits::rows, limits::elements, INT64_MAX, INT32_MIN}));
    return static_cast<int64_t>(edge + static_cast<uint64_t>(between(-2, 2)));
  }

  float amount(float usual) {
    const uint8_t first = byte();
    if (first >= first_wild) return pick({-1.0f, 1.0f, NAN, INFINITY, 0x1p-140f, 0x1p127f, -0.0f});
    return first % 2 == 0 ? usual : static_cast<float>(first) / 256;
  }

  template <class Enum>
  Enum named(size_t usual = detail::count_of_names<Enum>) {
    const uint8_t first = byte();
    return static_cast<Enum>(first < first_wild ? first % usual : byte());
  }

  Pooling pooling() { return rarely() ? Pooling::sequence : named<Pooling>(3); }

  Format format() { return {static_cast<DType>(between(0, 2)), between(0, 2), between(0, 3)}; }

  Optimizer optimizer(OptimizerKind kind) {
    Optimizer result{kind};
    if (!flag()) return result;
    for (const detail::Setting& setting : detail::optimizer_settings) {
      result.*setting.field = amount(result.*setting.field);
    }
    result.decay = named<Decay>();
    result.rounding = named<Rounding>();
    return result;
  }

  Placement placement(int64_t width) {
    if (!rarely()) return {};
    const int64_t least = std::clamp<int64_t>(width, 0, limits::width);
    return {number(0, 200), number(least, least + 40)};
  }

  Table table() {
    Table result{number(1, 12), number(1, 40), named<DType>()};
    const int64_t rows = std::clamp<int64_t>(result.rows, 0, limits::rows);
    if (rarely()) result.padding_id = number(0, rows - 1);
    result.frozen = rarely();
    if (rarely()) result.frozen_rows = number(0, rows);
    if (rarely()) result.optimizer = optimizer(problem_.optimizer.kind);
    result.weights = placement(result.width);
    result.state = {placement(result.width), placement(result.width)};
    if (rarely()) result.origin = {byte(), number(0, 99), number(0, 99)};
    return result;
  }

  void add_bag(HostBatch& batch, const Feature& feature) {
    const bool has_table = feature.table >= 0 && feature.table < count_of(problem_.tables);
    const int64_t rows = has_table ? problem_.tables[feature.table].rows : 1;
    const int64_t most = is_sequence(problem_, feature) ? 1 : 4;
    for (int64_t left = between(0, most); left > 0; --left) {
      const int64_t id = number(0, std::clamp<int64_t>(rows, 0, limits::rows) - 1);
      // Now and then past a run of 64.
      batch.ids.insert(batch.ids.end(), byte() >= first_wild ? between(60, 140) : 1, id);
    }
    batch.offsets.push_back(count_of(batch.ids));
  }

  HostBatch batch() {
    HostBatch result;
    result.ids_are_int64 = flag();
    result.offsets_are_int64 = flag();
    result.ids.assign(rarely() ? 3 : 0, -7);
    result.offsets = {count_of(result.ids)};
    const bool own_sizes = rarely(), own_starts = own_sizes && flag();
    const bool has_sizes = own_sizes || has_sequences(problem_);
    const int64_t samples = 3 - between(0, 3);
    for (const Feature& feature : problem_.features) {
      const int64_t bags = own_sizes || is_sequence(problem_, feature) ? number(0, 3) : samples;
      if (has_sizes) result.sizes.push_back(bags);
      if (own_starts) result.output_starts.push_back(number(0, 250));
      for (int64_t bag = 0; bag < std::min<int64_t>(bags, 5); ++bag) add_bag(result, feature);
    }
    result.ids.resize(result.ids.size() + (rarely() ? 2 : 0), -7);
    while (rarely()) {
      const int64_t at = between(0, count_of(result.offsets) - 1);
      result.offsets[at] = number(0, count_of(result.ids));
    }
    if (rarely()) result.sample_weights.assign(result.ids.size(), amount(0.5f));
    narrow(result.ids, result.ids_are_int64);
    narrow(result.offsets, result.offsets_are_int64);
    return result;
  }

  static void narrow(Integers& values, bool is_int64) {
    if (is_int64) return;
    for (int64_t& value : values) value = static_cast<int32_t>(value);
  }

  const uint8_t* next_;
  const uint8_t* end_;
  Problem problem_;
};

}  // namespace

Decoded decode(const uint8_t* data, size_t size) { return Decoder(data, size).run(); }

}  // namespace rowgrad::test
