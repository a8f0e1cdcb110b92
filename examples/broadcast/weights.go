package main

import (
	"encoding/binary"
	"errors"
	"hash/crc32"
	"math/rand/v2"
)

// A message is a checksum of the rest, the number of the step, and then the weights.
const (
	stepAt     = 4
	headerSize = 8
)

// update stands in for a step of training.
func update(message []byte, step int) {
	var seed [32]byte
	binary.LittleEndian.PutUint32(seed[:], uint32(step))
	_, _ = rand.NewChaCha8(seed).Read(message[headerSize:]) // it never fails
	binary.LittleEndian.PutUint32(message[stepAt:], uint32(step))
	binary.LittleEndian.PutUint32(message, crc32.ChecksumIEEE(message[stepAt:]))
}

// verify returns the step of a message that is sound.
func verify(message []byte) (step int, err error) {
	if len(message) < headerSize || binary.LittleEndian.Uint32(message) != crc32.ChecksumIEEE(message[stepAt:]) {
		return 0, errors.New("the weights have arrived damaged")
	}
	return int(binary.LittleEndian.Uint32(message[stepAt:])), nil
}
