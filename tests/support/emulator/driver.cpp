// Stands in for libcuda and libamdhip64, with two GPUs. A module's source, which follows its fat
// binary, is compiled for the host. Work runs as it is given, whatever its stream.
#include "threads.h"

#include <dlfcn.h>
#include <unistd.h>

#include <fstream>
#include <mutex>
#include <string>

extern "C" {
// What the tests read, and the one stream that they say is being captured.
int64_t emulator_copied_bytes, emulator_launches, emulator_graph_launches, emulator_allocations;
int64_t emulator_synchronisations, emulator_last_stream, emulator_last_gpu, emulator_waiting_stream;
int64_t emulator_captured_stream = -1;
// Whether another thread is capturing, in the default mode, and how many calls would have broken that.
int64_t emulator_other_captures, emulator_broken_captures;
// While this is set, no event has happened until something waits.
int64_t emulator_is_busy;
int64_t emulator_graph_builds, emulator_argument_slots, emulator_events;
// Those that were launched, alone or in a graph.
int64_t emulator_kernels;
}

namespace {
constexpr int kOk = 0, kInvalid = 1, kOutOfMemory = 2, kNoContext = 201, kBadImage = 222;
constexpr int kLaunchFailed = 719, kBreaksCapture = 900;

struct Allocation {
  size_t bytes;
  int gpu;
};
struct Node {
  Launcher *launcher;
  unsigned blocks, threads;
  std::vector<int64_t> values;
};
struct Graph : std::vector<Node> {
  // HIP takes one for each node of an instance and for each change, and frees them with the instance.
  int64_t slots = 0;
};

std::recursive_mutex one_at_a_time;
std::map<char *, Allocation> allocations;
// The calling thread's GPUs, the current one last.
thread_local std::vector<int> chosen;
thread_local int hip_error, capture_mode;
constexpr int kRelaxed = 2, kNotReady = 600;
#define ENTER                                \
  std::lock_guard lock(one_at_a_time);       \
  if (chosen.empty()) return kNoContext
#define ENTER_OUTSIDE_CAPTURE                              \
  ENTER;                                                   \
  if (emulator_other_captures && capture_mode != kRelaxed) \
    return emulator_broken_captures++, kBreaksCapture;     \
  if (emulator_captured_stream >= 0) return kBreaksCapture

int setting(const char *name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }

int gpu_holding(const void *pointer, size_t bytes) {
  auto after = allocations.upper_bound((char *)pointer);
  if (after == allocations.begin()) return -1;
  return --after, (char *)pointer + bytes <= after->first + after->second.bytes ? after->second.gpu : -1;
}

bool is_on_gpu(const void *pointer, size_t bytes) { return gpu_holding(pointer, bytes) == chosen.back(); }

std::string with_launchers(std::string source) {
  std::string launchers;
  for (size_t at = 0; (at = source.find("__global__", at + 1)) != std::string::npos;) {
    size_t end = source.find("(int64_t", at), start = source.rfind(' ', end) + 1;
    std::string name = source.substr(start, end - start);
    if (launchers.find("(" + name + ")") == std::string::npos) launchers += "LAUNCHER(" + name + ")\n";
  }
  return source + "\n" + launchers;
}

struct Module {
  void *library;
  int gpu;
};

int load(Module **module, const char *image) {
  ENTER_OUTSIDE_CAPTURE;
  struct Header {
    uint32_t magic;
    uint16_t version, header_bytes;
    uint64_t content_bytes;
  } header;
  memcpy(&header, image, sizeof header);
  char folder[] = "/tmp/emulated-XXXXXX";
  if (header.magic != 0xBA55ED50 || setting("EMULATOR_OLD_DRIVER", 0) || !mkdtemp(folder)) return kBadImage;
  std::string base = std::string(folder) + "/kernels";
  std::ofstream(base + ".cpp") << with_launchers(image + header.header_bytes + header.content_bytes);
  std::string command = "cd " + std::string(folder) + " && g++ -std=c++17 -O1 -w -c -fPIC -fno-strict-aliasing "
                        "-ffp-contract=off -I\"$EMULATOR_HEADERS\" -include device.h kernels.cpp " +
                        (setting("EMULATOR_COUNTS", 0) ? "-fsanitize=thread" : "") +
                        " && g++ -shared kernels.o -o kernels.so";
  // The kernels use our symbols, however this library was loaded.
  dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD | RTLD_GLOBAL);
  void *library = system(command.c_str()) ? nullptr : dlopen((base + ".so").c_str(), RTLD_NOW);
  for (const char *suffix : {".cpp", ".o", ".so"}) unlink((base + suffix).c_str());
  rmdir(folder);
  *module = new Module{library, chosen.back()};
  return library ? kOk : kInvalid;
}

int find_kernel(Launcher **launcher, Module *module, const char *name) {
  *launcher = (Launcher *)dlsym(module->library, (std::string("launch_") + name).c_str());
  return *launcher ? (*launcher)->gpu = module->gpu, kOk : kInvalid;
}

Node node_of(Launcher *launcher, unsigned blocks, unsigned threads, int64_t **parameters) {
  Node node{launcher, blocks, threads};
  for (int at = 0; at < launcher->parameters; at++) node.values.push_back(*parameters[at]);
  return node;
}

int run(Node node, int64_t stream) {
  std::vector<void *> pointers;
  for (int64_t &value : node.values) {
    if (gpu_holding((void *)value, 1) == 1 - chosen.back()) return kLaunchFailed;
    pointers.push_back(&value);
  }
  if (node.launcher->gpu != chosen.back()) return kInvalid;
  wavefront = setting("EMULATOR_WAVEFRONT", 32), is_counting = setting("EMULATOR_COUNTS", 0);
  flushes_float16 = setting("EMULATOR_FLUSHES_FLOAT16", 0), emulator_kernels++;
  emulator_last_stream = stream, emulator_last_gpu = chosen.back();
  return run_grid(node.launcher->run, pointers.data(), node.blocks, node.threads) ? kOk : kLaunchFailed;
}

int launch(Launcher *launcher, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned, unsigned,
           unsigned, int64_t stream, int64_t **parameters, void *) {
  ENTER;
  return emulator_launches++, run(node_of(launcher, blocks, threads, parameters), stream);
}

// A node is its number from 1, and must follow the one before it.
int add_node(size_t *handle, Graph *graph, size_t *before, size_t count, Node node) {
  if (count != !graph->empty() || (count && *before != graph->size())) return kInvalid;
  return graph->push_back(node), *handle = graph->size(), kOk;
}

int change_node(Graph *graph, size_t handle, Node node) { return graph->at(handle - 1) = node, kOk; }
int new_graph(Graph **graph, unsigned) { return *graph = new Graph, kOk; }
int take_slots(Graph *graph, int64_t count) { return graph->slots += count, emulator_argument_slots += count, kOk; }
int instantiate(Graph **instance, Graph *graph, uint64_t) {
  return emulator_graph_builds++, take_slots(*instance = new Graph(*graph), graph->size());
}
int drop_graph(Graph *graph) { return emulator_argument_slots -= graph->slots, delete graph, kOk; }

int replay(Graph *graph, int64_t stream) {
  ENTER_OUTSIDE_CAPTURE;
  emulator_graph_launches++;
  for (Node &node : *graph) {
    if (int status = run(node, stream)) return status;
  }
  return kOk;
}

int allocate_on(char **pointer, size_t bytes, int gpu) {
  std::lock_guard lock(one_at_a_time);
  if (bytes > 4ull << 30 || posix_memalign((void **)pointer, 256, bytes + 1)) return kOutOfMemory;
  // NaN wherever a kernel reads what none has written.
  memset(*pointer, 0xFF, bytes), allocations[*pointer] = {bytes, gpu};
  return kOk;
}

int allocate(char **pointer, size_t bytes) {
  ENTER_OUTSIDE_CAPTURE;
  return emulator_allocations++, allocate_on(pointer, bytes, chosen.back());
}

int allocate_on_host(void **pointer, size_t bytes, unsigned) {
  ENTER_OUTSIDE_CAPTURE;
  return emulator_allocations++, *pointer = malloc(bytes), kOk;
}

int release(char *pointer) {
  ENTER_OUTSIDE_CAPTURE;
  return allocations.erase(pointer) ? free(pointer), kOk : kInvalid;
}

template <bool ToGpu, bool FromGpu>
int copy(void *to, const void *from, size_t bytes, void *) {
  ENTER;
  if (is_on_gpu(to, bytes) != ToGpu || is_on_gpu(from, bytes) != FromGpu) return kInvalid;
  memcpy(to, from, bytes), emulator_copied_bytes += ToGpu != FromGpu ? bytes : 0;
  return kOk;
}

int synchronise() {
  ENTER_OUTSIDE_CAPTURE;
  return emulator_is_busy = 0, emulator_synchronisations++, kOk;
}

// This one conflicts with a capture in any mode.
int synchronise_all() { return emulator_other_captures ? emulator_broken_captures++, kBreaksCapture : synchronise(); }
int swap_capture_mode(int *mode) { return std::swap(*mode, capture_mode), kOk; }
int new_event(intptr_t *event, unsigned) { return emulator_events++, *event = 1, kOk; }
int drop_event(void *) { return emulator_events--, kOk; }
int query(void *) {
  ENTER_OUTSIDE_CAPTURE;
  return emulator_is_busy ? kNotReady : kOk;
}

int capture_status(int64_t stream, int *status) { return *status = stream == emulator_captured_stream, kOk; }
int follow(int64_t stream, void *, unsigned) { return emulator_waiting_stream = stream, kOk; }
int memory(size_t *free, size_t *total) { return *free = *total = 4ull << 30, kOk; }
int count(int *count) { return *count = 2, kOk; }
int nothing() { return kOk; }

struct CudaNode {
  Launcher *launcher;
  unsigned grid[3], block[3], shared_bytes;
  int64_t **parameters;
  operator Node() const { return node_of(launcher, grid[0], block[0], parameters); }
};
struct HipNode {
  unsigned block[3];
  void *extra;
  Launcher *launcher;
  unsigned grid[3];
  int64_t **parameters;
  operator Node() const { return node_of(launcher, grid[0], block[0], parameters); }
};

template <class Given>
int add(size_t *handle, Graph *graph, size_t *before, size_t count, Given *node) {
  return add_node(handle, graph, before, count, *node);
}
template <class Given>
int change(Graph *graph, size_t handle, Given *node) {
  return change_node(graph, handle, *node);
}

// HIP starts each thread on GPU 0, and keeps an error until it is asked for.
int with_hip(int status) { return status ? hip_error = status : kOk; }
int hip_gpu() { return chosen.empty() ? 0 : chosen.back(); }
}  // namespace

#define EXPORT(name, ...) \
  static int (*resolve_##name())() { return (int (*)())(decltype(&__VA_ARGS__))__VA_ARGS__; } \
  int name() __attribute__((ifunc("resolve_" #name)));
#define BOTH(cuda, hip, ...) EXPORT(cuda, __VA_ARGS__) EXPORT(hip, __VA_ARGS__)

extern "C" {
EXPORT(cuInit, nothing)
BOTH(cuDeviceGetCount, hipGetDeviceCount, count)
BOTH(cuCtxSynchronize, hipDeviceSynchronize, synchronise_all)
BOTH(cuEventSynchronize, hipEventSynchronize, synchronise)
BOTH(cuThreadExchangeStreamCaptureMode, hipThreadExchangeStreamCaptureMode, swap_capture_mode)
EXPORT(cuEventQuery, query)
BOTH(cuStreamSynchronize, hipStreamSynchronize, synchronise)
BOTH(cuModuleLoadData, hipModuleLoadData, load)
BOTH(cuModuleUnload, hipModuleUnload, nothing)
BOTH(cuModuleGetFunction, hipModuleGetFunction, find_kernel)
BOTH(cuLaunchKernel, hipModuleLaunchKernel, launch)
BOTH(cuMemGetInfo_v2, hipMemGetInfo, memory)
BOTH(cuMemFree_v2, hipFree, release)
BOTH(cuMemHostAlloc, hipHostMalloc, allocate_on_host)
BOTH(cuMemcpyHtoDAsync_v2, hipMemcpyHtoDAsync, copy<true, false>)
BOTH(cuMemcpyDtoHAsync_v2, hipMemcpyDtoHAsync, copy<false, true>)
BOTH(cuMemcpyDtoDAsync_v2, hipMemcpyDtoDAsync, copy<true, true>)
BOTH(cuStreamIsCapturing, hipStreamIsCapturing, capture_status)
BOTH(cuEventCreate, hipEventCreateWithFlags, new_event)
BOTH(cuEventRecord, hipEventRecord, nothing)
BOTH(cuStreamWaitEvent, hipStreamWaitEvent, follow)
BOTH(cuEventDestroy_v2, hipEventDestroy, drop_event)
BOTH(cuGraphCreate, hipGraphCreate, new_graph)
BOTH(cuGraphInstantiateWithFlags, hipGraphInstantiateWithFlags, instantiate)
BOTH(cuGraphLaunch, hipGraphLaunch, replay)
BOTH(cuGraphDestroy, hipGraphDestroy, drop_graph)
BOTH(cuGraphExecDestroy, hipGraphExecDestroy, drop_graph)
EXPORT(cuGraphAddKernelNode_v2, add<CudaNode>)
EXPORT(hipGraphAddKernelNode, add<HipNode>)
EXPORT(cuGraphExecKernelNodeSetParams_v2, change<CudaNode>)

int cuMemAlloc_v2(char **pointer, size_t bytes) { return allocate(pointer, bytes); }
int cuDriverGetVersion(int *version) { return *version = setting("EMULATOR_OLD_DRIVER", 0) ? 12040 : 13000, kOk; }
int cuGetErrorName(int, const char **text) { return *text = "an error of the emulator", kOk; }
int cuDeviceGet(int *device, int index) { return *device = index, kOk; }
int cuDeviceGetAttribute(int *value, int which, int) { return *value = which == 75 ? 9 : 0, kOk; }
int cuDevicePrimaryCtxRetain(intptr_t *context, int device) { return *context = device + 1, kOk; }
int cuCtxPushCurrent_v2(intptr_t context) { return chosen.push_back(context - 1), kOk; }
int cuCtxPopCurrent_v2(void *) { return chosen.pop_back(), kOk; }

int hipMalloc(char **pointer, size_t bytes) { return with_hip(allocate(pointer, bytes)); }
int hipEventQuery(void *event) { return with_hip(query(event)); }
int hipGraphExecKernelNodeSetParams(Graph *graph, size_t handle, HipNode *node) {
  return take_slots(graph, 1), change(graph, handle, node);
}
int hipRuntimeGetVersion(int *version) { return *version = 60342134, kOk; }
const char *hipGetErrorName(int) { return "an error of the emulator"; }
int hipGetLastError() { return std::exchange(hip_error, kOk); }
int hipGetDevice(int *gpu) { return *gpu = hip_gpu(), kOk; }
int hipSetDevice(int gpu) { return chosen.empty() ? chosen.push_back(gpu) : void(chosen.back() = gpu), kOk; }
int hipGetDevicePropertiesR0600(char *properties, int) {
  return strcpy(properties + 1160, "gfx942:sramecc+:xnack-"), kOk;
}

// Stands for PyTorch's allocator, so it is not counted.
int emulator_allocate(char **pointer, size_t bytes, int gpu) { return allocate_on(pointer, bytes, gpu); }
}
