// The lookup, with pooling and without.
#include "gpu/backend.hpp"
#include "gpu/members.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {
namespace {

// An item is 16 bytes of a row: the row's number, and the first column.
struct Item {
  int64_t row;
  int column;

  ROWGRAD_DEVICE Item() = default;
  ROWGRAD_DEVICE Item(int64_t index, uint32_t items_per_row, int pack) {
    // A 64-bit division costs a hundred instructions, and registers if any of them is hoisted.
    row = index >> 32 == 0 ? static_cast<uint32_t>(index) / items_per_row
                           : index / opaque(items_per_row);
    column = static_cast<int>(index - row * items_per_row) * pack;
  }
};

struct OutputView {
  void* data;
  DType dtype;
  int64_t stride;
  int64_t width;
};

// A thread owns an item of the output and walks its bag, so no lane waits for another, and any
// width fills the waves. Where bags are short it owns `depth` items, to have as many rows in
// flight.
template <class T>
struct PoolBags {
  static constexpr const char* name = "pool_bags";
  static constexpr int threads = 128;
  [[maybe_unused]] static constexpr int least_blocks =
      sizeof(T) == 4 ? 6 : 4;  // 80 or 128 registers
  static constexpr int pack = pack_size<T>;
  using Shared = gpu::Nothing;

  Lookups lookups;
  OutputView output;
  Shares shares;
  int items_per_thread;  // 1 or `depth`

  ROWGRAD_DEVICE void operator()(Shared&) const {
    Findings findings;
    shares.for_each(lookups, [&](const Share& share) {
      if (share.table.dtype != dtype_for<T>) return;
      const uint32_t packs = divide_up(share.table.width, int32_t{pack});
      const int64_t items = share.bags * packs;
      const int64_t span = int64_t{threads} * items_per_thread;
      for (int64_t start = share.index * span; start < items; start += share.count * span) {
        // Opaque, or each item's index would hold registers for the whole kernel.
        const auto own = [&](int k) { return start + (opaque(thread_index()) + k * threads); };
        if (own(0) >= items) break;
        // Opaque too, or clang would put the copy after the loop and keep its inputs till then.
        const bool copied =
            items_per_thread > 1 && copy_singles(share, own(0), items, packs, findings);
        if (opaque(copied) != 0) continue;
        for (int k = 0; k < items_per_thread && own(k) < items; ++k) {
          pool(share, Item(own(k), packs, pack), findings);
        }
      }
    });
    lookups.report(findings, &lookups.layout.status->skipped_by_forward);
  }

  ROWGRAD_DEVICE bool weighted() const { return lookups.batch.sample_weights != nullptr; }

  ROWGRAD_DEVICE Place place_of(const Share& share, const Item& item, const void* base,
                                int64_t stride, int most) const {
    const RowLayout rows = rows_of(lookups.layout, lookups.batch.blocks, share.feature, stride);
    return {base, start_of(rows, item.row) + item.column,
            greater(0, lesser(most, share.table.width - item.column))};
  }

  // Does nothing and returns false, unless each of the thread's bags has at most one id.
  ROWGRAD_DEVICE bool copy_singles(const Share& share, int64_t first, int64_t items, uint32_t packs,
                                   Findings& findings) const {
    Wanted wanted[depth];
    Place places[depth];
    bool all_single = share.pooling != Pooling::max;
    ROWGRAD_UNROLL
    for (int k = 0; k < depth; ++k) {
      const int64_t index = first + int64_t{k} * threads;
      const Item item(lesser(index, items - 1), packs, pack);
      const Range bag = findings.bag(lookups.batch, share.first_bag + item.row);
      all_single &= bag.size() <= 1;
      wanted[k] = {index < items && bag.size() == 1, bag.begin, item.column};
      places[k] = place_of(share, item, output.data, output.stride, index < items ? pack : 0);
    }
    if (!all_single) return false;
    const Members<T, pack> members(lookups, share.table, wanted, weighted(), findings);
    ROWGRAD_UNROLL
    for (int k = 0; k < depth; ++k) {
      float values[1][pack];
      ROWGRAD_UNROLL
      for (int e = 0; e < pack; ++e) values[0][e] = members.present[k] ? members.value(k, e) : 0;
      const Place place[] = {places[k]};
      store_floats(output.dtype, place, values);
    }
    return true;
  }

  ROWGRAD_DEVICE void pool(const Share& share, const Item& item, Findings& findings) const {
    const Range bag = findings.bag(lookups.batch, share.first_bag + item.row);
    float result[1][pack];
    if (share.pooling == Pooling::max) {
      pool_max(share, item, bag, result[0], findings);
    } else if (bag.size() <= run_length * block_length) {
      pool_sum<pack, 3>(share, bag, item.column, result[0], findings);
    } else {
      // Twice the levels fit the same registers if half the columns go at a time.
      constexpr int half = pack / 2;
      for (int part = 0; part < 2; ++part) {
        ROWGRAD_UNROLL
        for (int e = 0; e < half; ++e) result[0][e] = part == 0 ? 0 : result[0][half + e];
        pool_sum<half, max_run_levels>(share, bag, item.column + part * half, result[0] + half,
                                       findings);
      }
    }
    const Place place[] = {place_of(share, item, output.data, output.stride, pack)};
    store_floats(output.dtype, place, result);
  }

  template <int N, int Levels>
  ROWGRAD_DEVICE void pool_sum(const Share& share, Range bag, int column, float* result,
                               Findings& findings) const {
    TreeSum<run_length, Levels - 1> runs[N];
    int32_t count = 0;
    for (uint32_t first = bag.begin; first < bag.end; first += run_length) {
      float run[N];
      ROWGRAD_UNROLL
      for (int e = 0; e < N; ++e) run[e] = identity();
      for (Range rest{first, lesser(first + run_length, bag.end)}; rest.begin < rest.end;
           rest.begin += depth) {
        const auto members =
            Members<T, N>::from(lookups, share.table, rest, column, weighted(), findings);
        for_each_element<depth, N>([&](int k, int e) {
          if (members.present[k]) run[e] += members.value(k, e);
          if (members.present[k] && e == 0) ++count;
        });
      }
      ROWGRAD_UNROLL
      for (int e = 0; e < N; ++e) runs[e].add(run[e]);
    }
    const float scale = share.pooling == Pooling::mean ? mean_scale(count) : 1;
    ROWGRAD_UNROLL
    for (int e = 0; e < N; ++e) result[e] = count > 0 ? runs[e].total() * scale : 0;
  }

  ROWGRAD_DEVICE void pool_max(const Share& share, const Item& item, Range bag, float* best,
                               Findings& findings) const {
    constexpr uint32_t none = ~0u;
    Pack<int32_t, pack> winners[1];
    ROWGRAD_UNROLL
    for (int e = 0; e < pack; ++e) {
      best[e] = 0;
      winners[0].words[e] = none;
    }
    for (Range rest = bag; rest.begin < rest.end; rest.begin += depth) {
      const auto members =
          Members<T, pack>::from(lookups, share.table, rest, item.column, false, findings);
      for_each_element<depth, pack>([&](int k, int e) {
        uint32_t& winner = winners[0].words[e];
        if (!members.present[k] || (winner != none && !beats(members.value(k, e), best[e]))) return;
        best[e] = members.value(k, e);
        winner = rest.begin + k;
      });
    }
    const Place place[] = {place_of(share, item, lookups.batch.winners, output.width, pack)};
    store(place, winners);
  }
};

// Without pooling. A thread owns `depth` items of the output, and validates some of the offsets.
template <class T>
struct GatherRows {
  static constexpr const char* name = "gather_rows";
  static constexpr int threads = 128;
  static constexpr int pack = pack_size<T>;
  static constexpr int64_t span = int64_t{threads} * depth;
  using Shared = gpu::Nothing;

  // What an item needs of its table.
  struct Source {
    RowLayout weights;
    int64_t rows;
    int32_t width;
    uint32_t dtype;
  };

  Lookups lookups;
  OutputView output;
  uint32_t packs;  // in an output row

  ROWGRAD_DEVICE void operator()(Shared&) const {
    const BatchView& batch = lookups.batch;
    Findings findings;
    for (int64_t bag = int64_t{block_index()} * threads + thread_index(); bag < batch.bag_count;
         bag += int64_t{block_count()} * threads) {
      findings.bag(batch, bag);
    }
    const auto first_item = [&](int32_t bag) {
      return greater<int64_t>(0, lesser<int64_t>(offset_at(batch, bag), batch.id_count)) * packs;
    };
    const int64_t end = first_item(batch.bag_count);
    for (int64_t first = first_item(0) + block_index() * span + thread_index(); first < end;
         first += block_count() * span) {
      copy(first, end, findings);
    }
    lookups.report(findings, &lookups.layout.status->skipped_by_forward);
  }

  // A padding id gives its row too.
  ROWGRAD_DEVICE void copy(int64_t first, int64_t end, Findings& findings) const {
    Wanted wanted[depth];
    ROWGRAD_UNROLL
    for (int k = 0; k < depth; ++k) {
      const int64_t index = first + int64_t{k} * threads;
      const Item item(lesser(index, end - 1), packs, pack);
      wanted[k] = {index < end, static_cast<uint32_t>(item.row), item.column};
    }
    int64_t ids[depth];
    load_ids(lookups.batch, wanted, ids);

    Place from[depth];
    Place to[depth];
    ROWGRAD_UNROLL
    for (int k = 0; k < depth; ++k) {
      const Source table = source_at(wanted[k].position);
      const int column = wanted[k].column;
      const bool is_own = wanted[k].active && static_cast<DType>(table.dtype) == dtype_for<T>;
      const bool present = is_own && ids[k] >= 0 && ids[k] < table.rows;
      if (is_own && !present && column == 0) ++findings.bad_ids;
      from[k] = {lookups.weights, present ? start_of(table.weights, ids[k]) + column : 0,
                 present ? greater(0, lesser(int{pack}, table.width - column)) : 0};
      to[k] = {output.data, wanted[k].position * output.stride + column,
               is_own ? lesser(int{pack}, static_cast<int>(output.width) - column) : 0};
    }
    float values[depth][pack];
    load_floats<T>(from, values);
    store_floats(output.dtype, to, values);
  }

  // Its fields are loaded together, and not each behind the test of the last.
  ROWGRAD_DEVICE Source source_at(uint32_t position) const {
    const LayoutView& layout = lookups.layout;
    const int32_t feature = first_where(0, layout.feature_count - 1, [&](int32_t index) {
      return offset_at(lookups.batch, first_bag(lookups.batch, index + 1)) > position;
    });
    const TableLayout& table = layout.tables[layout.features[feature].table];
    return awaited(
        Source{table.weights, table.rows, table.width, static_cast<uint32_t>(table.dtype)});
  }
};

}  // namespace

void GpuBackend::forward(const Call& call, const void* weights, const BatchView& batch,
                         const Output& output) const {
  const Layout& layout = call.layout;
  const Lookups lookups = lookups_of(call, weights, batch);
  const OutputView view{output.data, output.dtype, output.row_stride, layout.output_width};
  Stream stream = open(call);
  for_each_dtype(layout, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    if (layout.unpooled) {
      const int64_t packs = divide_up<int64_t>(layout.output_width, pack_size<T>);
      const int64_t work = greater<int64_t>(batch.id_count * packs, batch.bag_count);
      return stream.launch(grid_for(work, GatherRows<T>::span),
                           GatherRows<T>{lookups, view, static_cast<uint32_t>(packs)});
    }
    const int items = batch.id_count < int64_t{2} * batch.bag_count ? depth : 1;
    const Shares shares(layout, batch, output.size,
                        int64_t{PoolBags<T>::threads} * items * pack_size<T>);
    stream.launch(grid_for(shares.count, 1), PoolBags<T>{lookups, view, shares, items});
  });
}

}  // namespace rowgrad::detail::ROWGRAD_GPU
