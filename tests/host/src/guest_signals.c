// The host's signals stay the host's.
#include <setjmp.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "host.h"

static const int host_signals[] = {SIGURG, SIGPIPE, SIGUSR1, SIGALRM, SIGINT, SIGTERM, SIGPROF, SIGCHLD};
// Go's runtime unblocks the last two on every thread that it runs on, and cannot be told not to.
enum { BLOCKABLE = LENGTH(host_signals) - 2 };
static atomic_int caught[NSIG];

// Without SA_RESTART, so that the plugin's system calls are interrupted too.
static void install(int number, void (*handler)(int)) {
  struct sigaction action = {.sa_handler = handler, .sa_flags = option("onstack") ? SA_ONSTACK : 0};
  REQUIRE(!sigaction(number, &action, NULL), "cannot handle %s", strsignal(number));
}

// The option when says at which point the host installs its handlers.
static void open_around(struct plugin *plugin, void (*install_all)(void)) {
  const char *when = option_text("when");
  if (strcmp(when, "before-load") == 0) install_all();
  plugin_load(plugin);
  if (strcmp(when, "before-init") == 0) install_all();
  plugin_init(plugin, host_logger);
  if (strcmp(when, "after-init") == 0) install_all();
}

// It takes more stack than a goroutine has.
static void count_signal(int number) {
  volatile char ballast[12 << 10];
  for (size_t i = 0; i < sizeof ballast; i += 64) ballast[i] = 0x55;
  caught[number]++;
}

static void install_counters(void) {
  for (size_t i = 0; i < LENGTH(host_signals); i++) install(host_signals[i], count_signal);
}

// Once the main thread blocks a signal, the kernel picks the proxy thread or one of Go's.
static void block_here(int number) {
  sigset_t set;
  sigemptyset(&set);
  sigaddset(&set, number);
  pthread_sigmask(SIG_BLOCK, &set, NULL);
}

void guest_handlers(void) {
  struct plugin plugin;
  open_around(&plugin, install_counters);
  struct background *traffic = background_start(&plugin);
  for (size_t i = 0; i < LENGTH(host_signals); i++) block_here(host_signals[i]);
  background_await(traffic);
  for (int round = 1; round <= (int)option("rounds"); round++) {
    for (size_t i = 0; i < LENGTH(host_signals); i++) {
      int number = host_signals[i];
      kill(getpid(), number);
      for (double end = now_ns() + 10e9; caught[number] < round; sleep_ms(0.02))
        REQUIRE(now_ns() < end, "\"%s\" did not reach the host's handler", strsignal(number));
      REQUIRE(caught[number] == round, "the host got a \"%s\" that it did not send", strsignal(number));
    }
  }
  background_stop(traffic);
  plugin_close(&plugin);
}

// A host that takes signals with sigwait blocks them in every thread that it knows of.
void guest_sigwait(void) {
  struct plugin plugin;
  plugin_open(&plugin);
  exchange_once(&plugin);
  for (size_t i = 0; i < BLOCKABLE; i++) block_here(host_signals[i]);
  // Go changes the mask of a thread that calls it for the first time.
  struct background *traffic = background_start(&plugin);
  background_await(traffic);
  for (size_t i = 0; i < BLOCKABLE; i++) {
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, host_signals[i]);
    kill(getpid(), host_signals[i]);
    sleep_ms(20);
    REQUIRE(sigtimedwait(&set, NULL, &(struct timespec){0}) == host_signals[i], "another thread took \"%s\"",
            strsignal(host_signals[i]));
  }
  background_stop(traffic);
  plugin_close(&plugin);
}

static volatile char *guard_page(void) {
  void *page = map_pages(1);
  REQUIRE(!mprotect(page, 1, PROT_NONE), "cannot protect a page");
  return page;
}

static sigjmp_buf recovery;

static void recover_from_fault(int number) { siglongjmp(recovery, number); }
static void install_recovery(void) { install(SIGSEGV, recover_from_fault); }

// As a JVM does, on a thread that has been in Go.
void guest_faults(void) {
  struct plugin plugin;
  open_around(&plugin, install_recovery);
  volatile char *guard = guard_page();
  for (volatile int i = 0; i < 10; i++) {
    exchange_once(&plugin);
    if (sigsetjmp(recovery, true) == 0) {
      *guard = 1;
      die("a guard page was writable");
    }
  }
  plugin_close(&plugin);
}

static volatile char *forbidden;

static void crashing_logger(ncclDebugLogLevel level, unsigned long subsystems, const char *file, int line,
                            const char *format, ...) {
  (void)level, (void)subsystems, (void)file, (void)format;
  *forbidden = (char)line;
}

// The logger is C that Go calls, as libibverbs is.
static void crash(const struct rank *rank) {
  (void)rank;
  struct plugin plugin;
  plugin_load(&plugin);
  plugin_init(&plugin, crashing_logger);
  die("the plugin logged nothing");
}

// After its report Go sends SIGQUIT, and waits 10 s if no other thread of the host takes it.
void guest_crash(void) {
  setrlimit(RLIMIT_CORE, &(struct rlimit){0});
  forbidden = guard_page();
  run_threads(1, crash, NULL);
}

// Go stores through this pointer, so it is the one panic that a caller can cause.
void guest_panic(void) {
  struct plugin plugin;
  plugin_open(&plugin);
  ncclResult_t result = plugin.net->devices(NULL);
  REQUIRE(result == ncclInternalError, "a panic gave %d", result);
  exchange_once(&plugin);
  plugin_close(&plugin);
}
