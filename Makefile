# Keel. "make" builds the plugin and the command; "make help" lists the rest.

GO ?= go
VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo devel)
FUZZTIME ?= 3s
export CGO_ENABLED := 1

OUT ?= build
LIB := $(OUT)/lib/libnccl-net-keel.so
HOST := $(OUT)/bin/keel-host
GO_LDFLAGS := -X keel/internal/version.Release=$(VERSION)
GO_BUILD := $(GO) build -trimpath -buildvcs=false

# Expanded only by the recipes that need them, since each may download.
NCCL = $(or $(NCCL_LIB),$(shell build/conda.sh lib/libnccl.so.2 nccl=2.32.3.1 libstdcxx libgcc),$(error no libnccl.so.2))
LINTER = $(or $(GOLANGCI_LINT),$(shell build/conda.sh bin/golangci-lint golangci-lint=2.12.2),$(error no linter))

# The packages that have tests under a build tag.
tagged = $(shell grep -rlE --include='*_test.go' '^//go:build [^!]*\<$(1)\>' . | xargs -r dirname | sort -u)
test_tag = $(if $(call tagged,$(1)),$(GO) test -count=1 -tags $(1) $(call tagged,$(1)))

# Go decides what is stale, so its outputs are always asked for.
.PHONY: all lib host deps bench test test-nccl test-netns fuzz lint clean help
.DELETE_ON_ERROR:

all: lib ## the plugin

deps:
	@build/deps.sh

lib: deps
ifneq ($(wildcard plugin/lib),)
	$(GO_BUILD) -buildmode=c-shared -o $(LIB) \
	  -ldflags '$(GO_LDFLAGS) -extldflags -Wl,--version-script=$(CURDIR)/build/exports.map' ./plugin/lib
	@rm -f $(LIB:.so=.h)
endif

host:
	tests/host/build.sh $(OUT)/bin

bench: lib host ## Keel beside NCCL's built-ins; BENCH='-rows REGEXP -rounds N' selects
	$(GO_BUILD) -o $(OUT)/bin/keel-compare ./tests/bench
	NCCL_LIB=$(NCCL) $(OUT)/bin/keel-compare -build $(OUT) -out $(OUT)/out $(BENCH)

test: deps ## every test that needs no root, VM or GPU
	$(GO) test -race ./...

test-nccl: lib ## against a real libnccl: NCCL_LIB, or conda-forge's
	$(if $(call tagged,nccl),NCCL_LIB=$(NCCL) $(call test_tag,nccl))

test-netns: lib ## across network namespaces; needs root
	$(call test_tag,netns)

fuzz: deps ## every fuzzer, for FUZZTIME each
	@grep -roE --include='*_test.go' '^func Fuzz\w+' . | sed 's/:func / /' | while read -r file name; do \
	  echo "$$name"; \
	  $(GO) test -run '^$$' -fuzz "^$$name$$" -fuzztime $(FUZZTIME) "$$(dirname "$$file")" || exit; \
	done

lint: deps ## gofmt, go vet and golangci-lint
	$(LINTER) run

clean: ## remove what the build made
	rm -rf build/bin build/deps build/lib build/out

help: ## this list
	@sed -nE 's/^([a-z-]+):.*## (.*)/\1\t\2/p' Makefile | expand -t 16
