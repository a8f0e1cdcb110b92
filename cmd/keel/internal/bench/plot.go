package bench

import (
	"fmt"
	"image/color"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/dustin/go-humanize"
	"gonum.org/v1/plot"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"

	"keel/internal/errs"
)

func plotFormat(path string) string {
	return strings.ToLower(strings.TrimPrefix(filepath.Ext(path), "."))
}

func checkPlotFormat(path string) error {
	if path != "" && !slices.Contains([]string{"png", "svg", "pdf"}, plotFormat(path)) {
		return fmt.Errorf("--plot %s: the name must end in .png, .svg or .pdf", path)
	}
	return nil
}

// panel draws one figure against size.
func (r *report) panel(label string, figure func(*figures) float64) *plot.Plot {
	const mostTicks = 7
	var points plotter.XYs
	var ticks plot.ConstantTicks
	for i, next := range r.Rows {
		points = append(points, plotter.XY{X: float64(next.Bytes), Y: figure(next.OutOfPlace)})
		if i%(len(r.Rows)/mostTicks+1) == 0 {
			ticks = append(ticks, plot.Tick{Value: float64(next.Bytes), Label: strings.Replace(humanize.IBytes(uint64(next.Bytes)), ".0 ", " ", 1)})
		}
	}
	blue := color.RGBA{0x00, 0x72, 0xb2, 0xff}
	p := plot.New()
	p.Add(plotter.NewGrid(), &plotter.Line{XYs: points, LineStyle: draw.LineStyle{Color: blue, Width: 1.5}},
		&plotter.Scatter{XYs: points, GlyphStyle: draw.GlyphStyle{Color: blue, Radius: 2.5, Shape: draw.CircleGlyph{}}})
	p.Title.Text, p.X.Label.Text, p.Y.Label.Text = r.title(), "Size", label
	p.X.Scale, p.X.Tick.Marker, p.X.Min, p.X.Max = plot.LogScale{}, ticks, p.X.Min/1.5, p.X.Max*1.5
	return p
}

func (r *report) plot(path string) error {
	times := r.panel("Time (µs)", func(f *figures) float64 { return f.Micros })
	times.Y.Scale, times.Y.Tick.Marker = plot.LogScale{}, plot.LogTicks{Prec: -1}
	// Only powers of ten get a label, so the axis begins and ends on one.
	times.Y.Min, times.Y.Max = math.Pow10(int(math.Floor(math.Log10(times.Y.Min)))), math.Pow10(int(math.Floor(math.Log10(times.Y.Max)))+1)
	rates := r.panel("Bus bandwidth (GB/s)", func(f *figures) float64 { return f.BusBW })
	rates.Y.Min, rates.Y.Max = 0, rates.Y.Max*1.1

	canvas, err := draw.NewFormattedCanvas(11*vg.Inch, 4*vg.Inch, plotFormat(path))
	if err != nil {
		return err
	}
	const margin = vg.Inch / 8
	tiles := draw.Tiles{Rows: 1, Cols: 2, PadX: 2 * margin, PadTop: margin, PadBottom: margin, PadLeft: margin, PadRight: margin}
	for i, p := range []*plot.Plot{times, rates} {
		p.Draw(tiles.At(draw.New(canvas), i, 0))
	}
	f, err := os.Create(path)
	if err != nil {
		return fmt.Errorf("saving the plot: %w", err)
	}
	_, err = canvas.WriteTo(f)
	return errs.Join(err, f.Close())
}
