// 16-bit values against their definition, on the host and through each back end.
#include <algorithm>
#include <cmath>
#include <limits>

#include "support/support.hpp"

namespace rowgrad::test {
namespace {

ROWGRAD_SUITE(Narrowing, all_targets());

constexpr float infinity = std::numeric_limits<float>::infinity();

struct Encoding {
  DType dtype;
  int fraction_bits;
  int bias;

  int infinity_bits() const { return (2 * bias + 1) << fraction_bits; }

  // Takes the bits of infinity for the next power of two.
  double magnitude(int bits) const {
    const int exponent = bits >> fraction_bits;
    const int fraction = bits - (exponent << fraction_bits);
    return std::ldexp(fraction + (exponent > 0 ? 1 << fraction_bits : 0),
                      std::max(exponent, 1) - bias - fraction_bits);
  }

  float value(int bits) const {
    if (bits >= 0x8000) return -value(bits - 0x8000);
    if (bits < infinity_bits()) return static_cast<float>(magnitude(bits));
    return bits == infinity_bits() ? infinity : NAN;
  }

  Floats all_values() const {
    Floats values;
    for (int bits = 0; bits < 65536; ++bits) values.push_back(value(bits));
    return values;
  }
};

constexpr Encoding encodings[] = {{DType::fp16, 10, 15}, {DType::bf16, 7, 127}};

// Every value but zero, every tie and the floats on either side of it, with what each rounds to.
struct Probes {
  explicit Probes(const Encoding& encoding) {
    for (int bits = 0; bits < encoding.infinity_bits(); ++bits) {
      const float low = encoding.value(bits);
      const float high = encoding.value(bits + 1);
      const auto tie =
          static_cast<float>((encoding.magnitude(bits) + encoding.magnitude(bits + 1)) / 2);
      add(std::nextafter(tie, 0.0f), low);
      add(tie, bits % 2 == 0 ? low : high);
      add(std::nextafter(tie, infinity), high);
      add(high, high);
    }
    add(std::numeric_limits<float>::max(), infinity);
    add(std::numeric_limits<float>::denorm_min(), 0);
    // NaNs whose payloads are only in the bits that are dropped, or would carry into the sign.
    add(std::nanf("0x1"), NAN);
    add(std::nanf("0x3fffff"), NAN);
    add(__builtin_nansf("0x1"), NAN);
  }

  void add(float input, float result) {
    inputs.insert(inputs.end(), {input, -input});
    rounded.insert(rounded.end(), {result, -result});
  }

  Floats inputs;
  Floats rounded;
};

// A table that holds the values and then ones, and a bag for each row. The odd width leaves a tail
// after the whole vectors.
Problem each_row_once(Floats values, DType dtype) {
  constexpr int64_t width = 251;
  const int64_t rows = count_of(values) / width + 1;
  values.resize(rows * width, 1);
  Problem problem = small_problem(up_to(rows - 1), up_to(rows), Pooling::sum, {width});
  problem.tables[0] = {rows, width, dtype};
  problem.weights = {values};
  return problem;
}

// One step that takes a 16-bit table from zeros to these values, rounded.
Problem step_to(const Floats& values, DType dtype, Rounding rounding) {
  Problem problem = each_row_once(values, dtype);
  problem.batches[0].gradient = problem.weights[0];
  for (float& value : problem.batches[0].gradient) value = -value;
  problem.weights = zeros_like(problem.weights);
  problem.optimizer.rounding = rounding;
  return problem;
}

testing::AssertionResult starts_with(const Floats& actual, const Floats& expected) {
  return same_bits(row_of(actual, 0, count_of(expected)), expected);
}

TEST(Conversion, WidensEvery16BitValue) {
  Floats halves;
  Floats brains;
  for (int bits = 0; bits < 65536; ++bits) {
    halves.push_back(to_float(Half{static_cast<uint16_t>(bits)}));
    brains.push_back(to_float(BFloat16{static_cast<uint16_t>(bits)}));
  }
  EXPECT_TRUE(same_bits(halves, encodings[0].all_values()));
  EXPECT_TRUE(same_bits(brains, encodings[1].all_values()));
}

TEST(Conversion, NarrowsToNearestEven) {
  for (const Encoding& encoding : encodings) {
    Probes probes(encoding);
    probes.add(0, 0);
    Floats actual;
    for (const float input : probes.inputs) {
      actual.push_back(encoding.value(encoding.dtype == DType::fp16 ? to_half(input).bits
                                                                    : to_bfloat16(input).bits));
    }
    EXPECT_TRUE(same_bits(actual, probes.rounded)) << name_of(encoding.dtype);
  }
}

TEST_P(Narrowing, Every16BitValueIsReadExactlyFromTablesAndGradients) {
  for (const Encoding& encoding : encodings) {
    SCOPED_TRACE(name_of(encoding.dtype));
    Problem problem = each_row_once(encoding.all_values(), encoding.dtype);
    problem.gradient.dtype = encoding.dtype;
    problem.batches[0].gradient = problem.weights[0];
    Instance instance(context(), problem);
    EXPECT_TRUE(same_bits(instance.forward(), problem.weights[0]));
    EXPECT_TRUE(same_bits(instance.sparse_gradient(instance.plan()).values, problem.weights[0]));
  }
}

TEST_P(Narrowing, OutputsWeightsAndDenseGradientsRoundToNearestEven) {
  for (const Encoding& encoding : encodings) {
    SCOPED_TRACE(name_of(encoding.dtype));
    const Probes probes(encoding);
    Problem lookup = each_row_once(probes.inputs, DType::fp32);
    lookup.output.dtype = encoding.dtype;
    EXPECT_TRUE(starts_with(Instance(context(), lookup).forward(), probes.rounded));

    Problem problem = step_to(probes.inputs, encoding.dtype, Rounding::nearest);
    EXPECT_TRUE(starts_with(trained(context(), problem)[0], probes.rounded));

    problem.optimizer.rounding = Rounding::stochastic;
    problem.step.factor = -1;
    Instance instance(context(), problem);
    EXPECT_TRUE(
        starts_with(instance.dense_gradient(instance.plan(), problem.weights)[0], probes.rounded));
  }
}

TEST_P(Narrowing, StochasticRoundingIsUnbiasedDownToTheSubnormals) {
  constexpr int64_t draws = 40000;  // a standard deviation of at most 0.0025
  for (const Encoding& encoding : encodings) {
    const int least_normal = 1 << encoding.fraction_bits;
    const int one = encoding.bias << encoding.fraction_bits;
    for (const int bits : {0, 5, least_normal - 1, least_normal, one - 1, 0x8000, 0x8000 + one}) {
      for (const float fraction : {0.03125f, 0.75f}) {
        SCOPED_TRACE(join(name_of(encoding.dtype), " bits ", bits, " plus ", fraction));
        const float near = encoding.value(bits);
        const float far = encoding.value(bits + 1);
        const Problem problem = step_to(Floats(draws, near + fraction * (far - near)),
                                        encoding.dtype, Rounding::stochastic);
        const Floats stored = row_of(trained(context(), problem)[0], 0, draws);
        const auto away = std::count(stored.begin(), stored.end(), far);
        EXPECT_EQ(away + std::count(stored.begin(), stored.end(), near), draws);
        EXPECT_NEAR(static_cast<double>(away) / draws, fraction, 0.01);
      }
    }
  }
}

TEST_P(Narrowing, StochasticRoundingKeepsValuesThatFit) {
  for (const Encoding& encoding : encodings) {
    Problem problem = each_row_once(encoding.all_values(), encoding.dtype);
    fill_gradients(problem, 0);
    EXPECT_TRUE(same_bits(trained(context(), problem)[0], problem.weights[0]));
  }
}

TEST_P(Narrowing, AStepTooSmallToStoreMovesItsShareOfTheWeights) {
  Problem problem = random_problem({{256, 256, DType::fp16}}, 256, 1, OptimizerKind::sgd);
  problem.optimizer = {OptimizerKind::rowwise_adagrad, 0x1p-13f, 0};
  problem.weights = {Floats(65536, 1)};
  problem.batches[0].ids = up_to(255);
  fill_gradients(problem, 1);
  const Floats stored = trained(context(), problem)[0];
  const auto moved = std::count(stored.begin(), stored.end(), 1 - 0x1p-11f);
  EXPECT_NEAR(static_cast<double>(moved) / 65536, 0.25, 0.01);
  EXPECT_EQ(moved + std::count(stored.begin(), stored.end(), 1.0f), 65536);
  EXPECT_TRUE(same_bits(trained(context(), problem)[0], stored));
}

TEST_P(Narrowing, SeedStepTableRowAndColumnEachGiveIndependentDraws) {
  constexpr int64_t draws = 20000;
  const Problem base = step_to(Floats(draws, 1 + 0x1p-11f), DType::fp16, Rounding::stochastic);
  std::vector<Problem> others(6, base);
  others[0].optimizer.seed = 1;
  others[1].optimizer.seed = uint64_t{1} << 40;
  others[2].step.count = 1;
  others[3].tables[0].origin.table_id = 1;
  others[4].tables[0].origin.first_row = int64_t{1} << 32;
  others[5].tables[0].origin.first_column = 1;
  const Floats first = trained(context(), base)[0];
  for (size_t index = 0; index < others.size(); ++index) {
    const Floats second = trained(context(), others[index])[0];
    double agreed = 0;
    for (int64_t at = 0; at < draws; ++at) agreed += first[at] == second[at] ? 1 : 0;
    EXPECT_NEAR(agreed / draws, 0.5, 0.02) << "change " << index;
  }
}

TEST_P(Narrowing, AShardRoundsAsTheWholeTable) {
  constexpr int64_t rows = 12;
  constexpr int64_t width = 50;
  constexpr int64_t first_row = 5;
  constexpr int64_t first_column = 13;
  const auto corner = [&](const Floats& values) {
    Floats part;
    for (int64_t at = first_row * width; at < rows * width; ++at) {
      if (at % width >= first_column) part.push_back(values[at]);
    }
    return part;
  };
  for (const Encoding& encoding : encodings) {
    Problem whole = random_problem({{rows, width, encoding.dtype}}, rows, 1, OptimizerKind::adam);
    whole.tables[0].origin.table_id = 9;
    whole.batches[0].ids = up_to(rows - 1);

    Problem shard = whole;
    shard.tables[0] = {rows - first_row, width - first_column, encoding.dtype};
    shard.tables[0].origin = {9, first_row, first_column};
    shard.weights = {corner(whole.weights[0])};
    shard.batches = {
        {up_to(rows - first_row - 1), up_to(rows - first_row), corner(whole.batches[0].gradient)}};
    EXPECT_TRUE(same_bits(trained(context(), shard)[0], corner(trained(context(), whole)[0])));
  }
}

}  // namespace
}  // namespace rowgrad::test
