// Shows that the owner word has one holder, biased or not. A missing fence is no data race to
// ThreadSanitizer, so this runs at full speed, and looks for increments that were lost.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "internal/datapath/head.h"

enum { SECONDS = 1, LINES = 1 << 18, LINE = 64 };

static struct keel_head head;
static volatile uint64_t guarded;
static uint64_t rival_turns;
static bool over;
// A store that misses the cache keeps the caller's next one from other processors for longer.
static volatile char far[LINES][LINE];

int keelEnter(struct keel_head *h, int event, struct keel_detail *detail) { abort(); }

static void increment(void) {
  uint64_t before = guarded;
  for (volatile int i = 0; i < 20; i++) continue;
  guarded = before + 1;
}

static void *rival(void *unused) {
  for (time_t end = time(NULL) + SECONDS; time(NULL) <= end; rival_turns++) {
    keel_lock(&head);
    increment();
    keel_unlock(&head);
    for (volatile uint64_t i = 0; i < rival_turns % 512; i++) continue;
  }
  STORE(over, true);
  return unused;
}

static bool excludes(bool biased) {
  head = (struct keel_head){.biased = biased};
  guarded = rival_turns = over = 0;
  pthread_t thread;
  if (pthread_create(&thread, NULL, rival, NULL)) abort();
  uint64_t turns = 0;
  for (uint64_t tries = 0; !LOAD(over); tries++) {
    far[tries * 4099 % LINES][0] = 1;
    if (tries % 64 == 0) {
      lock(&head);
    } else if (!try_lock(&head)) {
      continue;
    }
    increment();
    turns++;
    unlock(&head);
  }
  pthread_join(thread, NULL);
  bool whole = guarded == turns + rival_turns;
  printf("%s: %s in %lu turns of the caller and %lu of a rival\n", biased ? "biased" : "fenced", whole ? "one owner" : "two owners at once", turns,
         rival_turns);
  return whole;
}

int main(void) { return !(excludes(false) && excludes(keel_may_bias)); }
