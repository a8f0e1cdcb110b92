#!/bin/sh
# build.sh OUTDIR
# Builds the stand-in for CUDA and nccl-job, against headers from conda-forge.
set -eu
[ $# -eq 1 ] || { echo "usage: $0 OUTDIR" >&2; exit 2; }
here=$(cd "$(dirname "$0")" && pwd)
conda=$here/../../build/conda.sh

command -v "${CXX:-g++}" >/dev/null || { echo "build.sh: install g++, which compiles the stand-in for CUDA." >&2; exit 1; }
cuda=$("$conda" targets/x86_64-linux/include cuda-cudart-dev_linux-64=12.9 cuda-crt-dev_linux-64=12.9 cuda-cccl_linux-64=12.9 cuda-nvml-dev=12.9)
nccl=$("$conda" . nccl=2.32.3.1 libstdcxx libgcc)
mkdir -p "$1"
MAKEFLAGS= exec make -s -j "$(nproc)" -f "$here/rig.mk" -C "$1" SOURCE="$here" CUDA_INCLUDE="$cuda" NCCL_PREFIX="$nccl"
