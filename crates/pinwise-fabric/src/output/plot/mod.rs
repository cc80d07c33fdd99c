//! The heat maps, as SVG: one of bandwidth and one of latency. Each has senders down and receivers across, then a
//! column for each rail, and the findings beside their rows.

mod grid;

use pinwise_base::text::printable;
use plotters::{
    prelude::*,
    style::text_anchor::{HPos, Pos, VPos},
};

use self::grid::{Cell, Grid, Metric};
use super::{conclusion, headline, host_name, scale};
use crate::rules::{Reason, Report, Scope, Status, wording::three_digits};

const INK: RGBColor = RGBColor(35, 35, 35);
const GREY: RGBColor = RGBColor(110, 110, 110);
const ALARM: RGBColor = RGBColor(178, 24, 43);
const UNTESTED: RGBColor = RGBColor(246, 246, 246);
const GONE: RGBColor = RGBColor(140, 140, 140);
const FAILURES: [(Status, &str, &str, RGBColor); 3] = [
    (Status::Unreachable, "X", "unreachable", RGBColor(20, 20, 20)),
    (Status::Mtu, "M", "MTU", RGBColor(118, 42, 131)),
    (Status::WrongBytes, "W", "wrong bytes", RGBColor(230, 40, 170)),
];
/// The colour from each merit up. Blue and orange stay distinct under the common kinds of colour blindness.
const BANDWIDTHS: [(f32, &str, RGBColor); 6] = [
    (1.1, "over 110%", RGBColor(140, 190, 222)),
    (0.9, "90-110%", RGBColor(205, 226, 240)),
    (0.75, "75-90%", RGBColor(254, 224, 160)),
    (0.6, "60-75%", RGBColor(250, 170, 90)),
    (0.3, "30-60%", RGBColor(220, 85, 45)),
    (0.0, "under 30%", RGBColor(150, 15, 30)),
];
const LATENCIES: [(f32, &str, RGBColor); 6] = [
    (1.0 / 0.75, "under 0.75x", BANDWIDTHS[0].2),
    (1.0 / 1.5, "normal", BANDWIDTHS[1].2),
    (1.0 / 2.0, "1.5-2x", BANDWIDTHS[2].2),
    (1.0 / 3.0, "2-3x", BANDWIDTHS[3].2),
    (1.0 / 10.0, "3-10x", BANDWIDTHS[4].2),
    (0.0, "over 10x", BANDWIDTHS[5].2),
];

const MARGIN: i32 = 20;
/// The width that a character of a label may take.
const CHARACTER: i32 = 7;
const NAME_CHARACTERS: usize = 24;
const FINDING_CHARACTERS: usize = 64;
/// A cell of this size has room for a figure.
const ROOMY: i32 = 34;
const MOST_RAILS: usize = 32;

type Drawn = Result<(), DrawingAreaErrorKind<std::io::Error>>;

/// The heat maps of a report, as an SVG image. Its size does not grow past that of 64 hosts.
pub fn plot(report: &Report) -> std::io::Result<String> {
    let mut svg = String::new();
    draw(report, &mut svg).map_err(std::io::Error::other)?;
    Ok(svg)
}

fn draw(report: &Report, svg: &mut String) -> Drawn {
    let bandwidths = Grid::new(report, Metric::Bandwidth);
    let latencies = Grid::new(report, Metric::Latency);
    let rows = rows(report, bandwidths.hosts_per_row);
    let rails: Vec<String> = report.rails().take(MOST_RAILS).map(label).collect();

    let cell = (832 / rows.len().max(1) as i32).clamp(13, 48);
    let half_rail = (cell / 2).max(11);
    let names = text_width(rows.iter().map(|row| &row.name).chain(&rails)) + 8;
    let left = MARGIN + names;
    let side = cell * rows.len() as i32;
    let rails_left = left + side + 24;
    let findings_left = rails_left + (2 * half_rail + 4) * rails.len() as i32 + 6;
    let width = findings_left + text_width(rows.iter().map(|row| &row.findings)) + MARGIN;
    let panel_height = 76 + names + side + 36;
    let size = (width.max(1040) as u32, (76 + 2 * panel_height) as u32);

    let area = SVGBackend::with_string(svg, size).into_drawing_area();
    area.fill(&WHITE)?;
    let canvas = Canvas { area, rows, rails, cell, half_rail, left, rails_left, findings_left };
    let colour = if report.healthy() { INK } else { ALARM };
    let title = format!("Fabric test: {}", conclusion(report));
    canvas.text(&title, (MARGIN, 28), 24, colour, HPos::Left)?;
    canvas.text(&scale(report), (MARGIN, 54), 14, GREY, HPos::Left)?;
    for (index, (metric, grid)) in
        (0..).zip([(Metric::Bandwidth, bandwidths), (Metric::Latency, latencies)])
    {
        let top = 76 + index * panel_height;
        let unit = unit(metric, report);
        canvas.heading(metric, &grid, unit.0, top)?;
        canvas.maps(metric, &grid, unit.1, top + 76 + names)?;
    }
    canvas.area.present()
}

/// The unit of the figures in cells, and what turns a measurement into it.
fn unit(metric: Metric, report: &Report) -> (&'static str, f32) {
    let is_fast = report.likes.iter().any(|like| like.median_bytes_per_second >= 125e6);
    match metric {
        Metric::Latency => ("µs", 1.0),
        Metric::Bandwidth if is_fast => ("Gb/s", 8e-9),
        Metric::Bandwidth => ("Mb/s", 8e-6),
    }
}

struct Row {
    /// That of its first host.
    name: String,
    findings: String,
}

fn rows(report: &Report, hosts_per_row: usize) -> Vec<Row> {
    let mut findings = vec![Vec::new(); report.hosts().len().div_ceil(hosts_per_row)];
    for finding in &report.findings {
        let mut last_row = None;
        for (index, suspect) in finding.suspects.iter().enumerate() {
            let row = suspect.rank as usize / hosts_per_row;
            if last_row.replace(row) == Some(row) {
                continue;
            }
            let mut words = Vec::new();
            if hosts_per_row > 1 && finding.scope != Scope::Rail {
                words.push(label(&host_name(report, suspect.rank)));
            }
            if finding.scope == Scope::Group && hosts_per_row > 1 {
                words.push("and others".into());
            }
            if report.rails().len() > 1 || finding.reason == Reason::MissingCard {
                words.extend(suspect.device.as_deref().map(label));
            }
            words.push(headline(finding));
            if finding.scope == Scope::Pair {
                let peer = finding.suspects[1 - index].rank;
                words.push(format!("with {}", label(&host_name(report, peer))));
            }
            findings[row].push(words.join(" "));
        }
    }
    let rows = findings.into_iter().enumerate().map(|(row, findings)| Row {
        name: label(&host_name(report, (row * hosts_per_row) as u32)),
        findings: summary(&findings),
    });
    rows.collect()
}

/// As many of `findings` as fit on a line, and the number of the rest.
fn summary(findings: &[String]) -> String {
    let mut text = String::new();
    for (index, finding) in findings.iter().enumerate() {
        if index > 0 && text.len() + finding.len() > FINDING_CHARACTERS {
            return format!("{text}; {} more", findings.len() - index);
        }
        text += if index > 0 { "; " } else { "" };
        text += finding;
    }
    text
}

/// A name without what XML forbids. A long one loses its middle, since names differ at either end.
fn label(name: &str) -> String {
    let characters: Vec<char> = printable(name).chars().collect();
    if characters.len() <= NAME_CHARACTERS {
        return characters.into_iter().collect();
    }
    let half = NAME_CHARACTERS / 2;
    characters[..half]
        .iter()
        .chain(&['…'])
        .chain(&characters[characters.len() + 1 - half..])
        .collect()
}

fn text_width<'a>(texts: impl Iterator<Item = &'a String>) -> i32 {
    texts.map(|text| text.chars().count() as i32 * CHARACTER).max().unwrap_or(0)
}

fn steps(metric: Metric) -> [(f32, &'static str, RGBColor); 6] {
    match metric {
        Metric::Bandwidth => BANDWIDTHS,
        Metric::Latency => LATENCIES,
    }
}

struct Canvas<'a> {
    area: DrawingArea<SVGBackend<'a>, plotters::coord::Shift>,
    rows: Vec<Row>,
    rails: Vec<String>,
    /// The side of a cell, and the width of one direction of a rail.
    cell: i32,
    half_rail: i32,
    /// Where the map of pairs, the rails and the findings begin.
    left: i32,
    rails_left: i32,
    findings_left: i32,
}

impl Canvas<'_> {
    fn text(&self, text: &str, at: (i32, i32), size: u32, colour: RGBColor, anchor: HPos) -> Drawn {
        self.area.draw_text(text, &style(size, colour).pos(Pos::new(anchor, VPos::Center)), at)
    }

    /// Text that reads upwards from `at`.
    fn upright(&self, text: &str, at: (i32, i32), colour: RGBColor) -> Drawn {
        let style = style(11, colour).transform(FontTransform::Rotate270);
        self.area.draw_text(text, &style.pos(Pos::new(HPos::Left, VPos::Center)), at)
    }

    fn block(&self, (x, y): (i32, i32), (width, height): (i32, i32), colour: RGBColor) -> Drawn {
        self.area.draw(&Rectangle::new([(x, y), (x + width, y + height)], colour.filled()))
    }

    fn heading(&self, metric: Metric, grid: &Grid, unit: &str, top: i32) -> Drawn {
        let mut title = format!("{metric:?}");
        if self.cell >= ROOMY {
            title += &format!(" in {unit}");
        }
        title += ", coloured against the median of like links";
        self.text(&title, (MARGIN, top + 12), 16, INK, HPos::Left)?;
        let mut guide = String::from("From each row to each column, on its worst rail. ");
        if grid.hosts_per_row > 1 {
            guide += &format!(
                "A row is the worst of {} hosts, from the one named. ",
                grid.hosts_per_row
            );
        }
        guide += "On the right, each card at its best: sending, then receiving.";
        self.text(&guide, (MARGIN, top + 33), 12, GREY, HPos::Left)?;

        let figures = steps(metric).map(|(_, name, colour)| (name, colour));
        let failures = FAILURES.map(|(_, _, name, colour)| (name, colour));
        let others = [("down or lost", GONE), ("untested", UNTESTED)];
        let mut x = MARGIN;
        for (name, colour) in figures.into_iter().chain(failures).chain(others) {
            self.block((x, top + 49), (13, 13), colour)?;
            self.text(name, (x + 17, top + 56), 11, INK, HPos::Left)?;
            x += 26 + name.len() as i32 * CHARACTER;
        }
        Ok(())
    }

    fn maps(&self, metric: Metric, grid: &Grid, factor: f32, top: i32) -> Drawn {
        let size = self.cell;
        let rail_left = |rail: i32| self.rails_left + rail * (2 * self.half_rail + 4);
        let side = size * self.rows.len() as i32;
        self.block((self.left, top), (side, side), UNTESTED)?;
        for (rail, name) in (0..).zip(&self.rails) {
            self.upright(name, (rail_left(rail) + self.half_rail, top - 6), INK)?;
        }
        for (index, row) in self.rows.iter().enumerate() {
            let offset = index as i32 * size;
            let y = top + offset;
            let middle = y + size / 2;
            // A block goes by the name of its first host, which may be a good one.
            let is_culprit = grid.hosts_per_row == 1 && !row.findings.is_empty();
            let colour = if is_culprit { ALARM } else { INK };
            self.text(&row.name, (self.left - 6, middle), 11, colour, HPos::Right)?;
            self.upright(&row.name, (self.left + offset + size / 2, top - 6), colour)?;
            if !row.findings.is_empty() {
                self.text(&row.findings, (self.findings_left, middle), 11, ALARM, HPos::Left)?;
            }
            for (column, &cell) in (0..).zip(&grid.pairs[index]) {
                if cell != Cell::Untested {
                    self.cell(metric, cell, factor, (self.left + column * size, y), size)?;
                }
            }
            for (rail, sides) in (0..).zip(grid.cards[index].iter().take(MOST_RAILS)) {
                for (side, &cell) in (0..).zip(sides) {
                    let x = rail_left(rail) + side * self.half_rail;
                    self.cell(metric, cell, factor, (x, y), self.half_rail)?;
                }
            }
        }
        Ok(())
    }

    fn cell(&self, metric: Metric, cell: Cell, factor: f32, at: (i32, i32), width: i32) -> Drawn {
        let (colour, text) = match cell {
            Cell::Untested => (UNTESTED, None),
            Cell::Gone => (GONE, None),
            Cell::Failed(status) => {
                let failure = FAILURES.into_iter().find(|it| it.0 == status).unwrap_or(FAILURES[0]);
                (failure.3, Some(failure.1.into()))
            }
            Cell::Figure { merit, value } => {
                let step = steps(metric).into_iter().find(|step| merit >= step.0);
                let figure = (width >= ROOMY).then(|| three_digits((value * factor).into()));
                (step.map_or(UNTESTED, |step| step.2), figure)
            }
        };
        self.block(at, (width - 1, self.cell - 1), colour)?;
        let Some(text) = text else { return Ok(()) };
        let is_dark = colour.1 < 128;
        let centre = (at.0 + width / 2, at.1 + self.cell / 2);
        let size = if width >= ROOMY { 12 } else { 9 };
        self.text(&text, centre, size, if is_dark { WHITE } else { INK }, HPos::Center)
    }
}

fn style(pixels: u32, colour: RGBColor) -> TextStyle<'static> {
    // plotters writes a size of 1.24 as one pixel.
    ("sans-serif", f64::from(pixels) * 1.24).into_font().color(&colour)
}
