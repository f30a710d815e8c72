// For the kernels that read the tables straight from a batch: which block takes which feature, and
// the rows of a bag's members.
#pragma once

#include "gpu/faults.hpp"
#include "gpu/packs.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {

// The rows that a thread has in flight.
inline constexpr int depth = 4;

struct Lookups {
  LayoutView layout;
  BatchView batch;
  const void* weights;
  BadIds policy;
  bool* faulted;

  ROWGRAD_DEVICE void report(Findings& findings, uint64_t* skipped) const {
    findings.look_at(batch);
    const bool has_fault = findings.report(layout, &batch, 1, policy, skipped);
    if (has_fault && faulted != nullptr) *faulted = true;
  }
};

inline Lookups lookups_of(const Call& call, const void* weights, const BatchView& batch) {
  // Tables without rows may have null weights. Idle lanes still form addresses, which none reads.
  return {call.layout.view, batch, weights != nullptr ? weights : call.layout.view.tables,
          call.context.bad_ids, call.faulted};
}

// One block's part of one feature.
struct Share {
  int32_t feature;
  Pooling pooling;
  TableLayout table;
  int64_t first_bag;
  int64_t bags;
  int64_t index;  // among the feature's shares
  int64_t count;
};

// A feature gets a share for every 2^shift values of its output, and at least one. So a block
// finds its own from the layout alone, and narrow features waste no blocks.
struct Shares {
  int shift;
  int64_t count;

  // `room` is the size of the output.
  Shares(const Layout& layout, const BatchView& batch, int64_t room, int64_t values_per_share)
      : shift(bits_for(values_per_share)) {
    const int64_t values = batch.blocks == nullptr
                               ? batch.batch_size * layout.output_width
                               : lesser(room, batch.bag_count * layout.max_width);
    count = (values >> shift) + layout.view.feature_count;
  }

  template <class Visit>
  ROWGRAD_DEVICE void for_each(const Lookups& lookups, const Visit& visit) const {
    const LayoutView& layout = lookups.layout;
    const BatchView& batch = lookups.batch;
    const auto first_of = [&](int32_t feature) {
      if (feature == layout.feature_count) return count;
      const int64_t values =
          batch.blocks != nullptr
              ? read_constant(&batch.blocks[feature].values_before)
              : read_constant(&layout.features[feature].column) * batch.batch_size;
      return (values >> shift) + feature;
    };
    for (int64_t share = block_index(); share < count; share += block_count()) {
      const int32_t feature = first_where(
          0, layout.feature_count - 1, [&](int32_t index) { return first_of(index + 1) > share; });
      const FeatureLayout found = read_constant(layout.features + feature);
      const int64_t first = first_of(feature);
      const int64_t bag = first_bag(batch, feature);
      visit(Share{feature, found.pooling, read_constant(layout.tables + found.table), bag,
                  first_bag(batch, feature + 1) - bag, share - first,
                  first_of(feature + 1) - first});
    }
  }
};

// A position in the ids, and the first column to read of its row.
struct Wanted {
  bool active;
  uint32_t position;
  int column;
};

// An idle lane gets 0.
ROWGRAD_DEVICE void load_ids(const BatchView& batch, const Wanted (&wanted)[depth],
                             int64_t (&ids)[depth]) {
  const auto load_all = [&](const auto* from) {
    constexpr int bytes = sizeof *from;
    gpu::Chunk<bytes> chunks[depth];
    ROWGRAD_UNROLL
    for (int k = 0; k < depth; ++k) {
      chunks[k] =
          load_if<bytes>(wanted[k].active, from + (wanted[k].active ? wanted[k].position : 0));
    }
    ROWGRAD_UNROLL
    for (int k = 0; k < depth; ++k) ids[k] = bit_cast<std::decay_t<decltype(*from)>>(chunks[k]);
  };
  if (batch.ids_are_int64) return load_all(static_cast<const int64_t*>(batch.ids));
  load_all(static_cast<const int32_t*>(batch.ids));
}

// N columns of `depth` rows.
template <class T, int N>
struct Members {
  bool present[depth];
  Pack<T, N> packs[depth];
  float weights[depth];

  ROWGRAD_DEVICE Members(const Lookups& lookups, const TableLayout& table,
                         const Wanted (&wanted)[depth], bool weighted, Findings& findings) {
    int64_t ids[depth];
    load_ids(lookups.batch, wanted, ids);
    Place places[depth];
    ROWGRAD_UNROLL
    for (int k = 0; k < depth; ++k) {
      const Wanted& own = wanted[k];
      weights[k] = weighted && own.active ? lookups.batch.sample_weights[own.position] : 1;
      if (own.active && own.column == 0 && !in_table(table, ids[k])) ++findings.bad_ids;
      present[k] = own.active && takes_part(table, ids[k]);
      places[k] = {lookups.weights, start_of(table.weights, present[k] ? ids[k] : 0) + own.column,
                   present[k] ? greater(0, lesser(N, table.width - own.column)) : 0};
    }
    load(places, packs);
  }

  // Widened only here, so that 16-bit rows wait in half the registers.
  ROWGRAD_DEVICE float value(int k, int e) const {
    return from_bits<T>(packs[k].bits(e)) * weights[k];
  }

  // The first members of what is left of a bag.
  static ROWGRAD_DEVICE Members from(const Lookups& lookups, const TableLayout& table, Range rest,
                                     int column, bool weighted, Findings& findings) {
    // Or the caller's loop would keep a pointer of its own into each array.
    const uint32_t first = opaque(rest.begin);
    Wanted wanted[depth];
    ROWGRAD_UNROLL
    for (int k = 0; k < depth; ++k) wanted[k] = {first + k < rest.end, first + k, column};
    return {lookups, table, wanted, weighted, findings};
  }
};

}  // namespace rowgrad::detail::ROWGRAD_GPU
