#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <unwind.h>

// The arguments of the two functions, as runtime.SetCgoTraceback documents them.
struct trace {
  uintptr_t context, signal_context;
  uintptr_t *pcs;
  uintptr_t max;
};

struct symbol {
  uintptr_t pc;
  const char *file;
  uintptr_t line;
  const char *function;
  uintptr_t entry, more, data;
};

struct walk {
  struct trace *trace;
  uintptr_t count;
};

static _Unwind_Reason_Code add_frame(struct _Unwind_Context *frame, void *arg) {
  struct walk *walk = arg;
  int interrupted = 0;
  uintptr_t pc = _Unwind_GetIPInfo(frame, &interrupted);
  // The frames before the interrupted one are the signal handler's.
  if (walk->count == 0 && !interrupted) return _URC_NO_REASON;
  if (pc == 0 || walk->count == walk->trace->max) return _URC_END_OF_STACK;
  // A return address may already belong to the next line.
  walk->trace->pcs[walk->count++] = interrupted ? pc : pc - 1;
  return _URC_NO_REASON;
}

// Runs in a signal handler.
void keel_traceback(void *arg) {
  struct walk walk = {.trace = arg};
  if (walk.trace->signal_context) _Unwind_Backtrace(add_frame, &walk);
  if (walk.count < walk.trace->max) walk.trace->pcs[walk.count] = 0;
}

#ifdef KEEL_LIBBACKTRACE
#include <backtrace.h>

// Stripped code is common and no fault: its frames just keep less detail.
static void ignore_error(void *arg, const char *message, int number) {}

// Debug information is read on first use, so a process that never crashes never pays for it.
static struct backtrace_state *debug_info(void) {
  static struct backtrace_state *shared;
  struct backtrace_state *state = __atomic_load_n(&shared, __ATOMIC_ACQUIRE);
  if (!state) {
    state = backtrace_create_state(NULL, true, ignore_error, NULL);
    __atomic_store_n(&shared, state, __ATOMIC_RELEASE);
  }
  return state;
}

struct lookup {
  struct symbol *symbol;
  uintptr_t skip;
};

// Inlining puts several frames at one address. The runtime asks again while
// more is set, and data counts the frames that it already has.
static int set_line(void *arg, uintptr_t pc, const char *file, int line, const char *function) {
  struct lookup *lookup = arg;
  struct symbol *symbol = lookup->symbol;
  if (!function) return 0;
  if (lookup->skip > 0) {
    lookup->skip--;
  } else if (symbol->function) {
    symbol->more = true;
  } else {
    symbol->file = file;
    symbol->line = (uintptr_t)line;
    symbol->function = function;
  }
  return (int)symbol->more;
}

static void set_name(void *arg, uintptr_t pc, const char *name, uintptr_t start, uintptr_t size) {
  struct symbol *symbol = arg;
  if (!symbol->function) symbol->function = name;
  symbol->entry = start;
}

static void look_up(struct symbol *symbol, uintptr_t inlined) {
  struct backtrace_state *state = debug_info();
  if (!state) return;
  backtrace_pcinfo(state, symbol->pc, set_line, ignore_error, &(struct lookup){symbol, inlined});
  backtrace_syminfo(state, symbol->pc, set_name, ignore_error, symbol);
  if (symbol->more) symbol->data = inlined + 1;
}
#else
static void look_up(struct symbol *symbol, uintptr_t inlined) {}
#endif

void keel_symbolize(void *arg) {
  struct symbol *symbol = arg;
  uintptr_t inlined = symbol->data;
  *symbol = (struct symbol){.pc = symbol->pc};
  if (symbol->pc == 0) return;
  look_up(symbol, inlined);
  Dl_info object;
  if (symbol->file || !dladdr((void *)symbol->pc, &object)) return;
  // With no line to give, the offset in the file is what addr2line needs.
  symbol->file = object.dli_fname;
  symbol->line = symbol->pc - (uintptr_t)object.dli_fbase;
  if (!symbol->function) symbol->function = object.dli_sname;
}
