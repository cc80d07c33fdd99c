//! An axis with round ticks. One type serves every scale, so that one function draws every chart.

use std::ops::Range;

use pinwise::ByteSize;
use plotters::coord::{
    ranged1d::{KeyPointHint, NoDefaultFormatting, Ranged, ValueFormatter},
    types::RangedCoordf64,
};

const MOST_TICKS: usize = 12;

#[derive(Clone, Copy, PartialEq)]
enum Scale {
    Linear,
    Logarithmic,
    Sizes,
}

#[derive(Clone)]
pub(super) struct Axis {
    pub title: String,
    pub range: Range<f64>,
    scale: Scale,
    ticks: Vec<f64>,
}

/// The least and the greatest of the values above zero.
fn span(values: impl Iterator<Item = f64>) -> (f64, f64) {
    let positive = values.filter(|value| value.is_normal() && *value > 0.0).map(|v| (v, v));
    positive.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))).unwrap_or((1.0, 1.0))
}

impl Axis {
    fn from_zero(title: String, end: f64) -> Self {
        let ticks = RangedCoordf64::from(0.0..end).key_points(MOST_TICKS);
        Self { title, range: 0.0..end, scale: Scale::Linear, ticks }
    }

    pub(super) fn linear(title: &str, values: impl Iterator<Item = f64>) -> Self {
        Self::from_zero(title.into(), span(values).1)
    }

    pub(super) fn with_headroom(self) -> Self {
        Self::from_zero(self.title, self.range.end * 1.08)
    }

    pub(super) fn logarithmic(title: &str, values: impl Iterator<Item = f64>) -> Self {
        let (least, most) = span(values);
        let range = least / 1.3..most * 1.3;
        let decades = range.start.log10().floor() as i32..=range.end.log10().ceil() as i32;
        let ticks = |steps: &[f64]| -> Vec<f64> {
            let all = decades.clone().flat_map(|n| steps.iter().map(move |s| s * 10f64.powi(n)));
            all.filter(|tick| range.contains(tick)).collect()
        };
        let finest_first = [&[1.0, 1.5, 2.0, 3.0, 4.0, 5.0, 7.0][..], &[1.0, 2.0, 5.0]];
        let fitting = finest_first.map(ticks).into_iter().find(|ticks| ticks.len() <= MOST_TICKS);
        let ticks = fitting.unwrap_or_else(|| ticks(&[1.0]));
        Self { title: title.into(), range, scale: Scale::Logarithmic, ticks }
    }

    /// For counts: ticks at whole numbers, and room to see a count of one.
    pub(super) fn counting(mut self) -> Self {
        self.ticks.retain(|tick| tick.fract() == 0.0);
        self.range.start = 0.6;
        self
    }

    pub(super) fn sizes(title: &str, values: impl Iterator<Item = f64>) -> Self {
        let (least, most) = span(values);
        let powers = least.log2() as i32..most.log2() as i32 + 1;
        let step = powers.len().div_ceil(MOST_TICKS);
        let ticks = powers.step_by(step).map(|power| 2f64.powi(power)).collect();
        Self { title: title.into(), range: least / 1.3..most * 1.3, scale: Scale::Sizes, ticks }
    }
}

impl Ranged for Axis {
    type FormatOption = NoDefaultFormatting;
    type ValueType = f64;

    fn map(&self, value: &f64, (from, to): (i32, i32)) -> i32 {
        let Range { start, end } = self.range;
        let place = |value: f64| if self.scale == Scale::Linear { value } else { value.ln() };
        let part = (place(value.clamp(start, end)) - place(start)) / (place(end) - place(start));
        from + (part * f64::from(to - from)).round() as i32
    }

    fn key_points<Hint: KeyPointHint>(&self, hint: Hint) -> Vec<f64> {
        if hint.weight().allow_light_points() { Vec::new() } else { self.ticks.clone() }
    }

    fn range(&self) -> Range<f64> {
        self.range.clone()
    }
}

impl ValueFormatter<f64> for Axis {
    fn format_ext(&self, value: &f64) -> String {
        match self.scale {
            Scale::Sizes => ByteSize(*value as u64).to_string(),
            // The narrower type drops the noise in the last digits.
            _ => (*value as f32).to_string(),
        }
    }
}
