// One map: its slots, and the index that finds a key's slot.
//
// The map_*-inl.h files are written for a team of threads: a block on a GPU, and one thread on the
// host. A back end includes them in a namespace that has ROWGRAD_DEVICE, `read`, `write` and the
// atomics of gpu/platform.hpp, and `lowest_bit`, `team_size`, `team_rank()` and `sync_team()`.

ROWGRAD_DEVICE uint64_t hash_of(int64_t key) { return mix(0, static_cast<uint64_t>(key)); }

// Turns a hash's high bits into a number below `count`, without a division.
ROWGRAD_DEVICE uint32_t scaled_to(uint32_t count, uint64_t hash) {
  return static_cast<uint32_t>((hash >> 32) * count >> 32);
}

class Map {
 public:
  ROWGRAD_DEVICE Map(std::byte* buffer, const MapLayout& laid) : layout(laid), buffer_(buffer) {}

  const MapLayout layout;  // a copy, which need not be read again after each store

  ROWGRAD_DEVICE MapState* state() const { return at<MapState>(layout.state_at); }
  ROWGRAD_DEVICE Slot* slot(uint32_t number) const { return at<Slot>(layout.slots_at) + number; }
  ROWGRAD_DEVICE bool counts() const { return layout.lookups_at != 0; }
  ROWGRAD_DEVICE uint32_t* lookups(uint32_t number) const {
    return at<uint32_t>(layout.lookups_at) + number;
  }
  ROWGRAD_DEVICE uint32_t* shortlist(int level) const {
    return at<uint32_t>(layout.shortlists_at) + Shortlist::start(layout.capacity, level);
  }

  ROWGRAD_DEVICE Bucket* first_bucket(uint64_t hash) const {
    return at<Bucket>(layout.buckets_at) + scaled_to(layout.buckets, hash);
  }
  ROWGRAD_DEVICE Bucket* after(Bucket* bucket) const {
    Bucket* const first = at<Bucket>(layout.buckets_at);
    return bucket + 1 == first + layout.buckets ? first : bucket + 1;
  }
  ROWGRAD_DEVICE uint32_t tag_of(uint64_t hash) const {
    return static_cast<uint32_t>(hash) & ~layout.slot_mask;
  }

  // Returns the key's slot, or 0. Nothing may be inserting or erasing meanwhile.
  ROWGRAD_DEVICE uint32_t find(int64_t key) const {
    const uint64_t hash = hash_of(key);
    const uint32_t tag = tag_of(hash);
    Bucket* bucket = first_bucket(hash);
    // In a small map, some key may have passed every bucket.
    for (uint32_t left = layout.buckets; left > 0; --left, bucket = after(bucket)) {
      const Bucket seen = read(bucket);
      // XOR with the tag leaves just the slot of an entry that matches, and makes all others 0 or
      // larger than any slot. So a minimum finds the next match after `tried`, without a branch for
      // each entry. There is rarely more than one.
      for (uint32_t tried = 0;;) {
        uint32_t gap = ~0u;
        for (const uint32_t entry : seen.entries) gap = lesser(gap, (entry ^ tag) - tried - 1);
        if (gap >= layout.slot_mask - tried) break;
        tried += gap + 1;
        if (read(&slot(tried)->key) == key) return tried;
      }
      if (seen.passed == 0) break;
    }
    return 0;
  }

  // Gives a slot to a key that has none. Threads may do so at once, each for another slot.
  ROWGRAD_DEVICE void assign(uint32_t number, bool is_taken, const Slot& owner) const {
    if (is_taken) erase(read(&slot(number)->key), number);
    write(slot(number), owner);
    const uint64_t hash = hash_of(owner.key);
    for (Bucket* bucket = first_bucket(hash);; bucket = after(bucket)) {
      for (uint32_t empty = places_of(0, bucket); empty != 0; empty &= empty - 1) {
        if (atomic_fill(bucket->entries + lowest_bit(empty), tag_of(hash) | number) == 0) return;
      }
      atomic_add(&bucket->passed, 1u);
    }
  }

 private:
  template <class T>
  ROWGRAD_DEVICE T* at(int64_t offset) const {
    return reinterpret_cast<T*>(buffer_ + offset);
  }

  // A bit for each place that holds this entry. It costs one trip to memory, and no branch.
  static ROWGRAD_DEVICE uint32_t places_of(uint32_t entry, const Bucket* bucket) {
    const Bucket seen = read(bucket);
    uint32_t places = 0;
    for (int place = 0; place < Bucket::size; ++place) {
      places |= static_cast<uint32_t>(seen.entries[place] == entry) << place;
    }
    return places;
  }

  ROWGRAD_DEVICE void erase(int64_t key, uint32_t number) const {
    const uint64_t hash = hash_of(key);
    Bucket* bucket = first_bucket(hash);
    for (uint32_t left = layout.buckets; left > 0; --left, bucket = after(bucket)) {
      if (const uint32_t own = places_of(tag_of(hash) | number, bucket); own != 0) {
        atomic_exchange(bucket->entries + lowest_bit(own), 0u);
        return;
      }
      atomic_add(&bucket->passed, ~0u);
    }
  }

  std::byte* buffer_;
};
