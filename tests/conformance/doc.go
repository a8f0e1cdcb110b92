// Package conformance is one suite for every table version on every rig.
//
//	go test -race ./tests/conformance             loopback TCP and the simulated NIC
//	go test -tags nccl ./tests/conformance        NCCL's built-in transports, from NCCL_LIB
//	go test -c -tags rxe ./tests/conformance      Soft-RoCE; run the binary under tests/rxe/vm
//
// Tests marked contract check only what NCCL relies on. That they also pass on NCCL's own
// transports shows that they have the contract right.
package conformance
