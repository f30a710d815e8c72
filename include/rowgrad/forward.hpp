// The calls that read the tables straight from a batch, and so need no plan.
#pragma once

#include <cstdint>

#include "rowgrad/batch.hpp"
#include "rowgrad/context.hpp"
#include "rowgrad/detail/validate.hpp"
#include "rowgrad/step.hpp"
#include "rowgrad/tables.hpp"

namespace rowgrad {

/// Looks up the batch's rows and pools each bag. An empty bag gives zeros.
///
/// `output` gets a row of Tables::output_width() values for each sample, or for each id if all
/// features have Pooling::none. With a batch size for each feature it is flat: see BatchSizes. It
/// may be of any dtype. Bad data throws at once on the CPU and from check() on a GPU, and part of
/// the output may then have been written.
inline void forward(const Context& context, const Tables& tables, const ConstWeights& weights,
                    const Batch& batch, const Output& output) {
  const detail::Dispatch dispatch("forward", context, tables);
  dispatch.weights(weights, "weights");
  const detail::BatchView view = dispatch.batch(batch);
  dispatch.backend().forward(dispatch.call, weights.data, view,
                             dispatch.rows(output, dispatch.shape(batch), "output"));
}

/// Writes the gradient of each id's sample weight to `result`, or 0 for an id that took no part.
///
/// `gradient` is shaped like the batch's output. Call it before update(), since it needs the rows
/// that forward() saw. Some feature must have sum, mean or sequence pooling.
inline void sample_weight_gradient(const Context& context, const Tables& tables,
                                   const ConstWeights& weights, const Batch& batch,
                                   const Input& gradient, Span<float> result,
                                   const Scaling& scaling = {}) {
  const detail::Dispatch dispatch("sample_weight_gradient", context, tables);
  dispatch.require(dispatch.layout().takes_sample_weights,
                   "only sum and mean pooling have sample weights, and sequences");
  dispatch.weights(weights, "weights");
  const detail::BatchView view = dispatch.batch(batch);
  dispatch.array(result, batch.ids.size, "the result");
  detail::validate_numbers("sample_weight_gradient", scaling);
  dispatch.backend().sample_weight_gradient(
      dispatch.call, weights.data, view,
      dispatch.rows(gradient, dispatch.shape(batch), "the gradient"), scaling, result.data);
}

/// The numbers of ids that were left out under BadIds::skip.
struct Skipped {
  int64_t by_forward = 0;  ///< Those that forward() met.
  int64_t by_plan = 0;     ///< Those that plan() and backward() met.
};

/// Waits for the stream, and throws the first fault that a GPU has met in these tables since the
/// last check. Otherwise it returns the counts of skipped ids, and clears them.
///
/// A GPU's calls return before their kernels have seen the data, so bad ids, bad offsets, full
/// tables and stale plans are reported here. The CPU throws at once instead. Order this call after
/// the work of any other stream that uses the tables.
Skipped check(const Context& context, const Tables& tables);

}  // namespace rowgrad
