#!/bin/sh
# conda.sh FILE PACKAGE...
# Installs exactly these conda-forge packages, once, into a cache outside the
# clone, and prints the path of FILE among them.
set -eu
file=$1
shift
prefix=${KEEL_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/keel}/$(echo "$*" | tr ' =' '+-')

if [ ! -e "$prefix/complete" ]; then
  if ! command -v micromamba >/dev/null; then
    echo "conda.sh: micromamba is needed to install $* from conda-forge, and is not on PATH." >&2
    echo "Install it, or name a copy of your own: NCCL_LIB for libnccl.so.2, GOLANGCI_LINT for the linter." >&2
    exit 1
  fi
  echo "Installing $* into $prefix" >&2
  rm -rf "$prefix"
  micromamba create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge --no-deps "$@" >&2
  touch "$prefix/complete"
fi
echo "$prefix/$file"
