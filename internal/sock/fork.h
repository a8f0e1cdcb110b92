// Sockets that a forked child does not keep. If it did, peers would not see this
// process die for as long as the child lived.
#ifndef KEEL_SOCK_FORK_H
#define KEEL_SOCK_FORK_H

enum keel_sock_origin { KEEL_SOCK_CREATE, KEEL_SOCK_ACCEPT, KEEL_SOCK_DUPLICATE };

// Returns a descriptor or a negative errno.
int keel_sock_obtain(enum keel_sock_origin how, int arg);

#endif
