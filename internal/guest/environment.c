// The environment that the Go runtime gets in place of the host's.
//
// A job's GOMEMLIMIT, GODEBUG and the like are meant for some other program, and the
// runtime aborts the process over a value that it dislikes. So it sees only those that
// can do no harm, and that help to examine Keel. Keel reads its own settings through C.
#define _GNU_SOURCE
#include <errno.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>

#include "guest.h"

#define LENGTH(array) (sizeof(array) / sizeof *(array))

enum { LONGEST_ENTRY = 256 };

static size_t count_digits(const char *text) { return strspn(text, "0123456789"); }

// The lengths keep the product within 63 bits.
static bool is_size(const char *value) {
  size_t digits = count_digits(value);
  const char *unit = value + digits;
  if (!*unit || strcmp(unit, "B") == 0) return digits >= 1 && digits <= 18;
  return digits >= 1 && digits <= 6 && strchr("KMGT", *unit) && strcmp(unit + 1, "iB") == 0;
}

// More than the default of 100, or "off", would let Keel's garbage fill the host's memory.
static bool collects_sooner(const char *value) {
  size_t digits = count_digits(value);
  return digits >= 1 && digits <= 2 && !value[digits];
}

// Whether every key of a GODEBUG only prints.
static bool only_traces(const char *value) {
  static const char *const keys[] = {"gctrace=", "gcpacertrace=", "inittrace=", "scavtrace=", "schedtrace="};
  size_t key = 0;
  while (key < LENGTH(keys) && strncmp(value, keys[key], strlen(keys[key]))) key++;
  if (key == LENGTH(keys)) return false;
  const char *comma = strchr(value, ',');
  return !comma || only_traces(comma + 1);
}

// GOTRACEBACK only shapes the report of a crash.
static bool anything(const char *value) { return true; }

static const struct {
  const char *name;
  bool (*harmless)(const char *value);
} variables[] = {{"GOMEMLIMIT", is_size}, {"GOGC", collects_sooner}, {"GODEBUG", only_traces}, {"GOTRACEBACK", anything}};

const union keel_word *keel_go_arguments(void) {
  enum { LAST_TAG = 63, TERMINATORS = 4 };
  static char entries[LENGTH(variables)][LONGEST_ENTRY];
  static union keel_word words[1 + LENGTH(variables) + 2 * LAST_TAG + TERMINATORS];
  union keel_word *next = words;
  (next++)->text = program_invocation_name;
  (next++)->text = NULL;
  for (size_t i = 0; i < LENGTH(variables); i++) {
    const char *value = getenv(variables[i].name);
    bool fits = value && snprintf(entries[i], LONGEST_ENTRY, "%s=%s", variables[i].name, value) < LONGEST_ENTRY;
    if (fits && variables[i].harmless(value)) (next++)->text = entries[i];
  }
  (next++)->text = NULL;
  for (unsigned long tag = 1; tag <= LAST_TAG; tag++) {
    // The runtime would overwrite these random bytes, which are the host's. It finds others.
    unsigned long value = tag == AT_RANDOM ? 0 : getauxval(tag);
    if (!value) continue;
    (next++)->number = tag;
    (next++)->number = value;
  }
  return words;
}
