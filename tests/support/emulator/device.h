// What a kernel needs from a GPU, for a host compiler.
#pragma once
#include <math.h>

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "fragments.h"

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes)
#define alignas(bytes)
#define __shared__ static __attribute__((aligned(128)))
// An instruction's own workings are not the kernel's reads and writes.
#define INSTRUCTION inline __attribute__((noinline, no_sanitize("thread")))
#define HERE __builtin_return_address(0)

struct Index {
  unsigned x;
};
extern Index threadIdx, blockIdx;
extern int wavefront, flushes_float16;
void wait_for_block();
void wait_for_wavefront();
// Fails the launch unless it is aligned and, if `is_global`, in this GPU's memory.
void note_access(const void *address, int bytes, bool is_global, const void *instruction);
void start_copy(char *to, const char *from, int bytes);
void close_copies();
void land_copies(int groups_left);

template <class... Parameters, size_t... At>
void unpack(void (*kernel)(Parameters...), void **values, std::index_sequence<At...>) {
  kernel(*(Parameters *)values[At]...);
}
template <class... Parameters>
constexpr int count_of(void (*)(Parameters...)) {
  return sizeof...(Parameters);
}
template <class... Parameters>
void unpack(void (*kernel)(Parameters...), void **values) {
  unpack(kernel, values, std::index_sequence_for<Parameters...>{});
}
struct Launcher {
  void (*run)(void **);
  int parameters, gpu;
};
#define LAUNCHER(name) Launcher launch_##name{[](void **values) { unpack(name, values); }, count_of(name)};

template <class To, class From>
To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

inline int tvmcast_barrier() { return wait_for_block(), 0; }
inline float tvmcast_half_to_float(uint16_t bits) { return same_bits<_Float16>(bits); }
inline uint16_t tvmcast_float_to_half(float value) { return same_bits<uint16_t>((_Float16)value); }
inline int tvmcast_dot4(int a, int b, int sum) {
  for (int at = 0; at < 32; at += 8) sum += int8_t(a >> at) * int8_t(b >> at);
  return sum;
}
inline float from_float16(uint32_t word, int half) { return tvmcast_half_to_float(word >> 16 * half); }
// gfx90a's matrix unit.
inline float from_normal_float16(uint32_t word, int half) {
  return flushes_float16 && !(word >> 16 * half & 0x7C00) ? 0 : from_float16(word, half);
}
inline float from_bfloat16(uint32_t word, int half) { return same_bits<float>(word >> 16 * half << 16); }

INSTRUCTION float tvmcast_shuffle(float value, int lane) {
  static float offered[64];
  offered[threadIdx.x % wavefront] = value;
  wait_for_wavefront();
  value = offered[lane % wavefront];
  wait_for_wavefront();
  return value;
}

INSTRUCTION int tvmcast_fetch(void *to, int64_t address) {
  note_access((char *)address, 16, true, HERE);
  return memcpy(to, (char *)address, 16), 0;
}

INSTRUCTION int tvmcast_put(void *shared, int offset, const void *from) {
  note_access((char *)shared + offset, 16, false, HERE);
  return memcpy((char *)shared + offset, from, 16), 0;
}

INSTRUCTION int tvmcast_get(void *to, const void *shared, int offset) {
  note_access((char *)shared + offset, 16, false, HERE);
  return memcpy(to, (char *)shared + offset, 16), 0;
}

inline uint32_t tvmcast_get_pair(const void *shared, int offset, int pitch) {
  const char *first = (const char *)shared + offset;
  return *(uint16_t *)first | uint32_t(*(uint16_t *)(first + pitch)) << 16;
}

INSTRUCTION int tvmcast_copy_async(void *shared, int offset, int64_t address, int bytes) {
  if (bytes) note_access((char *)address, 16, true, HERE);
  note_access((char *)shared + offset, 16, false, (char *)HERE + 1);
  return start_copy((char *)shared + offset, (char *)address, bytes), 0;
}

inline int tvmcast_commit() { return close_copies(), 0; }
inline int tvmcast_wait() { return land_copies(0), 0; }
inline int tvmcast_wait_but_latest() { return land_copies(1), 0; }

// ldmatrix.x4: lanes 8m to 8m + 7 give the rows of matrix m. A lane gets two neighbours in row
// lane / 4 of each, or with .trans in that column.
template <bool IsTransposed>
INSTRUCTION int load_matrices(uint32_t *to, const void *shared, int offset) {
  static const uint16_t *rows[32];
  const int lane = threadIdx.x % 32, line = lane / 4, pair = lane % 4 * 2;
  note_access(rows[lane] = (const uint16_t *)((char *)shared + offset), 16, false, HERE);
  wait_for_wavefront();
  for (int m = 0; m < 4; m++) {
    const uint32_t low = IsTransposed ? rows[8 * m + pair][line] : rows[8 * m + line][pair];
    const uint32_t high = IsTransposed ? rows[8 * m + pair + 1][line] : rows[8 * m + line][pair + 1];
    to[m] = low | high << 16;
  }
  return wait_for_wavefront(), 0;
}
#define tvmcast_load_matrices load_matrices<false>
#define tvmcast_load_transposed load_matrices<true>

// Each lane puts its part of A and B in place, and then sums its own elements of the product.
inline float matrix_a[16][16], matrix_b[16][16];
using Reader = float (*)(uint32_t, int);

INSTRUCTION float dot(int row, int column, int depth = 16) {
  float sum = 0;
  for (int k = 0; k < depth; k++) sum += matrix_a[row][k] * matrix_b[k][column];
  return sum;
}

inline float from_tf32(uint32_t word, int) {
  return isfinite(same_bits<float>(word)) ? same_bits<float>((word + 0x1000) & ~0x1FFF) : same_bits<float>(word);
}

// Two of mma.m16n8k16, or with one value in each word of mma.m16n8k8.
template <Reader Element, int InWord = 2>
INSTRUCTION int mma(float *c, const uint32_t *a, const uint32_t *b) {
  const int lane = threadIdx.x % 32;
  for (int i = 0; i < 4 * InWord; i++) {
    const Place left = in_left(lane, i, InWord), right = in_right(lane, i % (2 * InWord), InWord);
    matrix_a[left.line][left.depth] = Element(a[i / InWord], i % InWord);
    matrix_b[right.depth][right.line + i / (2 * InWord) * 8] = Element(b[i / InWord], i % InWord);
  }
  wait_for_wavefront();
  for (int i = 0; i < 8; i++) {
    const Place sum = in_sums(lane, i % 4);
    c[i] += dot(sum.line, sum.depth + i / 4 * 8, 8 * InWord);
  }
  return wait_for_wavefront(), 0;
}

// AMD's give row lane % 16 of A, and that column of B and of D. The prelude passes `right` as A.
// A lane of group g = lane / 16 has `Depths` values of k, and these rows of D:
//   V_MFMA_F32_16X16X16           k = 4g + i    row 4g + i
//   V_WMMA_F32_16X16X16, RDNA 3   k = i         row 2i + g
//   V_WMMA_F32_16X16X16, RDNA 4   k = 8g + i    row 8g + i
template <Reader Element, int Depths>
INSTRUCTION int amd(float *d, const uint32_t *left, const uint32_t *right) {
  const int line = threadIdx.x % 16, group = threadIdx.x % wavefront / 16, sums = 256 / wavefront;
  for (int i = 0; i < Depths; i++) {
    const int k = (group * Depths + i) % 16;
    const float a = Element(right[i / 2], i % 2), b = Element(left[i / 2], i % 2);
    const bool repeats = Depths == 16 && group;
    matrix_a[line][k] = repeats && matrix_a[line][k] != a ? NAN : a;
    matrix_b[k][line] = repeats && matrix_b[k][line] != b ? NAN : b;
  }
  wait_for_wavefront();
  for (int i = 0; i < sums; i++) d[i] += dot(Depths == 16 ? 2 * i + group : sums * group + i, line);
  return wait_for_wavefront(), 0;
}

#define tvmcast_mma_float16 mma<from_float16>
#define tvmcast_mma_float32 mma<from_tf32, 1>
#define tvmcast_mma_bfloat16 mma<from_bfloat16>
#define tvmcast_mfma_float16 amd<from_normal_float16, 4>
#define tvmcast_mfma_bfloat16 amd<from_bfloat16, 4>
#define tvmcast_wmma3_float16 amd<from_float16, 16>
#define tvmcast_wmma3_bfloat16 amd<from_bfloat16, 16>
#define tvmcast_wmma4_float16 amd<from_float16, 8>
#define tvmcast_wmma4_bfloat16 amd<from_bfloat16, 8>
