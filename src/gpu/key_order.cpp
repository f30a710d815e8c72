// Orders the rows' squares by table and then by key, with two stable sorts. Each small kernel
// prepares one sort, and a thread owns one of the distinct rows, since all do the same small job:
//
//   thread        0       1       2
//   its row       A:90    A:40    B:50      as table:key, in the order of their slots
//   KeyRanks      90, 0   40, 1   50, 2     sort key and rank; sorted, the ranks are 1, 2, 0
//   TableRanks    A, s1   B, s2   A, s0     table and square; sorted, the squares are s1, s0, s2
//
// The host knows only a bound on the number of rows, so ranks past the last row go to a table past
// the last table, and end up behind all others.
#include "gpu/key_order.hpp"

#include "core/map.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {
namespace {

// What the two kernels share.
struct Ranks {
  static constexpr int threads = gpu::block_threads;

  LayoutView layout;
  Workspace workspace;
  uint64_t serial;
  uint32_t count;

  ROWGRAD_DEVICE int32_t table_of(uint32_t rank) const {
    if (read(&workspace.header->serial) != serial) return layout.table_count;
    return first_where(0, layout.table_count, [&](int32_t table) {
      return workspace.table_starts.get(table + 1).rows > rank;
    });
  }

  template <class Visit>
  ROWGRAD_DEVICE void for_own(const Visit& visit) const {
    for (uint32_t index = block_index() * threads + thread_index(); index < count;
         index += block_count() * threads) {
      visit(index);
    }
  }
};

// Writes each row's key as its sort key, with the row's rank as the payload.
struct KeyRanks {
  static constexpr const char* name = "key_ranks";
  static constexpr int threads = gpu::block_threads;
  using Shared = gpu::Nothing;

  Ranks ranks;
  const std::byte* map;
  uint64_t* keys;
  uint32_t* payloads;

  ROWGRAD_DEVICE void operator()(Shared&) const {
    ranks.for_own([&](uint32_t rank) {
      int64_t key = 0;
      if (const int32_t index = ranks.table_of(rank); index < ranks.layout.table_count) {
        const TableLayout& table = ranks.layout.tables[index];
        const int64_t sorted = ranks.workspace.sort_keys.get(ranks.workspace.row_starts.get(rank));
        key = key_of(table, map, sorted - table.first_sort_key);
      }
      write(keys + rank, unsigned_key(key));
      write(payloads + rank, rank);
    });
  }
};

// Writes each row's table as its sort key, and replaces its payload, a rank, with its square.
struct TableRanks {
  static constexpr const char* name = "table_ranks";
  static constexpr int threads = gpu::block_threads;
  using Shared = gpu::Nothing;

  Ranks ranks;
  Array<float> squares;
  uint32_t* tables;
  uint32_t* payloads;

  ROWGRAD_DEVICE void operator()(Shared&) const {
    ranks.for_own([&](uint32_t index) {
      const uint32_t rank = read(payloads + index);
      const int32_t table = ranks.table_of(rank);
      write(tables + index, static_cast<uint32_t>(table));
      write(payloads + index, table < ranks.layout.table_count ? as_bits(squares.get(rank)) : 0);
    });
  }
};

}  // namespace

Array<float> order_by_key(Stream& stream, const Call& call, const PlanData& plan,
                          const Array<float>& squares, const std::byte* map) {
  const auto count = static_cast<int32_t>(plan.max_rows);
  if (count == 0) return squares;
  const Workspace workspace(call.layout, plan);
  const Ranks ranks{call.layout.view, workspace, plan.serial, static_cast<uint32_t>(count)};
  const int64_t blocks = grid_for(count, gpu::block_threads);
  Arena arena(plan.workspace.data + workspace.bytes);

  gpu::SortJob<uint64_t> by_key{{arena.take<uint64_t>(count), arena.take<uint64_t>(count)},
                                {arena.take<uint32_t>(count), arena.take<uint32_t>(count)},
                                count,
                                64};
  stream.launch(blocks, KeyRanks{ranks, map, by_key.sort_keys[0], by_key.payloads[0]});
  stream.sort(by_key, bytes_of(workspace.spare));

  gpu::SortJob<uint32_t> by_table{
      {reinterpret_cast<uint32_t*>(by_key.sort_keys[0]),
       reinterpret_cast<uint32_t*>(by_key.sort_keys[1])},
      {by_key.payloads[by_key.result], by_key.payloads[1 - by_key.result]},
      count,
      bits_for(int64_t{call.layout.view.table_count} + 1)};
  stream.launch(blocks, TableRanks{ranks, squares, by_table.sort_keys[0], by_table.payloads[0]});
  stream.sort(by_table, bytes_of(workspace.spare));
  return {reinterpret_cast<float*>(by_table.payloads[by_table.result]), count};
}

}  // namespace rowgrad::detail::ROWGRAD_GPU
