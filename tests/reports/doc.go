// Package reports reproduces faults that users have reported against NCCL and its plugins,
// and checks the right behaviour. Each test cites its report. Those that need the kernel's
// verbs stack are in tests/rxe.
package reports
