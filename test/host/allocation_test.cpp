// A step allocates nothing, on any thread, through operator new or malloc.
#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <new>

#include "support/support.hpp"

namespace {
std::atomic<int64_t> allocations{0};
}

// Names that the sanitizers and the C library fix.
// NOLINTBEGIN(bugprone-reserved-identifier)
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define ROWGRAD_SANITIZER_OWNS_MALLOC
#elif defined(__has_feature)
#if __has_feature(address_sanitizer) || __has_feature(thread_sanitizer)
#define ROWGRAD_SANITIZER_OWNS_MALLOC
#endif
#endif

#if defined(ROWGRAD_SANITIZER_OWNS_MALLOC)
extern "C" int __sanitizer_install_malloc_and_free_hooks(void (*)(const volatile void*, size_t),
                                                         void (*)(const volatile void*));
static const bool counting =
    __sanitizer_install_malloc_and_free_hooks([](const volatile void*, size_t) { ++allocations; },
                                              [](const volatile void*) {}) != 0;
#elif defined(__GLIBC__)
// The standard library's operator new comes through these too.
extern "C" {
void* __libc_malloc(size_t);
void* __libc_calloc(size_t, size_t);
void* __libc_realloc(void*, size_t);
void* __libc_memalign(size_t, size_t);

void* malloc(size_t size) noexcept {
  ++allocations;
  return __libc_malloc(size);
}
void* calloc(size_t count, size_t size) noexcept {
  ++allocations;
  return __libc_calloc(count, size);
}
void* realloc(void* old, size_t size) noexcept {
  ++allocations;
  return __libc_realloc(old, size);
}
void* memalign(size_t alignment, size_t size) noexcept {
  ++allocations;
  return __libc_memalign(alignment, size);
}
void* aligned_alloc(size_t alignment, size_t size) noexcept { return memalign(alignment, size); }
int posix_memalign(void** result, size_t alignment, size_t size) noexcept {
  *result = memalign(alignment, size);
  return *result != nullptr ? 0 : ENOMEM;
}
}
static const bool counting = true;
#else
static const bool counting = false;
#endif
// NOLINTEND(bugprone-reserved-identifier)

namespace rowgrad::test {
namespace {

ROWGRAD_SUITE(Allocation, cpu_targets());

constexpr const char* cannot_count = "counting allocations needs glibc or a sanitizer";

template <class Calls>
int64_t allocations_in(Calls calls) {
  const int64_t before = allocations;
  calls();
  return allocations - before;
}

TEST(AllocationCount, SeesMallocAndBothKindsOfNew) {
  if (!counting) GTEST_SKIP() << cannot_count;
  EXPECT_EQ(allocations_in([] {
              void* volatile block = std::malloc(8);
              std::free(block);
              block = ::operator new(8);
              ::operator delete(block);
              block = ::operator new (8, std::align_val_t{256});
              ::operator delete (block, std::align_val_t{256});
            }),
            3);
}

// The first round lets a thread pool start, so it is counted only where there is none.
void expect_no_allocation(const Context& context, const Problem& problem, bool has_pool) {
  Instance in(context, problem);
  const Tables& tables = in.tables;
  const Batch& batch = in.batches[0];
  int64_t ids = 0;
  for (const Batch& each : in.batches) ids += each.ids.size;
  int64_t room = 1 + ids * tables.max_width();
  for (const Input& gradient : in.gradients) room = std::max(room, gradient.size);
  Buffer<float> values(context, room);
  Buffer<int64_t> rows(context, ids);
  Buffer<int64_t> starts(context, count_of(problem.tables) + 1);
  Buffer<std::byte> dense(context, tables.weight_bytes());
  const auto every_call = [&] {
    workspace_size(in.context, tables, Capacity{int64_t{65536} * 214, 65536});
    for (const Batch& each : in.batches) {
      forward(in.context, tables, in.storage.weights, each, values);
    }
    if (takes_sample_weights(problem)) {
      sample_weight_gradient(in.context, tables, in.storage.weights, batch, in.gradients[0],
                             values);
    }
    const Plan plan = in.plan();
    gradient_norm(in.context, tables, plan, in.gradients, {values.data()});
    sparse_gradient(in.context, tables, plan, in.gradients, {rows, values, starts});
    dense_gradient(in.context, tables, plan, in.gradients, dense);
    in.update(plan);
    in.backward();
  };
  if (has_pool) every_call();
  EXPECT_EQ(allocations_in(every_call), 0) << context.threads << " threads: " << describe(problem);
}

TEST_P(Allocation, NoneInAStep) {
  if (!counting) GTEST_SKIP() << cannot_count;
  std::vector<Problem> problems = {
      random_problem({{3, 24}, {50000, 16, DType::bf16}}, 6000, 10, OptimizerKind::lamb),
      random_problem({{2, limits::width, DType::fp16}}, 2, 40, OptimizerKind::rowwise_adagrad)};
  for (uint64_t seed = 0; seed < 16; ++seed) {
    problems.push_back(generate(seed, Scope::well_conditioned));
  }
  for (const Problem& problem : problems) {
    Context threaded = context();
    for (const int threads : {1, 2, 7}) {
      threaded.threads = threads;
      expect_no_allocation(threaded, problem, threads > 1);
    }
    threaded.parallel_for = [](int workers, Task task) {
      for (int worker = 0; worker < workers; ++worker) task(worker);
    };
    expect_no_allocation(threaded, problem, false);
  }
}

}  // namespace
}  // namespace rowgrad::test
