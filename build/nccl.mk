# Real NCCL through Keel: on the stand-in for CUDA in tests/nogpu, and on a GPU. The Makefile includes this.

.PHONY: nogpu

nogpu:
	@tests/nogpu/build.sh $(OUT)/out/nogpu
