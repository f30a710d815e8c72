// The first and last stages of map_keys, for one lookup at a time. Any thread may take any lookup,
// so a back end spreads them as it likes.
//
//   find      lookup     0    1    2    3     Each looks up its key. A hit stamps the slot, which
//             key       10   70   10   70     keeps it from being evicted, and notes the old stamp.
//             slot       1    -    1    -
//   commit    slot       1    3    1    3     Each miss takes the slot that its arrival was given.
//                             ^               Only the arrival's representative enters the key.
//
// If the call fails, `undo` runs in place of the commit, and puts the old stamps back.

// Calls visit(feature, begin, end) for each feature's part of these positions, and with the feature
// -1 for those that have none. It starts looking at `feature`.
template <class Visit>
ROWGRAD_DEVICE void for_each_feature_in(const MapJob& job, int32_t feature, uint32_t begin,
                                        uint32_t end, const Visit& visit) {
  while (begin < end) {
    const uint32_t start = feature < job.layout.feature_count ? job.first_position(feature) : end;
    const bool is_gap = begin < start;
    const uint32_t stop = lesser(end, is_gap ? start : job.first_position(feature + 1));
    if (stop > begin) visit(is_gap ? -1 : feature, begin, stop);
    begin = greater(begin, stop);
    feature += is_gap ? 0 : 1;
  }
}

// The lookups of one table in one call.
class TableLookups {
 public:
  ROWGRAD_DEVICE TableLookups(const MapJob& job, int32_t index, uint64_t clock)
      : table(job.layout.tables[index]),
        mapping(job.mappings[index]),
        map(job.buffers.map, mapping.maps[0]),
        is_stamped(mapping.is_cached || (job.trains && mapping.is_mapped && !table.frozen)),
        takes_misses(!job.renews || mapping.is_cached),
        job_(job),
        stamp_(stamp_of(clock, mapping.is_cached && job.trains && !table.frozen)) {}

  const TableLayout& table;
  const MappingLayout& mapping;
  const Map map;
  const bool is_stamped;  // whether this call stamps its slots, and may add keys
  // A cache must fetch what it lacks even when it renews, or the row would read as padding.
  const bool takes_misses;

  // An id outside a plain or cached table is passed on, for `forward` and `plan` to meet.
  ROWGRAD_DEVICE bool is_bad(int64_t id) const {
    return mapping.is_cached ? !in_table(mapping.home, id)
                             : !mapping.is_mapped && !in_table(table, id);
  }

  // Whether to search the map for it.
  ROWGRAD_DEVICE bool is_key(int64_t id) const {
    return mapping.is_cached ? takes_part(mapping.home, id) : mapping.is_mapped;
  }

  // Maps an id that is no key. A plain table's is copied, and a cache's padding id becomes row 0.
  ROWGRAD_DEVICE void pass_over(uint32_t position, int64_t id) const {
    if (mapping.is_cached) id = !is_bad(id) ? 0 : (in_table(table, id) ? +first_id_outside : id);
    write(job_.mapped_ids + position, id);
    if (is_stamped) write(job_.workspace.notes + position, uint64_t{Note::passed_over});
  }

  // Records what the search gave, which is 0 for a miss. Returns whether `choose` must see this
  // key.
  ROWGRAD_DEVICE bool note(uint32_t position, uint32_t slot) const {
    write(job_.mapped_ids + position, int64_t{slot});
    if (!is_stamped) return false;
    uint64_t noted = takes_misses ? Note::missed : Note::passed_over;
    if (slot != 0) {
      // Threads that race here write the same stamp, and at least one of them notes the old.
      uint64_t* const stamp = &map.slot(slot)->stamp;
      const uint64_t old = read(stamp);
      const uint64_t renewed = stamp_ | (is_dirty(old) ? 1 : 0);
      noted = old == renewed ? uint64_t{Note::hit} : old;
      if (old != renewed) write(stamp, renewed);
    }
    write(job_.workspace.notes + position, noted);
    return slot == 0 && takes_misses;
  }

  ROWGRAD_DEVICE bool has_missed(uint32_t position) const {
    return read(job_.workspace.notes + position) == Note::missed;
  }

  // LFU counts hits. That can wait until the call is sure to succeed, since no slot in use is a
  // victim.
  ROWGRAD_DEVICE bool counts_hits() const { return map.counts() && !job_.renews; }

  // Gives a lookup that missed its slot, and returns its arrival. If it represents that arrival, it
  // also enters the key in the map.
  ROWGRAD_DEVICE Arrival commit(uint32_t position) const {
    const Arrival arrival = read(job_.workspace.arrivals + read(job_.mapped_ids + position));
    write(job_.mapped_ids + position, int64_t{arrival.slot});
    if (arrival.position != position) return arrival;
    const Slot owner{id_at(job_.batch, position), stamp_};
    for (int which = 0; which < 2; ++which) {
      const uint32_t slot = which == 0 ? arrival.slot : arrival.candidate;
      if (slot == 0) continue;
      const Map target(job_.buffers.map, mapping.maps[which]);
      const uint32_t size = read(&job_.workspace.changes[table.index].maps[which].size_before);
      if (which == 0 || arrival.earlier == 0) target.assign(slot, slot <= size, owner);
      // A candidate that is admitted counts from nothing, should it be evicted and come back.
      const bool is_spent = which == 1 && arrival.slot != 0;
      if (target.counts()) {
        write(target.lookups(slot), is_spent ? 0 : lesser(arrival.lookups, +most_lookups));
      }
    }
    return arrival;
  }

  // After an overflow every id becomes a bad one, so that nothing trains on this batch.
  ROWGRAD_DEVICE void undo(uint32_t position, bool is_full) const {
    const uint64_t noted = is_stamped ? read(job_.workspace.notes + position) : Note::passed_over;
    const int64_t mapped = read(job_.mapped_ids + position);
    if (noted >= Note::least_stamp) write(&map.slot(static_cast<uint32_t>(mapped))->stamp, noted);
    if (!is_full) return;
    write(job_.mapped_ids + position, int64_t{-1});
    if (noted != Note::missed || mapping.admit_after == 1) return;
    const Arrival arrival = read(job_.workspace.arrivals + mapped);
    if (arrival.position != position || arrival.earlier == 0) return;
    write(&Map(job_.buffers.map, mapping.maps[1]).slot(arrival.candidate)->stamp,
          static_cast<uint64_t>(arrival.earlier));
  }

  ROWGRAD_DEVICE uint32_t count_misses() const {
    uint32_t misses = 0;
    for (int32_t index = mapping.first_feature; index < mapping.end_feature; ++index) {
      misses += read(job_.workspace.misses + job_.features_by_table[index]);
    }
    return misses;
  }

  // Brings the maps' sizes and totals up to date. One thread calls this for each table, last.
  ROWGRAD_DEVICE void close(bool has_failed) const {
    for (int which = 0; is_stamped && which < (mapping.admit_after > 1 ? 2 : 1); ++which) {
      MapState* const state = Map(job_.buffers.map, mapping.maps[which]).state();
      if (has_failed) {
        write(&state->levels, 0);  // the shortlists may rest on stamps that are being undone
        continue;
      }
      const TableChange* const change = job_.workspace.changes + table.index;
      const uint32_t added = read(&change->maps[which].added);
      const uint32_t size = read(&state->size);
      const uint32_t gained = lesser(added, mapping.maps[which].capacity - size);
      MapTotals totals = read(&state->totals);
      totals.insertions += added;
      totals.evictions += added - gained;
      if (which == 0 && !job_.renews) {
        const uint32_t misses = count_misses();
        totals.hits += count_lookups() - misses;
        totals.misses += misses;
      }
      if (which == 0) totals.write_backs += read(&change->write_backs);
      write(&state->totals, totals);
      write(&state->size, size + gained);
    }
  }

 private:
  ROWGRAD_DEVICE uint32_t count_lookups() const {
    uint32_t lookups = 0;
    for (int32_t index = mapping.first_feature; index < mapping.end_feature; ++index) {
      const int32_t feature = job_.features_by_table[index];
      lookups += job_.first_position(feature + 1) - job_.first_position(feature);
    }
    return lookups;
  }

  const MapJob& job_;
  const uint64_t stamp_;
};

// Calls report(kind, fault) for the first map that is too small.
template <class Report>
ROWGRAD_DEVICE void report_overflow(const MapJob& job, const Report& report) {
  for (int32_t table = 0; table < job.layout.table_count; ++table) {
    for (int which = 0; which < 2; ++which) {
      const uint64_t needed = read(&job.workspace.changes[table].maps[which].needed);
      if (needed == 0) continue;
      const MappingLayout& mapping = job.mappings[table];
      return report(which == 0 ? ErrorKind::table_full : ErrorKind::candidates_full,
                    Fault{0, job.features_by_table[mapping.first_feature],
                          static_cast<int64_t>(needed), mapping.maps[which].capacity});
    }
  }
}
