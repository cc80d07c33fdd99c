//! One line of the log, as text or as JSON. Any field may hold a peer's text, so each is cut to a bounded
//! length and escaped here.

use std::{
    fmt::{self, Write},
    time::SystemTime,
};

use pinwise_base::text::printable;
use serde_json::Value;
use tracing::{
    Event, Level,
    field::{Field, Visit},
};

/// The bytes of a field that are kept.
const MAX_FIELD: usize = 600;

/// How the log is written.
#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum)]
pub(crate) enum Format {
    #[default]
    Text,
    Json,
}

#[derive(Clone, Debug)]
pub(super) struct Record {
    pub time: SystemTime,
    pub level: Level,
    pub target: &'static str,
    pub message: String,
    pub fields: Vec<(&'static str, Value)>,
}

impl Record {
    pub(super) fn new(level: Level, target: &'static str, message: impl Into<String>) -> Self {
        Self { time: SystemTime::now(), level, target, message: message.into(), fields: Vec::new() }
    }

    pub(super) fn of(event: &Event<'_>) -> Self {
        let mut record = Self::new(*event.metadata().level(), event.metadata().target(), "");
        event.record(&mut record);
        record
    }

    pub(super) fn with(mut self, name: &'static str, value: impl Into<Value>) -> Self {
        self.fields.push((name, value.into()));
        self
    }

    pub(super) fn text_of(&self, name: &str) -> Option<&str> {
        self.fields.iter().find(|(field, _)| *field == name)?.1.as_str()
    }

    pub(super) fn line(&self, format: Format) -> String {
        let time = humantime::format_rfc3339_millis(self.time);
        match format {
            Format::Text => self.text(time),
            Format::Json => self.json(time),
        }
    }

    fn text(&self, time: impl fmt::Display) -> String {
        let level = match self.level {
            Level::WARN => "warning".into(),
            level => level.as_str().to_lowercase(),
        };
        let mut line = format!("{time} {level}: {}", printable(&self.message));
        let is_plain = |it: char| it.is_ascii_graphic() && !matches!(it, '"' | '=' | '\\');
        for (name, value) in &self.fields {
            line += &match value.as_str() {
                Some(text) if !text.is_empty() && text.chars().all(is_plain) => {
                    format!(" {name}={text}")
                }
                Some(text) => format!(" {name}={text:?}"),
                None => format!(" {name}={value}"),
            };
        }
        line + "\n"
    }

    fn json(&self, time: impl fmt::Display) -> String {
        let level = self.level.as_str().to_lowercase();
        let mut object = format!(r#"{{"time":"{time}","level":"{level}""#);
        let own = [("target", self.target.into()), ("message", self.message.as_str().into())];
        for (name, value) in own.iter().chain(&self.fields) {
            object += &format!(",{}:{value}", Value::from(*name));
        }
        // JSON lets a string hold DEL, C1 controls and marks of direction, on which terminals act.
        let mut line = String::with_capacity(object.len() + 2);
        for character in object.chars() {
            if matches!(character, ' '..='~') || character.escape_debug().len() == 1 {
                line.push(character);
            } else {
                for unit in character.encode_utf16(&mut [0; 2]) {
                    line += &format!("\\u{unit:04x}");
                }
            }
        }
        line + "}\n"
    }

    fn add_text(&mut self, field: &Field, text: fmt::Arguments<'_>) {
        let mut kept = Bounded(String::new());
        if kept.write_fmt(text).is_err() {
            kept.0 += "...";
        }
        if field.name() == "message" {
            self.message = kept.0;
        } else {
            self.fields.push((field.name(), kept.0.into()));
        }
    }
}

/// A string that fails once it is full.
struct Bounded(String);

impl Write for Bounded {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let fits = text.floor_char_boundary(MAX_FIELD - self.0.len());
        self.0 += &text[..fits];
        if fits == text.len() { Ok(()) } else { Err(fmt::Error) }
    }
}

impl Visit for Record {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.add_text(field, format_args!("{value:?}"));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.add_text(field, format_args!("{value}"));
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.fields.push((field.name(), value.into()));
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.fields.push((field.name(), value.into()));
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        self.fields.push((field.name(), value.into()));
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.fields.push((field.name(), value.into()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FORGED: &str =
        "a\" flag=--x\n2027 error: \x1b[2J\x7f\u{9b}\u{202e}\u{2028}\u{e0001} 名\\";

    fn record() -> Record {
        let record = Record::new(Level::WARN, "pinwise_test", "refused a call");
        let record = Record { time: SystemTime::UNIX_EPOCH, ..record };
        record.with("peer", "[::1]:7").with("session", FORGED).with("bytes", 5)
    }

    #[test]
    fn a_peers_text_stays_in_its_field() {
        let expected = concat!(
            "1970-01-01T00:00:00.000Z warning: refused a call peer=[::1]:7 ",
            r#"session="a\" flag=--x\n2027 error: \u{1b}[2J\u{7f}\u{9b}\u{202e}\u{2028}\u{e0001} 名\\""#,
            " bytes=5\n"
        );
        assert_eq!(record().line(Format::Text), expected);

        let line = record().line(Format::Json);
        assert!(line.trim_end().chars().all(|it| matches!(it, ' '..='~' | '名')), "{line}");
        let expected = serde_json::json!({
            "time": "1970-01-01T00:00:00.000Z", "level": "warn", "target": "pinwise_test",
            "message": "refused a call", "peer": "[::1]:7", "session": FORGED, "bytes": 5,
        });
        assert_eq!(serde_json::from_str::<Value>(&line).unwrap(), expected);
    }

    #[test]
    fn a_long_field_is_cut_between_characters() {
        let mut kept = Bounded("a".into());
        kept.write_str(&"名".repeat(MAX_FIELD)).unwrap_err();
        assert_eq!(kept.0.len(), MAX_FIELD - 2);
    }
}
