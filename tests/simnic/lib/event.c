// Asynchronous events. A context's async_fd counts those that wait to be read.
#include <pthread.h>
#include <sys/eventfd.h>
#include <time.h>

#include "nic.h"

struct event {
  struct event *next;
  struct ibv_async_event ibv;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t acknowledged = PTHREAD_COND_INITIALIZER;
static struct event *unacknowledged;

static const void *element_of(const struct ibv_async_event *event) {
  switch (event->event_type) {
  case IBV_EVENT_CQ_ERR:
    return event->element.cq;
  case IBV_EVENT_QP_FATAL:
  case IBV_EVENT_QP_REQ_ERR:
  case IBV_EVENT_QP_ACCESS_ERR:
    return event->element.qp;
  default:
    return NULL;
  }
}

// Returns the link to the first event about element, or to any event if that is NULL.
static struct event **find(struct event **link, const void *element) {
  while (*link && element && element_of(&(*link)->ibv) != element) link = &(*link)->next;
  return link;
}

static bool drop_one(struct event **list, const void *element) {
  struct event **link = find(list, element), *event = *link;
  if (!event) return false;
  *link = event->next;
  free(event);
  return true;
}

void raise_event(struct context *context, struct ibv_async_event ibv) {
  struct event *event = malloc(sizeof *event), **link = &context->events;
  if (!event) abort();
  *event = (struct event){.ibv = ibv};
  pthread_mutex_lock(&lock);
  while (*link) link = &(*link)->next;
  *link = event;
  pthread_mutex_unlock(&lock);
  eventfd_write(context->verbs.context.async_fd, 1);
}

void raise_device_event(struct device *device, enum ibv_event_type type, int port) {
  for (struct context *context = device->contexts; context; context = context->next)
    raise_event(context, (struct ibv_async_event){.element.port_num = port, .event_type = type});
}

void drop_events(struct context *context, const void *element) {
  pthread_mutex_lock(&lock);
  while (drop_one(&context->events, element)) continue;
  pthread_mutex_unlock(&lock);
}

void await_acknowledgements(const void *element) {
  struct timespec limit;
  clock_gettime(CLOCK_REALTIME, &limit);
  limit.tv_sec += 5;
  pthread_mutex_lock(&lock);
  while (*find(&unacknowledged, element) && pthread_cond_timedwait(&acknowledged, &lock, &limit) == 0) continue;
  while (drop_one(&unacknowledged, element)) violation("busy", "an object was destroyed with an event unacknowledged");
  pthread_mutex_unlock(&lock);
}

int ibv_get_async_event(struct ibv_context *ibv, struct ibv_async_event *out) {
  struct context *context = CONTEXT(ibv);
  struct event *event = NULL;
  int error = event_fault();
  if (error) {
    errno = error;
    return -1;
  }
  // The count stays ahead of the list where events were dropped.
  while (!event) {
    eventfd_t one;
    if (eventfd_read(ibv->async_fd, &one)) return -1;
    pthread_mutex_lock(&lock);
    if ((event = context->events)) {
      *out = event->ibv;
      context->events = event->next;
      event->next = unacknowledged;
      unacknowledged = event;
      if (!element_of(out)) drop_one(&unacknowledged, NULL);
    }
    pthread_mutex_unlock(&lock);
  }
  return 0;
}

void ibv_ack_async_event(struct ibv_async_event *event) {
  if (!element_of(event)) return;
  pthread_mutex_lock(&lock);
  drop_one(&unacknowledged, element_of(event));
  pthread_cond_broadcast(&acknowledged);
  pthread_mutex_unlock(&lock);
}

const char *ibv_event_type_str(enum ibv_event_type type) {
  switch (type) {
  case IBV_EVENT_CQ_ERR:
    return "CQ overflowed";
  case IBV_EVENT_QP_FATAL:
    return "QP failed";
  case IBV_EVENT_QP_REQ_ERR:
    return "QP got an invalid request";
  case IBV_EVENT_QP_ACCESS_ERR:
    return "QP refused an access";
  case IBV_EVENT_DEVICE_FATAL:
    return "device failed";
  case IBV_EVENT_PORT_ACTIVE:
    return "port came up";
  case IBV_EVENT_PORT_ERR:
    return "port went down";
  case IBV_EVENT_GID_CHANGE:
    return "GID table changed";
  default:
    return "other event";
  }
}
