// A batch of lookups: its ids, its bags, and how many bags each feature has.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "rowgrad/context.hpp"
#include "rowgrad/tables.hpp"
#include "rowgrad/types.hpp"

namespace rowgrad {

class BatchSizes;

namespace detail {
struct SizesLayout;
inline const std::shared_ptr<const SizesLayout>& layout_of(const BatchSizes& sizes);

// For a framework with memory of its own. `upload` returns where it has put the bytes, and must
// keep them there. Without it, they go to an allocation of ours.
using Upload = std::function<const void*(const void* host, int64_t bytes)>;
BatchSizes make_batch_sizes(const Context& context, const Tables& tables,
                            const std::vector<int64_t>& sizes,
                            const std::vector<int64_t>& output_starts, const Upload& upload);
}  // namespace detail

/// A batch size for each feature, for Batch::sizes.
///
/// The output is then flat, with a matrix of size x width values for each feature. Like Tables, it
/// may allocate and upload when it is built, and copies are cheap.
class BatchSizes {
 public:
  /// Takes the number of bags of each feature of `tables`.
  ///
  /// `output_starts` says where each feature's matrix starts in the output, in elements, and these
  /// must not overlap. By default they follow one another. Tables with a sequence have another
  /// default: the pooled features, which must then be of one size, come first as one matrix with
  /// rows of Tables::output_width(), and the sequences follow it.
  BatchSizes(const Context& context, const Tables& tables, const std::vector<int64_t>& sizes,
             const std::vector<int64_t>& output_starts = {});

  /// Returns the number of values in the flat output.
  int64_t output_size() const;
  /// Returns where a feature's first row lies in the flat output, in elements.
  int64_t output_start(int64_t feature) const;

 private:
  friend const std::shared_ptr<const detail::SizesLayout>& detail::layout_of(
      const BatchSizes& sizes);
  friend BatchSizes detail::make_batch_sizes(const Context&, const Tables&,
                                             const std::vector<int64_t>&,
                                             const std::vector<int64_t>&, const detail::Upload&);

  explicit BatchSizes(std::shared_ptr<const detail::SizesLayout> layout)
      : layout_(std::move(layout)) {}

  std::shared_ptr<const detail::SizesLayout> layout_;
};

inline const std::shared_ptr<const detail::SizesLayout>& detail::layout_of(
    const BatchSizes& sizes) {
  return sizes.layout_;
}

/// The lookups of one forward pass, as views of the caller's memory.
///
/// Bags are ordered by feature, then sample. Bag k holds `ids[offsets[k]]` up to, but without,
/// `ids[offsets[k + 1]]`. Ids before the first offset or after the last are never read.
struct Batch {
  Indices ids{};      ///< The ids of all bags, one bag after another.
  Indices offsets{};  ///< Where each bag starts in the ids, and then where the last one ends.
  /// An optional factor for each id. Features with max pooling ignore theirs.
  Span<const float> sample_weights{};
  /// Needed for max pooling, and shaped like the output without a row stride. forward() writes each
  /// column's winning position in the ids, or -1 for an empty bag, and the backward calls read it.
  Span<int32_t> winners{};
  const BatchSizes* sizes = nullptr;  ///< Null means that every feature has as many bags.
};

}  // namespace rowgrad
