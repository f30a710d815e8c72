// The sinks that change rows in place: the optimizers, and the dense gradient.
#include "gpu/backend.hpp"
#include "gpu/chunk_update.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {
namespace {

template <class Method>
void update_rows(Stream& stream, const Call& call, const Reduction& reduction,
                 const Preparation& preparation, const Buffers& buffers) {
  reduce_rows(stream, call, reduction.plan, prepare(stream, call, reduction, preparation),
              Update<Method>{buffers}, are_aligned(buffers));
}

}  // namespace

void GpuBackend::update(const Call& call, const Reduction& reduction, const Storage& storage,
                        const Step& step) const {
  Stream stream = open(call);
  with_method(call.layout, step, [&](auto tag) {
    update_rows<typename decltype(tag)::Type>(stream, call, reduction, {true, step},
                                              Buffers::of(storage));
  });
}

void GpuBackend::dense_gradient(const Call& call, const Reduction& reduction, void* dense) const {
  Stream stream = open(call);
  update_rows<Accumulate>(stream, call, reduction, {}, {dense, {}});
}

}  // namespace rowgrad::detail::ROWGRAD_GPU
