// The second stage of map_keys, `choose`. One team owns a table, since the choice of victims needs
// to see all of its misses. Its threads take the misses in turn, and then the arrivals:
//
//   list_distinct, join_lookups   the missed keys 70 50 70 50 90 become the arrivals 70, 50, 90
//   admit                         with admit_after = 2, keys 70 and 50 get rows; 90 is a candidate
//   place                         70 takes the last free slot, and 50 takes a victim's
//
// It changes no key and no row, so the call can still be undone.

class Arrivals {
 public:
  ROWGRAD_DEVICE Arrivals(const MapJob& job, int32_t table, Tally& tally)
      : job_(job),
        mapping_(job.mappings[table]),
        change_(job.workspace.changes + table),
        tally_(tally),
        clock_(read(&job.workspace.header->clock)) {}

  // `first` is where the table's part of the workspace starts, and `misses` is its length.
  ROWGRAD_DEVICE void choose(uint32_t first, uint32_t misses) {
    first_ = first;
    spare_ = job_.workspace.spare + uint64_t{2} * first;
    list_distinct(2 * misses);
    join_lookups();
    admit();
    const uint32_t admitted = read(tally_.counts);
    const uint32_t new_candidates = read(tally_.counts + 1);
    if (team_rank() == 0) {
      write(&change_->first_arrival, first_);
      write(&change_->arrivals, count_);
    }
    for (int which = 0; which < 2; ++which) {
      const uint32_t added = which == 0 ? admitted : new_candidates;
      if (added > 0 && !place(which, added)) return;
    }
  }

 private:
  template <class Visit>
  ROWGRAD_DEVICE void for_each_miss(const Visit& visit) const {
    for (int32_t index = mapping_.first_feature; index < mapping_.end_feature; ++index) {
      const int32_t feature = job_.features_by_table[index];
      const uint32_t* const list = job_.workspace.missed_positions + job_.first_position(feature);
      const uint32_t count = read(job_.workspace.misses + feature);
      for (uint32_t miss = team_rank(); miss < count; miss += team_size) visit(read(list + miss));
    }
  }

  template <class Visit>
  ROWGRAD_DEVICE void for_each_arrival(const Visit& visit) const {
    for (uint32_t index = team_rank(); index < count_; index += team_size) {
      Arrival* const place = job_.workspace.arrivals + first_ + index;
      Arrival arrival = read(place);
      visit(arrival);
      write(place, arrival);
    }
  }

  // Finds the distinct keys with a small hash set, which holds positions plus 1. The first lookup
  // of a key to reach the set represents it, and gets the number of a new arrival in `mapped_ids`.
  // Each of the others gets -1 less its representative's position.
  ROWGRAD_DEVICE void list_distinct(uint32_t set_size) {
    for (uint64_t at = team_rank(); at < set_size; at += team_size) write(spare_ + at, 0u);
    tally_.clear();
    for_each_miss([&](uint32_t position) {
      const int64_t key = id_at(job_.batch, position);
      uint32_t at = scaled_to(set_size, hash_of(key));
      uint32_t earlier;
      while ((earlier = atomic_fill(spare_ + at, position + 1)) != 0 &&
             id_at(job_.batch, earlier - 1) != key) {
        at = at + 1 == set_size ? 0 : at + 1;
      }
      if (earlier != 0) return write(job_.mapped_ids + position, -int64_t{earlier});
      const uint32_t number = first_ + atomic_add(tally_.counts, 1u);
      write(job_.workspace.arrivals + number, Arrival{0, position, 1, 0, 0});
      write(job_.mapped_ids + position, int64_t{number});
    });
    sync_team();
    count_ = read(tally_.counts);
  }

  // Gives those others the number of their arrival too, and counts them there.
  ROWGRAD_DEVICE void join_lookups() const {
    for_each_miss([&](uint32_t position) {
      const int64_t own = read(job_.mapped_ids + position);
      if (own >= 0) return;
      const int64_t number = read(job_.mapped_ids + (-1 - own));
      write(job_.mapped_ids + position, number);
      atomic_add(&job_.workspace.arrivals[number].lookups, 1u);
    });
  }

  // Decides which arrivals get a row, and numbers them from 1. It numbers the new candidates too.
  ROWGRAD_DEVICE void admit() const {
    const Map candidates(job_.buffers.map, mapping_.maps[1]);
    tally_.clear();
    for_each_arrival([&](Arrival& arrival) {
      if (mapping_.admit_after > 1) {
        arrival.candidate = candidates.find(id_at(job_.batch, arrival.position));
      }
      if (arrival.candidate != 0) {
        uint64_t* const stamp = &candidates.slot(arrival.candidate)->stamp;
        arrival.earlier = static_cast<int64_t>(read(stamp));
        arrival.lookups += read(candidates.lookups(arrival.candidate));
        write(stamp, stamp_of(clock_, false));
      }
      if (arrival.lookups >= mapping_.admit_after) {
        arrival.slot = atomic_add(tally_.counts, 1u) + 1;
      } else if (arrival.candidate == 0) {
        arrival.candidate = atomic_add(tally_.counts + 1, 1u) + 1;
      }
    });
    sync_team();
  }

  // Turns those numbers into slots of one map: first the free ones, then the victims. Returns false
  // if the map has too few.
  ROWGRAD_DEVICE bool place(int which, uint32_t added) const {
    const Map map(job_.buffers.map, mapping_.maps[which]);
    const uint32_t size = read(&map.state()->size);
    const uint32_t free = map.layout.capacity - size;
    const uint32_t wanted = added - lesser(added, free);
    uint32_t found = 0;
    if (wanted > 0 && map.layout.eviction != Eviction::none) {
      const uint64_t held = which == 0 ? lesser(job_.held, clock_) : 0;
      found = Victims(map, clock_ - held, tally_).choose(wanted, spare_);
    }
    const uint64_t needed = found < wanted ? uint64_t{size} - found + added : 0;
    if (team_rank() == 0) {
      write(change_->maps + which, MapChange{size, added, needed});
      if (needed != 0) write(&job_.workspace.header->is_full, uint64_t{1});
    }
    if (needed != 0) return false;

    const auto slot_for = [&](uint32_t number) {
      return number <= free ? size + number : read(spare_ + (number - free - 1));
    };
    uint32_t write_backs = 0;
    for_each_arrival([&](Arrival& arrival) {
      if (which == 1 && arrival.candidate != 0 && arrival.earlier == 0) {
        arrival.candidate = slot_for(arrival.candidate);
      }
      if (which == 1 || arrival.slot == 0) return;
      arrival.slot = slot_for(arrival.slot);
      if (!mapping_.is_cached) return;
      const Slot victim = arrival.slot <= size ? read(map.slot(arrival.slot)) : Slot{};
      arrival.earlier = is_dirty(victim.stamp) ? victim.key : -1;
      write_backs += is_dirty(victim.stamp) ? 1 : 0;
    });
    if (write_backs > 0) atomic_add(&change_->write_backs, write_backs);
    return true;
  }

  const MapJob& job_;
  const MappingLayout& mapping_;
  TableChange* const change_;
  Tally& tally_;
  const uint64_t clock_;

  uint32_t first_ = 0;
  uint32_t count_ = 0;
  uint32_t* spare_ = nullptr;
};
