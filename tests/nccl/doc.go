// Package nccl tests Keel against a real, unstripped libnccl, named by NCCL_LIB.
// Its tests need the build tag nccl, and no GPU.
package nccl
