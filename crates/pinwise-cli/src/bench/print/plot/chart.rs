//! Draws one chart as SVG text. It knows nothing of benchmarks, and does no I/O.

use std::error::Error;

use plotters::{element::DashedPathElement, prelude::*};

use super::axis::Axis;

// These stay distinct under the common kinds of colour blindness.
pub(super) const BLUE: RGBColor = RGBColor(0, 114, 178);
pub(super) const SKY: RGBColor = RGBColor(150, 200, 235);
pub(super) const ORANGE: RGBColor = RGBColor(230, 159, 0);
pub(super) const GREEN: RGBColor = RGBColor(0, 158, 115);
pub(super) const RED: RGBColor = RGBColor(190, 50, 30);
pub(super) const GREY: RGBColor = RGBColor(110, 110, 110);
const GRID: RGBColor = RGBColor(228, 228, 228);
const INK: RGBColor = RGBColor(35, 35, 35);

const SIZE: (u32, u32) = (960, 560);
/// Where the title, the legend and the plotting area begin.
const LEFT: i32 = 96;
/// The longest subtitle that fits.
const SUBTITLE_CHARACTERS: usize = 115;

#[derive(Clone, Copy)]
pub(super) enum Mark {
    Line,
    /// A line with a dot at each point.
    Dots,
    Dashes,
    /// A bar up to each point, from this part of its x.
    Bars(f64),
}

pub(super) struct Series {
    name: String,
    colour: RGBColor,
    mark: Mark,
    points: Vec<(f64, f64)>,
}

impl Series {
    pub(super) fn new(
        name: &str,
        colour: RGBColor,
        mark: Mark,
        points: impl IntoIterator<Item = (f64, f64)>,
    ) -> Self {
        Self { name: name.into(), colour, mark, points: points.into_iter().collect() }
    }

    pub(super) fn xs(all: &[Self]) -> impl Iterator<Item = f64> {
        all.iter().flat_map(|series| &series.points).map(|point| point.0)
    }

    pub(super) fn ys(all: &[Self]) -> impl Iterator<Item = f64> {
        all.iter().flat_map(|series| &series.points).map(|point| point.1)
    }
}

pub(super) struct Chart {
    pub title: String,
    pub x: Axis,
    pub y: Axis,
    /// Later ones lie on top.
    pub series: Vec<Series>,
}

fn font(size: u32, colour: &RGBColor) -> TextStyle<'_> {
    ("sans-serif", size).into_font().color(colour)
}

/// The backend escapes markup, but XML has no way to write a control character.
fn printable(text: &str) -> String {
    let allowed = |c: &char| !c.is_control() && !matches!(c, '\u{fffe}' | '\u{ffff}');
    text.chars().filter(allowed).take(SUBTITLE_CHARACTERS).collect()
}

impl Chart {
    pub(super) fn svg(&self, subtitle: &str) -> Result<String, Box<dyn Error>> {
        let mut svg = String::new();
        let page = SVGBackend::with_string(&mut svg, SIZE).into_drawing_area();
        page.fill(&WHITE)?;
        page.draw_text(&self.title, &font(26, &INK), (LEFT, 18))?;
        page.draw_text(&printable(subtitle), &font(16, &GREY), (LEFT, 48))?;

        let mut chart = ChartBuilder::on(&page)
            .margin_top(104)
            .margin_right(36)
            .margin_left(12)
            .margin_bottom(10)
            .x_label_area_size(52)
            .y_label_area_size(LEFT - 12)
            .build_cartesian_2d(self.x.clone(), self.y.clone())?;
        (chart.configure_mesh().x_desc(&self.x.title).y_desc(&self.y.title))
            .bold_line_style(GRID)
            .axis_style(GREY)
            .label_style(font(16, &INK))
            .axis_desc_style(font(18, &INK))
            .draw()?;

        let area = chart.plotting_area();
        let mut legend = LEFT;
        for Series { name, colour, mark, points } in &self.series {
            if points.is_empty() {
                continue;
            }
            let stroke = colour.stroke_width(2);
            let fill = colour.filled();
            match *mark {
                Mark::Line | Mark::Dots => area.draw(&PathElement::new(points.clone(), stroke))?,
                Mark::Dashes => area.draw(&DashedPathElement::new(points.clone(), 7, 4, stroke))?,
                Mark::Bars(from) => points.iter().try_for_each(|&(x, y)| {
                    area.draw(&Rectangle::new([(x * from, y), (x, self.y.range.start)], fill))
                })?,
            }
            if let Mark::Dots = mark {
                points.iter().try_for_each(|&point| area.draw(&Circle::new(point, 3, fill)))?;
            }
            page.draw(&Rectangle::new([(legend, 78), (legend + 12, 90)], fill))?;
            page.draw_text(name, &font(16, &INK), (legend + 18, 78))?;
            legend += 44 + 8 * name.chars().count() as i32;
        }
        page.present()?;
        drop((chart, page));
        Ok(svg)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peers_name_stays_text_and_odd_figures_still_draw() {
        let points = [(0.0, 0.0), (1.0, f64::NAN)];
        let series = vec![Series::new("none", BLUE, Mark::Dots, points)];
        let x = Axis::linear("x", Series::xs(&series));
        let y = Axis::logarithmic("y", Series::ys(&series));
        let chart = Chart { title: "t".into(), x, y, series };
        let svg = chart.svg("<script>&\"\u{1b}[2J\u{ffff}").unwrap();
        let document = roxmltree::Document::parse(&svg).unwrap();
        let mut texts = document.descendants().filter_map(|node| node.text());
        assert!(texts.any(|text| text.trim() == "<script>&\"[2J"), "{svg}");
    }
}
