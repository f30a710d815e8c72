// The HIP back end with its gate on.
#pragma once

#include "gpu/backend.hpp"

namespace rowgrad::detail::ROWGRAD_GPU {

class TunedBackend final : public GpuBackend {
 public:
  using GpuBackend::GpuBackend;

  // What the tuned kernel does not serve goes to the shared one.
  void update(const Call& call, const Reduction& reduction, const Storage& storage,
              const Step& step) const override;
};

}  // namespace rowgrad::detail::ROWGRAD_GPU
