package datapath

// Stamp is the data path's own.
var Stamp = stamp

// Credit returns the bytes of a place in the ring.
func (r *Rings) Credit(position uint32) []byte { return r.credit(position) }
