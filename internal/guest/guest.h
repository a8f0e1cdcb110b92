#ifndef KEEL_GUEST_H
#define KEEL_GUEST_H

// A word of what the kernel leaves on a new program's stack.
union keel_word {
  const char *text;
  unsigned long number;
};

// Returns one argument, an environment and an auxiliary vector for the Go runtime.
const union keel_word *keel_go_arguments(void);

// These two go around Go's constructor.
void keel_save_signals(void);
void keel_restore_signals(void);

void keel_go_started(void);
void keel_move_handlers(void);

#endif
