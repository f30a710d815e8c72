#include "support/oracle.hpp"

#include <algorithm>
#include <cmath>
#include <valarray>

namespace rowgrad::test {
namespace {

using detail::count_of;
using Row = std::valarray<double>;

double norm(const Row& x) { return std::sqrt((x * x).sum()); }
Row mean_square(const Row& x) {
  return Row((x * x).sum() / static_cast<double>(x.size()), x.size());
}

// State with one value a row is held here repeated across the row.
struct RowUpdate {
  Optimizer settings;
  double rate;
  double k;
  Row g, w, state1, state2, state3;

  void rowwise_adagrad() {
    const double decay = settings.weight_decay;
    state1 += mean_square(settings.decay == Decay::l2 ? Row(g + decay * w) : g);
    const double q = rate / (std::sqrt(state1[0]) + settings.eps);
    double c = 1;
    if (settings.decay == Decay::l2) c = 1 - q * decay;
    if (settings.decay == Decay::decoupled) c = 1 - rate * decay;
    w = c * w - q * g;
    if (settings.max_norm > 0 && norm(w) > settings.max_norm) w *= settings.max_norm / norm(w);
  }

  Row penalty() const { return double{settings.weight_decay} * w; }
  double correction(double beta) const { return 1 - std::pow(beta, k); }

  void momentum(bool looks_ahead) {
    const double mu = settings.momentum;
    const Row d = g + penalty();
    state1 = mu * state1 + d;
    w -= rate * (looks_ahead ? Row(d + mu * state1) : state1);
  }

  void move_moments(const Row& squares) {
    const double beta1 = settings.beta1;
    const double beta2 = settings.beta2;
    state1 = beta1 * state1 + (1 - beta1) * g;
    state2 = beta2 * state2 + (1 - beta2) * squares;
  }

  Row adam_direction(const Row& squares) {
    move_moments(squares);
    const Row m = state1 / correction(settings.beta1);
    const Row v = state2 / correction(settings.beta2);
    return m / (std::sqrt(v) + double{settings.eps}) + penalty();
  }

  void sparse_adam() {
    move_moments(g * g);
    const double size = std::sqrt(correction(settings.beta2)) / correction(settings.beta1);
    w -= rate * (size * state1 / (std::sqrt(state2) + double{settings.eps}) + penalty());
  }

  void lamb(const Row& u) {
    const double ratio = norm(w) == 0 || norm(u) == 0 ? 1 : norm(w) / norm(u);
    w -= rate * ratio * u;
  }

  void lars() {
    const double decay = settings.weight_decay;
    const double ratio =
        norm(w) == 0 || norm(g) == 0 ? 1 : settings.trust * norm(w) / (norm(g) + decay * norm(w));
    state1 = double{settings.momentum} * state1 + rate * ratio * (g + decay * w);
    w -= state1;
  }

  // Algorithm 1 of McMahan et al. (2013), from the z that the weight and the state stand for.
  void ftrl(double gradient, double& weight, double& n, double& clamped_z) const {
    const double l1 = settings.l1;
    const double l2 = settings.l2;
    const auto stiffness = [&](double sum) { return (settings.beta + std::sqrt(sum)) / rate; };
    const double new_n = n + gradient * gradient;
    if (new_n == 0) return;
    double z = n == 0 ? -weight * stiffness(0) : clamped_z - weight * (stiffness(n) + l2);
    z += gradient - (stiffness(new_n) - stiffness(n)) * weight;
    n = new_n;
    weight = std::abs(z) <= l1 ? 0 : -(z - std::copysign(l1, z)) / (stiffness(n) + l2);
    clamped_z = std::clamp(z, -l1, l1);
  }

  void apply() {
    switch (settings.kind) {
      case OptimizerKind::sgd:
        w -= rate * g;
        break;
      case OptimizerKind::adagrad:
        state1 += g * g;
        w -= rate * g / (std::sqrt(state1) + double{settings.eps});
        break;
      case OptimizerKind::rowwise_adagrad:
        rowwise_adagrad();
        break;
      case OptimizerKind::adam:
        w -= rate * adam_direction(g * g);
        break;
      case OptimizerKind::partial_rowwise_adam:
        w -= rate * adam_direction(mean_square(g));
        break;
      case OptimizerKind::lamb:
        lamb(adam_direction(g * g));
        break;
      case OptimizerKind::partial_rowwise_lamb:
        lamb(adam_direction(mean_square(g)));
        break;
      case OptimizerKind::lars:
        lars();
        break;
      case OptimizerKind::ftrl:
        for (size_t at = 0; at < w.size(); ++at) ftrl(g[at], w[at], state1[at], state2[at]);
        break;
      case OptimizerKind::momentum:
        momentum(false);
        break;
      case OptimizerKind::nesterov:
        momentum(true);
        break;
      case OptimizerKind::decayed_sgd:
        w -= rate * (g + penalty());
        break;
      case OptimizerKind::sparse_adam:
        sparse_adam();
        break;
      case OptimizerKind::rowwise_corrected_adam:
        state3 += 1.0;
        k = state3[0];
        w -= rate * adam_direction(g * g);
        break;
    }
  }
};

Row load_row(const Doubles& values, const Table& table, int64_t row) {
  const int64_t held = count_of(values) / table.rows;
  Row result(table.width);
  for (int64_t column = 0; held > 0 && column < table.width; ++column) {
    result[column] = values[row * held + column % held];
  }
  return result;
}

void store_row(Doubles& values, const Table& table, int64_t row, const Row& source) {
  const int64_t held = count_of(values) / table.rows;
  std::copy_n(std::begin(source), held, values.begin() + row * held);
}

}  // namespace

Oracle::Oracle(const kit::Problem& problem) : problem_(problem), steps_(problem.step.count) {
  for (size_t index = 0; index < problem.tables.size(); ++index) {
    const Table& table = problem.tables[index];
    weights.emplace_back(problem.weights[index].begin(), problem.weights[index].end());
    for (int state_index = 0; state_index < detail::max_states; ++state_index) {
      Doubles& values = state[state_index].emplace_back(
          table.rows * kit::state_width(problem.optimizer, table, state_index));
      if (problem.state[state_index].empty()) continue;
      values.assign(problem.state[state_index][index].begin(),
                    problem.state[state_index][index].end());
    }
  }
  for (const kit::HostBatch& batch : problem.batches) {
    sample_weights.emplace_back(batch.sample_weights.begin(), batch.sample_weights.end())
        .resize(batch.ids.size(), 1);
  }
}

std::vector<Oracle::Rows> Oracle::output_rows(const kit::HostBatch& batch) const {
  const bool has_matrix =
      batch.sizes.empty() || (has_sequences(problem_) && batch.output_starts.empty());
  const auto is_in_matrix = [&](const Feature& feature) {
    return has_matrix && !is_sequence(problem_, feature);
  };
  std::vector<Rows> result;
  int64_t matrix_width = 0;
  int64_t end = 0;
  for (const Feature& feature : problem_.features) {
    const int64_t width = problem_.tables[feature.table].width;
    const int64_t count = batch.sizes.empty()
                              ? (count_of(batch.offsets) - 1) / count_of(problem_.features)
                              : batch.sizes[result.size()];
    result.push_back({count, matrix_width, width});
    if (!is_in_matrix(feature)) continue;
    matrix_width += width;
    end += count * width;
  }
  for (size_t index = 0; index < result.size(); ++index) {
    Rows& rows = result[index];
    if (is_in_matrix(problem_.features[index])) {
      rows.stride = matrix_width;
    } else {
      rows.start = batch.output_starts.empty() ? end : batch.output_starts[index];
      end += rows.count * rows.stride;
    }
  }
  return result;
}

std::vector<Oracle::Bag> Oracle::bags(size_t batch) const {
  const kit::HostBatch& given = problem_.batches[batch];
  const int64_t unpooled_width = is_unpooled(problem_) ? output_shape(problem_, given).width : 0;
  const std::vector<Rows> rows = output_rows(given);
  std::vector<Bag> result;
  int64_t bag = 0;
  for (size_t index = 0; index < rows.size(); ++index) {
    const Feature& feature = problem_.features[index];
    const Table& table = problem_.tables[feature.table];
    const bool keeps_padding =
        feature.pooling == Pooling::none || feature.pooling == Pooling::sequence;
    for (int64_t sample = 0; sample < rows[index].count; ++sample, ++bag) {
      if (unpooled_width == 0) {
        result.push_back({feature, rows[index].start + sample * rows[index].stride, {}});
      }
      for (int64_t position = given.offsets[bag]; position < given.offsets[bag + 1]; ++position) {
        if (unpooled_width > 0) result.push_back({feature, position * unpooled_width, {}});
        const int64_t id = given.ids[position];
        const bool left_out = id == table.padding_id && !keeps_padding;
        if (id >= 0 && id < table.rows && !left_out) result.back().lookups.push_back(position);
      }
    }
  }
  return result;
}

double Oracle::sample_weight(size_t batch, const Bag& bag, int64_t position) const {
  return bag.feature.pooling == Pooling::max ? 1 : sample_weights[batch][position];
}

double Oracle::weight(size_t batch, const Bag& bag, int64_t position, int64_t column) const {
  const int64_t table = bag.feature.table;
  const int64_t row = problem_.batches[batch].ids[position];
  return weights[table][row * problem_.tables[table].width + column];
}

Doubles Oracle::derivatives(size_t batch, const Bag& bag, int64_t column) const {
  const size_t count = bag.lookups.size();
  if (bag.feature.pooling == Pooling::mean) return Doubles(count, 1 / static_cast<double>(count));
  if (bag.feature.pooling != Pooling::max || count == 0) return Doubles(count, 1);
  const auto greatest =
      std::max_element(bag.lookups.begin(), bag.lookups.end(), [&](int64_t a, int64_t b) {
        return weight(batch, bag, a, column) < weight(batch, bag, b, column);
      });
  Doubles result(count, 0);
  result[greatest - bag.lookups.begin()] = 1;
  return result;
}

double Oracle::gradient(size_t batch, int64_t element) const {
  const double scaled = double{problem_.batches[batch].gradient[element]} * problem_.step.factor;
  const double bound = problem_.step.clamp;
  return bound > 0 ? std::clamp(scaled, -bound, bound) : scaled;
}

Doubles Oracle::forward(size_t batch, double unwritten) const {
  const detail::Shape shape = output_shape(problem_, problem_.batches[batch]);
  Doubles output(shape.rows * shape.width, unwritten);
  for (const Bag& bag : bags(batch)) {
    const int64_t width = problem_.tables[bag.feature.table].width;
    std::fill_n(&output[bag.output], is_unpooled(problem_) ? shape.width : width, 0);
    for (int64_t column = 0; column < width; ++column) {
      const Doubles derivative = derivatives(batch, bag, column);
      for (size_t lookup = 0; lookup < derivative.size(); ++lookup) {
        const int64_t position = bag.lookups[lookup];
        output[bag.output + column] += derivative[lookup] * sample_weight(batch, bag, position) *
                                       weight(batch, bag, position, column);
      }
    }
  }
  return output;
}

Doubles Oracle::sample_weight_gradient(size_t batch) const {
  Doubles result(sample_weights[batch].size());
  for (const Bag& bag : bags(batch)) {
    if (bag.feature.pooling == Pooling::max) continue;
    for (int64_t column = 0; column < problem_.tables[bag.feature.table].width; ++column) {
      const Doubles derivative = derivatives(batch, bag, column);
      for (size_t lookup = 0; lookup < derivative.size(); ++lookup) {
        const int64_t position = bag.lookups[lookup];
        result[position] += derivative[lookup] * gradient(batch, bag.output + column) *
                            weight(batch, bag, position, column);
      }
    }
  }
  return result;
}

Oracle::RowGradients Oracle::row_gradients() const {
  RowGradients rows;
  for (size_t batch = 0; batch < problem_.batches.size(); ++batch) {
    for (const Bag& bag : bags(batch)) {
      const Table& table = problem_.tables[bag.feature.table];
      for (int64_t column = 0; !table.frozen && column < table.width; ++column) {
        const Doubles derivative = derivatives(batch, bag, column);
        for (size_t lookup = 0; lookup < derivative.size(); ++lookup) {
          const int64_t position = bag.lookups[lookup];
          const int64_t id = problem_.batches[batch].ids[position];
          if (id == table.padding_id || id < table.frozen_rows) continue;
          Doubles& row = rows[{bag.feature.table, id}];
          row.resize(table.width);
          row[column] += derivative[lookup] * sample_weight(batch, bag, position) *
                         gradient(batch, bag.output + column);
        }
      }
    }
  }
  return rows;
}

void Oracle::update_row(int64_t table, int64_t row, const Doubles& g) {
  const Table& given = problem_.tables[table];
  const Optimizer settings = given.optimizer.value_or(problem_.optimizer);
  const kit::HostStep& step = problem_.step;
  RowUpdate update{settings,
                   step.table_rates.empty() ? step.learning_rate.value_or(settings.learning_rate)
                                            : step.table_rates[table],
                   static_cast<double>(steps_),
                   Row(g.data(), g.size()),
                   load_row(weights[table], given, row),
                   load_row(state[0][table], given, row),
                   load_row(state[1][table], given, row),
                   load_row(state[2][table], given, row)};
  update.apply();
  store_row(weights[table], given, row, update.w);
  store_row(state[0][table], given, row, update.state1);
  store_row(state[1][table], given, row, update.state2);
  store_row(state[2][table], given, row, update.state3);
}

void Oracle::step() {
  ++steps_;
  for (const auto& [place, g] : row_gradients()) update_row(place.first, place.second, g);
}

}  // namespace rowgrad::test
