// What a row becomes when its slot changes hands. Some lanes share each row: a wave on a GPU, and
// one on the host. Beside what map_index-inl.h names, the namespace must have the code of
// rounding-inl.h, and `swap_in(place, keep, fetch, bytes)`: the lanes copy what lies at `place` to
// `keep`, and then what lies at `fetch` to `place`. Either may be null.

class SlotRows {
 public:
  ROWGRAD_DEVICE SlotRows(const MappedTables& tables, int32_t index)
      : table_(tables.layout.tables[index]),
        mapping_(tables.mappings[index]),
        here_(table_, tables.buffers),
        home_(mapping_.home, tables.home) {}

  // `earlier` is the Arrival's.
  ROWGRAD_DEVICE void fill(uint32_t slot, int64_t key, int64_t earlier, int lane, int lanes) const {
    mapping_.is_cached ? exchange(slot, earlier, key) : draw(slot, key, lane, lanes);
  }

  // Sends a cached row home as `leaving`, and fetches `coming` in its place. Either may be -1.
  ROWGRAD_DEVICE void exchange(uint32_t slot, int64_t leaving, int64_t coming) const {
    for (int part = 0; part <= max_states; ++part) {
      const int64_t bytes = part == 0
                                ? int64_t{table_.width} * (table_.dtype == DType::fp32 ? 4 : 2)
                                : int64_t{mapping_.state_widths[part - 1]} * 4;
      if (bytes == 0) continue;
      swap_in(row(here_, part, slot), leaving >= 0 ? row(home_, part, leaving) : nullptr,
              coming >= 0 ? row(home_, part, coming) : nullptr, bytes);
    }
  }

  // Without pooling the padding id gives its row, and row 0 stands for that.
  ROWGRAD_DEVICE void fetch_padding() const {
    if (mapping_.is_cached && mapping_.home.padding_id >= 0) {
      exchange(0, -1, mapping_.home.padding_id);
    }
  }

 private:
  static ROWGRAD_DEVICE std::byte* row(const Addresser& rows, int part, int64_t number) {
    if (part == 0) return rows.weight_bytes()[number];
    // With a constant index, a GPU needs no copy of its arguments on the stack.
    float* const state =
        part == 1 ? rows.state(0)[number] : (part == 2 ? rows.state(1) : rows.state(2))[number];
    return reinterpret_cast<std::byte*>(state);
  }

  ROWGRAD_DEVICE void draw(uint32_t slot, int64_t key, int lane, int lanes) const {
    const uint64_t row_key = mix(mix(mix(1, mapping_.seed), table_.id), static_cast<uint64_t>(key));
    const float unit = mapping_.initial_bound * 0x1p-24f;
    const auto store = [&](auto* values, const auto& narrow) {
      const uint32_t first_column = table_.first_column;
      for (int32_t column = lane, width = table_.width; column < width; column += lanes) {
        const uint32_t place = first_column + static_cast<uint32_t>(column);
        const uint32_t bits = noise(noise(static_cast<uint32_t>(row_key) + place) ^
                                    static_cast<uint32_t>(row_key >> 32));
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
    for (int part = 1; part <= max_states; ++part) {
      const int64_t bytes = int64_t{mapping_.state_widths[part - 1]} * 4;
      if (bytes > 0) swap_in(row(here_, part, slot), nullptr, row(here_, part, 0), bytes);
    }
  }

  const TableLayout& table_;
  const MappingLayout& mapping_;
  const Addresser here_;
  const Addresser home_;
};
