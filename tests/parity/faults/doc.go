// Package faults runs schedules of faults on NCCL's built-in transports and on Keel's shared
// library. It fails where only the built-in comes through, and wherever Keel hangs, crashes or
// delivers a wrong byte. It needs the build tag parity, root, iproute2 and nftables.
//
// A schedule is a small job, the limits under which it runs, and one or two faults that strike at
// one stage of its life. Each run has network namespaces of its own, which vanish with it.
package faults
