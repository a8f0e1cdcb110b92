# For package.sh, which sets the variables and runs nfpm in the staged tree.
name: keel
version: ${KEEL_VERSION}
version_schema: none
arch: ${KEEL_ARCH}
platform: linux
section: net
priority: optional
maintainer: The Keel authors
license: Apache-2.0
description: |
  NCCL network plugin for InfiniBand, RoCE and TCP
  Carries NCCL's two-sided and one-sided traffic when NCCL_NET_PLUGIN=keel is set.
  The keel command checks, measures and watches that network.
contents:
  - {src: bin/keel, dst: /usr/bin/keel}
  - {src: lib/libnccl-net-keel.so, dst: /usr/lib/libnccl-net-keel.so, packager: deb}
  - {src: lib/libnccl-net-keel.so, dst: /usr/lib64/libnccl-net-keel.so, packager: rpm}
  - {src: share/doc/keel, dst: /usr/share/doc/keel, type: tree}
scripts:
  postinstall: ldconfig.sh
  postremove: ldconfig.sh
# libibverbs is opened at run time, and TCP works without it.
overrides:
  deb:
    depends: ["libc6 (>= ${KEEL_GLIBC})", libgcc-s1]
    recommends: [libibverbs1, ibverbs-providers]
  rpm:
    depends: ["glibc >= ${KEEL_GLIBC}", "libgcc_s.so.1()(64bit)"]
    recommends: [libibverbs]
