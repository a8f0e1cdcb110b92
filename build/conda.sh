#!/bin/sh
# conda.sh [--with-dependencies] FILE PACKAGE...
# Installs these conda-forge packages, and by default no others, once, into a cache
# outside the clone, and prints the path of FILE among them.
set -eu
dependencies=--no-deps
if [ "$1" = --with-dependencies ]; then
  dependencies=
  shift
fi
file=$1
shift
prefix=${KEEL_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/keel}/$(echo "$*" | tr ' =' '+-')

if [ ! -e "$prefix/complete" ]; then
  if ! command -v micromamba >/dev/null; then
    echo "conda.sh: install micromamba, which fetches $* from conda-forge. (NCCL_LIB and GOLANGCI_LINT name copies of your own.)" >&2
    exit 1
  fi
  echo "Installing $* into $prefix" >&2
  rm -rf "$prefix"
  micromamba create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge $dependencies "$@" >&2
  touch "$prefix/complete"
fi
echo "$prefix/$file"
