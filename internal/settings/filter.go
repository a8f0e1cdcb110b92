package settings

import (
	"fmt"
	"math"
	"strings"
)

// Filter selects devices or interfaces in the grammar of NCCL_IB_HCA.
type Filter struct {
	// Text is the value as it was given.
	Text    string
	Exclude bool
	Exact   bool
	Terms   []Term
}

// Term is one entry of a filter. A number that was left out is [Unset].
type Term struct {
	Name              string
	Port, Rail, Plane int
}

func parseFilter(text string) (Filter, bool) {
	f := Filter{Text: text}
	text, f.Exclude = strings.CutPrefix(text, "^")
	text, f.Exact = strings.CutPrefix(text, "=")
	for entry := range strings.SplitSeq(text, ",") {
		fields := strings.Split(strings.TrimSpace(entry), ":")
		term := Term{fields[0], Unset, Unset, Unset}
		numbers := []*int{&term.Port, &term.Rail, &term.Plane}
		if len(fields) > 1+len(numbers) || strings.ContainsAny(term.Name, "^= \"'") {
			return Filter{}, false
		}
		for i, field := range fields[1:] {
			var ok bool
			if field == "" {
				continue
			}
			if *numbers[i], ok = parseInt(field, Unset, math.MaxInt16); !ok {
				return Filter{}, false
			}
		}
		if term.Name != "" {
			f.Terms = append(f.Terms, term)
		}
	}
	return f, true
}

func (f *Filter) matches(t Term, name string, port int) bool {
	return (name == t.Name || !f.Exact && strings.HasPrefix(name, t.Name)) && (t.Port == Unset || port == Unset || t.Port == port)
}

// Select reports whether the filter admits a port of the named device, and
// returns the term that named it, if any.
func (f *Filter) Select(name string, port int) (Term, bool) {
	for _, t := range f.Terms {
		if f.matches(t, name, port) {
			return t, !f.Exclude
		}
	}
	return Term{"", Unset, Unset, Unset}, f.Exclude || len(f.Terms) == 0
}

// Candidate is something that a filter may select.
type Candidate struct {
	Name string
	Port int
}

// Surprises describes the terms that likely do not say what their author meant:
// those that match nothing, and whole names that also match longer ones.
func (f *Filter) Surprises(variable string, all []Candidate) (warnings []string) {
	for _, t := range f.Terms {
		var whole bool
		var longer []string
		for _, c := range all {
			switch {
			case !f.matches(t, c.Name, c.Port):
			case c.Name == t.Name:
				whole = true
			case len(longer) == 0 || longer[len(longer)-1] != c.Name:
				longer = append(longer, c.Name)
			}
		}
		switch {
		case !whole && longer == nil && !f.Exclude:
			if t.Port != Unset {
				t.Name += fmt.Sprint(":", t.Port)
			}
			warnings = append(warnings, fmt.Sprintf("%s=%s: %q matches nothing on this host; check its spelling and port", variable, f.Text, t.Name))
		case whole && longer != nil:
			warnings = append(warnings, fmt.Sprintf("%s=%s: %q also matches %s; put = before the list to match whole names", variable, f.Text, t.Name, strings.Join(longer, ", ")))
		}
	}
	return warnings
}
