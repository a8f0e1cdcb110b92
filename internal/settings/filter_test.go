package settings_test

import (
	"fmt"
	"strings"
	"testing"

	"keel/internal/settings"
)

var ports = []settings.Candidate{{Name: "mlx5_1", Port: 1}, {Name: "mlx5_1", Port: 2}, {Name: "mlx5_10", Port: 1}, {Name: "irdma0", Port: 1}}

func TestFilter(t *testing.T) {
	for _, c := range []struct{ text, selected, warning string }{
		{"", "mlx5_1:1 mlx5_1:2 mlx5_10:1 irdma0:1", ""},
		{"mlx5", "mlx5_1:1 mlx5_1:2 mlx5_10:1", ""},
		{"mlx5_1", "mlx5_1:1 mlx5_1:2 mlx5_10:1", "also matches mlx5_10"},
		{"mlx5_1,mlx5_10", "mlx5_1:1 mlx5_1:2 mlx5_10:1", ""},
		{"mlx5_1,mlx", "mlx5_1:1 mlx5_1:2 mlx5_10:1", ""},
		{"^mlx5_1,mlx5_10", "irdma0:1", ""},
		{"=mlx5_1", "mlx5_1:1 mlx5_1:2", ""},
		{"=mlx5_1:2,,irdma0", "mlx5_1:2 irdma0:1", ""},
		{"^mlx5_1", "irdma0:1", "also matches mlx5_10"},
		{"^=mlx5_1:1", "mlx5_1:2 mlx5_10:1 irdma0:1", ""},
		{"^", "", ""},
		{"^absent", "mlx5_1:1 mlx5_1:2 mlx5_10:1 irdma0:1", ""},
		{"mxl5", "", "matches nothing"},
		{"irdma0:2", "", "matches nothing"},
	} {
		filter := load(t, settings.Env{"NCCL_IB_HCA": c.text}).IB.HCA
		var selected []string
		for _, p := range ports {
			if _, ok := filter.Select(p.Name, p.Port); ok {
				selected = append(selected, fmt.Sprintf("%s:%d", p.Name, p.Port))
			}
		}
		warnings := strings.Join(append(filter.Accidents("NCCL_IB_HCA", ports), filter.Unmatched("NCCL_IB_HCA", ports)...), "\n")
		if strings.Join(selected, " ") != c.selected || !strings.Contains(warnings, c.warning) || (warnings == "") != (c.warning == "") {
			t.Errorf("%q selects %v and warns %q", c.text, selected, warnings)
		}
	}
}

func TestFilterCarriesRailAndPlane(t *testing.T) {
	filter := load(t, settings.Env{"NCCL_IB_HCA": "a::0:3,b:1"}).IB.HCA
	for _, want := range []settings.Term{
		{Name: "a", Port: settings.Unset, Rail: 0, Plane: 3},
		{Name: "b", Port: 1, Rail: settings.Unset, Plane: settings.Unset},
	} {
		if got, ok := filter.Select(want.Name, 1); !ok || got != want {
			t.Errorf("got %+v, want %+v", got, want)
		}
	}
}
