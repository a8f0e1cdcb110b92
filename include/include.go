// Package include holds the C declarations of NCCL's plugin ABI.
//
// Go's build cache ignores headers outside a package's own directory. Embedding
// them here makes every package that imports this one rebuild when they change.
package include

import "embed"

// Headers holds nccl_types.h, nccl_net.h, nccl_gin.h and nccl_rma.h.
//
//go:embed *.h
var Headers embed.FS
