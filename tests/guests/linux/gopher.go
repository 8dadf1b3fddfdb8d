// Works in the main goroutine, in another, and on a thread's own stack.

package main

import "runtime"

var sink uint64

//go:noinline
func innerSpin(turns int) {
	for turn := 0; turn < turns; turn++ {
		sink += uint64(turn)
	}
}

//go:noinline
func middle() {
	innerSpin(20000000)
	sink++
}

//go:noinline
func worker(done chan bool) {
	middle()
	done <- true
}

// The runtime prints a traceback after it has left the goroutine's stack.
//
//go:noinline
func trace() {
	text := make([]byte, 4096)
	for turn := 0; turn < 3000; turn++ {
		runtime.Stack(text, false)
	}
}

func main() {
	middle()
	done := make(chan bool)
	go worker(done)
	<-done
	trace()
}
