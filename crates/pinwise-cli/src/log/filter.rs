//! Which events are shown: the defaults, then `RUST_LOG`, then `-v`.

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;

/// The filter for `verbosity` times `-v`, and those directives of `rust_log` that make no sense.
///
/// A directive for one target adds to the defaults. So a `RUST_LOG` that was set for another program does
/// not hide the refusals.
pub(super) fn filter(verbosity: u8, rust_log: &str) -> (Targets, Vec<&str>) {
    let mut level = None;
    let mut named = Vec::new();
    let mut unread = Vec::new();
    for directive in rust_log.split(',').map(str::trim).filter(|it| !it.is_empty()) {
        match respelled(directive).parse::<Targets>() {
            // Spans, fields and patterns are another filter's syntax.
            Ok(parsed) if !directive.contains(['[', '/']) => {
                level = parsed.default_level().or(level);
                named.extend(parsed);
            }
            _ => unread.push(directive),
        }
    }
    let level = match verbosity {
        0 => level,
        1 => level.max(Some(LevelFilter::INFO)),
        2 => level.max(Some(LevelFilter::DEBUG)),
        _ => Some(LevelFilter::TRACE),
    };
    let mut targets = Targets::new().with_default(level.unwrap_or(LevelFilter::WARN));
    // A disk's paths are few and long-lived, and one that goes is news.
    const PATHS: &str = "pinwise_rtrs::server";
    if level.is_none() && !named.iter().any(|(target, _)| PATHS.starts_with(target)) {
        targets = targets.with_target(PATHS, LevelFilter::INFO);
    }
    (targets.with_targets(named), unread)
}

/// `directive` as `tracing` spells it. People write a crate's name with hyphens, and the level `warning` as
/// the log prints it.
fn respelled(directive: &str) -> String {
    let mut directive = directive.replace(' ', "").replace('-', "_");
    let level = directive.rfind('=').map_or(0, |at| at + 1);
    if directive[level..].eq_ignore_ascii_case("warning") {
        directive.replace_range(level.., "warn");
    }
    directive
}

#[cfg(test)]
mod tests {
    use tracing::Level;

    use super::*;

    /// The finest level that is shown of the runtime, and of the RTRS server.
    fn finest(verbosity: u8, rust_log: &str) -> [Option<Level>; 2] {
        let targets = filter(verbosity, rust_log).0;
        let levels = [Level::TRACE, Level::DEBUG, Level::INFO, Level::WARN, Level::ERROR];
        ["pinwise_runtime::log", "pinwise_rtrs::server::driver"]
            .map(|target| levels.into_iter().find(|level| targets.would_enable(target, level)))
    }

    #[test]
    fn the_defaults_the_variable_and_the_flag_add_up() {
        let [error, warn, info, debug, trace] =
            [Level::ERROR, Level::WARN, Level::INFO, Level::DEBUG, Level::TRACE].map(Some);
        for (verbosity, rust_log, expected) in [
            (0, "", [warn, info]),
            (0, "another_program=debug", [warn, info]),
            (0, "pinwise=loud", [warn, info]),
            (0, "off", [None, None]),
            (0, " ERROR, pinwise_runtime = debug,\r", [debug, error]),
            (0, "pinwise=debug", [debug, debug]),
            (0, "pinwise-runtime=debug", [debug, info]),
            (0, "WARNING", [warn, warn]),
            (0, "debug,pinwise-rtrs=warning", [debug, warn]),
            (1, "off", [info, info]),
            (1, "debug", [debug, debug]),
            (2, "pinwise_rtrs=warn", [debug, warn]),
            (9, "", [trace, trace]),
        ] {
            assert_eq!(finest(verbosity, rust_log), expected, "{verbosity} {rust_log:?}");
        }
        assert_eq!(filter(0, "info,a=loud,b[span]=debug").1, ["a=loud", "b[span]=debug"]);
    }
}
