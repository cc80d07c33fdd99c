//! `--json`: one document, however the run ends. An endless run's is printed a result at a time.

use std::{ffi::OsString, mem};

use pinwise::Error;
use pinwise_bench::{Length, Row, Setup, Test};
use serde_json::{Value, json};

use super::report::{Ending, Report};
use crate::output::print;

pub(super) struct Json {
    /// The text that is not printed yet, inside the list of results.
    pending: String,
    has_results: bool,
}

/// An object's members, without its braces.
fn members(object: &Value) -> String {
    let text = object.to_string();
    text[1..text.len() - 1].to_owned()
}

impl Json {
    pub(super) fn new(test: Test) -> Self {
        Self::after(&json!({ "test": test }))
    }

    fn after(head: &Value) -> Self {
        Self { pending: format!("{{{},\"results\":[", members(head)), has_results: false }
    }
}

/// Prints the document of a command line that was refused, if that asked for JSON.
pub(in crate::bench) fn refusal(words: &[OsString], error: &Error) {
    if words.iter().any(|word| word == "--json") {
        let ending = Ending { error: Some(error), cut_short: false, notes: &[] };
        Json::after(&json!({ "test": null })).finish(None, &ending);
    }
}

impl Report for Json {
    fn connected(&mut self, setup: &Setup) {
        *self = Self::after(&json!({
            "test": setup.settings.test,
            "role": setup.role,
            "version": env!("CARGO_PKG_VERSION"),
            "host": setup.host,
            "device": setup.device,
            "port": setup.settings.device_port,
            "transport": setup.transport.to_string(),
            "link": setup.link.to_string(),
            "software": setup.is_software,
            "gid": setup.gid.as_ref().map(crate::devices::gid_json),
            "gid_reason": setup.gid_reason,
            "second_gid": setup.second_gid.as_ref().map(crate::devices::gid_json),
            "huge_page_size": setup.huge_page_size,
            "gpu": setup.gpu.map(|(gpu, path)| json!({
                "vendor": gpu.vendor().to_string(),
                "ordinal": gpu.ordinal(),
                "name": gpu.name(),
                "bus_id": gpu.bus_id(),
                "path": path.to_string(),
            })),
            "mtu": setup.mtu.bytes(),
            "inline": setup.inline,
            "outstanding_reads": setup.reads,
            "relaxed_ordering": setup.settings.relaxed_ordering(),
            "cores": setup.cores,
            "numa_node": setup.numa_node,
            "cycles_per_second": setup.cycles_per_second,
            "peer": {
                "address": setup.peer,
                "program": setup.peer_program,
                "host": setup.peer_host,
                "device": setup.peer_device,
            },
            "settings": setup.settings,
        }));
    }

    fn measured(&mut self, setup: &Setup, row: &Row) {
        if mem::replace(&mut self.has_results, true) {
            self.pending.push(',');
        }
        self.pending += &serde_json::to_string(row).expect("a row's keys are strings");
        if let Length::Endless { .. } = setup.settings.length {
            print(&(mem::take(&mut self.pending) + "\n"));
        }
    }

    fn finish(&mut self, _: Option<&Setup>, ending: &Ending<'_>) {
        let error = ending.error.map(|e| json!({ "message": e.to_string(), "help": e.help() }));
        let tail = json!({ "error": error, "cut_short": ending.cut_short, "notes": ending.notes });
        print(&format!("{}],{}}}\n", self.pending, members(&tail)));
    }
}

/// Why a command line does not parse, without the usage that follows.
pub(in crate::bench) fn usage_cause(error: &clap::Error) -> Error {
    let text = error.to_string();
    let cause = text.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ");
    Error::invalid_input(cause)
}

/// As [`refusal`], for a command line that does not parse.
pub(crate) fn usage_error(words: &[OsString], error: &clap::Error) {
    refusal(words, &usage_cause(error));
}
