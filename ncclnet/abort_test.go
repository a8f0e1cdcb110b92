package ncclnet

import "testing"

func TestAbortWithoutACauseEndsEveryRequest(t *testing.T) {
	p := newTCPPair(t, 0, nil, nil)
	p.connect()
	receive := p.receive(8)
	p.receiver.Abort(nil)
	if err := p.finish(receive); err == nil || p.ctx.Err() != nil {
		t.Errorf("the receive gave %v", err)
	}
	if p.receiver.Err() == nil {
		t.Error("the connection has no error")
	}
}
