// Chooses the slots to evict: exactly those that come first in Order, of all that are idle.
//
// A scan of all slots would make a small batch pay for a large table. So the map keeps shortlists,
// each drawn from the one before, and a call searches the shortest that has enough idle slots:
//
//   level 0   |................................................................|   all the slots
//   level 1   |................|   the first in Order, with room for a quarter of them
//   level 2   |....|               and so on
//
// The lists stay true because a slot's order only ever rises. The exception is a victim's slot that
// a new key takes, and that slot is in every list.
//
// One team owns the search. In each pass its threads take the listed slots in turn, and add what
// they see to a Tally. `survey` finds the range of the orders, `cut` narrows down the last victim's
// order with histograms, and `collect` lists the slots up to it. Nothing is sorted.

// What a team adds up in one pass. On a GPU it lies in shared memory.
struct Tally {
  static constexpr int bin_bits = 8;

  uint64_t greatest[2];  // of the scores, and of the keys
  uint64_t least_inverted[2];
  uint32_t counts[2];
  uint32_t bins[1 << bin_bits];

  // The whole team calls this before a pass, and sync_team after it.
  ROWGRAD_DEVICE void clear(bool with_bins = false) {
    sync_team();
    for (int bin = team_rank(); with_bins && bin < 1 << bin_bits; bin += team_size) {
      write(bins + bin, 0u);
    }
    for (int part = 0; team_rank() == 0 && part < 2; ++part) {
      write(greatest + part, uint64_t{0});
      write(least_inverted + part, uint64_t{0});
      write(counts + part, 0u);
    }
    sync_team();
  }
};

class Victims {
 public:
  // A slot is in use if a call from `first_held` on has had its key.
  ROWGRAD_DEVICE Victims(const Map& map, uint64_t first_held, Tally& tally)
      : map_(map), first_held_(first_held), tally_(tally), size_(read(&map.state()->size)) {}

  // The whole team calls this. It lists `wanted` slots and returns that number, or else returns how
  // many there are that could go.
  ROWGRAD_DEVICE uint32_t choose(uint32_t wanted, uint32_t* victims) {
    // First find the shortest list that has enough idle slots.
    for (int level = read(&map_.state()->levels);; --level) {
      open(level, level > 0 ? read(map_.state()->shortlists + level - 1) : all_slots());
      const uint32_t idle = survey();
      if (idle >= wanted) break;
      if (level == 0) return idle;
    }
    // Then draw shorter lists while they would still hold plenty, and take the victims from the
    // last. Only a full map draws any, since slots that are still free would be missing from a
    // list.
    for (bool may_shorten = size_ == map_.layout.capacity;;) {
      const uint32_t room = Shortlist::room(map_.layout.capacity, level_ + 1);
      is_shortening_ = may_shorten && room / 4 >= wanted;
      // A shorter list aims at half its room, going by a sample.
      const auto sampled = static_cast<uint32_t>(uint64_t{samples} / 2 * room / source_.size);
      if (is_shortening_ || !has_surveyed_idle_) survey();
      Order bound = cut(is_shortening_ ? sampled : wanted);
      if (source_.bound <= bound) bound = source_.bound;
      collect(bound, is_shortening_ ? map_.shortlist(level_ + 1) : victims,
              is_shortening_ ? room : wanted);
      if (!is_shortening_) break;
      const Shortlist shorter{bound, read(tally_.counts)};
      may_shorten = shorter.size <= room && read(tally_.counts + 1) >= wanted;
      if (!may_shorten) continue;
      if (team_rank() == 0) write(map_.state()->shortlists + level_, shorter);
      open(level_ + 1, shorter);
    }
    if (team_rank() == 0) write(&map_.state()->levels, level_);
    return wanted;
  }

 private:
  static constexpr uint32_t samples = 256;
  static constexpr uint64_t last = ~uint64_t{0};

  ROWGRAD_DEVICE Shortlist all_slots() const { return {{last, last}, size_}; }

  ROWGRAD_DEVICE void open(int level, const Shortlist& list) {
    level_ = level;
    source_ = list;
    listed_ = map_.shortlist(level);
    has_surveyed_idle_ = false;
  }

  // Calls visit(slot, order, is_idle) for this thread's part of the open list, or of a sample.
  template <class Visit>
  ROWGRAD_DEVICE void for_each(bool is_sample, const Visit& visit) const {
    const uint32_t count = is_sample ? samples : source_.size;
    const bool by_lookups = map_.layout.eviction == Eviction::lfu;
    // One team has few loads in flight, so each thread starts several before it waits.
    constexpr uint32_t together = 4;
    for (uint32_t first = team_rank(); first < count; first += together * team_size) {
      uint32_t numbers[together], lookups[together];
      Slot slots[together];
      for (uint32_t own = 0; own < together; ++own) {
        const uint32_t at = lesser(first + own * team_size, count - 1);
        const uint32_t index = is_sample ? scaled_to(source_.size, mix(first_held_, at)) : at;
        numbers[own] = level_ > 0 ? read(listed_ + index) : index + 1;
      }
      for (uint32_t own = 0; own < together; ++own) {
        slots[own] = read(map_.slot(numbers[own]));
        lookups[own] = by_lookups ? read(map_.lookups(numbers[own])) : 0;
      }
      for (uint32_t own = 0; own < together; ++own) {
        const uint64_t clock = clock_of(slots[own].stamp);
        const Order order{by_lookups ? lesser(lookups[own], +most_lookups) : clock,
                          unsigned_key(slots[own].key)};
        if (first + own * team_size < count && order <= source_.bound) {
          visit(numbers[own], order, clock < first_held_);
        }
      }
    }
  }

  // Counts the slots that `cut` will see, and notes the range of their scores and of their keys.
  ROWGRAD_DEVICE uint32_t survey() {
    tally_.clear();
    uint32_t own = 0;
    Order least{last, last}, most{0, 0};
    for_each(is_shortening_, [&](uint32_t, const Order& order, bool is_idle) {
      if (!is_idle && !is_shortening_) return;
      ++own;
      least = {lesser(least.score, order.score), lesser(least.key, order.key)};
      most = {greater(most.score, order.score), greater(most.key, order.key)};
    });
    atomic_add(tally_.counts, own);
    for (int part = 0; part < 2; ++part) {
      atomic_max(tally_.least_inverted + part, ~(part == 0 ? least.score : least.key));
      atomic_max(tally_.greatest + part, part == 0 ? most.score : most.key);
    }
    sync_team();
    least_ = {~read(tally_.least_inverted), ~read(tally_.least_inverted + 1)};
    most_ = {read(tally_.greatest), read(tally_.greatest + 1)};
    has_surveyed_idle_ = !is_shortening_;
    return read(tally_.counts);
  }

  // Returns the bound of the first `wanted`: of a sample if it is for a shorter list, else of the
  // idle slots. Histograms narrow down its score, and then its key among the slots with that score.
  ROWGRAD_DEVICE Order cut(uint32_t wanted) const {
    Order bound{last, last};
    for (int part = 0; part < 2; ++part) {
      const auto for_each_value = [&](const auto& visit) {
        for_each(is_shortening_, [&](uint32_t, const Order& order, bool is_idle) {
          if ((is_idle || is_shortening_) && (part == 0 || order.score == bound.score)) {
            visit(part == 0 ? order.score : order.key);
          }
        });
      };
      uint64_t low = part == 0 ? least_.score : least_.key;
      uint64_t high = part == 0 ? most_.score : most_.key;
      bool is_exact = false;
      while (low < high && !is_exact) {
        int shift = 0;
        while ((high - low) >> shift >> Tally::bin_bits != 0) ++shift;
        tally_.clear(true);
        for_each_value([&](uint64_t value) {
          if (value >= low && value <= high) atomic_add(tally_.bins + ((value - low) >> shift), 1u);
        });
        const uint32_t bin = bin_that_reaches(wanted, static_cast<uint32_t>((high - low) >> shift));
        wanted -= read(tally_.counts + 1);
        is_exact = read(tally_.bins + bin) <= wanted;
        low += uint64_t{bin} << shift;
        high = low + lesser(high - low, (uint64_t{1} << shift) - 1);
      }
      if (part == 1) return {bound.score, high};
      bound.score = high;
      if (is_exact) break;
    }
    return bound;
  }

  // Returns the first bin at which the counts add up to `wanted`, or else the last. It leaves the
  // sum of the bins before that one in the tally's second count.
  ROWGRAD_DEVICE uint32_t bin_that_reaches(uint32_t wanted, uint32_t last_bin) const {
    sync_team();
    if (team_rank() == 0) {
      uint32_t bin = 0;
      uint32_t before = 0;
      for (; bin < last_bin && before + read(tally_.bins + bin) < wanted; ++bin) {
        before += read(tally_.bins + bin);
      }
      write(tally_.counts, bin);
      write(tally_.counts + 1, before);
    }
    sync_team();
    return read(tally_.counts);
  }

  // Lists the slots up to the bound. It leaves in the tally's counts how many it has met, and how
  // many of those are idle.
  ROWGRAD_DEVICE void collect(const Order& bound, uint32_t* list, uint32_t room) const {
    tally_.clear();
    uint32_t idle = 0;
    for_each(false, [&](uint32_t number, const Order& order, bool is_idle) {
      if (!(order <= bound) || !(is_idle || is_shortening_)) return;
      idle += is_idle ? 1 : 0;
      const uint32_t index = atomic_add(tally_.counts, 1u);
      if (index < room) write(list + index, number);
    });
    atomic_add(tally_.counts + 1, idle);
    sync_team();
  }

  const Map map_;
  const uint64_t first_held_;
  Tally& tally_;
  const uint32_t size_;

  int level_ = 0;
  Shortlist source_{};
  const uint32_t* listed_ = nullptr;
  bool is_shortening_ = false;
  bool has_surveyed_idle_ = false;
  Order least_{}, most_{};
};
