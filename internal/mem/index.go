package mem

import (
	"math/rand/v2"

	"keel/verbs"
)

// Index finds a range of addresses that contains another, among ranges that may overlap or be equal.
// Each call takes time that grows with the logarithm of their number. The zero Index is empty.
//
// It is a treap: a search tree by start address, which random priorities keep balanced. Each entry
// also knows the furthest end below it, so a search never enters a subtree in vain.
type Index[T any] struct {
	root  *Entry[T]
	added uint64
}

// Entry is a range in an [Index].
type Entry[T any] struct {
	start, end  verbs.Addr
	furthest    verbs.Addr // the largest end in this subtree
	left, right *Entry[T]
	serial      uint64 // orders entries with one start
	priority    uint32
	value       T
}

// Add files a value under the addresses of m.
func (x *Index[T]) Add(m verbs.Memory, value T) *Entry[T] {
	x.added++
	e := &Entry[T]{start: m.Addr, end: m.Addr + verbs.Addr(m.Size), serial: x.added, priority: rand.Uint32(), value: value}
	x.root = x.root.with(e)
	return e
}

// Remove takes out an entry that is in the index.
func (x *Index[T]) Remove(e *Entry[T]) { x.root = x.root.without(e) }

// Around returns the value of a range that contains m, if there is one.
func (x *Index[T]) Around(m verbs.Memory) (value T, found bool) {
	end := m.Addr + verbs.Addr(m.Size)
	for e := x.root; e != nil && e.furthest >= end; {
		switch {
		case e.start > m.Addr:
			e = e.left
		case e.end >= end:
			return e.value, true
		case e.left != nil && e.left.furthest >= end:
			// All on the left start early enough, so one of them will do.
			e = e.left
		default:
			e = e.right
		}
	}
	return value, false
}

func (e *Entry[T]) before(other *Entry[T]) bool {
	return e.start < other.start || e.start == other.start && e.serial < other.serial
}

// measured returns e, after bringing furthest up to date with its children.
func (e *Entry[T]) measured() *Entry[T] {
	e.furthest = e.end
	if e.left != nil {
		e.furthest = max(e.furthest, e.left.furthest)
	}
	if e.right != nil {
		e.furthest = max(e.furthest, e.right.furthest)
	}
	return e
}

// with returns the subtree e with one more entry.
func (e *Entry[T]) with(added *Entry[T]) *Entry[T] {
	switch {
	case e == nil || added.priority > e.priority:
		added.left, added.right = e.split(added)
		return added.measured()
	case added.before(e):
		e.left = e.left.with(added)
	default:
		e.right = e.right.with(added)
	}
	e.furthest = max(e.furthest, added.end)
	return e
}

// without returns the subtree e without one of its entries.
func (e *Entry[T]) without(removed *Entry[T]) *Entry[T] {
	switch {
	case e == removed:
		return merge(e.left, e.right)
	case removed.before(e):
		e.left = e.left.without(removed)
	default:
		e.right = e.right.without(removed)
	}
	if e.furthest > removed.end {
		return e
	}
	return e.measured()
}

// split divides the subtree e into the entries before a pivot and those after it.
func (e *Entry[T]) split(pivot *Entry[T]) (earlier, later *Entry[T]) {
	switch {
	case e == nil:
		return nil, nil
	case e.before(pivot):
		e.right, later = e.right.split(pivot)
		return e.measured(), later
	}
	earlier, e.left = e.left.split(pivot)
	return earlier, e.measured()
}

// merge is the reverse of split.
func merge[T any](earlier, later *Entry[T]) *Entry[T] {
	switch {
	case earlier == nil:
		return later
	case later == nil:
		return earlier
	case earlier.priority > later.priority:
		earlier.right = merge(earlier.right, later)
		return earlier.measured()
	}
	later.left = merge(earlier, later.left)
	return later.measured()
}
