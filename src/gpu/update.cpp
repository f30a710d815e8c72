// The sinks that change rows in place: the optimizers, and the dense gradient.
#include "gpu/backend.hpp"
#include "gpu/chunk_update.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {

void GpuBackend::update(const Call& call, const Reduction& reduction, const Storage& storage,
                        const Step& step) const {
  Stream stream = open(call);
  const Buffers buffers = Buffers::of(storage);
  const Reducer reducer = prepare(stream, call, reduction, {true, step});
  with_method(call.layout, step, [&](auto tag) {
    const Update<typename decltype(tag)::Type> sink{buffers};
    reduce_rows(stream, call, reduction.plan, reducer, sink, are_aligned(buffers));
  });
}

void GpuBackend::dense_gradient(const Call& call, const Reduction& reduction, void* dense) const {
  Stream stream = open(call);
  const Buffers buffers{dense, {}};
  reduce_rows(stream, call, reduction.plan, prepare(stream, call, reduction, {}),
              Update<Accumulate>{buffers}, are_aligned(buffers));
}

}  // namespace rowgrad::detail::ROWGRAD_GPU
