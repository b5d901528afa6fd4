// What tvmcast's GPU kernels call. gpu_prelude.ll is the same for ROCm.
#include <math.h>
#include <stdint.h>
#include <string.h>

#define TVMCAST static __device__ __forceinline__

TVMCAST int64_t tvmcast_add(int64_t a, int64_t b) { return (uint64_t)a + (uint64_t)b; }
TVMCAST int64_t tvmcast_sub(int64_t a, int64_t b) { return (uint64_t)a - (uint64_t)b; }
TVMCAST int64_t tvmcast_mul(int64_t a, int64_t b) { return (uint64_t)a * (uint64_t)b; }

// A host compiler that checks the kernels' values supplies its own.
#ifdef __CUDACC__
TVMCAST int tvmcast_barrier() {
  __syncthreads();
  return 0;
}

TVMCAST float tvmcast_shuffle(float value, int lane) { return __shfl_sync(~0u, value, lane); }

// Adds the products of four signed bytes.
TVMCAST int tvmcast_dot4(int a, int b, int sum) { return __dp4a(a, b, sum); }

TVMCAST float tvmcast_half_to_float(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

TVMCAST uint16_t tvmcast_float_to_half(float value) {
  uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

// These move 16 bytes: from memory to registers, on to shared memory, and back to registers.
TVMCAST int tvmcast_fetch(void *to, int64_t address) {
  const uint4 words = __ldg((const uint4 *)address);
  return memcpy(to, &words, 16), 0;
}

TVMCAST int tvmcast_put(void *shared, int offset, const void *from) {
  uint4 words;
  memcpy(&words, from, 16);
  return *(uint4 *)((char *)shared + offset) = words, 0;
}

TVMCAST int tvmcast_get(void *to, const void *shared, int offset) {
  const uint4 words = *(const uint4 *)((const char *)shared + offset);
  return memcpy(to, &words, 16), 0;
}

TVMCAST uint32_t tvmcast_place(const void *shared, int offset) {
  return (uint32_t)__cvta_generic_to_shared(shared) + offset;
}

// It reads `bytes`, and fills the rest of the 16 with zeros.
TVMCAST int tvmcast_copy_async(void *shared, int offset, int64_t address, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :: "r"(tvmcast_place(shared, offset)), "l"(address), "r"(bytes) : "memory");
  return 0;
}

#define TVMCAST_PLAIN(name, ptx)            \
  TVMCAST int tvmcast_##name() {            \
    asm volatile(ptx ::: "memory");         \
    return 0;                               \
  }
TVMCAST_PLAIN(commit, "cp.async.commit_group;")
TVMCAST_PLAIN(wait, "cp.async.wait_group 0;")
TVMCAST_PLAIN(wait_but_latest, "cp.async.wait_group 1;")

#define TVMCAST_LDMATRIX(name, form)                                                          \
  TVMCAST int tvmcast_##name(uint32_t *to, const void *shared, int offset) {                  \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0, %1, %2, %3}, [%4];"   \
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])                         \
                 : "r"(tvmcast_place(shared, offset)) : "memory");                            \
    return 0;                                                                                 \
  }
TVMCAST_LDMATRIX(load_matrices, "")
TVMCAST_LDMATRIX(load_transposed, ".trans")

// The matrix unit would cut the last bits off.
TVMCAST uint32_t tvmcast_tf32(uint32_t bits) {
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
  return bits;
}

#define TVMCAST_MMA(dtype, shape, ptx, word)                                                  \
  TVMCAST int tvmcast_mma_##dtype(float *c, const uint32_t *a, const uint32_t *b) {           \
    _Pragma("unroll") for (int half = 0; half < 2; half++, c += 4, b += 2)                    \
      asm volatile("mma.sync.aligned." shape ".row.col.f32." ptx "." ptx ".f32 "              \
                   "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"          \
                   : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                           \
                   : "r"(word(a[0])), "r"(word(a[1])), "r"(word(a[2])), "r"(word(a[3])),      \
                     "r"(word(b[0])), "r"(word(b[1])));                                       \
    return 0;                                                                                 \
  }
TVMCAST_MMA(float16, "m16n8k16", "f16", )
TVMCAST_MMA(bfloat16, "m16n8k16", "bf16", )
TVMCAST_MMA(float32, "m16n8k8", "tf32", tvmcast_tf32)
#endif
