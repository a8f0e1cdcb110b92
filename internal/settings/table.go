package settings

import "math"

// Variable describes one environment variable.
type Variable struct {
	Name    string
	Default string
	Doc     string
	syntax
}

// Supported reports whether the variable has any effect.
func (v Variable) Supported() bool { return v.set != nil }

// Table lists every variable that Keel knows, in the order of the manual.
func Table() []Variable { return new(Settings).table() }

func (s *Settings) table() []Variable {
	ib, so := &s.IB, &s.Socket
	const most = math.MaxInt32
	return []Variable{
		{"NCCL_KEEL_TRANSPORT", "auto", "`auto` takes verbs where a port is usable, else TCP. `verbs` refuses to start without RDMA.", choice(&s.Transport, "auto", "verbs", "tcp")},
		{"NCCL_KEEL_PEER_TIMEOUT", "60", "How long a peer may be silent on every path before its connections fail. Unless it is set, it is never shorter than the NIC's own retries: 137 s at `NCCL_IB_TIMEOUT=22`.", seconds(&s.PeerTimeout, 3)},
		{"NCCL_KEEL_SETUP_TIMEOUT", "600", "How long to wait for a peer or rank to take its part in connecting or in a collective call. 0 waits for ever.", seconds(&s.SetupTimeout, 0)},
		{"NCCL_KEEL_RECOVERY_TIMEOUT", "60", "How long a verbs connection may be without a working path before it fails. 0 turns recovery off. Unless it is set, it is never shorter than the NIC's own retries.", seconds(&s.RecoveryTimeout, 0)},
		{"NCCL_KEEL_FAILBACK_DELAY", "10", "How long a port must have been up before traffic returns to it. Doubles with each flap, up to 64 times.", seconds(&s.FailbackDelay, 0.01)},
		{"NCCL_KEEL_ERROR_DELAY", "0", "How long to withhold from NCCL the error for a peer that has died, aborted or left, so that `ncclCommShrink` can run. The loss is logged at once.", seconds(&s.ErrorDelay, 0)},
		{"NCCL_KEEL_STAT", "1", "Answers `keel stat` on a local socket that only the same user and root may read.", flag(&s.Stat)},
		{"NCCL_KEEL_STUCK_AFTER", "120", "A connection whose oldest request has been pending this long logs one warning. 0 turns that off.", seconds(&s.StuckAfter, 0)},

		{"NCCL_IB_DISABLE", "0", "1 makes Keel use TCP.", flag(&ib.Disable)},
		{"NCCL_IB_HCA", "", "The ports to use. Names match by prefix; a leading `=` matches exactly and `^` excludes.", filter(&ib.HCA, "[^][=]name[:port[:rail[:plane]]],...")},
		{"NCCL_IB_GID_INDEX", "-1", "The RoCE GID. -1 chooses one for each port.", integer(&ib.GIDIndex, Unset, 255)},
		{"NCCL_IB_ADDR_FAMILY", "AF_INET", "The family of GID to prefer.", choice(&ib.Family, "", "AF_INET", "AF_INET6")},
		{"NCCL_IB_ADDR_RANGE", "", "The addresses among which to prefer a GID.", prefix(&ib.Range)},
		{"NCCL_IB_ROCE_VERSION_NUM", "2", "The RoCE version to prefer.", integer(&ib.RoCEVersion, 1, 2)},
		{"NCCL_IB_ROUTABLE_FLID_GID_INDEX", "1", "The InfiniBand GID to use if it carries a FLID.", integer(&ib.FLIDIndex, 0, 255)},
		{"NCCL_IB_TIMEOUT", "20", "The NIC waits 4.096 µs × 2^n for an acknowledgement. 0 waits for ever. NCCL takes values above 31; Keel refuses them.", integer(&ib.Timeout, 0, 31)},
		{"NCCL_IB_RETRY_CNT", "7", "How often the NIC sends again.", integer(&ib.Retries, 0, 7)},
		{"NCCL_IB_PKEY", "0", "The index of the partition key.", integer(&ib.PKey, 0, math.MaxUint16)},
		{"NCCL_IB_SL", "-1", "The service level. -1 takes the communicator's traffic class on InfiniBand, else 0. The connecting end's value applies.", integer(&ib.SL, Unset, 15)},
		{"NCCL_IB_TC", "-1", "The traffic class. -1 takes the communicator's on RoCE, else 0. The connecting end's value applies.", integer(&ib.TC, Unset, 255)},
		{"NCCL_IB_FIFO_TC", "-1", "The traffic class of credits. -1 follows the data.", integer(&ib.CreditTC, Unset, 255)},
		{"NCCL_GIN_IB_TC", "-1", "The traffic class of one-sided traffic, in place of `NCCL_IB_TC`.", integer(&ib.OneSidedTC, Unset, 255)},
		{"NCCL_IB_QPS_PER_CONNECTION", "1", "Queue pairs for each member NIC of a connection. The larger of the two ends' values applies. A connection has at most 64 in all, where NCCL allows 128.", integer(&ib.QPs, 1, 64)},
		{"NCCL_IB_SPLIT_DATA_ON_QPS", "0", "1 stripes each message over all queue pairs; 0 takes them in turn.", flag(&ib.SplitData)},
		{"NCCL_IB_ADAPTIVE_ROUTING", "-1", "1 sends large messages as a plain write followed by their completion. -1 does so on InfiniBand only.", integer(&ib.AdaptiveRouting, -2, 1)},
		{"NCCL_IB_AR_THRESHOLD", "8192", "The size in bytes above which adaptive routing applies.", integer(&ib.AdaptiveThreshold, 0, math.MaxInt64)},
		{"NCCL_IB_PCI_RELAXED_ORDERING", "2", "1 or 2 registers payload with relaxed ordering where the NIC has it.", integer(&ib.RelaxedOrdering, 0, 2)},
		{"NCCL_IB_USE_INLINE", "1", "Puts credits and small host messages in the work request. NCCL's default is 0.", flag(&ib.Inline)},
		{"NCCL_IB_MERGE_NICS", "1", "Allows NCCL to fuse NICs.", flag(&ib.MergeNICs)},
		{"NCCL_IB_MERGE_VFS", "1", "Reports the virtual functions of a NIC under one PCI path.", flag(&ib.MergeVFs)},
		{"NCCL_IB_DEVICE_PCI_ORDER", "1", "Numbers devices by PCI address.", flag(&ib.PCIOrder)},
		{"NCCL_IB_ECE_ENABLE", "1", "Negotiates enhanced connection establishment where both NICs have it.", flag(&ib.ECE)},
		{"NCCL_IB_RETURN_ASYNC_EVENTS", "1", "0 only logs a fatal device event, and leaves its connections to fail by themselves.", flag(&ib.AsyncErrors)},
		{"NCCL_IB_MQP_RETRY_CNT", "34", "How often to repeat a queue pair transition that timed out.", integer(&ib.ModifyRetries, 0, most)},
		{"NCCL_IB_MQP_RETRY_SLEEP_MSEC", "100", "The pause before the first such repeat; each later one is longer by as much.", integer(&ib.ModifyPauseMillis, 0, most)},
		{"NCCL_GDR_FLUSH_DISABLE", "0", "1 skips the read that flushes GPUDirect writes.", flag(&ib.NoFlush)},

		{"NCCL_SOCKET_IFNAME", "", "The interfaces for TCP and for the control channel. Names match by prefix; a leading `=` matches exactly and `^` excludes.", filter(&so.Interfaces, "[^][=]name,...")},
		{"NCCL_SOCKET_FAMILY", "", "Restricts those to one address family.", choice(&so.Family, "", "AF_INET", "AF_INET6")},
		{"NCCL_COMM_ID", "", "Without `NCCL_SOCKET_IFNAME` or an `ib` interface, the interface on this address's subnet is chosen.", text(&so.CommID, "host:port")},
		{"NCCL_SOCKET_RETRY_CNT", "34", "How often to repeat a first dial that was refused or found no route.", integer(&so.Retries, 0, most)},
		{"NCCL_SOCKET_RETRY_SLEEP_MSEC", "100", "The pause before the first such repeat; each later one is longer by as much.", integer(&so.RetryPauseMillis, 0, most)},
		{"NCCL_SOCKET_RCVBUF", "-1", "The receive buffer of data sockets in bytes. -1 leaves it to the kernel.", integer(&so.ReceiveBuffer, Unset, most)},
		{"NCCL_SOCKET_SNDBUF", "-1", "The send buffer, likewise.", integer(&so.SendBuffer, Unset, most)},
		{"NCCL_SOCKET_NTHREADS", "-1", "Times `NCCL_NSOCKS_PERTHREAD`, the fixed number of streams for large messages, at most 64; 0 means the main stream only. With both unset Keel adds streams while that raises throughput, where NCCL goes by the cloud vendor.", integer(&so.Threads, -2, 16)},
		{"NCCL_NSOCKS_PERTHREAD", "-1", "See `NCCL_SOCKET_NTHREADS`. The sending end's values apply.", integer(&so.PerThread, -2, 64)},
		{"NCCL_SOCKET_MIN_TASKSIZE", "65536", "The smallest stripe in bytes.", integer(&so.MinStripe, 1, most)},

		{Name: "NCCL_IB_DATA_DIRECT", Doc: "Keel does not use the mlx5 direct DMA path."},
		{Name: "NCCL_IB_RESILIENCY_PORT_FAILOVER", Doc: "Keel recovers by default; see `NCCL_KEEL_RECOVERY_TIMEOUT`."},
		{Name: "NCCL_IB_RESILIENCY_PORT_RECOVERY", Doc: "Keel returns to a port by default; see `NCCL_KEEL_FAILBACK_DELAY`."},
		{Name: "NCCL_SOCKET_INLINE", Doc: "Keel always writes header and payload together."},
	}
}
