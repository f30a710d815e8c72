// Problems that the tuned HIP kernels serve, which the generated ones seldom are.
#pragma once

#include <algorithm>

#include "hip/serves.hpp"
#include "support/support.hpp"

namespace rowgrad::test {

// In each table: rows seen once, rows seen a few times, and a long row of two runs.
inline Problem skewed_problem(const Integers& widths, OptimizerKind kind, DType dtype) {
  std::vector<Table> tables;
  for (const int64_t width : widths) tables.push_back({40, width, dtype});
  Problem problem = random_problem(tables, 10, 13, kind);
  Integers& ids = problem.batches[0].ids;
  for (size_t position = 0; position < ids.size(); ++position) {
    const auto own = static_cast<int64_t>(position % 130);
    ids[position] = own < 17 ? own : (own < 64 ? 17 + ids[position] % 9 : 21);
  }
  return problem;
}

// With any settings, several features of a table, several batches, and rows of every length.
inline Problem varied_problem(uint64_t seed) {
  namespace hip_tuned = detail::hip_tuned;
  Random random(seed);
  auto kind = static_cast<OptimizerKind>(seed % detail::count_of_names<OptimizerKind>);
  if (hip_tuned::refusal(kind) != nullptr) kind = OptimizerKind::rowwise_adagrad;
  const auto any_dtype = [&] { return random.pick({DType::fp32, DType::fp16, DType::bf16}); };
  Problem problem;
  problem.optimizer = {kind, 0.1f};
  problem.optimizer.rounding = random.pick({Rounding::nearest, Rounding::stochastic});
  if (random.one_in(2)) {
    problem.optimizer.weight_decay = 0.125f;
    problem.optimizer.decay = random.pick({Decay::l2, Decay::decoupled});
    problem.optimizer.max_norm = random.pick({0.0f, 3.0f});
  }
  problem.gradient = {any_dtype(), 4 * random.below(2)};
  problem.step.factor = random.pick({1.0f, 1.0f, -0.3f});
  problem.step.clamp = random.pick({0.0f, 0.0f, 0.25f});

  const bool is_pooled = !random.one_in(4);
  for (int64_t tables = random.between(1, 3); count_of(problem.tables) < tables;) {
    const int64_t width = 4 * random.between(1, random.pick({4, 16, 64, 256}));
    if (hip_tuned::refusal(kind, width) != nullptr) continue;
    for (int64_t left = random.pick({1, 1, 2}); left > 0; --left) {
      problem.features.push_back(
          {count_of(problem.tables),
           is_pooled ? random.pick({Pooling::sum, Pooling::sum, Pooling::mean}) : Pooling::none});
    }
    // An even number of rows keeps the next table aligned.
    problem.tables.push_back({2 * random.between(1, 75), width, any_dtype()});
    problem.weights.push_back(random.reals(problem.tables.back().rows * width));
  }
  for (int64_t batches = random.pick({1, 1, 2}); batches > 0; --batches) {
    HostBatch& batch = problem.batches.emplace_back(HostBatch{{}, {0}});
    const int64_t bags = random.between(1, 12);
    for (const Feature& feature : problem.features) {
      const Table& table = problem.tables[feature.table];
      for (int64_t bag = 0; bag < bags; ++bag) {
        for (int64_t left = random.below(table.width <= 64 ? 200 : 30); left > 0; --left) {
          batch.ids.push_back(
              random.below(std::min(table.rows, random.pick<int64_t>({1, 4, 150}))));
        }
        batch.offsets.push_back(count_of(batch.ids));
      }
    }
    if (takes_sample_weights(problem) && random.one_in(3)) {
      batch.sample_weights = random.reals(count_of(batch.ids));
    }
    const detail::Shape shape = output_shape(problem, batch);
    batch.gradient = random.reals(shape.rows * shape.width);
    // Sums of -0 show whether an absent lookup was added.
    if (random.one_in(8)) std::fill(batch.gradient.begin(), batch.gradient.end(), -0.0f);
  }
  return problem;
}

}  // namespace rowgrad::test
