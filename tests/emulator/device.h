// What a kernel needs from a GPU, for a host compiler.
#pragma once
#include <math.h>

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes)
#define alignas(bytes)
#define __shared__ static

struct Index {
  unsigned x;
};
extern Index threadIdx, blockIdx;
extern int wavefront;
void wait_for_block();
void wait_for_wavefront();

template <class... Parameters, size_t... At>
void unpack(void (*kernel)(Parameters...), void **values, std::index_sequence<At...>) {
  kernel(*(Parameters *)values[At]...);
}
template <class... Parameters>
void unpack(void (*kernel)(Parameters...), void **values) {
  unpack(kernel, values, std::index_sequence_for<Parameters...>{});
}
#define LAUNCHER(name) extern "C" void launch_##name(void **values) { unpack(name, values); }

template <class To, class From>
To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

inline int tvmcast_barrier() { return wait_for_block(), 0; }
inline float tvmcast_half_to_float(uint16_t bits) { return same_bits<_Float16>(bits); }
inline uint16_t tvmcast_float_to_half(float value) { return same_bits<uint16_t>((_Float16)value); }
inline float from_float16(uint32_t word, int half) { return tvmcast_half_to_float(word >> 16 * half); }
inline float from_bfloat16(uint32_t word, int half) { return same_bits<float>(word >> 16 * half << 16); }

inline float tvmcast_shuffle(float value, int lane) {
  static float offered[64];
  offered[threadIdx.x % wavefront] = value;
  wait_for_wavefront();
  value = offered[lane % wavefront];
  wait_for_wavefront();
  return value;
}

// Each lane puts its part of A and B in place, and then sums its four elements of the product.
inline float matrix_a[16][16], matrix_b[16][16];

inline float dot(int row, int column) {
  float sum = 0;
  for (int k = 0; k < 16; k++) sum += matrix_a[row][k] * matrix_b[k][column];
  return sum;
}

// "Matrix Fragments for mma.m16n8k16 with floating point type", in the PTX ISA.
template <float (*Element)(uint32_t, int)>
int mma(float *c, uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3, uint32_t b0, uint32_t b1) {
  const uint32_t a[] = {a0, a1, a2, a3}, b[] = {b0, b1};
  const int group = threadIdx.x % 32 >> 2, member = threadIdx.x % 4;
  for (int i = 0; i < 8; i++) {
    const int row = i < 2 || (4 <= i && i < 6) ? group : group + 8;
    matrix_a[row][member * 2 + (i & 1) + (i >= 4 ? 8 : 0)] = Element(a[i / 2], i % 2);
  }
  for (int i = 0; i < 4; i++) {
    matrix_b[member * 2 + (i & 1) + (i >= 2 ? 8 : 0)][group] = Element(b[i / 2], i % 2);
  }
  wait_for_wavefront();
  for (int i = 0; i < 4; i++) c[i] += dot(i < 2 ? group : group + 8, member * 2 + (i & 1));
  return wait_for_wavefront(), 0;
}

// V_MFMA_F32_16X16X16: A[i][k] and B[k][j] are item k % 4 of lane 16 * (k / 4) + (i or j), and
// D[i][j] is item i % 4 of lane 16 * (i / 4) + j.
template <float (*Element)(uint32_t, int)>
int mfma(float *d, uint32_t a0, uint32_t a1, uint32_t b0, uint32_t b1) {
  const int lane = threadIdx.x % 64;
  for (int item = 0; item < 4; item++) {
    matrix_a[lane % 16][lane / 16 * 4 + item] = Element(item < 2 ? a0 : a1, item % 2);
    matrix_b[lane / 16 * 4 + item][lane % 16] = Element(item < 2 ? b0 : b1, item % 2);
  }
  wait_for_wavefront();
  for (int item = 0; item < 4; item++) d[item] += dot(lane / 16 * 4 + item, lane % 16);
  return wait_for_wavefront(), 0;
}

#define tvmcast_mma_float16 mma<from_float16>
#define tvmcast_mma_bfloat16 mma<from_bfloat16>
#define tvmcast_mfma_float16 mfma<from_float16>
#define tvmcast_mfma_bfloat16 mfma<from_bfloat16>
