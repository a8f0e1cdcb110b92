//go:build tools

package tools

import (
	"cmp"
	"encoding/json"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"keel/tests/command"
)

func promtool(t *testing.T, args ...string) *command.Process {
	return command.Program(t, nil, append([]string{cmp.Or(os.Getenv("PROMTOOL"), "promtool")}, args...)...)
}

func deployed(name string) string { return filepath.Join(command.Root(), "deploy", name) }

func read(t *testing.T, path string) string {
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

// scrape returns the metrics of a two-sided and a one-sided job.
func scrape(t *testing.T) string {
	var jobs []*command.Process
	for _, operation := range []string{"sendrecv", "put"} {
		jobs = append(jobs, command.New(t, strings.Replace(command.Endless, "sendrecv", operation, 1)).Await(command.Begun))
	}
	var metrics *command.Process
	command.Eventually(t, jobs[1], func() bool {
		metrics = command.New(t, "stat --prometheus"+command.PIDs(jobs...)).Exits(0)
		return strings.Contains(metrics.Out.String(), `kind="one-sided"`)
	})
	return metrics.Says(`kind="send"`).Out.String()
}

func TestMetricsPassPromtool(t *testing.T) {
	check := promtool(t, "check", "metrics")
	check.Stdin = strings.NewReader(scrape(t))
	check.Exits(0)
}

var (
	series    = regexp.MustCompile(`(keel_\w+)\{(.*)\}`)
	labelName = regexp.MustCompile(`(\w+)="`)
)

// shapes returns the names of each metric's labels, without the one that Prometheus adds.
func shapes(text string) map[string][]string {
	all := map[string][]string{}
	for _, s := range series.FindAllStringSubmatch(text, -1) {
		var names []string
		for _, label := range labelName.FindAllStringSubmatch(s[2], -1) {
			if label[1] != "instance" {
				names = append(names, label[1])
			}
		}
		slices.Sort(names)
		all[s[1]] = names
	}
	return all
}

func TestAlertsFireOnSeriesLikeTheRealOnes(t *testing.T) {
	tests := deployed("prometheus/alerts_test.yaml")
	promtool(t, "test", "rules", tests).Exits(0)
	for _, alert := range regexp.MustCompile(`alert: (\w+)`).FindAllStringSubmatch(read(t, deployed("prometheus/alerts.yaml")), -1) {
		if !strings.Contains(read(t, tests), "alertname: "+alert[1]+"\n") {
			t.Errorf("%s has no test", alert[1])
		}
	}
	actual := shapes(scrape(t))
	// Only a cut cable brings this one, as in the tests across namespaces.
	actual["keel_flow_port_out_of_use"] = slices.Sorted(slices.Values(append([]string{"port"}, actual["keel_flow_bytes_total"]...)))
	for name, labels := range shapes(read(t, tests)) {
		if !slices.Equal(labels, actual[name]) {
			t.Errorf("%s has the labels %q, and is tested with %q", name, actual[name], labels)
		}
	}
}

// Each query runs on the series of a real scrape, and must give some that have the labels of its legend.
func TestDashboardQueriesFindTheRealMetrics(t *testing.T) {
	var dashboard struct {
		Panels []struct {
			Targets []struct{ Expr, LegendFormat string }
		}
	}
	if err := json.Unmarshal([]byte(read(t, deployed("grafana/keel.json"))), &dashboard); err != nil || len(dashboard.Panels) == 0 {
		t.Fatalf("the dashboard has no panels: %v", err)
	}
	type object = map[string]any
	var input, queries []object
	for _, s := range series.FindAllStringSubmatch(scrape(t), -1) {
		input = append(input, object{"series": s[1] + `{instance="node0",` + s[2] + "}", "values": "1+1x5"})
	}
	variables := strings.NewReplacer("$instance", "node0", "$__rate_interval", "5m")
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			expr := variables.Replace(target.Expr)
			for _, label := range regexp.MustCompile(`\{\{(\w+)\}\}`).FindAllStringSubmatch(target.LegendFormat, -1) {
				expr = "(" + expr + ") unless on (" + label[1] + ") vector(0)"
			}
			queries = append(queries, object{"expr": "count(" + expr + ") > bool 0", "eval_time": "5m", "exp_samples": []object{{"labels": "{}", "value": 1}}})
		}
	}
	// JSON is YAML too.
	text, _ := json.Marshal(object{"tests": []object{{"interval": "1m", "input_series": input, "promql_expr_test": queries}}})
	path := filepath.Join(t.TempDir(), "queries.yaml")
	if err := os.WriteFile(path, text, 0o644); err != nil {
		t.Fatal(err)
	}
	promtool(t, "test", "rules", path).Exits(0)
}
