# Installing, packaging, and the checks of both. The Makefile includes this.

PREFIX ?= /usr/local
BINDIR ?= $(PREFIX)/bin
LIBDIR ?= $(PREFIX)/lib
DOCDIR ?= $(PREFIX)/share/doc/keel
NFPM ?= $(GO) run github.com/goreleaser/nfpm/v2/cmd/nfpm@v2.48.0
ARM64_CC ?= aarch64-linux-gnu-gcc

PROMETHEUS = $(or $(PROMTOOL),$(shell build/promtool.sh),$(error no promtool))
STAGE = $(abspath $(OUT))/out/stage

.PHONY: install uninstall package docs test-tools test-install test-arm64 emulated-conformance

# sudo often leaves Go off the PATH; what "make" has built is then installed as it is.
install: $(if $(shell command -v $(firstword $(GO))),all) ## into PREFIX (/usr/local), below DESTDIR if that is set
	install -D -m 755 $(OUT)/bin/keel '$(DESTDIR)$(BINDIR)/keel'
	install -D -m 644 $(LIB) '$(DESTDIR)$(LIBDIR)/$(notdir $(LIB))'
	install -D -m 644 -t '$(DESTDIR)$(DOCDIR)' README.md LICENSE
	umask 022 && cp -R --no-preserve=mode docs deploy '$(DESTDIR)$(DOCDIR)'
	@[ -n '$(DESTDIR)' ] || [ "$$(id -u)" != 0 ] || PATH=$$PATH:/sbin ldconfig

uninstall: ## the reverse
	rm -f '$(DESTDIR)$(BINDIR)/keel' '$(DESTDIR)$(LIBDIR)/$(notdir $(LIB))' '$(DESTDIR)$(DOCDIR)/README.md' '$(DESTDIR)$(DOCDIR)/LICENSE'
	rm -rf '$(DESTDIR)$(DOCDIR)/docs' '$(DESTDIR)$(DOCDIR)/deploy'
	-rmdir '$(DESTDIR)$(DOCDIR)'

package: deps ## deb, rpm and tar for glibc 2.28, in build/out/packages
	rm -rf $(STAGE)
	cc=$$(build/portable-cc.sh $$($(GO) env GOARCH) $(CC)) && export CC="$$cc" && \
	  $(MAKE) install CC="$$cc" OUT=$(OUT)/out/portable DESTDIR=$(STAGE) BINDIR=/bin LIBDIR=/lib DOCDIR=/share/doc/keel
	GO='$(GO)' NFPM='$(NFPM)' build/package.sh $(VERSION) $(STAGE) $(abspath $(OUT))/out/packages

docs: command ## regenerate docs/settings.md
	$(OUT)/bin/keel settings --markdown >docs/settings.md

test-tools: deps ## the command under mpirun, and its metrics, alerts and dashboard under promtool
	PROMTOOL=$(PROMETHEUS) $(call test_tag,tools)

test-install: package ## the packages, and a clone of HEAD by make and CMake, each installed and run; needs root
	NCCL_LIB=$(NCCL) GO='$(GO)' tests/install/run $(abspath $(OUT))/out/packages

test-arm64: ## cross-build, and run the TCP and simulated-NIC suites under qemu-user
	$(MAKE) emulated-conformance GOARCH=arm64 CC=$(ARM64_CC) OUT=$(OUT)/out/arm64

emulated-conformance: all host
	NCCL_SOCKET_IFNAME=lo build/qemu-arm64.sh $(OUT)/bin/keel doctor --local
	build/qemu-arm64.sh env $(DEMO)
	$(GO_TEST) -count=1 -timeout 30m -exec $(CURDIR)/build/qemu-arm64.sh ./tests/conformance
