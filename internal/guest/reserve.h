#ifndef KEEL_GUEST_RESERVE_H
#define KEEL_GUEST_RESERVE_H

// Takes addresses for the runtime's later needs, and no memory. It does without if there are none.
void keel_set_addresses_aside(void);

#endif
