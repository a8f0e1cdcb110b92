package main

import (
	"errors"
	"strings"
	"testing"
)

func TestVerdicts(t *testing.T) {
	flow := versus("flow", loopback, "flow", "mb_per_s", "MB/s", ratioAtLeast(2))
	slow, fast, broken := flow.base[0], run{settings: "TUNED=1"}, run{settings: "BROKEN=1"}
	rates := func(values ...float64) (samples []figures) {
		for _, v := range values {
			samples = append(samples, figures{"mb_per_s": v})
		}
		return samples
	}
	m := meter{
		samples: map[run][]figures{flow.keel: rates(30, 60, 90), slow: rates(10, 20, 30), fast: rates(20, 40, 60), broken: rates(1)},
		failed:  map[run]error{broken: errors.New("crashed in its second round")},
	}
	for want, r := range map[string]row{
		"| flow | MB/s | 60 (45–75) | 20 (15–25) | 3 | ≥ 2× | met |":                      flow,
		"| flow (`TUNED=1`) | MB/s | 60 (45–75) | 40 (30–50) | 1.5 | ≥ 2× | **missed** |": flow.against(slow, fast),
		"| flow | MB/s | 60 (45–75) |  |  | ≥ 2× | **failed** |":                          flow.against(broken),
	} {
		var table strings.Builder
		writeTables(&table, m.results([]row{r}))
		if !strings.Contains(table.String(), want) {
			t.Errorf("no line %s in %s", want, &table)
		}
	}
}
