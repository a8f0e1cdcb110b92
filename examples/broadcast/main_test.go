package main

import (
	"os"
	"os/exec"
	"strings"
	"testing"
)

// asProgram makes a copy of the test program run the example instead.
const asProgram = "KEEL_TEST_RUN_EXAMPLE"

func TestMain(m *testing.M) {
	if os.Getenv(asProgram) != "" {
		main()
		return
	}
	m.Run()
}

func TestEveryWorkerChecksEveryStepAlthoughOneIsKilled(t *testing.T) {
	example := exec.CommandContext(t.Context(), os.Args[0], "-workers=2", "-size=3000000", "-steps=3")
	example.Env = append(os.Environ(), asProgram+"=1", "NCCL_KEEL_TRANSPORT=tcp", "NCCL_KEEL_STAT=0")
	output, err := example.CombinedOutput()
	if err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	for _, want := range []string{"worker 0 is lost", "worker 0 has joined again", "step 1: 2 workers have checked", "step 2: 2 workers have checked"} {
		if !strings.Contains(string(output), want) {
			t.Errorf("no %q in %s", want, output)
		}
	}
}

func TestOneWrongBitIsNoticed(t *testing.T) {
	message := make([]byte, headerSize+100)
	update(message, 7)
	for i := range message {
		message[i] ^= 1
		if _, err := verify(message); err == nil {
			t.Errorf("byte %d is not checked", i)
		}
		message[i] ^= 1
	}
	if step, err := verify(message); step != 7 || err != nil {
		t.Errorf("got step %d, %v", step, err)
	}
}
