// Package debuginfo reads what a binary's DWARF says about NCCL's names.
package debuginfo

import (
	"debug/dwarf"
	"debug/elf"
	"fmt"
	"strings"
)

// Declarations holds the types and enumerators whose names begin with "nccl", in either case.
type Declarations struct {
	data *dwarf.Data
	// Types holds typedefs and complete structs.
	Types     map[string]dwarf.Offset
	Constants map[string]int64
}

// Read reads the library or object file at path.
func Read(path string) (*Declarations, error) {
	file, err := elf.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	data, err := file.DWARF()
	if err != nil {
		return nil, fmt.Errorf("%s has no debug information: %w", path, err)
	}
	d := &Declarations{data, map[string]dwarf.Offset{}, map[string]int64{}}
	for entries := data.Reader(); ; {
		entry, err := entries.Next()
		if entry == nil {
			return d, err
		}
		if entry.Tag != dwarf.TagCompileUnit && entry.Tag != dwarf.TagEnumerationType {
			entries.SkipChildren()
		}
		name, _ := entry.Val(dwarf.AttrName).(string)
		if !strings.HasPrefix(strings.ToLower(name), "nccl") || entry.Val(dwarf.AttrDeclaration) != nil {
			continue
		}
		switch entry.Tag {
		case dwarf.TagTypedef, dwarf.TagStructType:
			d.Types[name] = entry.Offset
		case dwarf.TagEnumerator:
			d.Constants[name], _ = entry.Val(dwarf.AttrConstValue).(int64)
		}
	}
}

// Type decodes a type whole. That fails for some of NCCL's C++, which [Declarations.Layout] can still read.
func (d *Declarations) Type(name string) (dwarf.Type, error) {
	offset, ok := d.Types[name]
	if !ok {
		return nil, fmt.Errorf("the debug information has no %s", name)
	}
	return d.data.Type(offset)
}
