package settings

import (
	"fmt"
	"slices"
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

// parseFilter reads a list as NCCL does: blanks and quotes are part of a name, a number
// ends at its first other character, and what comes after the most terms is dropped.
func parseFilter(text string, most int) (f Filter, r reading) {
	f.Text = text
	text, f.Exclude = strings.CutPrefix(text, "^")
	text, f.Exact = strings.CutPrefix(text, "=")
	for entry := range strings.SplitSeq(text, ",") {
		if entry == "" {
			continue
		}
		term, plain := parseTerm(entry)
		kept := term.Name != "" && len(f.Terms) < most
		if kept {
			f.Terms = append(f.Terms, term)
		}
		if !plain || !kept {
			r = altered
		}
	}
	return f, r
}

// parseTerm also reports whether the entry means what it seems to.
func parseTerm(entry string) (term Term, plain bool) {
	fields := strings.Split(entry, ":")
	numbers := [...]int{Unset, Unset, Unset}
	plain = len(fields) <= 1+len(numbers) && !strings.ContainsAny(fields[0], "^= \t\r\"'")
	for i, field := range fields[1:min(len(fields), 1+len(numbers))] {
		if field != "" {
			n, rest, ok := leadingInt(field, 10)
			numbers[i] = n
			plain = plain && ok && strings.TrimSpace(rest) == ""
		}
	}
	return Term{fields[0], cInt(numbers[0]), int(int16(numbers[1])), int(int16(numbers[2]))}, plain
}

// String returns the list as it was understood. A name with odd characters is quoted.
func (f *Filter) String() string {
	var terms []string
	for _, t := range f.Terms {
		name := t.Name
		if quoted := fmt.Sprintf("%q", name); quoted != `"`+name+`"` || strings.ContainsAny(name, "^= '") {
			name = quoted
		}
		numbers := strings.ReplaceAll(fmt.Sprintf(":%d:%d:%d:", t.Port, t.Rail, t.Plane), "-1:", ":")
		terms = append(terms, name+strings.TrimRight(numbers, ":"))
	}
	list := strings.Join(terms, ",")
	if f.Exact {
		list = "=" + list
	}
	if f.Exclude {
		list = "^" + list
	}
	return list
}

func (f *Filter) matches(t Term, name string, port int) bool {
	return (name == t.Name || !f.Exact && strings.HasPrefix(name, t.Name)) && (t.Port == Unset || port == Unset || t.Port == port)
}

// Select reports whether the filter admits a port of the named device, and
// returns the term that named it, if any. An empty list matches everything, so a bare ^ admits nothing.
func (f *Filter) Select(name string, port int) (Term, bool) {
	for _, t := range f.Terms {
		if f.matches(t, name, port) {
			return t, !f.Exclude
		}
	}
	return Term{"", Unset, Unset, Unset}, f.Exclude != (len(f.Terms) == 0)
}

// Candidate is something that a filter may select.
type Candidate struct {
	Name string
	Port int
	// Unusable says that it would carry nothing, selected or not.
	Unusable bool
}

// Unmatched describes the terms that select nothing. That is often meant, since one list serves hosts of several kinds.
func (f *Filter) Unmatched(variable string, all []Candidate) (remarks []string) {
	for _, t := range f.Terms {
		if f.Exclude || slices.ContainsFunc(all, func(c Candidate) bool { return f.matches(t, c.Name, c.Port) }) {
			continue
		}
		if t.Port != Unset {
			t.Name += fmt.Sprint(":", t.Port)
		}
		remarks = append(remarks, fmt.Sprintf("%s=%s: %q matches nothing on this host; check its spelling and port", variable, printable(f.Text), t.Name))
	}
	return remarks
}

// Accidents describes the terms that are a whole name, and also match a longer one that no other term asks for.
func (f *Filter) Accidents(variable string, all []Candidate) (warnings []string) {
	isName := func(t Term) bool {
		return slices.ContainsFunc(all, func(c Candidate) bool { return c.Name == t.Name && f.matches(t, c.Name, c.Port) })
	}
	meant := func(c Candidate) bool {
		return slices.ContainsFunc(f.Terms, func(t Term) bool { return f.matches(t, c.Name, c.Port) && (t.Name == c.Name || !isName(t)) })
	}
	for _, t := range f.Terms {
		var longer []string
		for _, c := range all {
			if f.matches(t, c.Name, c.Port) && !c.Unusable && !meant(c) {
				longer = append(longer, c.Name)
			}
		}
		if longer != nil {
			names := strings.Join(slices.Compact(longer), ", ")
			warnings = append(warnings, fmt.Sprintf("%s=%s: %q also matches %s; put = before the list to match whole names", variable, printable(f.Text), t.Name, names))
		}
	}
	return warnings
}
