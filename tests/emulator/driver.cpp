// Stands in for libcuda and libcudart. A module's source, which follows its fat binary, is compiled
// for the host, and each thread of a block runs as a fiber.
#undef _FORTIFY_SOURCE
#include <dlfcn.h>
#include <setjmp.h>
#include <ucontext.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <map>
#include <mutex>
#include <string>

#include "device.h"

namespace {
constexpr int kMostThreads = 256, kStackBytes = 128 << 10;
constexpr int kOk = 0, kInvalid = 1, kOutOfMemory = 2, kLaunchFailed = 719;
enum State { kReady, kAtBarrier, kDone };

struct Fiber {
  jmp_buf resume;
  State state;
} fibers[kMostThreads];
jmp_buf scheduler;
void (*kernel)(void **);
void **arguments;
std::mutex one_at_a_time;
std::map<char *, size_t> allocations;

int setting(const char *name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }

void pause_as(State state) {
  Fiber &fiber = fibers[threadIdx.x];
  fiber.state = state;
  if (!_setjmp(fiber.resume)) _longjmp(scheduler, 1);
}

void live() {
  for (;;) {
    pause_as(kDone);
    kernel(arguments);
  }
}

// Switching by setjmp costs no system call, but a stack has to be entered once some other way.
__attribute__((noinline)) bool start(int thread) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {malloc(kStackBytes), 0, kStackBytes};
  makecontext(&context, live, 0);
  threadIdx.x = thread;
  if (!_setjmp(scheduler)) setcontext(&context);
  return true;
}

__attribute__((noinline)) void resume(int thread) {
  threadIdx.x = thread;
  if (!_setjmp(scheduler)) _longjmp(fibers[thread].resume, 1);
}

// Each wavefront runs as far as it can before the next starts, so a missing barrier shows.
bool run_block(int threads) {
  for (int thread = 0; thread < threads; thread++) fibers[thread].state = kReady;
  for (;;) {
    int waiting = 0;
    for (int first = 0; first < threads; first += wavefront) {
      for (bool moved = true; moved;) {
        moved = false;
        for (int thread = first; thread < first + wavefront; thread++) {
          if (fibers[thread].state == kReady) resume(thread), moved = true;
        }
      }
    }
    for (int thread = 0; thread < threads; thread++) {
      if (fibers[thread].state == kAtBarrier) fibers[thread].state = kReady, waiting++;
    }
    if (waiting != threads) return waiting == 0;
  }
}

bool is_on_device(const void *pointer, size_t bytes) {
  auto after = allocations.upper_bound((char *)pointer);
  return after != allocations.begin() && (--after, (char *)pointer + bytes <= after->first + after->second);
}

std::string with_launchers(std::string source) {
  std::string launchers;
  for (size_t at = 0; (at = source.find("__global__", at + 1)) != std::string::npos;) {
    size_t end = source.find("(int64_t", at), start = source.rfind(' ', end) + 1;
    std::string name = source.substr(start, end - start);
    if (launchers.find("(" + name + ")") == std::string::npos) launchers += "LAUNCHER(" + name + ")\n";
  }
  return source + "\n" + launchers;
}
}  // namespace

Index threadIdx, blockIdx;
int wavefront;

void wait_for_block() { pause_as(kAtBarrier); }
void wait_for_wavefront() { pause_as(kReady); }

extern "C" {
// What the tests read.
int64_t emulator_copied_bytes, emulator_launches;
void *emulator_last_stream;

int cuModuleLoadData(void **module, const char *image) {
  struct Header {
    uint32_t magic;
    uint16_t version, header_bytes;
    uint64_t content_bytes;
  } header;
  memcpy(&header, image, sizeof header);
  if (header.magic != 0xBA55ED50) return kInvalid;
  char folder[] = "/tmp/emulated-XXXXXX";
  if (!mkdtemp(folder)) return kInvalid;
  std::string source = std::string(folder) + "/kernels.cpp", library = source + ".so";
  std::ofstream(source) << with_launchers(image + header.header_bytes + header.content_bytes);
  std::string command = "g++ -std=c++17 -O1 -w -shared -fPIC -fno-strict-aliasing -ffp-contract=off "
                        "-I\"$EMULATOR_HEADERS\" -include device.h " + source + " -o " + library;
  // The kernels use our symbols, however this library was loaded.
  dlopen("libcudart.so.13", RTLD_NOW | RTLD_NOLOAD | RTLD_GLOBAL);
  *module = system(command.c_str()) ? nullptr : dlopen(library.c_str(), RTLD_NOW);
  unlink(source.c_str()), unlink(library.c_str()), rmdir(folder);
  return *module ? kOk : kInvalid;
}

int cuModuleGetFunction(void **function, void *module, const char *name) {
  return (*function = dlsym(module, (std::string("launch_") + name).c_str())) ? kOk : kInvalid;
}

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  void *stream;
};

int cuLaunchKernelEx(const LaunchConfig *config, void *function, void **parameters, void **) {
  std::lock_guard<std::mutex> lock(one_at_a_time);
  static bool started = [] {
    for (int thread = 0; thread < kMostThreads; thread++) start(thread);
    return true;
  }();
  if (!started || config->block[0] > kMostThreads) return kInvalid;
  kernel = (void (*)(void **))function, arguments = parameters;
  wavefront = setting("EMULATOR_WAVEFRONT", 32);
  emulator_launches++, emulator_last_stream = config->stream;
  for (blockIdx.x = 0; blockIdx.x < config->grid[0]; blockIdx.x++) {
    if (!run_block(config->block[0])) return kLaunchFailed;
  }
  return kOk;
}

int cudaMalloc(char **pointer, size_t bytes) {
  std::lock_guard<std::mutex> lock(one_at_a_time);
  if (bytes > 4ull << 30 || posix_memalign((void **)pointer, 256, bytes + 1)) return kOutOfMemory;
  // NaN wherever a kernel reads what none has written.
  memset(*pointer, 0xFF, allocations[*pointer] = bytes);
  return kOk;
}

int cudaFree(char *pointer) {
  std::lock_guard<std::mutex> lock(one_at_a_time);
  allocations.erase(pointer), free(pointer);
  return kOk;
}

int cudaMemcpyAsync(void *to, const void *from, size_t bytes, int direction, void *) {
  std::lock_guard<std::mutex> lock(one_at_a_time);
  if (is_on_device(to, bytes) != bool(direction & 1) || is_on_device(from, bytes) != bool(direction & 2))
    return kInvalid;
  memcpy(to, from, bytes), emulator_copied_bytes += bytes;
  return kOk;
}

int cudaDeviceGetAttribute(int *value, int which, int) {
  constexpr int kMajorVersion = 75, kMinorVersion = 76;
  *value = which == kMajorVersion ? 9 : which == kMinorVersion ? 0 : 1024;
  return kOk;
}

int cudaMemGetInfo(size_t *free, size_t *total) { return *free = *total = 4ull << 30, kOk; }
int cudaGetDeviceCount(int *count) { return *count = 1, kOk; }
int cudaGetDevice(int *device) { return *device = 0, kOk; }
const char *cudaGetErrorString(int) { return "the emulator refused the call"; }
const char *cudaGetErrorName(int) { return "emulatorError"; }
int cuGetErrorName(int, const char **text) { return *text = cudaGetErrorName(0), kOk; }
int cuGetErrorString(int, const char **text) { return *text = cudaGetErrorString(0), kOk; }

#define RETURNS(status, name) int name() { return status; }
RETURNS(kOk, cudaSetDevice) RETURNS(kOk, cudaStreamSynchronize) RETURNS(kOk, cudaGetLastError)
RETURNS(kOk, cudaPeekAtLastError) RETURNS(kOk, cuModuleUnload) RETURNS(kOk, cuFuncSetAttribute)
#define UNUSED(name) RETURNS(kInvalid, name)
UNUSED(cuDeviceGetName) UNUSED(cuTensorMapEncodeTiled) UNUSED(cudaEventCreate) UNUSED(cudaEventDestroy)
UNUSED(cudaEventElapsedTime) UNUSED(cudaEventRecord) UNUSED(cudaEventSynchronize) UNUSED(cudaFreeHost)
UNUSED(cudaGetDeviceProperties) UNUSED(cudaGraphDestroy) UNUSED(cudaGraphExecDestroy)
UNUSED(cudaGraphInstantiate) UNUSED(cudaGraphLaunch) UNUSED(cudaMallocHost)
UNUSED(cudaMemcpyPeerAsync) UNUSED(cudaStreamBeginCapture) UNUSED(cudaStreamCreate)
UNUSED(cudaStreamCreateWithFlags) UNUSED(cudaStreamDestroy) UNUSED(cudaStreamEndCapture)
UNUSED(cudaStreamWaitEvent)
}
