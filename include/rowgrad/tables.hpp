// The description of a set of tables, and of the features that look them up.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "rowgrad/context.hpp"
#include "rowgrad/limits.hpp"
#include "rowgrad/optimizer.hpp"
#include "rowgrad/types.hpp"

namespace rowgrad {

class Tables;

namespace detail {
struct Layout;
inline const Layout& layout_of(const Tables& tables);
}  // namespace detail

/// Where a table's rows lie in one of the caller's buffers, in elements.
struct Placement {
  std::optional<int64_t> offset{};      ///< Where row 0 starts. Unset, it follows the table before.
  std::optional<int64_t> row_stride{};  ///< From one row to the next. Unset, there is no gap.
};

/// A shard's place in its whole table. Stochastic rounding hashes it, so that the shard rounds as
/// the whole table would.
struct Origin {
  std::optional<uint32_t> table_id{};  ///< The whole table's id, by default this table's index.
  int64_t first_row = 0;               ///< The whole table's row that is row 0 here.
  int64_t first_column = 0;            ///< The whole table's column that is column 0 here.
};

/// Which keys give way when a keyed or cached table is full. Among equals the least key goes.
enum class Eviction : uint8_t {
  none,  ///< No key does, so a full table is an error.
  lru,   ///< Those that were used longest ago.
  lfu,   ///< Those with the fewest lookups.
};

/// The whole of a cached table, in the buffers of MapOptions::home.
struct Home {
  int64_t rows = 0;                     ///< The number of rows. The ids of a batch refer to these.
  std::optional<int64_t> padding_id{};  ///< As Table::padding_id.
  Placement weights{};                  ///< Where its rows lie in the home's weights.
  std::array<Placement, 3> state{};     ///< Where they lie in each of the home's states.
};

/// Makes a table's rows into slots that map_keys() hands out: see keyed_table() and cached_table().
///
/// Row 0 is no slot. It stands for keys that are left out, so it should be zeros. In a keyed table,
/// a new key's state starts as a copy of row 0's.
struct Mapping {
  Eviction eviction = Eviction::none;  ///< Which keys give way when the table is full.
  int64_t admit_after = 1;  ///< A key gets a row in the batch that brings its lookups to this many.
  int64_t candidates = 0;   ///< How many keys can be counted until then. 0 means the capacity.
  uint64_t seed = 0;        ///< With the table id and the key, it determines a new row's values.
  float initial_bound = 0.05f;  ///< A new row's values are uniform within plus or minus this.
  std::optional<Home> home{};   ///< If set, the table is a cache, and new rows come from there.
};

/// The description of one table. Only `rows` and `width` must be given.
struct Table {
  int64_t rows = 0;           ///< The number of rows.
  int64_t width = 0;          ///< The number of elements in a row.
  DType dtype = DType::fp32;  ///< The type of the weights. Sums and state are always fp32.
  std::optional<int64_t> padding_id{};  ///< An id that bags and means leave out. It is not trained.
  bool frozen = false;                  ///< Whether the table is never trained, and has no state.
  std::optional<Optimizer> optimizer{};  ///< Its own settings, of the same kind as those of Tables.
  std::string name{};                    ///< What error messages call it.
  Placement weights{};                   ///< Where its rows lie in Storage::weights.
  std::array<Placement, 2> state{};      ///< Where they lie in Storage::state1 and Storage::state2.
  Origin origin{};                       ///< Its place in a larger table, if it is a shard.
  /// How many leading rows are never trained. They keep their place in the state.
  int64_t frozen_rows = 0;
  Placement state3{};                ///< Where its rows lie in Storage::state3.
  std::optional<Mapping> mapping{};  ///< If set, the table is keyed or cached.
};

/// How the rows of a bag become the output.
enum class Pooling : uint8_t {
  sum,   ///< Their sum, each times its sample weight if there are any.
  mean,  ///< That sum, divided by the number of ids that took part.
  max,   ///< In each column the first NaN, or else the first greatest. It needs Batch::winners.
  /// If all features have it, an output row for each id, as wide as the widest table. Beside any
  /// other pooling it means `sequence`.
  none,
  /// An output row of its own table's width for each bag. A bag holds one id, or none for a row of
  /// zeros. It needs Batch::sizes.
  sequence,
};

/// One input of a model, which has a bag of ids for each sample. Features may share a table.
struct Feature {
  int64_t table = 0;               ///< The index of the table that it looks up.
  Pooling pooling = Pooling::sum;  ///< How its bags are pooled.
};

namespace detail {

template <class TableOrConst>
constexpr auto& state_placement(TableOrConst& table, int state_index) {
  return state_index == 2 ? table.state3 : table.state[static_cast<size_t>(state_index)];
}

// For the Python package.
struct TableOptions {
  int64_t most_width = limits::width;  // past the limit, only `plan` and `update` work
  uint32_t* alarm = nullptr;           // host memory that a GPU sets to 1 when it meets a fault
};

Tables make_tables(const Context& context, std::vector<Table> tables, std::vector<Feature> features,
                   const Optimizer& optimizer, const TableOptions& options);

}  // namespace detail

/// The layout of a set of tables and their features, with the optimizer that trains them.
///
/// Build it once, since that may allocate and upload. Copies are cheap. It holds no pointer to the
/// caller's buffers, so those may move between calls.
class Tables {
 public:
  /// Checks the tables and lays them out, for calls on the Context's back end and device. With no
  /// features, each table gets one that pools by sum. It throws if a size or setting is out of
  /// range, or if a trained table overlaps another.
  Tables(const Context& context, std::vector<Table> tables, std::vector<Feature> features = {},
         const Optimizer& optimizer = {});

  /// Returns the tables as given, with their placements and table ids filled in.
  const std::vector<Table>& tables() const;
  /// Returns the features, in the order of a batch's bags.
  const std::vector<Feature>& features() const;
  /// Returns the settings of the tables that have none of their own.
  const Optimizer& optimizer() const;

  /// Returns the bytes that Storage::weights needs.
  int64_t weight_bytes() const;
  /// Returns the elements that Storage::weights needs. It throws if the tables differ in dtype.
  int64_t weight_size() const;
  /// Returns the floats that a state needs. `slot` is 0 for Storage::state1, up to 2.
  int64_t state_size(int slot) const;
  /// Returns the bytes that Storage::map needs, which is 0 unless some table is keyed or cached.
  int64_t map_bytes() const;
  /// Returns the bytes that the weights in MapOptions::home need.
  int64_t home_weight_bytes() const;
  /// Returns the floats that a state in MapOptions::home needs. `slot` is as in state_size().
  int64_t home_state_size(int slot) const;

  /// Returns the width of the widest table.
  int64_t max_width() const;
  /// Returns the width of an output row: that of the pooled features side by side, or max_width()
  /// if all features have Pooling::none.
  int64_t output_width() const;

 private:
  friend const detail::Layout& detail::layout_of(const Tables& tables);
  friend Tables detail::make_tables(const Context&, std::vector<Table>, std::vector<Feature>,
                                    const Optimizer&, const detail::TableOptions&);

  explicit Tables(std::shared_ptr<const detail::Layout> layout) : layout_(std::move(layout)) {}

  std::shared_ptr<const detail::Layout> layout_;
};

inline const detail::Layout& detail::layout_of(const Tables& tables) { return *tables.layout_; }

}  // namespace rowgrad
