#include <cstdio>
#include <rowgrad/rowgrad.hpp>

int main() {
  using namespace rowgrad;
  const Context context;
  const Optimizer optimizer{OptimizerKind::rowwise_adagrad, /*learning_rate=*/0.2f};
  const Tables tables(context, {{/*rows=*/1000, /*width=*/4}}, {{0, Pooling::sum}}, optimizer);
  Buffer<float> weights(context, tables.weight_size()), state(context, tables.state_size(0));

  const Buffer<int64_t> ids(context, {7, 42, 7}), offsets(context, {0, 2, 3});
  const Batch batch{ids, offsets};  // two bags: {7, 42} and {7}
  Buffer<float> output(context, 2 * tables.output_width()), gradient(context, output.size());
  Buffer<std::byte> scratch(context, workspace_size(context, tables, batch));

  for (int step = 0; step < 200; ++step) {
    forward(context, tables, weights, batch, output);
    std::vector<float> error = output.read();
    for (float& value : error) value -= 1;  // the loss pulls every output towards 1
    gradient.write(error);
    backward(context, tables, {weights, state}, batch, gradient, scratch);
  }
  std::printf("outputs %.2f and %.2f\n", output.read().front(), output.read().back());
}
