package harness

import (
	"path"
	"runtime"
	"strings"
)

// DescribeCall names a call that is being failed, and the product's functions on the stack,
// innermost first: "bind in sock.listen < stat.Start < core.Open".
func DescribeCall(call string) string {
	var stack [64]uintptr
	var names []string
	frames := runtime.CallersFrames(stack[:runtime.Callers(0, stack[:])])
	for frame, more := frames.Next(); more; frame, more = frames.Next() {
		if strings.HasPrefix(frame.Function, "keel/") && !strings.HasPrefix(frame.Function, "keel/tests/") {
			names = append(names, path.Base(frame.Function))
		}
	}
	return call + " in " + strings.Join(names, " < ")
}
