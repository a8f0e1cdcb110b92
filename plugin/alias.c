// Keeps NCCL 2.28 and 2.29 from losing Keel with their last communicator.
//
// They forget the plugin's name when they unload it, and for the next communicator open the default,
// libnccl-net.so. Go's libraries are never really unloaded, so it is enough that the dynamic loader then
// knows Keel by that name too. The loader matches a name against the sonames of what it has loaded before it
// searches, and dlsym looks into a library's dependencies. So this loads a library that is empty but for that
// soname and a dependency on Keel. It is made in memory: a file of that name would make Keel every job's default.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tables.h"

#define DEFAULT_NAME "libnccl-net.so"

// An ELF file, up to the name of its dependency, which ends its string table.
struct alias {
  ElfW(Ehdr) header;
  ElfW(Phdr) segments[3];
  ElfW(Dyn) dynamic[7];
  ElfW(Sym) null_symbol;
  char strings[sizeof "\0" DEFAULT_NAME];
} __attribute__((packed));

static bool write_alias(int fd, const ElfW(Ehdr) *keel, const char *path) {
  enum { DYNAMIC = offsetof(struct alias, dynamic), STRINGS = offsetof(struct alias, strings) };
  ssize_t path_size = strlen(path) + 1;
  size_t size = sizeof(struct alias) + path_size;
  struct alias alias = {
      .header = {.e_type = ET_DYN, .e_machine = keel->e_machine, .e_version = EV_CURRENT, .e_flags = keel->e_flags,
                 .e_ehsize = sizeof alias.header, .e_phoff = offsetof(struct alias, segments),
                 .e_phentsize = sizeof *alias.segments, .e_phnum = sizeof alias.segments / sizeof *alias.segments},
      .segments = {{.p_type = PT_LOAD, .p_flags = PF_R | PF_W, .p_filesz = size, .p_memsz = size, .p_align = getpagesize()},
                   {.p_type = PT_DYNAMIC, .p_flags = PF_R | PF_W, .p_offset = DYNAMIC, .p_vaddr = DYNAMIC,
                    .p_filesz = sizeof alias.dynamic, .p_memsz = sizeof alias.dynamic},
                   // Without this, the loader would make every thread's stack executable.
                   {.p_type = PT_GNU_STACK, .p_flags = PF_R | PF_W}},
      .dynamic = {{DT_SONAME, {1}},
                  {DT_NEEDED, {sizeof alias.strings}},
                  {DT_STRTAB, {STRINGS}},
                  {DT_STRSZ, {size - STRINGS}},
                  {DT_SYMTAB, {offsetof(struct alias, null_symbol)}},
                  {DT_SYMENT, {sizeof alias.null_symbol}}},
      .strings = "\0" DEFAULT_NAME};
  memcpy(alias.header.e_ident, keel->e_ident, EI_NIDENT);
  return write(fd, &alias, sizeof alias) == sizeof alias && write(fd, path, path_size) == path_size;
}

static void load_alias(const ElfW(Ehdr) *keel, const char *path) {
  int fd = memfd_create(DEFAULT_NAME, MFD_CLOEXEC);
  if (fd < 0) return;
  // The loader also remembers this spelling, which must not catch whoever next loads from a descriptor of this number.
  char name[64];
  snprintf(name, sizeof name, "/proc/self/fd/./%d", fd);
  if (write_alias(fd, keel, path)) dlopen(name, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
  close(fd);
}

// Whether the default name leads to this library. It may be taken by another plugin that is still loaded.
static bool answers_to_default_name(void) {
  void *library = dlopen(DEFAULT_NAME, RTLD_NOW | RTLD_NOLOAD);
  if (!library) return false;
  bool ours = dlsym(library, "ncclNetPlugin_v11") == keel_table("ncclNetPlugin_v11");
  dlclose(library);
  return ours;
}

bool keel_take_default_name(void) {
  Dl_info self;
  struct link_map *map;
  if (!dladdr1(keel_take_default_name, &self, (void **)&map, RTLD_DL_LINKMAP)) return false;
  bool linked_into_program = !*map->l_name;
  if (linked_into_program || answers_to_default_name()) return true;
  load_alias(self.dli_fbase, map->l_name);
  return answers_to_default_name();
}
