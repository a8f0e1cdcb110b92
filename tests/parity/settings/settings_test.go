//go:build parity

package settings

import (
	"fmt"
	"math"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"keel/internal/settings"
	"keel/tests/harness"
	"keel/tests/simnic"
)

// typed returns one of the samples as people write it.
func (d dice) typed(samples []string) string {
	value := pick(d, samples...)
	n, _ := strconv.Atoi(value)
	return pick(d,
		value, value, value, value, value, value,
		" "+value, value+" ", value+"\r", value+"\t# why", value+";", value+".0", value+"k",
		`"`+value+`"`, "'"+value+"'", value+","+pick(d, samples...), value+", "+pick(d, samples...),
		strings.ToLower(value), strings.ToUpper(value), "+"+value, "0"+value, "="+value, "^"+value,
		fmt.Sprintf("%#x", n), fmt.Sprint(n+1<<32), pick(d, "true", "false", "on", "yes", "auto", "None", "$VALUE", "99999999999999999999"),
	)
}

// server has two ports of each link layer and more, on which every setting shows.
func server() simnic.Config {
	roce := func(host int) simnic.Port {
		port := simnic.Port{EffectiveSpeed: 200000}
		for _, format := range []string{"fe80::%d", "10.0.0.%d", "10.7.0.%d", "fd00::%d", "fd07::%d"} {
			port.GIDs = append(port.GIDs, simnic.V1(fmt.Sprintf(format, host)), simnic.V2(fmt.Sprintf(format, host)))
		}
		return port
	}
	infiniband := func(host int) simnic.Port {
		return simnic.Port{InfiniBand: true, NeedsGRH: true, GIDs: []simnic.GID{
			simnic.V2(fmt.Sprint("fe80::1:", host)), simnic.V2(fmt.Sprint("fec0:0:11::", host)), simnic.V2(fmt.Sprint("fec0:0:22::", host)),
		}}
	}
	c := simnic.Config{Peermem: true, Devices: []simnic.Device{
		{Name: "mlx5_0", PCI: "pci0000:40/0000:40:01.0/0000:41:00.0", Ports: []simnic.Port{roce(1)}},
		{Name: "mlx5_1", PCI: "pci0000:40/0000:40:01.0/0000:41:01.3", Ports: []simnic.Port{roce(2)}},
		{Name: "mlx5_10", PCI: "pci0000:00/0000:00:01.0/0000:c1:00.0", Ports: []simnic.Port{roce(3), roce(4)}},
		{Name: "ibp0", PCI: "pci0000:80/0000:80:01.0/0000:81:00.0", Ports: []simnic.Port{infiniband(1)}},
		{Name: "ibp1", PCI: "pci0000:80/0000:80:02.0/0000:82:00.0", Ports: []simnic.Port{infiniband(2)}},
	}}
	for i := range c.Devices {
		c.Devices[i].Truncates = true
		c.Devices[i].ECE = 0x3f >> i
	}
	return c
}

// setting is one case: a variable with its value, and how it gets to the process.
type setting struct {
	name, value string
	env         []string
	// inFile says that NCCL's own reader takes it from nccl.conf.
	inFile bool
}

// admit has NCCL read nccl.conf into the environment, as it does before it loads a plugin.
func (s *side) admit(p *harness.Process, c setting) *harness.Process {
	if c.inFile {
		s.Must(p.Do(&readParam{Name: c.name}))
	}
	return p
}

func onVerbs(t *testing.T, c setting) {
	compare(t, func(s *side) { s.watchSettings(s.admit(s.onHardware(server(), c.env), c), false) })
}

// onInline leaves out values without a number, since Keel's default differs on purpose.
func onInline(t *testing.T, c setting) {
	numeric := settings.Env{c.name: c.value}.Int(c.name, math.MinInt) != math.MinInt
	compare(t, func(s *side) { s.watchSettings(s.admit(s.onHardware(server(), c.env), c), numeric) })
}

func onPuts(t *testing.T, c setting) {
	compare(t, func(s *side) { s.watchPut(s.admit(s.onHardware(server(), c.env), c)) })
}

func onStreams(t *testing.T, c setting) {
	start := func(s *side, env []string) *harness.Process {
		return s.admit(s.spawn(harness.Options{Rig: &harness.Rig{Env: []string{"NCCL_IB_DISABLE=1"}}, Env: env, Isolated: true}), c)
	}
	compare(t, func(s *side) {
		plain := start(s, []string{"NCCL_SOCKET_NTHREADS=0"})
		plugin := plain.Open(s.table(builtinSocket))
		s.Connect(plugin, 0, plugin, 0).Prove(1)
		s.watchStreams(start(s, c.env), len(s.sockets(plain, false)))
		// With no number of threads, NCCL goes by the cloud's vendor and Keel by the other variable.
		if (settings.Env{c.name: c.value}).Int(c.name, -2) < 0 {
			delete(s.facts, "streams")
		}
	})
}

func onInterfaces(t *testing.T, c setting) {
	compareNetworks(t, network{
		{name: "eth0", cabled: true, addresses: []string{"10.1.0.%d/24", "fd01::%d/64"}},
		{name: "eth1", cabled: true, addresses: []string{"10.2.0.%d/24", "10.3.0.%d/24", "fd02::%d/64"}},
		{name: "eth10", cabled: true, addresses: []string{"fd03::%d/64"}},
		{name: "docker0", addresses: []string{"172.17.0.1/16"}},
	}, c)
}

// byNumber is for a variable whose effect takes a fault, a wait or hardware that is not
// simulated. It compares the value in force with the number that NCCL's own function
// reads, which use turns into what NCCL's source then does with it.
func byNumber(use func(n int) int) func(*testing.T, setting) {
	return func(t *testing.T, c setting) {
		compare(t, func(s *side) {
			p := s.admit(s.onHardware(simnic.Default(), c.env), c)
			s.step("value", func() string {
				if s.isBuiltin() {
					otherwise, _ := strconv.Atoi(settings.InForce(nil)[c.name])
					read := readParam{Name: c.name, Default: otherwise}
					s.Must(p.Do(&read))
					return fmt.Sprint(use(read.Value))
				}
				p.Open(harness.NewestNet)
				return settings.InForce(s.env(p))[c.name]
			})
		})
	}
}

func asSwitch(n int) int { return map[bool]int{true: 1}[n != 0] }

func asInt(least, most int) func(int) int {
	return func(n int) int { return min(max(int(int32(n)), least), most) }
}

// asRetries is for a count that NCCL never reaches if it is negative or huge.
func asRetries(n int) int {
	if n < 0 || n > math.MaxInt32 {
		return math.MaxInt32
	}
	return n
}

var (
	switches = []string{"0", "0", "1", "2", "-1"}
	classes  = []string{"106", "160", "0", "255", "256", "362", "-1", "-2", "4294967295"}
	counts   = []string{"0", "5", "34", "1000", "-1"}
	buffers  = []string{"65536", "4194304", "20000", "0", "-1", "-5", "2147483648"}
)

// variables says how each of NCCL's variables that Keel reads is tried.
var variables = map[string]struct {
	try     func(*testing.T, setting)
	samples []string
	// with is what else must be set for it to show.
	with string
}{
	"NCCL_IB_DISABLE": {try: onVerbs, samples: switches},
	"NCCL_IB_HCA": {try: onVerbs, samples: []string{
		"mlx5", "mlx5_1", "=mlx5_1", "^mlx5_1", "^=mlx5_0,ibp1", "mlx5_10:2", "mlx5_0:1,mlx5_1:1", "mlx5_0:1:2:3,ibp::1", "=^mlx5_0",
		"mlx5_0,^mlx5_1", "mlx5_[0-1]", "mlx5_0 mlx5_1", "mlx5_10:one", "mlx5_0,,ibp0,", ":1,ibp", "^", "=", ",",
	}},
	"NCCL_IB_GID_INDEX":               {try: onVerbs, samples: []string{"0", "1", "3", "5", "7", "-1", "-3", "12", "300"}},
	"NCCL_IB_ADDR_FAMILY":             {try: onVerbs, samples: []string{"AF_INET", "AF_INET6", "AF_INET6", "IPv6", "6"}},
	"NCCL_IB_ADDR_RANGE":              {try: onVerbs, samples: []string{"10.7.0.0/16", "10.7.3.4/16", "10.7.0.0", "10.7.0.0/33", "10.7.0.0/", "10.7/16", "fd07::/16", "0.0.0.0/0"}},
	"NCCL_IB_ROCE_VERSION_NUM":        {try: onVerbs, samples: []string{"1", "2", "0", "3", "v2"}},
	"NCCL_IB_ROUTABLE_FLID_GID_INDEX": {try: onVerbs, samples: []string{"0", "1", "2", "3", "300", "-1"}},
	"NCCL_IB_TIMEOUT":                 {try: onVerbs, samples: []string{"14", "22", "23", "31", "32", "50", "60", "100", "1800", "0", "-1"}},
	"NCCL_IB_RETRY_CNT":               {try: onVerbs, samples: []string{"0", "7", "8", "10", "13", "15", "20", "100", "-1"}},
	"NCCL_IB_PKEY":                    {try: onVerbs, samples: []string{"0", "1", "2", "65537", "0x8001"}},
	"NCCL_IB_PKEY_VALUE":              {try: onVerbs, samples: []string{"0x8001", "1", "0xffff", "0x7fff", "0x8002", "-1", "-5"}, with: "NCCL_IB_PKEY=1"},
	"NCCL_IB_SL":                      {try: onVerbs, samples: []string{"0", "1", "5", "15", "16", "19", "106", "-1", "-2"}},
	"NCCL_IB_TC":                      {try: onVerbs, samples: classes, with: "NCCL_IB_HCA=mlx5"},
	"NCCL_IB_FIFO_TC":                 {try: onVerbs, samples: classes, with: "NCCL_IB_TC=41 NCCL_IB_HCA=mlx5"},
	"NCCL_GIN_IB_TC":                  {try: onPuts, samples: classes, with: "NCCL_IB_TC=41"},
	"NCCL_IB_QPS_PER_CONNECTION":      {try: onVerbs, samples: []string{"1", "2", "4", "8", "16", "128", "0"}},
	"NCCL_IB_SPLIT_DATA_ON_QPS":       {try: onVerbs, samples: switches, with: "NCCL_IB_QPS_PER_CONNECTION=4"},
	"NCCL_IB_ADAPTIVE_ROUTING":        {try: onVerbs, samples: []string{"0", "1", "2", "-1", "-2"}},
	"NCCL_IB_AR_THRESHOLD":            {try: onVerbs, samples: []string{"0", "8192", "65535", "65536", "1048576", "-1", "-2"}},
	"NCCL_IB_PCI_RELAXED_ORDERING":    {try: onVerbs, samples: []string{"0", "1", "2", "3", "-1"}},
	"NCCL_IB_USE_INLINE":              {try: onInline, samples: switches},
	"NCCL_IB_MERGE_NICS":              {try: onVerbs, samples: switches},
	"NCCL_IB_MERGE_VFS":               {try: onVerbs, samples: switches},
	"NCCL_IB_DEVICE_PCI_ORDER":        {try: onVerbs, samples: switches},
	"NCCL_IB_ECE_ENABLE":              {try: onVerbs, samples: switches},
	"NCCL_IB_QUERY_PORT_SPEED":        {try: onVerbs, samples: switches},
	"NCCL_NET_GDR_LEVEL":              {try: onVerbs, samples: []string{"PIX", "PXB", "PHB", "SYS", "0", "3", "5"}},
	"NCCL_IBVERBS_LIB":                {try: onVerbs, samples: []string{otherLibrary, otherLibrary, "/nonexistent/libibverbs.so"}},
	"NCCL_GDR_FLUSH_DISABLE":          {try: onVerbs, samples: switches},

	"NCCL_SOCKET_IFNAME": {try: onInterfaces, samples: []string{
		"eth", "eth1", "=eth1", "eth1,eth0", "^docker0,lo", "^lo", "^docker", "^=eth1,lo", "e", "eth0:1", "en,eth,em,bond", "^lo,^docker0", "eth0 eth1",
	}},
	"NCCL_SOCKET_FAMILY":    {try: onInterfaces, samples: []string{"AF_INET", "AF_INET6", "AF_INET6", "IPv4", "AF_INET4"}},
	"NCCL_COMM_ID":          {try: onInterfaces, samples: []string{"10.2.0.1:23456", "10.3.0.1:23456", rootName + ":23456", rootName, "[fd02::1]:23456", "fd02::1:23456", "10.9.9.9:1"}},
	"NCCL_SOCKET_RCVBUF":    {try: onStreams, samples: buffers, with: "NCCL_SOCKET_NTHREADS=0"},
	"NCCL_SOCKET_SNDBUF":    {try: onStreams, samples: buffers, with: "NCCL_SOCKET_NTHREADS=0"},
	"NCCL_SOCKET_NTHREADS":  {try: onStreams, samples: []string{"0", "1", "4", "8", "16", "32"}, with: "NCCL_NSOCKS_PERTHREAD=5"},
	"NCCL_NSOCKS_PERTHREAD": {try: onStreams, samples: []string{"0", "1", "4", "8", "32", "100"}, with: "NCCL_SOCKET_NTHREADS=3"},

	"NCCL_IB_RETURN_ASYNC_EVENTS":  {try: byNumber(asSwitch), samples: switches},
	"NCCL_IB_SUBNET_AWARE_ROUTING": {try: byNumber(asSwitch), samples: switches},
	"NCCL_IB_SUBNET_PREFIX_LEN":    {try: byNumber(asInt(1, 32)), samples: []string{"16", "24", "31", "0", "64"}},
	"NCCL_IB_MQP_RETRY_ALL":        {try: byNumber(asSwitch), samples: switches},
	"NCCL_IB_MQP_RETRY_CNT":        {try: byNumber(asInt(0, math.MaxInt32)), samples: counts},
	"NCCL_IB_MQP_RETRY_SLEEP_MSEC": {try: byNumber(asInt(0, math.MaxInt32)), samples: counts},
	"NCCL_SOCKET_RETRY_CNT":        {try: byNumber(asRetries), samples: counts},
	"NCCL_SOCKET_RETRY_SLEEP_MSEC": {try: byNumber(asInt(0, math.MaxInt32)), samples: counts},
	"NCCL_SOCKET_MIN_TASKSIZE":     {try: byNumber(asInt(1, math.MaxInt32)), samples: buffers},
	"NCCL_COLLNET_ENABLE":          {try: byNumber(func(n int) int { return 1 - asSwitch(int(int32(n))-1) }), samples: switches},
	"NCCL_IB_DATA_DIRECT":          {try: byNumber(asInt(0, 2)), samples: switches},
	"NCCL_GIN_TYPE":                {try: byNumber(asInt(-1, math.MaxInt32)), samples: []string{"2", "3", "-1", "proxy"}},
}

// otherLibrary stands for a second copy of the simulated NIC, which has its default devices.
const otherLibrary = "other.so"

func TestEveryVariableIsTried(t *testing.T) {
	var read []string
	for _, v := range settings.Table() {
		if v.Supported() && !strings.HasPrefix(v.Name, "NCCL_KEEL_") {
			read = append(read, v.Name)
			if variables[v.Name].try == nil {
				t.Errorf("Keel reads %s: add it to the variables of this suite", v.Name)
			}
		}
	}
	for name := range variables {
		if !slices.Contains(read, name) {
			t.Errorf("Keel does not read %s", name)
		}
	}
}

func TestSettings(t *testing.T) {
	dir, err := simnic.Build()
	if err != nil {
		t.Fatal(err)
	}
	other := filepath.Join(t.TempDir(), otherLibrary)
	run(t, "cp", filepath.Join(dir, "libibverbs.so.1"), other)
	for name, v := range variables {
		t.Run(name, func(t *testing.T) {
			generate(t, 2, func(t *testing.T, d dice) {
				c := setting{name: name, value: strings.ReplaceAll(d.typed(v.samples), otherLibrary, other), env: strings.Fields(v.with)}
				// The harness sets NCCL_SOCKET_IFNAME, and the environment wins over the file.
				c.inFile = d.oneIn(3) && name != "NCCL_SOCKET_IFNAME"
				if c.inFile {
					c.env = append(c.env, "NCCL_CONF_FILE="+writeFile(t, "nccl.conf", name+"="+c.value+"\n"))
				} else {
					c.env = append(c.env, name+"="+c.value)
				}
				t.Logf("%s=%q, in nccl.conf: %t", name, c.value, c.inFile)
				v.try(t, c)
			})
		})
	}
}

// The other tests ask nothing of Keel where the built-in fails, so they would pass on a broken rig.
func TestBuiltinShowsEveryFact(t *testing.T) {
	for want, scene := range map[int]func(s *side){
		13: func(s *side) { s.watchSettings(s.onHardware(server(), []string{"NCCL_IB_USE_INLINE=1"}), true) },
		1:  func(s *side) { s.watchPut(s.onHardware(server(), nil)) },
	} {
		builtin, _ := compare(t, func(s *side) {
			s.Patience = patience
			scene(s)
		})
		if len(builtin.facts) != want {
			t.Errorf("want %d facts, got %q; failures: %q", want, builtin.facts, builtin.failures)
		}
	}
}
