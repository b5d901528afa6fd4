// Runs each thread of a block as a fiber, and counts how its wavefronts use memory.
#undef _FORTIFY_SOURCE
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdlib>
#include <deque>
#include <map>
#include <set>
#include <tuple>
#include <vector>

#include "device.h"

Index threadIdx, blockIdx;
int wavefront, flushes_float16;

extern "C" {
// Rounds of shared memory beyond the least. Stores of single values, as before an epilogue, are apart.
int64_t emulator_bank_conflicts, emulator_scalar_store_conflicts;
// Loads that use less than half of the 32-byte sectors that they touch.
int64_t emulator_uncoalesced_loads;
// The sectors that each launch reads, which memory must supply, and those that each block does.
int64_t emulator_bytes_read, emulator_bytes_read_by_blocks;
}

namespace {
constexpr int kMostThreads = 256, kStackBytes = 256 << 10, kBanks = 32, kSector = 32;
enum State { kReady, kAtBarrier, kDone };

struct Copy {
  char *to, bytes[16];
};
struct Fiber {
  jmp_buf resume;
  State state;
  char *stack;
  std::vector<Copy> open;
  std::deque<std::vector<Copy>> closed;
  std::map<const void *, int> visits;
} fibers[kMostThreads];
jmp_buf scheduler;
void (*kernel)(void **);
void **arguments;
bool is_counting, has_faulted;

// One instruction, run once by one wavefront.
struct Access {
  int bytes;
  bool is_global, is_scalar_store;
  std::map<int, uintptr_t> by_lane;
};
std::map<std::tuple<int, const void *, int>, Access> accesses;

bool is_on_gpu(const void *pointer, size_t bytes);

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
  context.uc_stack = {fibers[thread].stack = (char *)malloc(kStackBytes), 0, kStackBytes};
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

void record(const void *address, int bytes, bool is_global, bool is_store, const void *instruction) {
  const int visit = fibers[threadIdx.x].visits[instruction]++;
  Access &access = accesses[{threadIdx.x / wavefront, instruction, visit}];
  access.bytes = bytes, access.is_global = is_global, access.is_scalar_store = is_store;
  access.by_lane[threadIdx.x % wavefront] = (uintptr_t)address;
}

void record_scalar(const void *address, int bytes, bool is_store, const void *instruction) {
  const bool is_global = is_on_gpu(address, bytes);
  const bool is_local = size_t((char *)address - fibers[threadIdx.x].stack) < kStackBytes;
  if (!is_local && !(is_global && is_store)) record(address, bytes, is_global, is_store, instruction);
}

// Shared memory serves 32 banks of 4 bytes in a round, to as many neighbouring lanes as fill them.
int conflicts_in(const Access &access) {
  std::map<int, std::map<int, std::set<uintptr_t>>> words;
  for (auto [lane, address] : access.by_lane) {
    for (uintptr_t word = address / 4; word * 4 < address + access.bytes; word++)
      words[lane / (kBanks * 4 / std::max(access.bytes, 4))][word % kBanks].insert(word);
  }
  int extra = 0;
  for (auto &[_, banks] : words) {
    size_t most = 1;
    for (auto &[_, distinct] : banks) most = std::max(most, distinct.size());
    extra += most - 1;
  }
  return extra;
}

bool is_uncoalesced(const Access &access) {
  std::set<uintptr_t> sectors, places;
  for (auto [_, address] : access.by_lane) sectors.insert(address / kSector), places.insert(address);
  return sectors.size() > 1 && 2 * places.size() * access.bytes < sectors.size() * kSector;
}

std::set<uintptr_t> read_by_launch;

void end_block() {
  std::set<uintptr_t> sectors;
  for (auto &[_, access] : accesses) {
    for (auto [_, address] : access.by_lane) {
      if (access.is_global) sectors.insert(address / kSector);
    }
    if (access.is_global) emulator_uncoalesced_loads += is_uncoalesced(access);
    else (access.is_scalar_store ? emulator_scalar_store_conflicts : emulator_bank_conflicts) += conflicts_in(access);
  }
  emulator_bytes_read_by_blocks += kSector * sectors.size();
  read_by_launch.merge(sectors), accesses.clear();
  for (Fiber &fiber : fibers) fiber.open.clear(), fiber.closed.clear(), fiber.visits.clear();
}

bool run_grid(void (*run)(void **), void **values, unsigned blocks, unsigned threads) {
  static bool started = [] {
    for (int thread = 0; thread < kMostThreads; thread++) start(thread);
    return true;
  }();
  kernel = run, arguments = values, has_faulted = !started || !blocks || threads > kMostThreads;
  for (blockIdx.x = 0; blockIdx.x < blocks && !has_faulted; blockIdx.x++) {
    has_faulted |= !run_block(threads);
    end_block();
  }
  emulator_bytes_read += kSector * std::exchange(read_by_launch, {}).size();
  return !has_faulted;
}
}  // namespace

void wait_for_block() { pause_as(kAtBarrier); }
void wait_for_wavefront() { pause_as(kReady); }

void note_access(const void *address, int bytes, bool is_global, const void *instruction) {
  has_faulted |= (uintptr_t)address % bytes || (is_global && !is_on_gpu(address, bytes));
  if (is_counting) record(address, bytes, is_global, false, instruction);
}

// A copy may land at any time before its wait, so until then its target holds neither value.
void start_copy(char *to, const char *from, int bytes) {
  Copy copy{to};
  memcpy(copy.bytes, from, has_faulted ? 0 : bytes), memset(to, 0xFF, 16);
  fibers[threadIdx.x].open.push_back(copy);
}

void close_copies() { fibers[threadIdx.x].closed.push_back(std::exchange(fibers[threadIdx.x].open, {})); }

void land_copies(int groups_left) {
  for (auto &closed = fibers[threadIdx.x].closed; closed.size() > groups_left; closed.pop_front()) {
    for (Copy &copy : closed.front()) memcpy(copy.to, copy.bytes, 16);
  }
}

// With -fsanitize=thread, g++ calls these at each read and write.
extern "C" {
#define WATCH(n)                                                      \
  void __tsan_read##n(void *at) { record_scalar(at, n, false, HERE); } \
  void __tsan_write##n(void *at) { record_scalar(at, n, true, HERE); }
WATCH(1) WATCH(2) WATCH(4) WATCH(8) WATCH(16)
#define IGNORE(name) void __tsan_##name() {}
IGNORE(init) IGNORE(func_entry) IGNORE(func_exit) IGNORE(read_range) IGNORE(write_range)
}
