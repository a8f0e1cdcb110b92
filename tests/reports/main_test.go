package reports

import (
	"testing"

	"keel/tests/harness"
)

func TestMain(m *testing.M) { harness.Main(m) }
