package main

import (
	"errors"
	"image/color"
	"path/filepath"
	"slices"
	"strings"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"
)

var (
	keelColor   = color.RGBA{0x00, 0x72, 0xb2, 0xff}
	baseColor   = color.Gray{0x80}
	missedColor = color.RGBA{0xd5, 0x5e, 0x00, 0xff}
)

func drawPlots(dir string, results []result) error {
	err := drawRatios(filepath.Join(dir, "ratios.png"), results)
	for name, points := range curves(results) {
		file := strings.NewReplacer(",", "", " ", "-").Replace(strings.ToLower(name)) + ".png"
		err = errors.Join(err, drawCurve(filepath.Join(dir, file), name, points))
	}
	return err
}

func line(points plotter.XYs, c color.Color) *plotter.Line {
	return &plotter.Line{XYs: points, LineStyle: draw.LineStyle{Color: c, Width: vg.Points(1.5)}}
}

func dots(points plotter.XYs, c color.Color) *plotter.Scatter {
	return &plotter.Scatter{XYs: points, GlyphStyle: draw.GlyphStyle{Color: c, Radius: vg.Points(3), Shape: draw.CircleGlyph{}}}
}

// logarithmic gives an axis some room, and ticks at 1, 2 and 5 times the powers of ten.
func logarithmic(axis *plot.Axis) {
	axis.Scale, axis.Min, axis.Max = plot.LogScale{}, axis.Min/1.3, axis.Max*1.3
	steps := []float64{1, 2, 5}
	if axis.Max > 1000*axis.Min {
		steps = steps[:1]
	}
	var ticks plot.ConstantTicks
	for decade := 1e-4; decade < axis.Max; decade *= 10 {
		for _, step := range steps {
			if value := step * decade; axis.Min <= value && value <= axis.Max {
				ticks = append(ticks, plot.Tick{Value: value, Label: number(value)})
			}
		}
	}
	axis.Tick.Marker = ticks
}

// drawRatios shows every comparison on one scale, on which the right is always better.
func drawRatios(path string, results []result) error {
	results = slices.DeleteFunc(slices.Clone(results), func(r result) bool { return r.failed || r.ratio.low <= 0 })
	if len(results) == 0 {
		return nil
	}
	slices.Reverse(results)
	p := plot.New()
	p.X.Label.Text = "Times better than the baseline: median and quartiles. Orange missed its target."
	p.Add(plotter.NewGrid(), line(plotter.XYs{{X: 1, Y: -1}, {X: 1, Y: float64(len(results))}}, baseColor))
	var names []string
	for i, r := range results {
		at := func(ratio float64) plotter.XY {
			if !r.higherIsBetter() {
				ratio = 1 / ratio
			}
			return plotter.XY{X: ratio, Y: float64(i)}
		}
		c := keelColor
		if r.target.met != nil && !r.target.met(r) {
			c = missedColor
		}
		p.Add(line(plotter.XYs{at(r.ratio.low), at(r.ratio.high)}, c), dots(plotter.XYs{at(r.ratio.median)}, c))
		names = append(names, r.title())
	}
	p.NominalY(names...)
	logarithmic(&p.X)
	return p.Save(11*vg.Inch, vg.Inch+vg.Length(len(results))*vg.Inch/5, path)
}

func drawCurve(path, name string, results []result) error {
	var ours, theirs plotter.XYs
	var ticks plot.ConstantTicks
	for _, r := range results {
		ticks = append(ticks, plot.Tick{Value: r.x, Label: number(r.x)})
		if r.ours.median > 0 {
			ours = append(ours, plotter.XY{X: r.x, Y: r.ours.median})
		}
		if r.theirs.median > 0 {
			theirs = append(theirs, plotter.XY{X: r.x, Y: r.theirs.median})
		}
	}
	if len(ours) < 2 {
		return nil
	}
	p := plot.New()
	p.Title.Text, p.Y.Label.Text = name, results[0].unit
	p.Add(plotter.NewGrid(), line(theirs, baseColor), dots(theirs, baseColor), line(ours, keelColor), dots(ours, keelColor))
	p.Legend.Add("Keel", dots(nil, keelColor))
	p.Legend.Add("Built-in", dots(nil, baseColor))
	logarithmic(&p.X)
	logarithmic(&p.Y)
	p.X.Tick.Marker = ticks
	return p.Save(6*vg.Inch, 4*vg.Inch, path)
}
