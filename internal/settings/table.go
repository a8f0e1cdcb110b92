package settings

import (
	"math"
	"strconv"
)

// mostStreams is the most sockets that NCCL gives a connection.
const mostStreams = 64

// Variable describes one environment variable.
type Variable struct {
	Name    string
	Default string
	Doc     string
	syntax
}

// Supported reports whether the variable has any effect.
func (v Variable) Supported() bool { return v.set != nil }

// takesNumber reports whether the variable is one of NCCL's integers. Only they have a number for a default.
func (v Variable) takesNumber() bool {
	_, err := strconv.Atoi(v.Default)
	return err == nil && !own(v.Name)
}

// Table lists every variable that Keel knows, in the order of the manual.
func Table() []Variable { return new(Settings).table() }

func (s *Settings) table() []Variable {
	ib, so := &s.IB, &s.Socket
	const most = math.MaxInt32
	return []Variable{
		{"NCCL_KEEL_TRANSPORT", "auto", "`auto` takes verbs where a port is usable, else TCP. `verbs` refuses to start without RDMA.", transport(&s.Transport)},
		{"NCCL_KEEL_PEER_TIMEOUT", "60", "How long a peer may be silent on every path before its connections fail. On verbs, unless it is set, it is never shorter than the NIC's own retries: 137 s at `NCCL_IB_TIMEOUT=22`.", seconds(&s.PeerTimeout, 3)},
		{"NCCL_KEEL_SETUP_TIMEOUT", "600", "How long to wait for a peer or rank to take its part in connecting or in a collective call. 0 waits for ever.", seconds(&s.SetupTimeout, 0)},
		{"NCCL_KEEL_RECOVERY_TIMEOUT", "60", "How long a connection may be without a working path before it fails. 0 turns recovery off, and with it the replay of TCP streams. Unless it is set, it is never shorter than the NIC's own retries.", seconds(&s.RecoveryTimeout, 0)},
		{"NCCL_KEEL_STALL_TIMEOUT", "0.4", "How long a verbs connection's traffic may get no answer before Keel looks for a path that does answer. 0 leaves silent faults to the NIC's retries.", seconds(&s.StallTimeout, 0)},
		{"NCCL_KEEL_SPARE_LEVEL", "", "How far from its own NIC a connection's GPU memory may move: `PXB` under the same PCI switch, `PHB` on the same CPU, `SYS` anywhere. Unless it is set, it follows `NCCL_NET_GDR_LEVEL`, and else is `PXB`. See [distant spares](reliability.md#distant-spares).", ownLevel(&s.SpareLevel)},
		{"NCCL_KEEL_FAILBACK_DELAY", "10", "How long a port or an interface must have worked before traffic returns to it. Doubles with each flap, up to 64 times.", seconds(&s.FailbackDelay, 0.01)},
		{"NCCL_KEEL_ERROR_DELAY", "0", "How long to withhold from NCCL the error for a peer that has died, aborted or left, so that `ncclCommShrink` can run. The loss is logged at once.", seconds(&s.ErrorDelay, 0)},
		{"NCCL_KEEL_TRUNCATE", "0", "1 cuts a send on verbs down to the size of its receive, as NCCL's own transport does. 0 makes it an error, since it usually means that ranks disagree. The sending end's value applies.", ownFlag(&s.Truncate)},
		{"NCCL_KEEL_STAT", "1", "Answers `keel stat` on a local socket that only the same user and root may read.", ownFlag(&s.Stat)},
		{"NCCL_KEEL_STUCK_AFTER", "120", "A connection whose oldest request has been pending this long logs one warning. 0 turns that off.", seconds(&s.StuckAfter, 0)},
		{"NCCL_KEEL_DUMP_DIR", "", "An existing directory, into which each process writes its recent events at its first error and at an abort, for `keel report`.", text(&s.DumpDir, "a path")},

		{"NCCL_IB_DISABLE", "0", "1 makes Keel use TCP.", flag(&ib.Disable)},
		{"NCCL_IB_HCA", "", "The ports to use. Names match by prefix; a leading `=` matches exactly and `^` excludes.", filter(&ib.HCA, "[^][=]name[:port[:rail[:plane]]],...", 1, 32)},
		{"NCCL_IB_GID_INDEX", "-1", "The RoCE GID. -1 chooses one for each port.", bounded(&ib.GIDIndex, Unset, most)},
		{"NCCL_IB_ADDR_FAMILY", "AF_INET", "The family of GID to prefer.", family(&ib.Family)},
		{"NCCL_IB_ADDR_RANGE", "", "The addresses among which to prefer a GID.", addressRange(&ib.Range, &ib.Family)},
		{"NCCL_IB_ROCE_VERSION_NUM", "2", "The RoCE version to prefer.", number(&ib.RoCEVersion, "1 or 2", roceVersion)},
		{"NCCL_IB_ROUTABLE_FLID_GID_INDEX", "1", "The InfiniBand GID to use if it carries a FLID.", bounded(&ib.FLIDIndex, 0, most)},
		{"NCCL_IB_TIMEOUT", "20", "The NIC waits 4.096 µs × 2^n for an acknowledgement. 0 waits for ever. Only the low 5 bits count, as on mlx5: 50 acts as 18.", field(&ib.Timeout, 5)},
		{"NCCL_IB_RETRY_CNT", "7", "How often the NIC sends again. Only the low 3 bits count: 13 acts as 5.", field(&ib.Retries, 3)},
		{"NCCL_IB_PKEY", "0", "The index of the partition key.", field(&ib.PKey, 16)},
		{"NCCL_IB_PKEY_VALUE", "-1", "The partition key itself, which is looked up in each port's table whatever its membership bit. It overrides `NCCL_IB_PKEY`.", number(&ib.PKeyValue, "-1 to 65535", partitionKey)},
		{"NCCL_IB_SL", "-1", "The service level. -1 takes the low 4 bits of the communicator's traffic class, else 0. The connecting end's value applies.", optionalField(&ib.SL, 4)},
		{"NCCL_IB_TC", "-1", "The traffic class. -1 takes the communicator's, else 0. The connecting end's value applies.", trafficClass(&ib.TC, Unset)},
		{"NCCL_IB_FIFO_TC", "-1", "The traffic class of credits. -1 follows the data.", optionalField(&ib.CreditTC, 8)},
		{"NCCL_GIN_IB_TC", "-1", "The traffic class of one-sided traffic, in place of `NCCL_IB_TC`.", trafficClass(&ib.OneSidedTC, 0)},
		{"NCCL_IB_QPS_PER_CONNECTION", "1", "Queue pairs for each member NIC of a connection. The larger of the two ends' values applies. A connection has at most 64 in all, where NCCL allows 128.", bounded(&ib.QPs, 1, 64)},
		{"NCCL_IB_SPLIT_DATA_ON_QPS", "0", "1 stripes each message over all queue pairs; 0 takes them in turn.", switchOf(&ib.SplitData, onlyOne)},
		{"NCCL_IB_ADAPTIVE_ROUTING", "-2", "1 sends large messages as a plain write followed by their completion. -2 does so on InfiniBand only.", adaptiveRouting(&ib.AdaptiveRouting)},
		{"NCCL_IB_AR_THRESHOLD", "8192", "The size in bytes above which adaptive routing applies.", number(&ib.AdaptiveThreshold, "0 or more", threshold)},
		{"NCCL_IB_PCI_RELAXED_ORDERING", "2", "1 or 2 registers payload with relaxed ordering where the NIC has it.", number(&ib.RelaxedOrdering, "0 to 2", relaxedOrdering)},
		{"NCCL_IB_USE_INLINE", "1", "Puts credits and small host messages in the work request. NCCL's default is 0.", flag(&ib.Inline)},
		{"NCCL_IB_MERGE_NICS", "1", "Allows NCCL to fuse NICs.", flag(&ib.MergeNICs)},
		{"NCCL_IB_MERGE_VFS", "1", "Reports the virtual functions of a NIC under one PCI path.", flag(&ib.MergeVFs)},
		{"NCCL_IB_DEVICE_PCI_ORDER", "1", "Numbers devices by PCI address.", flag(&ib.PCIOrder)},
		{"NCCL_IB_ECE_ENABLE", "1", "Negotiates enhanced connection establishment where both NICs have it.", flag(&ib.ECE)},
		{"NCCL_IB_RETURN_ASYNC_EVENTS", "1", "0 only logs a fatal device event, and leaves its connections to fail by themselves.", flag(&ib.AsyncErrors)},
		{"NCCL_IB_MQP_RETRY_CNT", "34", "How often to repeat a queue pair transition that timed out.", bounded(&ib.ModifyRetries, 0, most)},
		{"NCCL_IB_MQP_RETRY_SLEEP_MSEC", "100", "The pause before the first such repeat; each later one is longer by as much.", bounded(&ib.ModifyPauseMillis, 0, most)},
		{"NCCL_IB_MQP_RETRY_ALL", "0", "1 repeats a transition after any error.", flag(&ib.ModifyRetryAll)},
		{"NCCL_IB_SUBNET_AWARE_ROUTING", "0", "1 connects RoCE ports of one subnet where the devices' own are not, without trying those first. `NCCL_KEEL_SPARE_LEVEL` is then `SYS` unless it is set.", flag(&ib.SubnetAware)},
		{"NCCL_IB_SUBNET_PREFIX_LEN", "24", "The length of an IPv4 subnet's prefix, for that.", bounded(&ib.SubnetBits, 1, 32)},
		{"NCCL_IB_QUERY_PORT_SPEED", "1", "Asks libibverbs for a port's effective rate, such as a bond's, where it can tell.", flag(&ib.QuerySpeed)},
		{"NCCL_IBVERBS_LIB", "", "A file to try before libibverbs.so.1.", text(&ib.Library, "a name or path")},
		{"NCCL_GDR_FLUSH_DISABLE", "0", "1 skips the read that flushes GPUDirect writes.", flag(&ib.NoFlush)},

		{"NCCL_SOCKET_IFNAME", "", "The interfaces for TCP and for the control channel. Names match by prefix; a leading `=` matches exactly and `^` excludes. Any value turns the automatic choice off.", filter(&so.Interfaces, "[^][=]name,...", 2, 16)},
		{"NCCL_SOCKET_FAMILY", "", "Restricts those to one address family.", family(&so.Family)},
		{"NCCL_COMM_ID", "", "Without `NCCL_SOCKET_IFNAME` or an `ib` interface, the interface and address on this host's subnet are chosen.", text(&so.CommID, "host:port")},
		{"NCCL_SOCKET_RETRY_CNT", "34", "How often to repeat a first dial that was refused or found no route. A negative number sets no limit.", number(&so.Retries, "0 or more", dialRetries)},
		{"NCCL_SOCKET_RETRY_SLEEP_MSEC", "100", "The pause before the first such repeat; each later one is longer by as much.", bounded(&so.RetryPauseMillis, 0, most)},
		{"NCCL_SOCKET_RCVBUF", "-1", "The receive buffer of data sockets in bytes. -1 leaves it to the kernel.", number(&so.ReceiveBuffer, "-1, or 1 or more", bufferSize)},
		{"NCCL_SOCKET_SNDBUF", "-1", "The send buffer, likewise.", number(&so.SendBuffer, "-1, or 1 or more", bufferSize)},
		{"NCCL_SOCKET_NTHREADS", "-1", "Times `NCCL_NSOCKS_PERTHREAD`, the fixed number of streams for large messages, at most 64; 0 means the main stream only. Fewer are opened where descriptors or local ports are short. With both unset Keel adds streams while that raises the total to a peer, where NCCL goes by the cloud vendor.", bounded(&so.Threads, Unset, 16)},
		{"NCCL_NSOCKS_PERTHREAD", "-1", "See `NCCL_SOCKET_NTHREADS`. The sending end's values apply.", bounded(&so.PerThread, Unset, mostStreams)},
		{"NCCL_SOCKET_MIN_TASKSIZE", "65536", "The smallest stripe in bytes.", bounded(&so.MinStripe, 1, most)},

		{"NCCL_COLLNET_ENABLE", "0", "Keel has no CollNet table, so SHARP is lost. It warns if this is 1.", switchOf(&s.CollNet, onlyOne)},
		{"NCCL_IB_DATA_DIRECT", "1", "Keel does not use the direct DMA path of ConnectX-8. It warns if this asks for it, or is unset and a NIC has it.", through(&ib.DataDirect, func(n *int) syntax { return bounded(n, 0, 2) }, func(n int) bool { return n > 0 })},
		{"NCCL_NET_GDR_LEVEL", "", "How far from a GPU NCCL uses GPUDirect. For Keel it is only the default of `NCCL_KEEL_SPARE_LEVEL`, where anything nearer than `PHB` counts as `PXB`.", ncclLevel(&s.GDRLevel)},
		{"NCCL_GIN_TYPE", "-1", "NCCL's choice of GIN backend: 2 is a proxy, such as Keel, and 3 is driven by the GPU. Keel warns when it carries GIN in place of the latter, unless this is 2.", bounded(&s.GINType, Unset, most)},

		{Name: "NCCL_IB_RESILIENCY_PORT_FAILOVER", Doc: "Keel recovers by default; see `NCCL_KEEL_RECOVERY_TIMEOUT`."},
		{Name: "NCCL_IB_RESILIENCY_PORT_RECOVERY", Doc: "Keel returns to a port by default; see `NCCL_KEEL_FAILBACK_DELAY`."},
		{Name: "NCCL_SOCKET_INLINE", Doc: "Keel always writes header and payload together."},
	}
}
