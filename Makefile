# Keel. "make" builds the plugin and the command; "make help" lists the rest.

GO ?= go
OUT ?= build
VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo devel)
FUZZTIME ?= 2s
export CGO_ENABLED := 1

LIB := $(OUT)/lib/libnccl-net-keel.so
DEMO := NCCL_SOCKET_IFNAME=$(or $(NCCL_SOCKET_IFNAME),lo) $(OUT)/bin/keel-host demo lib=$(LIB)

# Only some builds of GCC come with libbacktrace.
TAGS := $(if $(wildcard $(shell $(CC) -print-file-name=libbacktrace.a)),,nobacktrace)
GO_BUILD := $(GO) build -trimpath -buildvcs=false -tags=$(TAGS)
GO_TEST := $(GO) test -tags=$(TAGS)
GO_LDFLAGS := -X keel/internal/version.Release=$(VERSION)
# A guest sends its host no SIGURG and keeps no cgroup files open; see internal/guest.
LIB_LDFLAGS := -X runtime.godebugDefault=asyncpreemptoff=1,containermaxprocs=0,updatemaxprocs=0 \
  -extldflags -Wl,--version-script=$(CURDIR)/build/exports.map,-T,$(CURDIR)/build/go-start.ld
# Go links again when its flags change, but does not read the files that they name.
LIB_LDFLAGS += -X main.exports=$(firstword $(shell cat build/exports.map build/go-start.ld | cksum))

# Expanded only by the recipes that need them, since each may download.
NCCL = $(or $(NCCL_LIB),$(shell build/conda.sh lib/libnccl.so.2 nccl=2.32.3.1 libstdcxx libgcc),$(error no NCCL))
LINTER = $(or $(GOLANGCI_LINT),$(shell build/conda.sh bin/golangci-lint golangci-lint=2.12.2),$(error no linter))

comma := ,
# The test files under a build tag. test_tag runs their packages, and some others, with it.
tagged = $(shell grep -rlE --include='*_test.go' '^//go:build [^!]*\<$(1)\>' .)
test_tag = $(GO) test -tags=$(1)$(comma)$(TAGS) -count=1 $(2) $(sort $(dir $(call tagged,$(1))) $(3))
# This runs only the tests in those files.
test_only = $(call test_tag,$(1),-run "^($$(grep -hoP '^func \KTest\w+' $(call tagged,$(1)) | paste -sd '|'))\$$")

# Go decides what is stale, so its outputs are always asked for.
.PHONY: all deps lib command host mpi-bench demo bench fuzz lint clean help
.PHONY: test test-long test-tsan test-mutants test-python test-nccl test-netns test-parity test-rxe test-sanitize demo-rxe

all: lib command ## the plugin and the command

deps:
	@build/deps.sh

lib: deps
	$(GO_BUILD) -buildmode=c-shared -ldflags '$(GO_LDFLAGS) $(LIB_LDFLAGS)' -o $(LIB) ./plugin/lib
	@rm -f $(LIB:.so=.h)

command: deps
	$(GO_BUILD) -ldflags '$(GO_LDFLAGS)' -o $(OUT)/bin/keel ./cmd/keel

host:
	tests/host/build.sh $(OUT)/bin $(HOST_CFLAGS)

mpi-bench:
	@command -v mpicc >/dev/null || { echo "make bench needs Open MPI: install openmpi-bin and libopenmpi-dev" >&2; exit 1; }
	@mkdir -p $(OUT)/bin
	mpicc -O2 -Wall -Wextra -Werror -o $(OUT)/bin/mpi-bench tests/bench/mpi/bench.c

demo: lib host ## checked all-reduce and alltoall between processes, on the best transport present
	$(DEMO)

demo-rxe: lib host ## the same on Soft-RoCE, in a VM
	tests/rxe/vm 'NCCL_KEEL_TRANSPORT=verbs $(DEMO) ranks=2'

bench: all host nogpu mpi-bench ## Keel beside NCCL's built-ins and Open MPI; BENCH='-rows REGEXP -rounds N' selects
	$(GO_BUILD) -o $(OUT)/bin/keel-compare ./tests/bench
	NCCL_LIB=$(NCCL) $(OUT)/bin/keel-compare -build $(OUT) -out $(OUT)/out $(BENCH)

# Many tests wait more than they work, so more packages run at once than there are processors.
# Vet is left to lint. By default, every process under the race detector sleeps for a second as it exits.
PARALLEL_TEST = GORACE=atexit_sleep_ms=0 $(GO_TEST) -vet=off -p $$(($$(nproc) + 2))

# Tests in several packages build the library and the command. With all first, none of them compiles.
test: all ## every test that needs only Go, gcc and make, the longest at a smaller size
	$(PARALLEL_TEST) -race -short ./...

test-long: all ## in full, the packages of which test runs less; LONG=-race takes twice as long
	$(PARALLEL_TEST) $(LONG) $(sort $(dir $(shell grep -rlE --include='*_test.go' 'testing\.Short\b|seed\.Sample\b' .)))

test-python: deps ## the library in a Python process, and the GPU scripts' own tests
	$(call test_only,python)
	python3 -B -m unittest discover -s tests/gpu

test-nccl: lib ## against a real libnccl: NCCL_LIB, or conda-forge's
	NCCL_LIB=$(NCCL) $(call test_tag,nccl,,./tests/conformance)

test-netns: lib nogpu ## across network namespaces, some under real NCCL; needs root
	NCCL_LIB=$(NCCL) $(call test_only,netns)

PARITY ?= ./tests/parity/...
test-parity: lib host nogpu ## the same cases on NCCL's built-ins and on Keel; needs root. PARITY gives go test's arguments
	NCCL_LIB=$(NCCL) $(GO) test -tags=parity,$(TAGS) -count=1 -parallel=4 -timeout=30m $(PARITY)

test-rxe: lib host ## on Soft-RoCE, in a VM
	RXE_VM_TIMEOUT=600 $(call test_tag,rxe,-p 1 -exec $(CURDIR)/tests/rxe/vm,./tests/conformance)

SANITIZE := -O1 -g -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer
test-sanitize: export CGO_CFLAGS := $(SANITIZE)
test-sanitize: export CGO_LDFLAGS := $(SANITIZE)
test-sanitize: export SIMNIC_CFLAGS := $(SANITIZE)
test-sanitize: export ASAN_OPTIONS := detect_leaks=1
test-sanitize: export LSAN_OPTIONS := suppressions=$(CURDIR)/tests/guest/testdata/leaks.txt:print_suppressions=0
test-sanitize: ## the C code under AddressSanitizer and UBSan
	$(MAKE) lib host OUT=$(OUT)/out/sanitize HOST_CFLAGS='$(SANITIZE)'
	KEEL_BUILD=$(abspath $(OUT))/out/sanitize $(GO_TEST) -count=1 ./tests/guest
	$(GO_TEST) -count=1 ./verbs ./tests/simnic ./tests/conformance

# GCC warns of fences, which the sanitizer ignores. Only the simulated NIC's hidden writes have any.
TSAN := -O1 -g -fsanitize=thread -Wno-tsan
test-tsan: export CGO_CFLAGS := $(TSAN)
test-tsan: export CGO_LDFLAGS := -fsanitize=thread
test-tsan: export SIMNIC_CFLAGS := $(TSAN)
# A Go program skips the exit handler that would turn a report into a status.
test-tsan: export TSAN_OPTIONS := halt_on_error=1:atexit_sleep_ms=0
# The sanitizer of GCC 12 cannot start under the wide address randomisation of newer kernels.
TSAN_TEST := $(GO_TEST) -vet=off -count=1 -short -exec 'setarch -R'
test-tsan: deps ## the C code under ThreadSanitizer
	tests/races/run.sh
	$(MAKE) lib host OUT=$(OUT)/out/tsan HOST_CFLAGS='$(TSAN)'
	KEEL_BUILD=$(abspath $(OUT))/out/tsan $(TSAN_TEST) -run 'Demo|Pinned|ExitWithLive' ./tests/guest
	$(TSAN_TEST) -run 'HasOneOwner|DuringTraffic|UnderTraffic|Teardown|Leaving|Random|Threads' \
	  ./tests/conformance ./tests/faults ./tests/recovery ./tests/simnic

test-mutants: deps ## break the product in one place at a time, and expect a test to fail; MUTANTS selects files
	TAGS=$(TAGS) GO=$(GO) tests/faults/mutate.sh '$(MUTANTS)'

fuzz: deps ## every fuzzer, for FUZZTIME each
	@tests/fuzz.sh $(FUZZTIME) $(GO_TEST)

lint: deps ## golangci-lint, which includes gofmt and go vet
	$(LINTER) run --allow-parallel-runners

include build/install.mk
include build/nccl.mk

clean: ## remove what the build made
	rm -rf build/bin build/deps build/lib build/out

help: ## this list
	@sed -nE 's/^([a-z-]+):.*## (.*)/\1\t\2/p' $(MAKEFILE_LIST) | expand -t 16
