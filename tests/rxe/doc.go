// Package rxe tests failing rails and addresses on the kernel's Soft-RoCE. Its tests have
// the tag rxe, and run in the VM that the script beside them starts: make test-rxe.
package rxe
