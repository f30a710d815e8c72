// PageFetcher. Asking for a resident page costs several times as much as updating a row in it. So a
// fetcher remembers the pages that it has asked for, and asks for each only once. The system may
// drop pages meanwhile, so it checks a sample of them in each batch, and starts afresh if one is
// gone.
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <vector>

#include "core/addresser.hpp"
#include "core/batch.hpp"
#include "rowgrad/detail/validate.hpp"
#include "rowgrad/files.hpp"
#include "runtime/mapped_file.hpp"

namespace rowgrad::detail {
namespace {

// One id in so many is checked, so about as many pages are read singly before a loss is noticed.
constexpr int64_t sampling_stride = 256;
constexpr int64_t least_samples = 8;

// A set of numbers. Threads share one without a lock, which a fork could leave held.
class Bits {
 public:
  explicit Bits(int64_t count) : words_(divide_up<int64_t>(count, 64)) {}

  int64_t words() const { return count_of(words_); }
  bool has(uint64_t bit) const {
    return (words_[bit / 64].load(std::memory_order_relaxed) >> bit % 64 & 1) != 0;
  }
  void set(uint64_t bit) { words_[bit / 64] |= uint64_t{1} << bit % 64; }
  void clear() {
    for (std::atomic<uint64_t>& word : words_) word.store(0, std::memory_order_relaxed);
  }

  // Clears a word, and visits the bits that it had in ascending order.
  template <class Visit>
  void take(int64_t word, const Visit& visit) {
    if (words_[word].load(std::memory_order_relaxed) == 0) return;
    for (uint64_t bits = words_[word].exchange(0); bits != 0; bits &= bits - 1) {
      visit(word * 64 + __builtin_ctzll(bits));
    }
  }

 private:
  std::vector<std::atomic<uint64_t>> words_;
};

// The pages of one buffer.
class Pages {
 public:
  Pages(const void* data, int64_t bytes)
      : shift_(__builtin_ctzll(page_bytes())),
        lead_(static_cast<int64_t>(reinterpret_cast<uintptr_t>(data) % page_bytes())),
        first_(reinterpret_cast<uintptr_t>(data) - lead_),
        asked_(page_of(bytes) + 1),
        wanted_(page_of(bytes) + 1),
        wanted_words_(wanted_.words()) {}

  bool has_lost(int64_t byte) const {
    if (!asked_.has(page_of(byte))) return false;
#ifdef __linux__
    unsigned char state = 1;
#else
    char state = 1;
#endif
    mincore(reinterpret_cast<void*>(address_of(page_of(byte))), 1, &state);
    return (state & 1) == 0;
  }

  void start_afresh() { asked_.clear(); }

  // Notes that the pages of these bytes are wanted, and returns whether any is new.
  bool want(int64_t byte, int64_t count) {
    bool is_new = false;
    for (int64_t page = page_of(byte), last = page_of(byte + count - 1); page <= last; ++page) {
      if (asked_.has(page)) continue;
      asked_.set(page);
      wanted_.set(page);
      wanted_words_.set(page / 64);
      is_new = true;
    }
    return is_new;
  }

  // Asks for the wanted pages in the file's order, with neighbours in one request, and counts them.
  int64_t ask() {
    int64_t begin = 0, end = 0, total = 0;
    const auto send = [&] { ask_for_pages(address_of(begin), (end - begin) << shift_); };
    const auto add = [&](int64_t page) {
      if (page != end) {
        send();
        begin = page;
      }
      end = page + 1;
      ++total;
    };
    for (int64_t index = 0; index < wanted_words_.words(); ++index) {
      wanted_words_.take(index, [&](int64_t word) { wanted_.take(word, add); });
    }
    send();
    return total;
  }

 private:
  int64_t page_of(int64_t byte) const { return (lead_ + byte) >> shift_; }
  uintptr_t address_of(int64_t page) const { return first_ + (page << shift_); }

  int shift_;
  int64_t lead_;
  uintptr_t first_;
  Bits asked_;
  Bits wanted_;        // those of `asked_` that are yet to be sent
  Bits wanted_words_;  // a bit for each of its words, so that a small batch need not read them all
};

// The rows that one feature can touch in one buffer.
struct Part {
  RowBytes bytes;
  int64_t first_row = 0;
  int64_t end_row = 0;

  Part() = default;
  Part(const Layout& layout, const TableLayout& table, int buffer)
      : bytes(layout, table, buffer),
        first_row(buffer == 0 ? 0 : table.frozen_rows),
        end_row(bytes.width > 0 ? table.rows : 0) {}

  bool holds(int64_t id) const { return id >= first_row && id < end_row; }
};

}  // namespace
}  // namespace rowgrad::detail

namespace rowgrad {

struct PageFetcher::State {
  State(const Context& given_context, const Tables& given_tables, const Storage& storage,
        bool is_home)
      : context(given_context), tables(given_tables) {
    const detail::Dispatch dispatch("PageFetcher", context, tables);
    const detail::Layout& layout = dispatch.layout();
    dispatch.require(&dispatch.backend().memory() == &detail::host_memory(), "the back end is ",
                     dispatch.backend().memory().name(), ", which cannot read a file's pages");
    dispatch.require(!is_home || layout.has_cached, "no table is cached, so there is no home");
    is_home ? dispatch.home(storage) : dispatch.weights(storage.weights, "weights");
    const auto& bytes = (is_home ? layout.used_at_home : layout.used).end;

    for (int buffer = 0; buffer < detail::row_buffers; ++buffer) {
      if (buffer > 0) {
        const Span<float>& state = detail::state_in(storage, buffer - 1);
        // A program that only looks rows up has no state.
        if (bytes[buffer] == 0 || (state.data == nullptr && state.size == 0)) continue;
        dispatch.array(state, bytes[buffer] / 4, "the state");
      }
      Buffer& added =
          buffers.emplace_back(Buffer{{detail::buffer_in(storage, buffer), bytes[buffer]}, {}});
      for (const detail::FeatureLayout& feature : layout.features) {
        const detail::TableLayout* table = &layout.tables[feature.table];
        if (is_home) {
          const detail::MappingLayout& mapping = layout.mappings[feature.table];
          table = mapping.is_cached ? &mapping.home : nullptr;
        }
        added.parts.push_back(table != nullptr ? detail::Part(layout, *table, buffer)
                                               : detail::Part{});
      }
    }
  }

  struct Buffer {
    detail::Pages pages;
    std::vector<detail::Part> parts;  // for each feature

    // Visits the rows at every `stride`-th position from `first`.
    template <class Visit>
    void each_row(const detail::BatchView batch, int64_t first, int64_t stride,
                  const Visit& visit) const {
      int64_t position = first;
      for (int64_t feature = 0; feature < detail::count_of(parts); ++feature) {
        const auto bound = [&](int64_t index) {
          return std::clamp<int64_t>(offset_at(batch, first_bag(batch, index)), 0, batch.id_count);
        };
        const int64_t begin = bound(feature), end = bound(feature + 1);
        if (position < begin) position += detail::round_up(begin - position, stride);
        for (const detail::Part part = parts[feature]; position < end; position += stride) {
          const int64_t id = id_at(batch, position);
          if (part.holds(id)) visit(start_of(part.bytes.rows, id), part.bytes.width);
        }
      }
    }

    int64_t fetch(const detail::BatchView& batch, int64_t call) {
      const int64_t stride =
          std::clamp<int64_t>(batch.id_count / detail::least_samples, 1, detail::sampling_stride);
      bool has_lost = false, has_new = false;
      each_row(batch, call % stride, stride,
               [&](int64_t byte, int64_t) { has_lost = has_lost || pages.has_lost(byte); });
      if (has_lost) pages.start_afresh();
      each_row(batch, 0, 1,
               [&](int64_t byte, int64_t count) { has_new |= pages.want(byte, count); });
      return has_new ? pages.ask() : 0;
    }
  };

  Context context;
  Tables tables;
  std::vector<Buffer> buffers;  // the weights first
  std::atomic<int64_t> calls{0};
};

PageFetcher::PageFetcher(const Context& context, const Tables& tables, const Storage& storage)
    : PageFetcher(std::make_shared<State>(context, tables, storage, false)) {}

PageFetcher PageFetcher::of_home(const Context& context, const Tables& tables,
                                 const Storage& home) {
  return PageFetcher(std::make_shared<State>(context, tables, home, true));
}

int64_t PageFetcher::fetch(const Batch& batch, bool trains) const {
  const detail::BatchView view =
      detail::Dispatch("fetch", state_->context, state_->tables).keys(batch);
  const int64_t call = state_->calls++;
  int64_t pages = 0;
  for (size_t index = 0; index < (trains ? state_->buffers.size() : 1); ++index) {
    pages += state_->buffers[index].fetch(view, call);
  }
  return pages;
}

}  // namespace rowgrad
