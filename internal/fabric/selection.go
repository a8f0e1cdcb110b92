package fabric

import (
	"slices"

	"keel/internal/settings"
)

// reviewSelection finds what in NCCL_IB_HCA may not say what its author meant. A term
// that matches nothing is a surprise only if some port is left out, which it may have been meant for.
func (f *Fabric) reviewSelection(ports []settings.Candidate) {
	const variable = "NCCL_IB_HCA"
	for i, p := range ports {
		ports[i].Unusable = slices.ContainsFunc(f.Rejected, func(r Rejection) bool {
			return !r.Asked && r.Name == p.Name && (r.Port == 0 || r.Port == p.Port)
		})
	}
	filter := &f.settings.IB.HCA
	f.Surprises = filter.Accidents(variable, ports)
	unmatched := filter.Unmatched(variable, ports)
	if slices.ContainsFunc(f.Rejected, func(r Rejection) bool { return r.Asked }) {
		f.Surprises = append(f.Surprises, unmatched...)
	} else {
		f.Remarks = unmatched
	}
}

// Declined reports whether the host has ports, and NCCL_IB_HCA leaves out every one on purpose.
func (f *Fabric) Declined() bool {
	wanted := slices.ContainsFunc(f.Rejected, func(r Rejection) bool { return !r.Asked })
	return len(f.NICs) == 0 && len(f.Rejected) > 0 && !wanted && f.settings.IB.HCA.Exclude && f.Surprises == nil
}
