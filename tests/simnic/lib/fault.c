// Faults that are armed in advance, violations, and the counters.
#include <stdarg.h>

#include "nic.h"

enum { KEPT_VIOLATIONS = 64, WR_FAULTS = 8 };

static struct simnic_call_fault failing;
static atomic_ulong calls_seen;
static atomic_bool polls_fail;
static struct simnic_wr_fault wr_faults[WR_FAULTS]; // nth counts down, and is 0 in a free entry

static spinlock record_lock;
static uint64_t violations, faults;
static char violation_texts[KEPT_VIOLATIONS][SIMNIC_TEXT], first_fault[SIMNIC_TEXT];

void violation(const char *rule, const char *format, ...) {
  spin_lock(&record_lock);
  if (violations < KEPT_VIOLATIONS) {
    char *text = violation_texts[violations];
    int used = snprintf(text, SIMNIC_TEXT, "%s: ", rule);
    va_list args;
    va_start(args, format);
    vsnprintf(text + used, SIMNIC_TEXT - used, format, args);
    va_end(args);
  }
  violations++;
  spin_unlock(&record_lock);
}

__attribute__((format(printf, 1, 2))) static void record_fault(const char *format, ...) {
  spin_lock(&record_lock);
  va_list args;
  va_start(args, format);
  if (!faults++) vsnprintf(first_fault, sizeof first_fault, format, args);
  va_end(args);
  spin_unlock(&record_lock);
}

__attribute__((cold, noinline)) static int count_call(const char *call) {
  if (failing.only[0] && strcmp(failing.only, call)) return 0;
  uint64_t seen = ++calls_seen;
  if (seen < failing.nth || (seen > failing.nth && !failing.onwards)) return 0;
  record_fault("%s", call);
  return failing.error;
}

int call_fault(struct shard *shard, const char *call) {
  shard->totals.calls++;
  return failing.nth ? count_call(call) : 0;
}

int release_fault(const char *call) { return failing.nth && (failing.releases || failing.only[0]) ? count_call(call) : 0; }

int poll_fault(void) {
  if (!PEEK(polls_fail)) return 0;
  EXCLUSIVE;
  return polls_fail ? count_call("ibv_poll_cq") : 0;
}

int event_fault(void) {
  EXCLUSIVE;
  return failing.nth && failing.only[0] ? count_call("ibv_get_async_event") : 0;
}

void simnic_fail_call(const struct simnic_call_fault *fault) {
  EXCLUSIVE;
  failing = *fault;
  calls_seen = 0;
  polls_fail = fault->nth && strcmp(fault->only, "ibv_poll_cq") == 0;
}

int simnic_fail_wr(const struct simnic_wr_fault *fault) {
  EXCLUSIVE;
  if (fault->loss == SIMNIC_NO_LOSS && fault->status == IBV_WC_SUCCESS) return EINVAL;
  for (int i = 0; i < WR_FAULTS; i++) {
    if (wr_faults[i].nth) continue;
    wr_faults[i] = *fault;
    return 0;
  }
  return ENOSPC;
}

bool wr_faults_armed(void) {
  for (int i = 0; i < WR_FAULTS; i++)
    if (wr_faults[i].nth) return true;
  return false;
}

bool wr_fault(const struct device *device, uint32_t size, struct simnic_wr_fault *out) {
  static const char *const kinds[] = {
      [SIMNIC_NO_LOSS] = "error completion on",
      [SIMNIC_DATA_LOST] = "cut under a request from",
      [SIMNIC_ACK_LOST] = "cut under a request from",
      [SIMNIC_PACKET_LOST] = "lost packet from",
  };
  bool met = false;
  for (struct simnic_wr_fault *fault = wr_faults; fault < wr_faults + WR_FAULTS; fault++) {
    if (!fault->nth || (fault->device[0] && strcmp(fault->device, device->is.name))) continue;
    // A second fault for the same request takes the next one.
    if ((met && fault->nth == 1) || --fault->nth) continue;
    met = true;
    *out = *fault;
    record_fault("%s %s, for %u bytes", kinds[fault->loss], device->is.name, size);
  }
  return met;
}

bool simnic_fired(char text[SIMNIC_TEXT]) {
  spin_lock(&record_lock);
  bool fired = faults;
  if (fired) memcpy(text, first_fault, SIMNIC_TEXT);
  spin_unlock(&record_lock);
  return fired;
}

bool simnic_violation(unsigned index, char text[SIMNIC_TEXT]) {
  spin_lock(&record_lock);
  bool kept = index < violations && index < KEPT_VIOLATIONS;
  if (kept) memcpy(text, violation_texts[index], SIMNIC_TEXT);
  spin_unlock(&record_lock);
  return kept;
}

void simnic_counters(struct simnic_counters *out) {
  EXCLUSIVE;
  *out = current_fabric()->live;
  sum_totals(out);
  spin_lock(&record_lock);
  out->violations = violations;
  out->faults = faults;
  spin_unlock(&record_lock);
}

void simnic_reset(void) {
  EXCLUSIVE;
  failing.nth = 0;
  polls_fail = false;
  memset(wr_faults, 0, sizeof wr_faults);
  zero_totals();
  spin_lock(&record_lock);
  violations = faults = 0;
  spin_unlock(&record_lock);
}
