package debuginfo

import (
	"debug/dwarf"
	"fmt"
)

// Member is where a member lies in its outermost struct. It counts bits, since some are bit fields.
type Member struct{ FirstBit, Bits int64 }

// Offset is C's offsetof.
func (m Member) Offset() int64 { return m.FirstBit / 8 }

// Layout is a struct's size in bytes, and its members by paths such as "config.netName".
type Layout struct {
	Size    int64
	Members map[string]Member
}

// Layout lays out a struct, and the structs and unions within it. It follows no pointers.
func (d *Declarations) Layout(name string) (Layout, error) {
	offset, ok := d.Types[name]
	if !ok {
		return Layout{}, fmt.Errorf("the debug information has no struct %s", name)
	}
	w := walker{data: d.data, members: map[string]Member{}}
	w.collect(offset, "", 0)
	return Layout{w.sizeOf(offset), w.members}, w.err
}

// walker keeps its first error, and reads empty entries from then on.
type walker struct {
	data    *dwarf.Data
	members map[string]Member
	err     error
}

func (w *walker) next(entries *dwarf.Reader) *dwarf.Entry {
	var entry *dwarf.Entry
	if w.err == nil {
		entry, w.err = entries.Next()
	}
	if entry == nil {
		return &dwarf.Entry{}
	}
	return entry
}

// resolve looks through typedefs and qualifiers, and returns a type's entry and its children.
func (w *walker) resolve(typ dwarf.Offset) (entry *dwarf.Entry, children []*dwarf.Entry) {
	entries := w.data.Reader()
	entries.Seek(typ)
	entry = w.next(entries)
	if entry.Tag == dwarf.TagTypedef || entry.Tag == dwarf.TagConstType || entry.Tag == dwarf.TagVolatileType {
		return w.resolve(typeOf(entry))
	}
	for entry.Children {
		child := w.next(entries)
		if child.Tag == 0 {
			break
		}
		children = append(children, child)
		entries.SkipChildren()
	}
	return entry, children
}

func (w *walker) sizeOf(typ dwarf.Offset) int64 {
	entry, children := w.resolve(typ)
	if entry.Tag != dwarf.TagArrayType {
		return number(entry, dwarf.AttrByteSize)
	}
	size := w.sizeOf(typeOf(entry))
	for _, dimension := range children {
		size *= number(dimension, dwarf.AttrUpperBound) + 1
	}
	return size
}

// collect adds the members of a type that begins at firstBit. Those of an anonymous member count as its parent's.
func (w *walker) collect(typ dwarf.Offset, prefix string, firstBit int64) {
	_, children := w.resolve(typ)
	for _, child := range children {
		if child.Tag != dwarf.TagMember {
			continue
		}
		member := w.place(child)
		member.FirstBit += firstBit
		inner := prefix
		if name, named := child.Val(dwarf.AttrName).(string); named {
			w.members[prefix+name] = member
			inner += name + "."
		}
		w.collect(typeOf(child), inner, member.FirstBit)
	}
}

func (w *walker) place(member *dwarf.Entry) Member {
	firstBit := 8*number(member, dwarf.AttrDataMemberLoc) + number(member, dwarf.AttrDataBitOffset)
	bits := number(member, dwarf.AttrBitSize)
	if bits == 0 {
		return Member{firstBit, 8 * w.sizeOf(typeOf(member))}
	}
	// Before version 5, DWARF counts a bit field from the top of its word.
	if member.Val(dwarf.AttrBitOffset) != nil {
		firstBit += 8*number(member, dwarf.AttrByteSize) - number(member, dwarf.AttrBitOffset) - bits
	}
	return Member{firstBit, bits}
}

func typeOf(entry *dwarf.Entry) dwarf.Offset {
	typ, _ := entry.Val(dwarf.AttrType).(dwarf.Offset)
	return typ
}

// number is 0 for an attribute that the entry lacks.
func number(entry *dwarf.Entry, attribute dwarf.Attr) int64 {
	n, _ := entry.Val(attribute).(int64)
	return n
}
