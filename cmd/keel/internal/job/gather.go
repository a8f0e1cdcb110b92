package job

import (
	"context"
	"encoding/json"
	"fmt"

	"keel/gin"
)

// Gather returns every rank's value, by rank. They travel as JSON, which
// different releases of the command can read of each other.
func Gather[T any](ctx context.Context, g *gin.Group, mine T) ([]T, error) {
	text, err := json.Marshal(mine)
	if err != nil {
		return nil, err
	}
	texts, err := g.Allgather(ctx, text)
	if err != nil {
		return nil, err
	}
	all := make([]T, len(texts))
	for rank, text := range texts {
		if err := json.Unmarshal(text, &all[rank]); err != nil {
			return nil, fmt.Errorf("rank %d is at another step (%w); give every rank the same command and release", rank, err)
		}
	}
	return all, nil
}
