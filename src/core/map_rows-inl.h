// What a row becomes when its slot changes hands. One worker owns a row, and on a GPU the lanes of
// its wave take the columns in turn.
//
//   keyed     weights <- drawn from a hash of the key      state <- a copy of row 0's
//   cached    home[old key] <- row, if it has changed      row <- home[new key], both with state
//
// Beside what map_index-inl.h names, the namespace must have the code of rounding-inl.h, and
// `swap_in(place, keep, fetch, bytes)`. That copies what lies at `place` to `keep`, and then what
// lies at `fetch` to `place`. Either may be null.

class SlotRows {
 public:
  ROWGRAD_DEVICE SlotRows(const MappedTables& tables, int32_t index)
      : table_(tables.layout.tables[index]),
        mapping_(tables.mappings[index]),
        here_(table_, tables.buffers),
        home_(mapping_.home, tables.home) {}

  // Gives an arrival its row. `earlier` is as in Arrival.
  ROWGRAD_DEVICE void fill(uint32_t slot, int64_t key, int64_t earlier, int lane, int lanes) const {
    mapping_.is_cached ? exchange(slot, earlier, key) : draw(slot, key, lane, lanes);
  }

  // Sends a cached row home as `leaving`, and fetches `coming` in its place. Either may be -1.
  ROWGRAD_DEVICE void exchange(uint32_t slot, int64_t leaving, int64_t coming) const {
    for (int buffer = 0; buffer <= max_states; ++buffer) {
      const int64_t bytes = buffer == 0 ? int64_t{table_.width} * dtype_bytes(table_.dtype)
                                        : int64_t{mapping_.state_widths[buffer - 1]} * 4;
      if (bytes == 0) continue;
      swap_in(row(here_, buffer, slot), leaving >= 0 ? row(home_, buffer, leaving) : nullptr,
              coming >= 0 ? row(home_, buffer, coming) : nullptr, bytes);
    }
  }

  // Without pooling the padding id gives its row, and row 0 stands for that.
  ROWGRAD_DEVICE void fetch_padding() const {
    if (mapping_.is_cached && mapping_.home.padding_id >= 0) {
      exchange(0, -1, mapping_.home.padding_id);
    }
  }

 private:
  static ROWGRAD_DEVICE std::byte* row(const Addresser& rows, int buffer, int64_t number) {
    if (buffer == 0) return rows.weight_bytes()[number];
    // With a constant index, a GPU needs no copy of its arguments on the stack.
    float* const state =
        buffer == 1 ? rows.state(0)[number] : (buffer == 2 ? rows.state(1) : rows.state(2))[number];
    return reinterpret_cast<std::byte*>(state);
  }

  // Each value depends only on the seed, the table id, the key and the column, so a key gets the
  // same row on every back end and in any shard.
  ROWGRAD_DEVICE void draw(uint32_t slot, int64_t key, int lane, int lanes) const {
    const uint64_t row_hash =
        mix(mix(mix(1, mapping_.seed), table_.id), static_cast<uint64_t>(key));
    const float unit = mapping_.initial_bound * 0x1p-24f;
    const auto store = [&](auto* values, const auto& narrow) {
      const uint32_t first_column = table_.first_column;
      for (int32_t column = lane, width = table_.width; column < width; column += lanes) {
        const uint32_t place = first_column + static_cast<uint32_t>(column);
        const uint32_t bits = noise(noise(static_cast<uint32_t>(row_hash) + place) ^
                                    static_cast<uint32_t>(row_hash >> 32));
        // An odd number within ±2^24, which a float holds exactly.
        const int32_t odd = static_cast<int32_t>(bits >> 7 | 1) - (1 << 24);
        write(values + column, narrow(static_cast<float>(odd) * unit));
      }
    };
    if (table_.dtype == DType::fp32) {
      store(here_.weights<float>()[slot], [](float value) { return value; });
    } else {
      store(here_.weights<uint16_t>()[slot], [is_half = table_.dtype == DType::fp16](float value) {
        return static_cast<uint16_t>(is_half ? round_nearest(Tag<Half>{}, value)
                                             : round_nearest(Tag<BFloat16>{}, value));
      });
    }
    for (int buffer = 1; buffer <= max_states; ++buffer) {
      const int64_t bytes = int64_t{mapping_.state_widths[buffer - 1]} * 4;
      if (bytes > 0) swap_in(row(here_, buffer, slot), nullptr, row(here_, buffer, 0), bytes);
    }
  }

  const TableLayout& table_;
  const MappingLayout& mapping_;
  const Addresser here_;
  const Addresser home_;
};
