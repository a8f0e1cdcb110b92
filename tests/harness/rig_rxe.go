//go:build rxe

package harness

// SoftRoCE is the kernel's verbs stack, inside tests/rxe/vm. Its two devices each reach only themselves.
var SoftRoCE = Rig{Name: "rxe", Env: []string{"NCCL_KEEL_TRANSPORT=verbs"}, Verbs: true, Separate: true, Slow: true}

func init() { tagged = append(tagged, SoftRoCE) }
