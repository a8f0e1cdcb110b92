#include <stdlib.h>
#include <string.h>

#include "host.h"

static struct option {
  const char *name, *value;
} options[16];
static size_t option_count;

static struct option *find(const char *name) {
  for (size_t i = 0; i < option_count; i++)
    if (strcmp(options[i].name, name) == 0) return &options[i];
  return NULL;
}

static struct option split(char *word) {
  char *equals = strchr(word, '=');
  REQUIRE(equals, "%s is not of the form name=value", word);
  *equals = '\0';
  return (struct option){word, equals + 1};
}

void options_parse(const char *usage, char **args) {
  static char defaults[256];
  strncpy(defaults, usage, sizeof defaults - 1);
  for (char *rest, *word = strtok_r(defaults, " ", &rest); word; word = strtok_r(NULL, " ", &rest))
    options[option_count++] = split(word);
  for (; *args; args++) {
    struct option given = split(*args), *known = find(given.name);
    REQUIRE(known, "there is no option %s; the options and their defaults are: %s", given.name, usage);
    *known = given;
  }
}

const char *option_text(const char *name) {
  const struct option *known = find(name);
  REQUIRE(known, "this scenario does not declare the option %s", name);
  return known->value;
}

uint64_t option(const char *name) {
  static const char units[] = "KMG";
  const char *text = option_text(name);
  char *end;
  uint64_t value = strtoull(text, &end, 10);
  const char *unit = *end ? strchr(units, *end) : NULL;
  REQUIRE(*text >= '0' && *text <= '9' && !end[unit != NULL], "%s=%s is not a number such as 8, 64K or 4M", name, text);
  return unit ? value << 10 * (unit - units + 1) : value;
}
