#!/bin/sh
# portable-cc.sh GOARCH CC...
# Prints a compiler command that builds for glibc 2.28, that of RHEL 8 and manylinux_2_28. Without
# micromamba, which fetches that glibc, it says so and prints CC as it is.
set -eu
case $1 in
arm64) platform=aarch64 machine=aarch64 ;;
*) platform=64 machine=x86_64 ;;
esac
shift
if ! sysroot=$("$(dirname "$0")/conda.sh" "$machine-conda-linux-gnu/sysroot" "sysroot_linux-$platform=2.28" "kernel-headers_linux-$platform=4.18.0"); then
  # With micromamba, a failed download must not quietly yield packages that older systems refuse.
  ! command -v micromamba >/dev/null || exit 1
  echo "Without micromamba the packages are built for this host's glibc, and not for 2.28." >&2
  echo "$*"
  exit
fi

# The verbs headers are not part of glibc, and need newer kernel headers for RDMA than the sysroot has.
verbs=$sysroot/../verbs
mkdir -p "$verbs"
for header in infiniband/verbs.h rdma/ib_user_verbs.h; do
  found=$(echo "#include <$header>" | "$@" -I"$(dirname "$0")/deps/include" -M -x c - | grep -o "[^ ]*/$header" | head -1)
  cp -R "$(dirname "$found")" "$verbs"
done

# -B and -L come before the directories that the compiler finds beside itself, which hold the host's glibc.
# The host's libgcc_s needs that glibc too, but the one on the target system will not.
echo "$* --sysroot=$sysroot -isystem $verbs -B$sysroot/usr/lib64 -L$sysroot/usr/lib64 -L$sysroot/lib64 -Wl,--allow-shlib-undefined"
