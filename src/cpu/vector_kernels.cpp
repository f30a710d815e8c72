// Builds the inner loops of the -inl.h files. Highway compiles this file once for each instruction
// set, which it calls a target, and then once more to list them.
#include "cpu/vector_kernels.hpp"

#include <algorithm>
#include <cstring>
#include <new>
#include <vector>

#include "core/summation.hpp"

#ifdef __aarch64__
// Every core has NEON, so there is nothing to choose at run time, and SVE's vectors cannot sit in
// arrays. Highway's own test would ask for AES too, which these loops never use. The second bit is
// NEON without AES, for which Highway 1.0.3 has no name.
#define HWY_COMPILE_ONLY_STATIC
#define ROWGRAD_VECTOR_TARGETS (HWY_NEON | HWY_NEON << 1)
#else
// Later x86 targets add nothing that these loops use.
#define ROWGRAD_VECTOR_TARGETS (HWY_AVX3 | HWY_AVX2 | HWY_SSSE3)
#endif
// The scalar targets must stay enabled as Highway's baseline, but get no kernels.
#define HWY_DISABLED_TARGETS (~(ROWGRAD_VECTOR_TARGETS | HWY_EMU128 | HWY_SCALAR))

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/vector_kernels.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#if HWY_TARGET & ROWGRAD_VECTOR_TARGETS
HWY_BEFORE_NAMESPACE();
namespace rowgrad::detail::cpu::HWY_NAMESPACE {
namespace {

// Three kinds of hint in these files save instructions, as counted for GCC 12:
// - HWY_UNROLL keeps a tile in registers. At -O2, forward would take 4.7 times as many without it.
// - HWY_NOINLINE gives a loop the registers to itself, which saves 5% of backward on `uniform`.
// - HWY_FLATTEN inlines the lambdas of an update, which saves 1.4% of backward at width 12.

// clang-format off
#include "cpu/lanes-inl.h"
#include "cpu/fold-inl.h"
#include "cpu/sum-inl.h"
#include "cpu/update-inl.h"
#include "cpu/fused-inl.h"
// clang-format on

constexpr VectorKernels table{
    sum_rows,       max_rows, dot_rows, store_row, square_sums, optimizer, update_for<Accumulate>,
    fused_optimizer};

}  // namespace
}  // namespace rowgrad::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#if HWY_ONCE
namespace rowgrad::detail::cpu {

Span<const InstructionSet> instruction_sets() {
  static const std::vector<InstructionSet> sets = [] {
    std::vector<InstructionSet> list;
#if defined(__aarch64__) && (HWY_STATIC_TARGET & ROWGRAD_VECTOR_TARGETS)
    list.push_back({"cpu_neon", "Highway kernels for NEON", &HWY_STATIC_DISPATCH(table)});
#else
    const auto add = [&](int64_t target, InstructionSet set) {
      if (set.kernels == nullptr) return;
      if ((hwy::SupportedTargets() & target) == 0) set.kernels = nullptr;
      list.push_back(set);
    };
    add(HWY_AVX3, {"cpu_avx512", "Highway kernels for AVX-512", HWY_CHOOSE_AVX3(table)});
    add(HWY_AVX2, {"cpu_avx2", "Highway kernels for AVX2", HWY_CHOOSE_AVX2(table)});
    add(HWY_SSSE3, {"cpu_ssse3", "Highway kernels for SSSE3", HWY_CHOOSE_SSSE3(table)});
#endif
    return list;
  }();
  return sets;
}

}  // namespace rowgrad::detail::cpu
#endif
