// The library's calls on tensors. A training step goes through three classes:
//
//   Kernels     a module's tables on one device, which makes the forward pass
//   Reduction   a plan with its gradients, which gives gradients and norms
//   Update      a checked step of an optimizer over a Reduction
//
// Whatever reaches a kernel is validated here or in the library's calls. A function named
// `take_...` checks a Python argument and keeps it alive. The GIL is released while a kernel runs.
#pragma once

#include <array>
#include <deque>
#include <memory>
#include <optional>
#include <tuple>

#include "core/direct.hpp"
#include "layout.hpp"
#include "tensors.hpp"

namespace rowgrad::python {

// Takes the addresses of torch_parallel_for and torch_get_num_threads. With torch's threads there
// is no second pool to fight them.
void use_threads(Address parallel_for, Address get_count);

// Torch's offsets usually leave out the end of the last bag. This checks that offsets on the CPU
// start at 0, and appends `end` if there is one.
nb::object closed_offsets(const Layout& layout, nb::handle offsets, std::optional<int64_t> end);

// Reads a _kernels.Settings, and validates it.
Optimizer optimizer_of(nb::handle settings);

// A _kernels.Batch whose types, shapes and sizes have passed. Nothing is copied until `open`.
struct GivenBatch {
  Tensor ids;
  Tensor offsets;  // or none, and then all the ids are one bag
  std::array<int64_t, 2> one_bag{};
  std::optional<Tensor> sample_weights;
  std::optional<Tensor> winners;
  std::optional<BatchSizes> sizes;
  Tensor uploaded_sizes;
  Sizes output_shape;

  int64_t bags() const { return offsets.object().is_valid() ? offsets.size() - 1 : 1; }
  Batch open();
};

// A Layout on one device, for one dtype and one kind of optimizer.
class Kernels {
 public:
  Kernels(std::shared_ptr<const Layout> layout, Context context, Device device, DType dtype,
          OptimizerKind kind, uint32_t* alarm);

  // Returns the output, the winners of max pooling, and whether the batch had bad data. The last is
  // given only on a GPU, and if it is asked for.
  nb::tuple forward(nb::handle weight, nb::handle batch, nb::handle dtype, bool marks_fault) const;
  nb::object sample_weight_gradient(nb::handle weight, nb::handle batch, nb::handle gradient) const;
  // For one table without pooling on the CPU, and ids of any shape. These give None unless the
  // tensors are plain and fit. The gradient is a dense one, or the parts of a coalesced one.
  nb::object look_up_rows(nb::handle weight, nb::handle ids) const;
  nb::object gradient_of_rows(nb::handle ids, nb::handle gradient, bool is_sparse) const;
  // Waits, throws what a GPU has met, and returns the ids that lookups skipped since the last call.
  int64_t check() const;
  // Returns a copy for updates, in which each table has its own _kernels.Settings.
  Kernels with_settings(const nb::list& settings) const;

 private:
  friend class DirectStep;
  friend class Fetch;
  friend class Maps;
  friend class Reduction;
  friend class Update;

  Context context() const;
  GivenBatch take_batch(const Context& context, nb::handle batch) const;
  std::optional<GivenBatch> take_plain_ids(nb::handle ids) const;
  const Sizes& table_shape() const;
  Tensor take_weight(nb::handle weight) const;
  Span<std::byte> take_map(nb::handle map) const;  // ignores it unless the tables have one
  Tensor take_gradient(nb::handle gradient, const GivenBatch& batch) const;
  void fill(const detail::Dispatch& dispatch, const detail::Call& call, const Tensor& weight,
            GivenBatch& batch, const Tensor& output) const;

  // The library names the table only for bad data, so this does it for a bad argument.
  template <class Work>
  auto labelled(const Work& work) const {
    try {
      return work();
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::argument) throw;
      throw Error(error.kind(), detail::join(layout_->label(), ": ", error.what()));
    }
  }

  std::shared_ptr<const Layout> layout_;
  Context base_;
  Device device_;
  DType dtype_;
  Tables tables_;
  std::array<int64_t, detail::max_states> state_sizes_;
  const detail::DirectBackend* direct_backend_;  // null unless its back end is one
};

// Batches, planned together, with a gradient for each. It serves any number of calls, one at a
// time.
class Reduction {
 public:
  // Plans the batches, which finds their bad data. The gradients may be left for `complete`. Unless
  // `fork` is None, it is called with the tensors that the plan uses, and returns the stream to
  // plan on. The caller orders that stream with the others.
  Reduction(const Kernels& kernels, const nb::list& batches, const nb::list& gradients,
            nb::handle fork);
  Reduction(const Kernels& kernels, GivenBatch batch, Tensor gradient);
  Reduction(const Reduction&) = delete;
  Reduction& operator=(const Reduction&) = delete;
  ~Reduction();

  // Gives it gradients. The kernels are for the same layout and device, and any dtype.
  void complete(const Kernels& kernels, const nb::list& gradients);

  // A factor is None, or a tensor of one float32 on the device.
  nb::object norm(nb::handle map) const;
  nb::object dense_gradient(const Sizes& shape, nb::handle factor) const;
  // The distinct rows, their sums and where each table's rows start. It waits for a GPU. The sums
  // are flat, with no padding between rows of different widths.
  std::tuple<nb::object, nb::object, Sizes> sparse_gradient(nb::handle dtype,
                                                            nb::handle factor) const;

  // The same for one table, as a sparse tensor's indices and values.
  nb::tuple sparse_parts(DType dtype) const;

 private:
  friend class Update;

  void take_gradients(const nb::list& gradients);
  void make_plan(Context& context, int64_t bytes, nb::handle fork);
  Sizes write_rows(const Tensor& ids, Output values, const int64_t* value_starts,
                   nb::handle factor) const;
  nb::list planned_tensors() const;
  Scaling scaling(nb::handle factor) const;

  Kernels kernels_;
  std::deque<GivenBatch> batches_;  // a Batch points into these
  std::vector<Tensor> gradient_tensors_;
  std::vector<Input> gradients_;
  Tensor workspace_;
  Plan plan_;
};

// A step that has passed every check, so that several can be made first and then all run.
class Update {
 public:
  // `step` is a _kernels.Step. The reduction must outlive this.
  Update(const Kernels& kernels, const Reduction& reduction, nb::handle step);

  void run() const;

 private:
  Tensor take_written(nb::handle tensor, const char* what, Element element, int64_t size);
  Scalar<const float> take_number(nb::handle number, const char* what);

  Kernels kernels_;
  const Reduction& reduction_;
  std::vector<Tensor> kept_;
  // Tensors that a kernel cannot write where they lie, each with the copy that it writes.
  std::vector<std::pair<nb::object, nb::object>> copies_;
  Optimizer optimizer_;
  Storage storage_;
  Step step_;
};

}  // namespace rowgrad::python
