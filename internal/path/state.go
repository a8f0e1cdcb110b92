// Package path gives a connection over verbs a working way to its peer, and keeps it working.
//
// A pair is some queue pairs between one local NIC and one of the peer's, and a path is the pairs
// that a connection runs on. A connection is at home on the NICs of its two devices. Any other NIC is a spare.
//
// One procedure makes the first path, replaces a broken or silent one, and returns home. One end is
// the [Leader], which decides, and the other the [Follower], which does as it is asked. They talk
// over the control channel, and pass through the states below.
//
// The package knows nothing of messages. What runs on the path is behind [Traffic].
//
// One-sided set-up cannot hold a conversation with each peer. It takes only the choice of NICs,
// as [Search], and the proof, as [Prover].
package path

// State is the step that a leader is at. A move goes from top to bottom:
//
//	Carrying
//	Surveying  <--------------------------+
//	Offering   <--+  no candidate left -> Resting -> Carrying, if the old path is unbroken
//	Proving    ---+  none has answered
//	Preparing     -> Proving, if an end cannot have what the winners need
//	Fencing
//	Committing    -> Carrying
//
// So a path that may still work is given up only when its successor has all that it needs. A
// broken path has nothing to lose, and is fenced first. The first path needs neither Preparing nor Fencing.
type State uint8

// The states.
const (
	// Carrying watches the path while traffic runs on it.
	Carrying State = iota
	// Surveying looks up the ports of both ends, and lists the candidates in the order of preference.
	Surveying
	// Offering has both ends build and connect queue pairs for the next few candidates: the trial.
	Offering
	// Proving sends a full packet each way on each of those, and takes the best pairs that answer.
	Proving
	// Preparing has both ends acquire what their traffic needs on those pairs, such as registrations.
	Preparing
	// Fencing stops the old path, first at the follower, and takes in all of its completions.
	Fencing
	// Committing moves both ends to the new path.
	Committing
	// Resting follows a round that has found nothing. It pauses, or gives up.
	Resting
)

// purpose is why a leader is looking for a path.
type purpose uint8

const (
	connect       purpose = iota
	repair                // the path has failed a transfer
	leaveDownPort         // a port of the path is down or has another address, and the NIC is still retrying
	leaveSilence          // the path looks well and does not answer, and the NIC is still retrying
	returnHome
)
