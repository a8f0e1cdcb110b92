// Reaches the transports built into an unstripped libnccl, on a machine with
// no GPU. They are the baseline of the benchmarks and the control of the
// conformance suite.
#ifndef KEEL_TESTS_BUILTIN_H
#define KEEL_TESTS_BUILTIN_H

#include <stdbool.h>
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

// An open libnccl. It stays loaded, since NCCL's globals cannot be reset.
struct builtin;

enum { BUILTIN_ERROR_SIZE = 512 };

// On failure each function returns NULL or false, and describes the cause in error.

struct builtin *builtin_open(const char *path, char error[BUILTIN_ERROR_SIZE]);

// The address of a function or object of .symtab, by its mangled name.
void *builtin_symbol(const struct builtin *lib, const char *name, char error[BUILTIN_ERROR_SIZE]);

// Calls visit with the name and address of each function in .symtab.
void builtin_functions(const struct builtin *lib, void (*visit)(const char *name, void *function));

// Replaces the first instructions of one of the library's functions, in this process only.
bool builtin_patch(void *function, const void *code, size_t size, char error[BUILTIN_ERROR_SIZE]);

// Makes the library, and nothing else in the process, call replacement for a function that it imports.
bool builtin_replace_import(const struct builtin *lib, const char *name, void *replacement, char error[BUILTIN_ERROR_SIZE]);

// An ncclNet_v12_t. NCCL opens libibverbs in the table's first init.
void *builtin_net_ib(const struct builtin *lib, char error[BUILTIN_ERROR_SIZE]);

// An ncclNet_v12_t. Makes the library's private cudaGetDevice, which this
// transport calls only to name threads, report device 0.
void *builtin_net_socket(const struct builtin *lib, char error[BUILTIN_ERROR_SIZE]);

// An ncclRma_v16_t. Makes the library, and nothing else in the process, see
// nvidia_peermem as loaded. NCCL looks once, so call this before any init.
void *builtin_rma_ib(const struct builtin *lib, char error[BUILTIN_ERROR_SIZE]);

#ifdef __cplusplus
}
#endif

#endif
