/* Runs this bundle's model once, with no Python. In the bundle's folder:
 *
 *   cc run_bundle.c -o run -Itvm_ffi/include -Ltvm_ffi/lib -ltvm_ffi -ldl -lm \
 *      -Wl,-rpath,'$ORIGIN/tvm_ffi/lib'
 *   ./run SIZE... INPUT... OUTPUT...
 *
 * `tvmcast inspect` lists the sizes, inputs and outputs in order. Each file holds a tensor's raw
 * row-major elements. TVM_NUM_THREADS sets the thread count.
 */
#include <dlfcn.h>
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <tvm/ffi/c_api.h>
#include <unistd.h>

static inline int64_t size_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t size_max(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t size_floordiv(int64_t a, int64_t b) {
  return b ? (a < 0 ? a - b + 1 : a) / b : 0;
}

#include "model.h"

typedef struct {
  const int64_t *at;
  int length;
} List;

/* One function of the model at given sizes. Tensors are in bytes, state and weights by offset. */
typedef struct {
  List sizes, inputs, outputs, scratch, state, weights;
  List blocks; /* For each: the position of its test or -1, and its target. */
  const char *suffix;
} Function;

/* The first entry only keeps the array from being empty. */
#define LIST(...) {(int64_t[]){__VA_ARGS__} + 1, sizeof((int64_t[]){__VA_ARGS__}) / 8 - 1}
#define INT(value) ((TVMFFIAny){.type_index = kTVMFFIInt, .v_int64 = (value)})
#define BOOL(value) ((TVMFFIAny){.type_index = kTVMFFIBool, .v_int64 = (value)})
#define TEXT(value) ((TVMFFIAny){.type_index = kTVMFFIRawStr, .v_c_str = (value)})
#define CALL(function, ...)                    \
  call((function), (TVMFFIAny[]){__VA_ARGS__}, \
       sizeof((TVMFFIAny[]){__VA_ARGS__}) / sizeof(TVMFFIAny))

static void require(int holds, const char *problem, const char *detail) {
  if (holds) return;
  fprintf(stderr, "error: %s%s\n", problem, detail);
  exit(1);
}

static TVMFFIAny call(TVMFFIObjectHandle function, TVMFFIAny *args, int count) {
  TVMFFIAny result = {.type_index = kTVMFFINone};
  if (TVMFFIFunctionCall(function, args, count, &result)) {
    TVMFFIObjectHandle error;
    TVMFFIErrorMoveFromRaised(&error);
    TVMFFIByteArray message = ((TVMFFIErrorCell *)((TVMFFIObject *)error + 1))->message;
    require(0, "", strndup(message.data, message.size));
  }
  return result;
}

static TVMFFIObjectHandle global(const char *name) {
  TVMFFIObjectHandle function = NULL;
  TVMFFIFunctionGetGlobal(&(TVMFFIByteArray){name, strlen(name)}, &function);
  require(function != NULL, "TVM's runtime lacks ", name);
  return function;
}

static TVMFFIObjectHandle member(TVMFFIAny module, const char *name) {
  return CALL(global("ffi.ModuleGetFunction"), module, TEXT(name), BOOL(0)).v_obj;
}

static TVMFFIAny load_vm(const char *suffix) {
  char program_path[64], kernels_path[64];
  snprintf(program_path, sizeof program_path, "lib/program%s.bin", suffix);
  snprintf(kernels_path, sizeof kernels_path, "./lib/kernels%s.so", suffix);
  void *runtime = dlopen("./lib/libtvm_runtime.so", RTLD_NOW | RTLD_GLOBAL);
  require(runtime != NULL, "run this in the bundle's folder: ", runtime ? "" : dlerror());
  TVMFFIAny program =
      CALL(global("ffi.Module.load_from_file.relax.VMExecutable"), TEXT(program_path));
  TVMFFIAny kernels = CALL(global("ffi.ModuleLoadFromFile"), TEXT(kernels_path));
  CALL(global("ffi.ModuleImportModule"), program, kernels);
  TVMFFIAny vm = call(member(program, "vm_load_executable"), NULL, 0);
  CALL(member(vm, "vm_initialization"), INT(kDLCPU), INT(0), INT(1));
  return vm;
}

static char *allocate(int64_t bytes) {
  char *memory = aligned_alloc(64, bytes / 64 * 64 + 128);
  require(memory != NULL, "out of memory", "");
  return memory;
}

/* A copy, because a mapping would change, or fault, when someone writes into the file. */
static char *read_whole(const char *path, int64_t bytes) {
  char *memory = allocate(bytes);
  FILE *source = fopen(path, "rb");
  require(source && (int64_t)fread(memory, 1, bytes + 1, source) == bytes,
          "missing, or of the wrong size: ", path);
  fclose(source);
  return memory;
}

/* Reads the artifact, and checks that it is the one whose code is in lib/. */
static char *read_artifact(void) {
  char *artifact = read_whole("model.tvmcast", ARTIFACT_BYTES);
  memset(artifact + ARTIFACT_BYTES, 0, 8);
  uint64_t sum = 0;
  for (int64_t i = 0; i < (ARTIFACT_BYTES + 7) / 8; i++) sum += ((uint64_t *)artifact)[i];
  require(sum == ARTIFACT_SUM, "model.tvmcast has changed; bundle it again", "");
  return artifact;
}

static int is_same_file(const char *one, const char *other) {
  struct stat a, b;
  return !stat(one, &a) && !stat(other, &b) && S_ISREG(a.st_mode) && a.st_dev == b.st_dev &&
         a.st_ino == b.st_ino;
}

static void protect(const char *input, char **outputs) {
  for (int i = 0; i < OUTPUTS; i++)
    require(!is_same_file(input, outputs[i]), "an output would overwrite the input ", input);
}

/* Runs a function that has branches or loops. After an overflow no condition holds. */
static void run_blocks(TVMFFIAny vm, List blocks, int64_t *table) {
  int count = blocks.length / 2;
  TVMFFIObjectHandle functions[count];
  for (int i = 0; i < count; i++) {
    char name[32];
    snprintf(name, sizeof name, "main.%d", i);
    functions[i] = member(vm, name);
  }
  for (int i = 0; i < count;) {
    CALL(functions[i], INT((intptr_t)table));
    int64_t test = blocks.at[2 * i];
    i = test >= 0 && table[-1] < 0 && *(char *)table[test] ? i + 1 : blocks.at[2 * i + 1];
  }
}

static int run(const Function *f, char **paths) {
  char *artifact = read_artifact();

  int words = f->sizes.length + f->inputs.length + f->outputs.length + f->weights.length +
              f->scratch.length;
  /* A kernel that fails writes to the word before the table. Loops are cut into 2^8 chunks. */
  int64_t *table = (int64_t *)allocate(8 * (2 + words)) + 2, *next = table;
  table[-2] = 8;
  table[-1] = -1;

  for (int i = 0; i < f->sizes.length; i++) *next++ = f->sizes.at[i];
  for (int i = 0; i < INPUTS; i++) *next++ = (intptr_t)read_whole(paths[i], f->inputs.at[i]);
  for (int i = 0; i < f->state.length; i++) *next++ = (intptr_t)(artifact + f->state.at[i]);
  int64_t seed = getpid();
  if (f->inputs.length > INPUTS + f->state.length) *next++ = (intptr_t)&seed;
  int64_t *results = next;
  for (int i = 0; i < f->outputs.length; i++) *next++ = (intptr_t)allocate(f->outputs.at[i]);
  for (int i = 0; i < f->weights.length; i++) *next++ = (intptr_t)(artifact + f->weights.at[i]);
  for (int i = 0; i < f->scratch.length; i++) *next++ = (intptr_t)allocate(f->scratch.at[i]);

  TVMFFIAny vm = load_vm(f->suffix);
  if (f->blocks.length) run_blocks(vm, f->blocks, table);
  else CALL(member(vm, "main"), INT((intptr_t)table));
  require(table[-1] >> 32 <= 0, "a value overflows float16; Python's loader names the op", "");

  for (int i = 0; i < OUTPUTS; i++) {
    int64_t bytes = f->outputs.at[i];
    FILE *sink = fopen(paths[INPUTS + i], "wb");
    require(sink && (int64_t)fwrite((char *)results[i], 1, bytes, sink) == bytes &&
                fclose(sink) == 0,
            "cannot write ", paths[INPUTS + i]);
  }
  return 0;
}

int main(int argc, char **argv) {
  if (argc != 1 + SIZES + INPUTS + OUTPUTS) {
    fprintf(stderr, "usage: %s <%d sizes> <%d inputs> <%d outputs>\n", *argv, SIZES, INPUTS, OUTPUTS);
    return 2;
  }
  int64_t s[SIZES + 1];
  for (int i = 0; i < SIZES; i++) s[i] = atoi(argv[1 + i]);
  char **paths = argv + 1 + SIZES;
  const char *own[] = {OWN_FILES};
  for (size_t i = 0; i < sizeof own / sizeof *own; i++) protect(own[i], paths + INPUTS);
  for (int i = 0; i < INPUTS; i++) protect(paths[i], paths + INPUTS);
  RUN_THE_FUNCTION_THAT_FITS(s, paths)
  require(0, "a size is outside what the model was compiled for", "");
}
