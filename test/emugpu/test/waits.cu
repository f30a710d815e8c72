// Programs that lack a wait, each with its cure: `waits NAME planted`, or `cured`. The status is 0
// for the right answer, 1 for a wrong one and 2 for a CUDA error. `waits` lists the names.
#include <atomic>
#include <cstdio>
#include <map>
#include <string>

namespace {

constexpr int answer = 42;

__global__ void set(int* to, int value) { *to = value; }
__global__ void move(int* to, const int* from) { *to = *from; }

bool cured;
cudaStream_t first, second, blocking;  // only the last takes turns with the default stream
cudaEvent_t event;
int *device, *pinned;

void produce(cudaStream_t stream) { set<<<1, 1, 0, stream>>>(device, answer); }
void publish(cudaStream_t stream) { set<<<1, 1, 0, stream>>>(pinned, answer); }

void copy(int* to, const int* from, cudaStream_t stream) {
  cudaMemcpyAsync(to, from, sizeof(int), cudaMemcpyDefault, stream);
}

int consume(cudaStream_t stream) {
  move<<<1, 1, 0, stream>>>(pinned, device);
  cudaStreamSynchronize(stream);
  return *pinned;
}

template <class Body>
cudaGraphExec_t graph_of(Body body) {
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  cudaStreamBeginCapture(first, cudaStreamCaptureModeGlobal);
  body();
  cudaStreamEndCapture(first, &graph);
  cudaGraphInstantiate(&executable, graph);
  return executable;
}

int between_streams() {
  produce(first);
  cudaEventRecord(event, first);
  if (cured) cudaStreamWaitEvent(second, event);
  cudaEventDestroy(event);
  return consume(second);
}

int before_a_wait_for_the_device() {
  produce(first);
  cudaEventRecord(event, first);
  if (cured) cudaStreamWaitEvent(second, event);
  move<<<1, 1, 0, second>>>(pinned, device);
  cudaDeviceSynchronize();
  return *pinned;
}

int event_recorded_too_early() {
  cudaEventRecord(event, first);
  publish(first);
  if (cured) cudaEventRecord(event, first);
  cudaEventSynchronize(event);
  return *pinned;
}

int after_the_default_stream() {
  produce(nullptr);
  return consume(cured ? blocking : first);
}

int before_the_default_stream() {
  produce(cured ? blocking : first);
  return consume(nullptr);
}

int copy_to_pinned_memory() {
  int pageable = 0;
  int* const to = cured ? &pageable : pinned;
  produce(first);
  copy(to, device, first);
  return *to;
}

int copy_from_pinned_memory() {
  volatile int pageable = 0;
  volatile int* const from = cured ? &pageable : pinned;
  *from = answer;
  copy(device, const_cast<int*>(from), first);
  *from = 0;
  return consume(first);
}

int synchronous_copy() {
  produce(cured ? blocking : first);
  cudaMemcpy(pinned, device, sizeof(int), cudaMemcpyDeviceToHost);
  return *pinned;
}

int event_query() {
  publish(first);
  cudaEventRecord(event, first);
  while (cudaEventQuery(event) == cudaErrorNotReady && cured) continue;
  return *pinned;
}

int stream_query() {
  publish(blocking);
  while (cudaStreamQuery(nullptr) == cudaErrorNotReady && cured) continue;
  return *pinned;
}

// Freeing memory waits for the device, and destroying a stream does not.
int destroyed_stream() {
  publish(first);
  cudaStreamDestroy(first);
  if (cured) cudaFree(device);
  return *pinned;
}

// A launch of the same graph is a wait too.
int graph_launch() {
  const cudaGraphExec_t graph = graph_of([] { move<<<1, 1, 0, first>>>(pinned, device); });
  produce(first);
  cudaGraphLaunch(graph, first);
  if (cured) cudaGraphLaunch(graph, second);
  cudaGraphExecDestroy(graph);
  cudaStreamSynchronize(second);
  return *pinned;
}

template <bool InGraph>
int host_function() {
  static std::atomic<int> seen{-1};
  const auto look = [] {
    cudaLaunchHostFunc(
        first, [](void*) { seen = *pinned; }, nullptr);
  };
  publish(cured ? first : second);
  if (InGraph) {
    cudaGraphLaunch(graph_of(look), first);
  } else {
    look();
  }
  while (seen < 0) continue;
  return seen;
}

const std::map<std::string, int (*)()> cases = {
    {"a missing wait between streams", between_streams},
    {"a missing wait before cudaDeviceSynchronize", before_a_wait_for_the_device},
    {"an event recorded too early", event_recorded_too_early},
    {"a non-blocking stream after the default one", after_the_default_stream},
    {"a non-blocking stream before the default one", before_the_default_stream},
    {"a pinned target read too early", copy_to_pinned_memory},
    {"a pinned source reused too early", copy_from_pinned_memory},
    {"cudaMemcpy after a non-blocking stream", synchronous_copy},
    {"an ignored answer of cudaEventQuery", event_query},
    {"an ignored answer of cudaStreamQuery", stream_query},
    {"a stream destroyed and not waited for", destroyed_stream},
    {"a graph not waited for", graph_launch},
    {"a host function on the wrong stream", host_function<false>},
    {"a graph's host function on the wrong stream", host_function<true>}};

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) {
    for (const auto& entry : cases) std::puts(entry.first.c_str());
    return 0;
  }
  cured = std::string(argv[2]) == "cured";
  cudaStreamCreateWithFlags(&first, cudaStreamNonBlocking);
  cudaStreamCreateWithFlags(&second, cudaStreamNonBlocking);
  cudaStreamCreate(&blocking);
  cudaEventCreate(&event);
  cudaMalloc(&device, sizeof(int));
  cudaMallocHost(&pinned, sizeof(int));
  cudaMemset(device, 0, sizeof(int));
  cudaDeviceSynchronize();
  if (cudaStreamQuery(nullptr) != cudaSuccess) return 2;  // an idle stream is ready at once
  *pinned = 0;
  const int result = cases.at(argv[1])();
  return cudaGetLastError() != cudaSuccess ? 2 : result != answer;
}
