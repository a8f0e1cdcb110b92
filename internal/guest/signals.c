#include <pthread.h>
#include <signal.h>
#include <stddef.h>

#include "guest.h"

static sigset_t host_mask;
static struct sigaction host_urgent, host_pipe;

static void move_handler(int number) {
  struct sigaction action;
  if (sigaction(number, NULL, &action) || action.sa_flags & SA_ONSTACK) return;
  if (action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN) return;
  action.sa_flags |= SA_ONSTACK;
  sigaction(number, &action, NULL);
}

void keel_move_handlers(void) {
  for (int number = 1; number < NSIG; number++) move_handler(number);
}

// Go's constructor installs its handlers and starts its first thread, whose mask
// every later one copies.

void keel_save_signals(void) {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, &host_mask);
  sigaction(SIGURG, NULL, &host_urgent);
  sigaction(SIGPIPE, NULL, &host_pipe);
}

void keel_restore_signals(void) {
  sigaction(SIGURG, &host_urgent, NULL);
  sigaction(SIGPIPE, &host_pipe, NULL);
  move_handler(SIGURG);
  move_handler(SIGPIPE);
  pthread_sigmask(SIG_SETMASK, &host_mask, NULL);
}
