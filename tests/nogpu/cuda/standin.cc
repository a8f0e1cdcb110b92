// The helpers of standin.h that belong to no CUDA call.
#include "standin.h"

#include <sched.h>
#include <unistd.h>

#include <cstdarg>
#include <cstdio>
#include <cstdlib>

void nogpu::fatal(const char *format, ...) {
  char text[512];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  fprintf(stderr, "CUDA stand-in: %s\n", text);
  abort();
}

void nogpu::Backoff::pause() {
  constexpr unsigned eagerPolls = 2000;
  constexpr useconds_t nap = 100;
  if (polls < eagerPolls) {
    polls++;
    sched_yield();
  } else {
    usleep(nap);
  }
}
