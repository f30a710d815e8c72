// The tuned CPU back end. docs/cpu-kernels.md gives an overview and a guide to these files.
#pragma once

#include <vector>

#include "core/direct.hpp"
#include "cpu/vector_kernels.hpp"
#include "rowgrad/detail/select.hpp"

namespace rowgrad::detail::cpu {

class Cpu final : public Backend, public DirectBackend {
 public:
  explicit Cpu(const VectorKernels& kernels) : kernels_(kernels) {}

  int64_t workspace_size(const Call& call, const Capacity& capacity) const override;
  int64_t least_workspace_size(const Call& call, const Capacity& capacity) const override;
  void forward(const Call& call, const void* weights, const BatchView& batch,
               const Output& output) const override;
  void sample_weight_gradient(const Call& call, const void* weights, const BatchView& batch,
                              const Input& gradient, const Scaling& scaling,
                              float* result) const override;
  void plan(const Call& call, PlanData& plan) const override;
  void update(const Call& call, const Reduction& reduction, const Storage& storage,
              const Step& step) const override;
  void dense_gradient(const Call& call, const Reduction& reduction, void* dense) const override;
  void sparse_gradient(const Call& call, const Reduction& reduction,
                       const SparseGradient& result) const override;
  void gradient_norm(const Call& call, const Reduction& reduction,
                     const Norm& result) const override;
  void map_keys(const Call& call, const MapRequest& request) const override;
  void flush(const Call& call, const Storage& storage, const Storage& home) const override;
  void update_directly(const Context& context, Span<const DirectUpdate> updates) const override;

 private:
  const VectorKernels& kernels_;
};

// The catalog's kernels: one for each instruction set, best first.
inline std::vector<Kernel> kernels() {
  std::vector<Kernel> list;
  for (const InstructionSet& set : instruction_sets()) {
    const bool runs = set.kernels != nullptr;
    list.push_back({set.name, "cpu", "stable", set.summary, runs ? new Cpu(*set.kernels) : nullptr,
                    runs ? "" : "this processor lacks the instructions"});
  }
  if (list.empty()) {
    list.push_back({"cpu", "cpu", "stable", "vector kernels", nullptr,
                    "there are vector kernels only for x86-64 and AArch64"});
  }
  return list;
}

}  // namespace rowgrad::detail::cpu
