package watch

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strconv"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/common/expfmt"

	"keel/cmd/keel/internal/ui"
	"keel/internal/identity"
	"keel/internal/stat"
)

// Counters are by flow: a sum over flows would fall whenever one of them closes.
var (
	instanceLabels = []string{"pid", "rank", "net"}
	flowLabels     = []string{"flow", "kind", "peer", "nic", "peer_nic"}
)

func (in *instance) Collect(to chan<- prometheus.Metric) {
	const counter, gauge = prometheus.CounterValue, prometheus.GaugeValue
	emit := func(name, help string, kind prometheus.ValueType, value float64, labels []string, values ...string) {
		desc := prometheus.NewDesc("keel_"+name, help, slices.Concat(instanceLabels, labels), nil)
		all := []string{strconv.Itoa(in.pid), strconv.Itoa(in.rank), fmt.Sprintf("%08x", in.socket.Nonce)}
		for _, v := range values {
			// The format lets most control characters through, to whatever shows them.
			all = append(all, ui.Visible(v))
		}
		m, err := prometheus.NewConstMetric(desc, kind, value, all...)
		if err != nil {
			m = prometheus.NewInvalidMetric(desc, err)
		}
		to <- m
	}
	const upHelp = "Whether the instance answered."
	if in.err != nil {
		emit("up", upHelp, gauge, 0, nil)
		return
	}
	r := &in.report
	emit("up", upHelp, gauge, 1, nil)
	emit("info", "The release and transport of the instance.", gauge, 1, []string{"release", "transport"}, r.Release, r.Transport)
	emit("process_info", "The name by which two-sided peers know the process.", gauge, 1, []string{"name"}, nameOf(identity.Process{Host: r.Host, PID: r.PID}))
	emit("errors_total", "Connections that have failed.", counter, float64(r.Errors), nil)
	emit("recoveries_total", "Recoveries of connections, closed ones included.", counter, float64(r.Recoveries), nil)
	emit("wait_seconds_total", "Time in which any request was pending or any data on its way, by sampling.", counter, r.WaitSeconds, nil)
	// The instances of a peer's process share its name.
	waited := map[[2]string]float64{}
	for _, w := range r.Waits {
		rank := w.Process.Rank
		if w.Process.ID == "" {
			rank = identity.NoRank
		}
		peer := [2]string{ui.Visible(w.Peer), strconv.Itoa(rank)}
		waited[peer] = max(waited[peer], w.Seconds)
	}
	for peer, seconds := range waited {
		emit("peer_wait_seconds_total", "Time in which a request was pending with the peer, by sampling.", counter, seconds, []string{"peer", "peer_rank"}, peer[:]...)
	}
	for kind, n := range r.Ledger {
		emit("resources", "What the instance holds, by its ledger.", gauge, float64(n), []string{"resource"}, kind)
	}
	for _, f := range r.Flows {
		values := []string{f.Name(), f.Kind, f.Peer, f.NIC, f.PeerNIC}
		// These two are no requests of this process, and would upset sums and alerts over its flows.
		switch f.Kind {
		case stat.Target:
			emit("target_bytes_total", "Payload of the one-sided operations that were served for the peer over TCP.", counter, float64(f.Bytes), flowLabels, values...)
			continue
		case stat.Signal:
			emit("signal_wait_age_seconds", "The least age of the present wait for a signal, or 0.", gauge, f.OldestSeconds, flowLabels, values...)
			continue
		}
		emit("flow_bytes_total", "Payload of the flow.", counter, float64(f.Bytes), flowLabels, values...)
		emit("flow_requests_total", "Requests of the flow.", counter, float64(f.Requests), flowLabels, values...)
		emit("flow_recoveries_total", "Recoveries of the flow.", counter, float64(f.Recoveries), flowLabels, values...)
		emit("flow_pending_requests", "Requests that have not finished.", gauge, float64(f.Pending), flowLabels, values...)
		emit("flow_oldest_request_seconds", "The least age of the oldest pending request.", gauge, f.OldestSeconds, flowLabels, values...)
		emit("flow_state", "1 for the state that the flow is in.", gauge, 1, slices.Concat(flowLabels, []string{"state"}), append(values, f.State)...)
		if f.Kind == stat.Send || f.Kind == stat.OneSided {
			emit("flow_transit_seconds_total", "Time in which data was on its way, by sampling. Flows on one route do not count the same time.", counter, f.TransitSeconds, flowLabels, values...)
		}
		for _, port := range leftPorts(f.State, f.Device, f.NIC) {
			emit("flow_port_out_of_use", "1 for each port of the flow's own device that a spare stands in for.", gauge, 1, slices.Concat(flowLabels, []string{"port"}), append(values, port)...)
		}
		for _, n := range avoidedNICs(f.Avoided) {
			emit("flow_avoided_nic", "1 for each NIC that the flow has left after a fault, or finds slow.", gauge, 1, slices.Concat(flowLabels, []string{"port", "end", "reason"}), append(values, n.name, n.end, n.reason)...)
		}
	}
}

// Describe names no metric, which lets many instances share a registry.
func (*instance) Describe(chan<- *prometheus.Desc) {}

// writeMetrics succeeds without any instance, since a host between jobs is no fault.
func (c *Command) writeMetrics(ctx context.Context, w io.Writer) error {
	all, err := c.sample(ctx, stat.Request{})
	if err != nil {
		return err
	}
	registry := prometheus.NewRegistry()
	for _, in := range all {
		registry.MustRegister(in)
	}
	families, err := registry.Gather()
	for i := 0; i < len(families) && err == nil; i++ {
		_, err = expfmt.MetricFamilyToText(w, families[i])
	}
	return err
}

func (c *Command) serve(ctx context.Context, out *ui.Output) error {
	l, err := net.Listen("tcp", c.Listen)
	if err != nil {
		return err
	}
	out.Linef("Serving http://%s/metrics", l.Addr())
	mux := http.NewServeMux()
	mux.HandleFunc("GET /metrics", func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", string(expfmt.NewFormat(expfmt.TypeTextPlain)))
		if err := c.writeMetrics(r.Context(), w); err != nil {
			http.Error(w, err.Error(), http.StatusInternalServerError)
		}
	})
	server := &http.Server{Handler: mux, ReadTimeout: time.Minute, WriteTimeout: time.Minute}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	return server.Serve(l)
}
