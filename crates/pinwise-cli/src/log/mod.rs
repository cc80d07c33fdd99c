//! The program's log: the libraries' `tracing` events, on standard error.
//!
//! An event passes the `filter`, becomes a `record`, is folded if it `repeats`, and is queued for standard
//! error. Whichever thread emits it waits for nothing but two short locks.

mod filter;
mod record;
mod repeats;

use std::{
    env,
    fmt::Display,
    sync::{LazyLock, Mutex, OnceLock},
    thread,
    time::{Duration, Instant},
};

use pinwise::Error;
use pinwise_base::sync::lock;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::{Layer, layer::Context, prelude::*};

pub(crate) use self::record::Format;
use self::{record::Record, repeats::Repeats};
use crate::output::{self, STDERR};

/// How long repeats are counted before their number is shown.
const PERIOD: Duration = Duration::from_secs(10);
/// The target of the program's own lines.
const PROGRAM: &str = "pinwise";

#[derive(Debug, Default)]
pub(crate) struct Settings {
    /// How many times `-v` was given.
    pub verbosity: u8,
    pub format: Format,
    /// The long options of the command that runs. A limit has the name of the one that sets it.
    pub flags: Vec<String>,
}

static FLAGS: OnceLock<Vec<String>> = OnceLock::new();
static FORMAT: OnceLock<Format> = OnceLock::new();
static FOLDER: LazyLock<Mutex<Folder>> = LazyLock::new(Mutex::default);

#[derive(Default)]
struct Folder {
    repeats: Repeats,
    /// When the present period ends, if one has begun.
    ends: Option<Instant>,
    /// Whether a thread waits to end it.
    has_timer: bool,
    /// The lines that were ever folded.
    folded: u64,
}

impl Folder {
    fn end_period(&mut self) {
        self.ends = None;
        for summary in self.repeats.end_period() {
            STDERR.push(summary.line(format()));
        }
    }
}

/// Shows the counts of repeats when their period ends, even if nothing else is logged by then.
fn await_end_of_period() {
    loop {
        let mut folder = lock(&FOLDER);
        let left = folder.ends.and_then(|ends| ends.checked_duration_since(Instant::now()));
        let Some(left) = left else {
            folder.has_timer = false;
            return folder.end_period();
        };
        drop(folder);
        thread::sleep(left);
    }
}

struct Log;

impl<S: Subscriber> Layer<S> for Log {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut record = Record::of(event);
        if let Some(flag) = record.text_of("limit").and_then(flag_of) {
            record = record.with("flag", flag);
        }

        let mut folder = lock(&FOLDER);
        let now = Instant::now();
        if folder.ends.is_some_and(|ends| ends <= now) {
            folder.end_period();
        }
        folder.ends.get_or_insert(now + PERIOD);
        if let Some(record) = folder.repeats.admit(event.metadata().callsite(), record) {
            drop(folder);
            return STDERR.push(record.line(format()));
        }
        folder.folded += 1;
        if !folder.has_timer {
            // Without a thread, the next event or the program's end shows the count.
            let timer = thread::Builder::new().name("repeats".into()).spawn(await_end_of_period);
            folder.has_timer = timer.is_ok();
        }
    }
}

/// Shows events from now on. The program calls it once.
pub(crate) fn start(Settings { verbosity, format, flags }: Settings) {
    FORMAT.get_or_init(|| format);
    let rust_log = env::var_os("RUST_LOG").unwrap_or_default();
    let rust_log = rust_log.to_string_lossy();
    let (targets, unread) = filter::filter(verbosity, &rust_log);
    FLAGS.get_or_init(|| flags);
    let subscriber = tracing_subscriber::registry().with(Log).with(targets);
    tracing::subscriber::set_global_default(subscriber).expect("the log is started once");
    for directive in unread {
        let text = format!("RUST_LOG's {directive:?} is left out: write LEVEL or TARGET=LEVEL");
        output::remark("warning", text);
    }
    pinwise_ops::stat::add_counter("log_lines_dropped", || STDERR.dropped())
        .and(pinwise_ops::stat::add_counter("log_lines_folded", || lock(&FOLDER).folded))
        .expect("the names are valid");
}

/// Queues the counts of repeats that are still to be shown.
pub(crate) fn finish() {
    lock(&FOLDER).end_period();
}

/// The flag that sets a limit, if the command has one.
fn flag_of(limit: &str) -> Option<String> {
    let name = limit.replace('_', "-");
    FLAGS.get()?.contains(&name).then(|| format!("--{name}"))
}

/// Adds the flag of an error's limit to its help. The libraries know only the limit's name.
pub(crate) fn name_flag(error: Error) -> Error {
    // The rest of the library's help for ERR_CHUNK is for whoever writes the calls.
    if error.limit() == Some("max_message") {
        return error.with_help("ask for less in one call, or raise the server's `--max-message`");
    }
    let Some(flag) = error.limit().and_then(flag_of) else { return error };
    let help = match error.help() {
        Some(help) if help.contains(&flag) => return error,
        Some(help) => format!("{help}, which `{flag}` sets"),
        None => format!("`{flag}` sets that limit"),
    };
    error.with_help(help)
}

fn format() -> Format {
    FORMAT.get().copied().unwrap_or_default()
}

/// The program's own words after a `label`. In a log of JSON they are a record too.
pub(crate) fn remark_line(label: &str, text: impl Display) -> String {
    if format() == Format::Text {
        return format!("{label}: {text:#}\n");
    }
    let (level, text) = match label {
        "error" => (Level::ERROR, format!("{text:#}")),
        "warning" => (Level::WARN, format!("{text:#}")),
        "note" => (Level::INFO, format!("{text:#}")),
        _ => (Level::INFO, format!("{label} {text:#}")),
    };
    let record = match text.split_once("\nhelp: ") {
        Some((message, help)) => Record::new(level, PROGRAM, message).with("help", help),
        None => Record::new(level, PROGRAM, text),
    };
    record.line(Format::Json)
}

/// The line that stands for `count` that were dropped.
pub(crate) fn loss_line(count: u64) -> String {
    let message = "dropped lines of the log, as standard error did not take them";
    Record::new(Level::WARN, PROGRAM, message).with("lines", count).line(format())
}
