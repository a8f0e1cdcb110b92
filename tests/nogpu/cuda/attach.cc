// Puts the stand-in under the libnccl that NCCL_LIB names, when the stand-in is loaded.
//
// NCCL links the CUDA runtime statically, so no preloading can replace it. Instead each of its
// functions is made to begin with a jump to the function of that name here. NCCL asks the runtime for
// the driver's functions, and gets ours in the same way. The file on disk is never changed.
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cctype>
#include <cstdlib>
#include <cstring>
#include <string>
#include <string_view>

#include "../../nccl/builtin/builtin.h"
#include "standin.h"

#ifndef __x86_64__
#error "the stand-in for CUDA writes x86-64 instructions"
#endif

using namespace nogpu;

namespace {

builtin *nccl;
void *self;
char error[BUILTIN_ERROR_SIZE];

// mov rax, target; jmp rax
struct [[gnu::packed]] Jump {
  uint8_t load[2] = {0x48, 0xb8};
  const void *target;
  uint8_t jump[2] = {0xff, 0xe0};
};

// mov rdi, name; and a jump to a function that takes it.
struct [[gnu::packed]] JumpWithName {
  uint8_t load[2] = {0x48, 0xbf};
  const char *name;
  Jump jump;
};

[[noreturn]] void lacking(const char *name) { fatal("%s is not implemented", name); }

// Returns code that aborts with the name. Only the loader and NCCL's one-time start-up call this.
void *trapFor(const char *name) {
  constexpr size_t capacity = 1024;
  static auto *traps = static_cast<JumpWithName *>(
      mmap(nullptr, capacity * sizeof(JumpWithName), PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  static size_t used;
  if (traps == MAP_FAILED || used == capacity) fatal("no room for a trap for %s", name);
  traps[used] = {.name = strdup(name), .jump = {.target = reinterpret_cast<void *>(lacking)}};
  return &traps[used++];
}

void *implementationOf(const std::string &name) {
  void *function = dlsym(self, name.c_str());
  return function ? function : trapFor(name.c_str());
}

void redirect(void *function, const void *target) {
  Jump jump{.target = target};
  if (!builtin_patch(function, &jump, sizeof jump, error)) fatal("%s", error);
}

void redirectIfRuntime(const char *name, void *function) {
  constexpr std::string_view prefix = "cuda";
  if (std::string_view(name).starts_with(prefix) && isupper(name[prefix.size()])) redirect(function, implementationOf(name));
}

// CUDA 11's form of the call, which has no status.
cudaError_t getDriverEntryPoint11(const char *name, void **function, unsigned long long flags) {
  return cudaGetDriverEntryPoint(name, function, flags, nullptr);
}

// NCCL's verbs transport reads the real /sys. This sends it to the simulated NIC's tree, as SYSFS_PATH does Keel.
std::string inSimulatedSysfs(std::string_view path) {
  constexpr std::string_view sys = "/sys";
  const char *root = getenv("SYSFS_PATH");
  // Old releases know the module only by the name that it registers.
  if (path == "/sys/kernel/mm/memory_peers/nv_mem/version") path = "/sys/module/nvidia_peermem/version";
  bool simulated = path.starts_with("/sys/class/infiniband/") || path.starts_with("/sys/module/nvidia_peermem/");
  return root && simulated ? root + std::string(path.substr(sys.size())) : std::string(path);
}

int simulatedAccess(const char *path, int mode) { return access(inSimulatedSysfs(path).c_str(), mode); }
// NCCL passes on a failed realpath's NULL.
int simulatedOpen(const char *path, int flags, mode_t mode) { return open(inSimulatedSysfs(path ? path : "").c_str(), flags, mode); }
char *simulatedRealpath(const char *path, char *out) { return realpath(inSimulatedSysfs(path).c_str(), out); }

template <typename Function>
void replaceImport(const char *name, Function *replacement) {
  if (!builtin_replace_import(nccl, name, reinterpret_cast<void *>(replacement), error)) fatal("%s", error);
}

[[gnu::constructor]] void attach() {
  const char *path = getenv("NCCL_LIB");
  if (!path) fatal("set NCCL_LIB to the path of an unstripped libnccl.so.2");
  nccl = builtin_open(path, error);
  if (!nccl) fatal("%s", error);
  self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  if (!self) fatal("%s", dlerror());

  builtin_functions(nccl, redirectIfRuntime);
  bool cuda11 = !builtin_symbol(nccl, "cudaGetDeviceProperties_v2", error);
  if (cuda11) redirect(ncclSymbol("cudaGetDriverEntryPoint"), reinterpret_cast<void *>(getDriverEntryPoint11));
  // NCCL_HOSTID would do between processes, but is read only once in each.
  redirect(ncclSymbol("_Z11getHostHashv"), reinterpret_cast<void *>(hostOfCurrentDevice));
  replaceImport("access", simulatedAccess);
  replaceImport("open", simulatedOpen);
  replaceImport("realpath", simulatedRealpath);
}

}  // namespace

void *nogpu::ncclSymbol(const char *name) {
  char why[BUILTIN_ERROR_SIZE];
  void *address = builtin_symbol(nccl, name, why);
  if (!address) fatal("%s", why);
  return address;
}

int nogpu::ncclVersion() {
  static const int version = [] {
    int code = 0;
    reinterpret_cast<int (*)(int *)>(ncclSymbol("ncclGetVersion"))(&code);
    return code;
  }();
  return version;
}

// cuda.h renames some functions to their second version, and NCCL asks by the plain name.
cudaError_t cudaGetDriverEntryPoint(const char *name, void **function, unsigned long long, cudaDriverEntryPointQueryResult *status) {
  *function = dlsym(self, (std::string(name) + "_v2").c_str());
  if (!*function) *function = implementationOf(name);
  if (status) *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned, unsigned long long flags,
                                             cudaDriverEntryPointQueryResult *status) {
  return cudaGetDriverEntryPoint(name, function, flags, status);
}
