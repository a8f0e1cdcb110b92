#define _GNU_SOURCE
#include "builtin.h"

#include <dlfcn.h>
#include <elf.h>
#include <errno.h>
#include <fcntl.h>
#include <link.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

struct builtin {
  char *base;       // load address
  const char *file; // the whole file, since .symtab is not loaded
  const Elf64_Shdr *sections;
  unsigned section_count;
};

__attribute__((format(printf, 2, 3))) static void *fail(char *error, const char *format, ...) {
  va_list args;
  va_start(args, format);
  vsnprintf(error, BUILTIN_ERROR_SIZE, format, args);
  va_end(args);
  return NULL;
}

static const char *map_file(const char *path, char *error) {
  int fd = open(path, O_RDONLY | O_CLOEXEC);
  if (fd < 0) return fail(error, "open %s: %s", path, strerror(errno));
  struct stat st;
  void *file = fstat(fd, &st) ? MAP_FAILED : mmap(NULL, st.st_size, PROT_READ, MAP_PRIVATE, fd, 0);
  if (file == MAP_FAILED) file = fail(error, "map %s: %s", path, strerror(errno));
  close(fd);
  return file;
}

struct builtin *builtin_open(const char *path, char error[BUILTIN_ERROR_SIZE]) {
  void *handle = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  struct link_map *map;
  if (!handle || dlinfo(handle, RTLD_DI_LINKMAP, &map)) return fail(error, "%s", dlerror());
  const char *file = map_file(map->l_name, error);
  if (!file) return NULL;
  struct builtin *lib = malloc(sizeof *lib);
  if (!lib) return fail(error, "out of memory");
  const Elf64_Ehdr *header = (const Elf64_Ehdr *)file;
  *lib = (struct builtin){
      .base = (char *)map->l_addr,
      .file = file,
      .sections = (const Elf64_Shdr *)(file + header->e_shoff),
      .section_count = header->e_shnum,
  };
  return lib;
}

static const Elf64_Sym *symbol_at(const struct builtin *lib, const Elf64_Shdr *table, size_t index) {
  return (const Elf64_Sym *)(lib->file + table->sh_offset) + index;
}

static const char *symbol_name(const struct builtin *lib, const Elf64_Shdr *table, size_t index) {
  return lib->file + lib->sections[table->sh_link].sh_offset + symbol_at(lib, table, index)->st_name;
}

static bool symbol_is(const struct builtin *lib, const Elf64_Shdr *table, size_t index, const char *name) {
  return strcmp(symbol_name(lib, table, index), name) == 0;
}

void *builtin_symbol(const struct builtin *lib, const char *name, char error[BUILTIN_ERROR_SIZE]) {
  for (const Elf64_Shdr *s = lib->sections; s < lib->sections + lib->section_count; s++) {
    if (s->sh_type != SHT_SYMTAB) continue;
    for (size_t i = 0; i < s->sh_size / sizeof(Elf64_Sym); i++) {
      const Elf64_Sym *symbol = symbol_at(lib, s, i);
      if (symbol->st_shndx != SHN_UNDEF && symbol_is(lib, s, i, name)) return lib->base + symbol->st_value;
    }
  }
  return fail(error, "libnccl has no symbol %s: an unstripped NCCL 2.32 is needed", name);
}

void builtin_functions(const struct builtin *lib, void (*visit)(const char *name, void *function)) {
  for (const Elf64_Shdr *s = lib->sections; s < lib->sections + lib->section_count; s++) {
    if (s->sh_type != SHT_SYMTAB) continue;
    for (size_t i = 0; i < s->sh_size / sizeof(Elf64_Sym); i++) {
      const Elf64_Sym *symbol = symbol_at(lib, s, i);
      if (symbol->st_shndx != SHN_UNDEF && ELF64_ST_TYPE(symbol->st_info) == STT_FUNC)
        visit(symbol_name(lib, s, i), lib->base + symbol->st_value);
    }
  }
}

// The word through which the library calls a function of another library.
static void *import_slot(const struct builtin *lib, const char *name, char *error) {
  for (const Elf64_Shdr *s = lib->sections; s < lib->sections + lib->section_count; s++) {
    if (s->sh_type != SHT_RELA) continue;
    const Elf64_Rela *relocations = (const Elf64_Rela *)(lib->file + s->sh_offset);
    for (size_t i = 0; i < s->sh_size / sizeof *relocations; i++) {
      if (symbol_is(lib, &lib->sections[s->sh_link], ELF64_R_SYM(relocations[i].r_info), name))
        return lib->base + relocations[i].r_offset;
    }
  }
  return fail(error, "libnccl does not import %s", name);
}

// Changes this process's private copy of a page, which stays writable. It does
// nothing the second time, when another thread may be running the code.
static bool overwrite(char *at, const void *bytes, size_t size, int protection, char *error) {
  if (memcmp(at, bytes, size) == 0) return true;
  char *page = at - (uintptr_t)at % (uintptr_t)sysconf(_SC_PAGESIZE);
  if (mprotect(page, at + size - page, protection | PROT_WRITE))
    return fail(error, "make libnccl writable: %s", strerror(errno));
  memcpy(at, bytes, size);
  __builtin___clear_cache(at, at + size);
  return true;
}

bool builtin_patch(void *function, const void *code, size_t size, char error[BUILTIN_ERROR_SIZE]) {
  return overwrite(function, code, size, PROT_READ | PROT_EXEC, error);
}

bool builtin_replace_import(const struct builtin *lib, const char *name, void *replacement, char error[BUILTIN_ERROR_SIZE]) {
  char *slot = import_slot(lib, name, error);
  return slot && overwrite(slot, &replacement, sizeof replacement, PROT_READ, error);
}

void *builtin_net_ib(const struct builtin *lib, char error[BUILTIN_ERROR_SIZE]) {
  return builtin_symbol(lib, "ncclNetIb", error);
}

// int cudaGetDevice(int *device) { *device = 0; return 0; }
#if defined(__x86_64__)
static const uint8_t device_zero[] = {
    0xf3, 0x0f, 0x1e, 0xfa, // endbr64
    0x31, 0xc0,             // xor %eax, %eax
    0x89, 0x07,             // mov %eax, (%rdi)
    0xc3,                   // ret
};
#elif defined(__aarch64__)
static const uint32_t device_zero[] = {
    0xb900001f, // str wzr, [x0]
    0x52800000, // mov w0, #0
    0xd65f03c0, // ret
};
#else
#error "NCCL runs on x86-64 and arm64 only"
#endif

void *builtin_net_socket(const struct builtin *lib, char error[BUILTIN_ERROR_SIZE]) {
  char *function = builtin_symbol(lib, "cudaGetDevice", error);
  if (!function || !builtin_patch(function, device_zero, sizeof device_zero, error)) return NULL;
  return builtin_symbol(lib, "ncclNetSocket", error);
}

static int access_with_peermem(const char *path, int mode) {
  return strcmp(path, "/sys/module/nvidia_peermem/version") == 0 ? 0 : access(path, mode);
}

void *builtin_rma_ib(const struct builtin *lib, char error[BUILTIN_ERROR_SIZE]) {
  if (!builtin_replace_import(lib, "access", access_with_peermem, error)) return NULL;
  return builtin_symbol(lib, "ncclRmaIbProxy", error);
}
