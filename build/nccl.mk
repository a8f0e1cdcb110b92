# Real NCCL through Keel: on the stand-in for CUDA in tests/nogpu, and on a GPU. The Makefile includes this.

PYTHON ?= python3
RELEASES ?= 2.22.3 2.27.3 2.29.3 2.30.4 2.30.7

# Expanded only by the recipes that need them, since each may download.
release = $(or $(shell build/conda.sh lib/libnccl.so.2 nccl=$(1).1 libstdcxx libgcc),$(error no NCCL $(1)))
TORCH_PACKAGES := pytorch=2.10.0=cuda129_mkl_py313_h623d66f_303 nccl=2.32.3.1
TORCH = $(or $(TORCH_PYTHON),$(shell CONDA_OVERRIDE_CUDA=12.9 build/conda.sh --with-dependencies bin/python $(TORCH_PACKAGES)),$(error no PyTorch))

# The tests of tests/nogpu under a tag, with flags for go test, and flags for the tests.
test_nogpu = $(GO) test -tags=$(1)$(comma)$(TAGS) -count=1 -timeout=30m $(2) $(NOGPU) ./tests/nogpu -args $(3)

.PHONY: nogpu demo-nccl test-nogpu test-nogpu-rxe test-releases test-torch test-gpu

nogpu:
	@tests/nogpu/build.sh $(OUT)/out/nogpu

demo-nccl: nogpu lib ## real NCCL's all-reduce and alltoall between processes, through Keel and through the built-in
	NCCL_LIB=$(NCCL) $(GO) run -tags=$(TAGS) ./tests/nogpu/demo -build $(OUT)

test-nogpu: nogpu lib ## real NCCL on a stand-in for CUDA; NOGPU gives go test's flags
	$(call test_nogpu,nogpu,,-nccl $(NCCL))

test-nogpu-rxe: nogpu lib ## a sample of that on Soft-RoCE, in a VM
	RXE_VM_TIMEOUT=900 $(call test_nogpu,nogpu_rxe,-exec $(CURDIR)/tests/rxe/vm,-nccl $(NCCL))

test-releases: nogpu lib ## the same on NCCL's older RELEASES
	$(call test_nogpu,nogpu_releases,,-nccl '$(foreach version,$(RELEASES),$(call release,$(version)))')

test-torch: nogpu lib ## PyTorch's collectives on the stand-in: TORCH_PYTHON, or conda-forge's, which takes 10 GB
	$(call test_nogpu,nogpu_torch,-v,-nccl $(NCCL) -python $(TORCH))

# It builds nothing, so that it runs where there is neither Go nor a network.
test-gpu: ## on a real GPU, from what make has built; the report is build/out/gpu/report.md
	$(PYTHON) -B tests/gpu/run_all.py --plugin $(LIB) --keel $(OUT)/bin/keel --logs $(OUT)/out/gpu
