// What a keyed or cached table must hold, as a dictionary. It shares no code with the library.
#pragma once

#include <cstdint>
#include <map>
#include <optional>

#include "kit/problem.hpp"

namespace rowgrad::test {

class MapOracle {
 public:
  struct Overflow {
    ErrorKind kind;
    int64_t needed;
    int64_t capacity;
  };

  explicit MapOracle(Table table) : table_(std::move(table)) {}

  // One call that advances the clock. `ids` are this table's, and may include padding and skipped
  // ids. After an overflow the oracle is spoilt, so call this on a copy.
  std::optional<Overflow> look_up(const kit::Integers& ids, const MapOptions& options);
  // A step of Adagrad, with a gradient of 1 for each of the lookups.
  void train(const kit::Integers& ids);

  bool has_row(int64_t key) const { return rows_.count(key) != 0; }
  MapContents contents() const;
  // Adagrad's sum for each row in the order of the keys; for all ids unless the table is keyed.
  kit::Floats sums() const;

 private:
  struct Entry {
    int64_t last_used = 0;
    int64_t lookups = 0;
    bool is_changed = false;
  };
  using Entries = std::map<int64_t, Entry>;

  bool is_key(int64_t id) const;
  std::map<int64_t, int64_t> times_of(const kit::Integers& ids) const;
  // Removes what must go for `added` to fit, and returns that. If too little can go, it returns
  // nothing and sets `needed`.
  Entries make_room(Entries& entries, int64_t capacity, int64_t added, Eviction eviction,
                    int64_t held, int64_t& needed) const;

  Table table_;
  Entries rows_;
  Entries candidates_;
  std::map<int64_t, float> sums_;
  MapCounts counts_;
};

}  // namespace rowgrad::test
