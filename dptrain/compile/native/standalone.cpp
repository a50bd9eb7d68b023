// What is linked into a package's library: the operators as the C functions that Inductor calls, and the
// preparation of a process in which no Python of ours has run, such as LAMMPS.
#include "operators.h"

#include <malloc.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <string>

namespace dptrain {
namespace {

// The file in which a package carries OpenBLAS. torch's loader would take a name that ends in .so for the model.
constexpr char kCarriedOpenBlas[] = "openblas.library";

#if defined(__x86_64__)
// End the process with a message if the CPU lacks instructions that the library was built with.
//
// This function is built for the oldest CPUs, and its priority puts it before all other code of the library.
__attribute__((constructor(101), target("arch=x86-64"))) void require_instructions() {
  __builtin_cpu_init();
  const bool has_v2 = __builtin_cpu_supports("sse4.2") && __builtin_cpu_supports("popcnt");
  const bool has_v3 = has_v2 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                      __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2");
  const bool has_v4 = has_v3 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512cd");
  const int level = 1 + has_v2 + has_v3 + has_v4;
#if defined(__AVX512F__)
  const int needed = 4;
#elif defined(__AVX2__)
  const int needed = 3;
#else
  const int needed = 2;
#endif
  if (level >= needed) return;
  fprintf(stderr, "dptrain: this .pt2 was built for a CPU of level x86-64-v%d, and this CPU has only x86-64-v%d. ",
          needed, level);
  if (has_v2) {
    fprintf(stderr, "Freeze the model on this machine, or elsewhere with `--cpu x86-64-v%d`.\n", level);
  } else {
    fprintf(stderr, "Freeze the model as a .pth.\n");
  }
  _exit(EXIT_FAILURE);
}
#endif

// Load the OpenBLAS that torch's loader has unpacked beside this library, unless the process has it already.
void* load_openblas() {
  if (void* loaded = dlopen(kOpenBlasName, RTLD_NOW | RTLD_NOLOAD)) return loaded;
  Dl_info self;
  dladdr(kCarriedOpenBlas, &self);
  // Not `std::filesystem`: libtorch exports a copy of that, to which the linker would bind us.
  const std::string own_path = self.dli_fname;
  const std::string path = own_path.substr(0, own_path.rfind('/') + 1) + kCarriedOpenBlas;
  // Without this variable, OpenBLAS starts a thread for each core as it is loaded.
  constexpr char kThreads[] = "OPENBLAS_NUM_THREADS";
  const char* users_choice = getenv(kThreads);
  const std::string before = users_choice ? users_choice : "";
  setenv(kThreads, "1", /*overwrite=*/1);
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  users_choice ? setenv(kThreads, before.c_str(), /*overwrite=*/1) : unsetenv(kThreads);
  return library;
}

__attribute__((constructor(102))) void prepare_process() {
  use_openblas(load_openblas());
#if defined(__GLIBC__)
  // As `keep_freed_memory` in `model/device.py`. Page faults would take a fifth to two fifths of each call.
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_TRIM_THRESHOLD, -1);
#endif
}

using Handle = AtenTensorHandle;

// Return a second handle of the same tensor. A `Tensor` frees its handle, and so does Inductor's code.
Handle duplicate(Handle handle) {
  Handle copy;
  TORCH_ERROR_CODE_CHECK(aoti_torch_new_tensor_handle(handle, &copy));
  return copy;
}

Tensor argument(Handle handle) { return Tensor(duplicate(handle)); }
OptionalTensor argument(Handle* handle) { return handle ? OptionalTensor(argument(*handle)) : std::nullopt; }
Int argument(Int number) { return number; }

// An exception passes on to the entry point of the program, which reports it as it does Inductor's own.
template <class Operator, class... Arguments>
AOTITorchError call(Operator function, Handle* out, Arguments... arguments) {
  *out = duplicate(function(argument(arguments)...).get());
  return AOTI_TORCH_SUCCESS;
}

}  // namespace

// `standalone.py` reads the declarations for Inductor from these lines.
extern "C" {

AOTITorchError aoti_torch_cpu_matmul(Handle a, Handle b, Handle* c, Handle* d, Handle* out) {
  return call(matmul, out, a, b, c, d);
}

AOTITorchError aoti_torch_cpu_grouped_matmul(Handle x, Handle w, Handle sizes, int32_t transposed, Handle* out) {
  return call(grouped_matmul, out, x, w, sizes, transposed);
}

AOTITorchError aoti_torch_cpu_index_add(Handle base, Handle index, Handle values, Handle* out) {
  return call(index_add, out, base, index, values);
}

AOTITorchError aoti_torch_cpu_project(Handle edges, Handle u, Handle orders, Handle* out) {
  return call(project_rows, out, edges, u, orders);
}

AOTITorchError aoti_torch_cpu_evaluate(Handle series, Handle u, Handle orders, Handle* out) {
  return call(evaluate_rows, out, series, u, orders);
}

}  // extern "C"
}  // namespace dptrain
