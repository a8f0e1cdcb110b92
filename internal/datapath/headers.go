package datapath

import "embed"

// Headers holds this package's C headers, which the plugin includes too. Go's build
// cache ignores headers outside a package's own directory. Embedding them here makes
// every package that imports this one rebuild when they change.
//
//go:embed *.h
var Headers embed.FS
