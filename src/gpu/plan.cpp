// From ids to distinct rows and their terms: make keys, sort, count, scan, write the lists.
#include "gpu/backend.hpp"
#include "gpu/faults.hpp"
#include "gpu/workspace.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {
namespace {

struct Batches {
  LayoutView layout;
  BatchView views[limits::batches];
  int32_t count;
  // The sort carries each lookup's bag, which is all that a term needs, unless its position
  // matters too. Both are numbered over all the batches.
  bool by_position;
  bool unpooled;
};

// A batch, and the ids and bags of those before it.
struct Cursor {
  int32_t number = 0;
  uint32_t ids = 0;
  uint32_t bags = 0;

  ROWGRAD_DEVICE void advance(const Batches& batches) {
    ids += batches.views[number].id_count;
    bags += batches.views[number].bag_count;
    ++number;
  }
};

// A block owns `span` positions of one batch, and the bags with the same numbers. It validates
// both, so a long bag spreads over many; only a mean that may leave ids out is counted by one
// thread.
struct MakeKeys {
  static constexpr const char* name = "make_keys";
  static constexpr int threads = 256;
  static constexpr int depth = 4;
  static constexpr int64_t span = int64_t{threads} * depth;
  using Shared = gpu::Nothing;

  Batches batches;
  Workspace workspace;
  int64_t absent;  // the key of a lookup that takes no part
  BadIds policy;

  static ROWGRAD_INLINE int64_t blocks_for(const BatchView& batch) {
    return divide_up<int64_t>(greater(batch.id_count, batch.bag_count + 1), span);
  }

  ROWGRAD_DEVICE void operator()(Shared&) const {
    Cursor at;
    int64_t block = block_index();
    for (; block >= blocks_for(batches.views[at.number]); at.advance(batches)) {
      block -= blocks_for(batches.views[at.number]);
    }
    const BatchView& batch = batches.views[at.number];
    const int64_t first = block * span + int64_t{wave_in_block()} * wave_size() * depth;
    Findings findings;
    findings.look_at(batch);
    for (int k = 0; k < depth; ++k) {
      const int64_t bag = first + int64_t{k} * wave_size() + lane();
      if (bag < batch.bag_count) scale_bag(batch, at, static_cast<int32_t>(bag), findings);
    }
    if (first < batch.id_count) key_positions(batch, at, first, findings);

    const LayoutView& layout = batches.layout;
    if (findings.report(layout, batches.views, batches.count, policy,
                        &layout.status->skipped_by_plan)) {
      write(&workspace.header->failed, 1u);
    }
  }

  ROWGRAD_DEVICE void scale_bag(const BatchView& batch, const Cursor& at, int32_t bag,
                                Findings& findings) const {
    const Range range = findings.bag(batch, bag);
    const FeatureLayout& feature = batches.layout.features[feature_of(batches.layout, batch, bag)];
    if (feature.pooling != Pooling::mean) return;
    const TableLayout& table = batches.layout.tables[feature.table];
    const bool all_count = table.padding_id < 0 && policy == BadIds::fail;
    workspace.bag_scales.set(
        at.bags + bag, all_count ? mean_scale(range.size())
                                 : bag_scale(table, Pooling::mean, batch, range.begin, range.end));
  }

  ROWGRAD_DEVICE void key_positions(const BatchView& batch, const Cursor& at, int64_t first,
                                    Findings& findings) const {
    const auto bag_at = [&](int64_t position, int32_t least, int32_t most) {
      return first_where(least, most,
                         [&](int32_t bag) { return offset_at(batch, bag + 1) > position; });
    };
    // The wave's first and last bags bound each lane's search.
    const int32_t least = bag_at(first, 0, batch.bag_count);
    const int32_t most = bag_at(first + int64_t{depth} * wave_size() - 1, least, batch.bag_count);
    const int64_t begin = offset_at(batch, 0);
    for (int k = 0; k < depth; ++k) {
      const int64_t position = first + int64_t{k} * wave_size() + lane();
      if (position >= batch.id_count) break;
      const int32_t bag = bag_at(position, least, most);
      int64_t key = absent;
      if (position >= begin && bag < batch.bag_count) {
        const int64_t id = id_at(batch, position);
        const LayoutView& layout = batches.layout;
        const TableLayout& table =
            layout.tables[layout.features[feature_of(layout, batch, bag)].table];
        findings.bad_ids += in_table(table, id) ? 0 : 1;
        if (takes_part(table, id) && !table.frozen) key = table.first_key + id;
      }
      const auto slot = static_cast<uint32_t>(at.ids + position);
      workspace.keys.set(slot, key);
      workspace.payloads.set(slot, batches.by_position ? slot : at.bags + bag);
      if (batches.by_position && !batches.unpooled) workspace.bag_of.set(slot, bag);
    }
  }
};

// What a sorted lookup is to its row.
struct Role {
  int64_t key;
  bool takes_part;
  bool is_head;
  bool is_short;  // its row is not long
};

// Heads and short lookups, counted in the halves of one word so that one scan serves both.
struct Counts {
  uint32_t heads;
  uint32_t shorts;

  ROWGRAD_DEVICE Counts(uint64_t word)
      : heads(static_cast<uint32_t>(word)), shorts(static_cast<uint32_t>(word >> 32)) {}

  // Over the lanes in `mask`.
  static ROWGRAD_DEVICE uint64_t of(const Role& role, uint64_t mask) {
    const auto heads = static_cast<uint64_t>(count_bits(ballot(role.is_head) & mask));
    return heads | static_cast<uint64_t>(count_bits(ballot(role.is_short) & mask)) << 32;
  }
};

struct Sorted {
  Workspace workspace;
  int64_t absent;
  int64_t stretches;  // of a wave's length each, reaching one whole stretch past the keys

  ROWGRAD_DEVICE int64_t size() const {
    return read_constant(&workspace.header->failed) != 0 ? 0 : workspace.keys.room.size;
  }

  ROWGRAD_DEVICE int64_t key(int64_t index) const { return workspace.sorted_keys.get(index); }

  ROWGRAD_DEVICE bool is_head(int64_t index) const {
    return index == 0 || key(index - 1) != key(index);
  }

  ROWGRAD_DEVICE Role role(int64_t index) const {
    const int64_t end = size();
    const int64_t own = index < end ? key(index) : absent;
    if (own == absent) return {own, false, false, false};
    const bool head = is_head(index);
    const int64_t first = head ? index
                               : first_where(greater<int64_t>(index - run_length, 0), index,
                                             [&](int64_t other) { return key(other) == own; });
    return {own, true, head, first + run_length >= end || key(first + run_length) != own};
  }
};

// A wave owns a stretch of the sorted keys, and counts it.
struct CountRows {
  static constexpr const char* name = "count_rows";
  static constexpr int threads = 256;
  using Shared = gpu::Nothing;

  Sorted sorted;

  ROWGRAD_DEVICE void operator()(Shared&) const {
    for (int64_t index = int64_t{block_index()} * threads + thread_index();
         index < sorted.stretches * wave_size(); index += int64_t{block_count()} * threads) {
      const uint64_t counts = Counts::of(sorted.role(index), ~uint64_t{0});
      if (lane() == 0) sorted.workspace.counts.set(index / wave_size(), counts);
    }
  }
};

// A thread owns a sorted lookup and writes its term; the head of a row also writes the row. The
// first threads find where the tables start.
struct ListRows {
  static constexpr const char* name = "list_rows";
  static constexpr int threads = 256;
  using Shared = gpu::Nothing;

  Batches batches;
  Sorted sorted;
  uint64_t serial;

  ROWGRAD_DEVICE void operator()(Shared&) const {
    const Workspace& workspace = sorted.workspace;
    const int64_t own = int64_t{block_index()} * threads + thread_index();
    const int64_t stride = int64_t{block_count()} * threads;
    const Counts total = workspace.counts_before.constant(sorted.stretches - 1);
    for (int64_t index = own; index < sorted.stretches * wave_size(); index += stride) {
      const Role role = sorted.role(index);
      const Counts before = workspace.counts_before.get(index / wave_size()) +
                            Counts::of(role, (uint64_t{1} << lane()) - 1);
      if (!role.takes_part) continue;
      const auto place = role.is_short
                             ? before.shorts
                             : static_cast<uint32_t>(index - before.shorts + total.shorts);
      workspace.terms.set(place, term_for(workspace.sorted_payloads.get(index)));
      if (!role.is_head) continue;
      const int32_t terms = terms_of(index, role);
      workspace.rows.set(
          before.heads,
          {role.key, before.shorts, role.is_short ? terms : ~list_pieces(role.key, place, terms)});
    }
    for (int64_t table = own; table <= batches.layout.table_count; table += stride) {
      workspace.table_starts.set(table, rows_before(table));
    }
    if (own == 0) {
      workspace.rows.set(total.heads, {sorted.absent, total.shorts, 0});
      write(&workspace.header->serial, serial);
    }
  }

  ROWGRAD_DEVICE Term term_for(uint32_t payload) const {
    Cursor at;
    const auto end_of_batch = [&] {
      const BatchView& batch = batches.views[at.number];
      return batches.by_position ? at.ids + batch.id_count : at.bags + batch.bag_count;
    };
    while (at.number + 1 < batches.count && payload >= end_of_batch()) at.advance(batches);
    const auto number = static_cast<uint16_t>(at.number);
    const uint32_t position = payload - at.ids;
    if (batches.unpooled) return {position, 0, as_bits(1.0f), number, 0};

    const Workspace& workspace = sorted.workspace;
    const BatchView& batch = batches.views[at.number];
    const int32_t bag = batches.by_position ? workspace.bag_of.get(payload)
                                            : static_cast<int32_t>(payload - at.bags);
    const int32_t feature = feature_of(batches.layout, batch, bag);
    const Pooling pooling = batches.layout.features[feature].pooling;
    const int64_t start =
        start_of(rows_of(batches.layout, batch.blocks, feature, Term::flat_stride),
                 bag - first_bag(batch, feature));
    const float weight = batch.sample_weights != nullptr ? batch.sample_weights[position] : 1;
    const float scale = pooling == Pooling::mean ? workspace.bag_scales.get(at.bags + bag) : 1;
    return {static_cast<uint32_t>(start / Term::flat_stride),
            static_cast<uint32_t>(start % Term::flat_stride),
            pooling == Pooling::max ? position : as_bits(weight * scale), number,
            pooling == Pooling::max};
  }

  // It gallops, as most rows are short.
  ROWGRAD_DEVICE int32_t terms_of(int64_t head, const Role& role) const {
    const int64_t limit = sorted.size() - head;
    const auto leaves = [&](int64_t steps) { return sorted.key(head + steps) != role.key; };
    int64_t bound = role.is_short ? 1 : 2 * run_length;
    while (bound < limit && !leaves(bound)) bound *= 2;
    return static_cast<int32_t>(first_where(bound / 2 + 1, lesser(bound, limit), leaves));
  }

  // Returns the first. Their places depend on timing, but their sums do not.
  ROWGRAD_DEVICE int32_t list_pieces(int64_t key, uint32_t first_term, int32_t terms) const {
    const Workspace& workspace = sorted.workspace;
    const LayoutView& layout = batches.layout;
    const int32_t table = first_where(0, layout.table_count - 1, [&](int32_t index) {
      return layout.tables[index + 1].first_key > key;
    });
    const int32_t width = layout.tables[table].width;
    const int32_t count = (terms - 1) / block_length + 1;
    const uint32_t first = atomic_add(&workspace.header->pieces, static_cast<uint32_t>(count));
    for (int32_t piece = 0; piece < count; ++piece) {
      const int32_t done = piece * block_length;
      workspace.pieces.set(first + piece,
                           {first_term + done, lesser(terms - done, int32_t{block_length}), width});
    }
    if (count > 1) {
      workspace.hot_rows.set(atomic_add(&workspace.header->hot_rows, 1u), {first, count, width});
    }
    return static_cast<int32_t>(first);
  }

  ROWGRAD_DEVICE int32_t rows_before(int64_t table) const {
    const LayoutView& layout = batches.layout;
    const int64_t key = table < layout.table_count ? layout.tables[table].first_key : sorted.absent;
    const int64_t end = first_where(int64_t{0}, sorted.size(),
                                    [&](int64_t index) { return sorted.key(index) >= key; });
    const int64_t stretch = end / wave_size();
    uint32_t rows = Counts(sorted.workspace.counts_before.get(stretch)).heads;
    for (int64_t index = stretch * wave_size(); index < end; ++index) {
      rows += sorted.is_head(index) ? 1 : 0;
    }
    return static_cast<int32_t>(rows);
  }
};

template <class Key>
void sort(Stream& stream, const Workspace& workspace, int64_t absent) {
  const gpu::SortJob<Key> job{
      reinterpret_cast<const Key*>(workspace.keys.room.data),  workspace.payloads.data,
      reinterpret_cast<Key*>(workspace.sorted_keys.room.data), workspace.sorted_payloads.data,
      static_cast<int32_t>(workspace.payloads.size),           greater(bits_for(absent + 1), 1)};
  if (job.count > 0) stream.sort(job, workspace.vendor);
}

}  // namespace

int64_t GpuBackend::workspace_size(const Call& call, const Capacity& capacity) const {
  return Workspace(nullptr, call.layout, capacity).bytes;
}

void GpuBackend::plan(const Call& call, PlanData& plan) const {
  const Layout& layout = call.layout;
  Batches batches{layout.view,
                  {},
                  static_cast<int32_t>(plan.size.batches),
                  layout.unpooled || layout.has_max,
                  layout.unpooled};
  int64_t key_blocks = 0;
  for (int32_t number = 0; number < batches.count; ++number) {
    const BatchView& batch = batches.views[number] = plan.batches[number];
    batches.by_position |= batch.sample_weights != nullptr;
    key_blocks += MakeKeys::blocks_for(batch);
  }
  const Workspace workspace(plan.workspace.data, layout, plan.size);
  const int64_t absent = layout.trained_rows;

  Stream stream = open(call);
  stream.forget({plan.workspace.data, workspace.bytes});
  stream.zero(workspace.header, sizeof(Header));
  stream.launch(key_blocks, MakeKeys{batches, workspace, absent, call.context.bad_ids});
  workspace.keys.wide ? sort<uint64_t>(stream, workspace, absent)
                      : sort<uint32_t>(stream, workspace, absent);

  const int64_t wave = stream.device().wave_size;
  const Sorted sorted{workspace, absent, plan.size.ids / wave + 2};
  const int64_t blocks = grid_for(sorted.stretches * wave, CountRows::threads);
  stream.launch(blocks, CountRows{sorted});
  stream.scan(workspace.counts.data, workspace.counts_before.data,
              static_cast<int32_t>(sorted.stretches), workspace.vendor);
  stream.launch(blocks, ListRows{batches, sorted, plan.serial});
}

}  // namespace rowgrad::detail::ROWGRAD_GPU
