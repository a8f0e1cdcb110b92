package task

// Go starts a goroutine on 2 KiB of stack, and copies every frame each time that it doubles that.
// Goroutines that set a connection up are short and deep, so the copying was an eighth of their cost.

// Stack is a size to which a goroutine's stack can be grown.
type Stack int

// The sizes.
const (
	Stack8KiB Stack = iota
	Stack16KiB
)

// GrowStack takes at once the stack that a new goroutine is going to need.
func GrowStack(to Stack) {
	if to == Stack8KiB {
		frameOf5KiB(false)
	} else {
		frameOf10KiB(false)
	}
}

// A frame is reserved on entry, and touched only if it is used.

//go:noinline
func frameOf5KiB(used bool) {
	if used {
		var room [5 << 10]byte
		use(room[:])
	}
}

//go:noinline
func frameOf10KiB(used bool) {
	if used {
		var room [10 << 10]byte
		use(room[:])
	}
}

//go:noinline
func use([]byte) {}
