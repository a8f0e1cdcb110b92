package bench

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"keel/cmd/keel/internal/ui"
	"keel/gin"
	"keel/internal/errs"
	"keel/ncclnet"
)

// chooseDevice puts what --device names into config: one device, or several to fuse.
func chooseDevice(flag string, config *gin.Config) error {
	net, err := ncclnet.Open(config.Net)
	if err != nil {
		return err
	}
	var names []string
	for _, d := range net.Devices() {
		names = append(names, d.Name)
	}
	members, err := findDevices(flag, names)
	if len(members) == 1 {
		config.Device = members[0]
	} else {
		config.Fuse = members
	}
	return errs.Join(err, net.Close())
}

// findDevices returns the indices of a list of names and numbers.
func findDevices(list string, names []string) (indices []int, err error) {
	words := strings.FieldsFunc(list, func(r rune) bool { return r == '+' || r == ',' || unicode.IsSpace(r) })
	if len(words) == 0 || slices.Contains(names, list) {
		words = []string{list}
	}
	for _, word := range words {
		index := findDevice(word, names)
		switch {
		case index < 0:
			return nil, ui.UsageError(fmt.Sprintf("there is no device %s; this host has %s, and keel doctor says why others are left out", word, numbered(names)))
		case slices.Contains(indices, index):
			return nil, ui.UsageError(fmt.Sprintf("--device names %s twice", names[index]))
		}
		indices = append(indices, index)
	}
	return indices, nil
}

// findDevice returns the index of a name or number, or -1. A device's first port may be named with or without ":1".
func findDevice(word string, names []string) int {
	for _, name := range []string{word, word + ":1", strings.TrimSuffix(word, ":1")} {
		if index := slices.Index(names, name); index >= 0 {
			return index
		}
	}
	if index, err := strconv.Atoi(word); err == nil && index >= 0 && index < len(names) {
		return index
	}
	return -1
}

func numbered(names []string) string {
	var entries []string
	for index, name := range names {
		entries = append(entries, fmt.Sprintf("%s (%d)", name, index))
	}
	return strings.Join(entries, ", ")
}
