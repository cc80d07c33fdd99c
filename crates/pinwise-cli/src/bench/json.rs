//! `--json`: one document on one line, or one for each row of an endless run.

use pinwise_bench::{Length, Row, Settings, Setup};
use serde_json::{Value, json};

use super::Report;
use crate::output::print;

pub(super) struct Json<'a> {
    settings: &'a Settings,
    document: Value,
    rows: Vec<Row>,
}

impl<'a> Json<'a> {
    pub(super) fn new(settings: &'a Settings) -> Self {
        Self { settings, document: json!({}), rows: Vec::new() }
    }
}

impl Report for Json<'_> {
    fn waiting(&mut self) {}

    fn connected(&mut self, setup: &Setup) {
        self.document = json!({
            "test": self.settings.test,
            "role": setup.role,
            "device": setup.device,
            "port": self.settings.device_port,
            "transport": setup.transport.to_string(),
            "link": setup.link.to_string(),
            "gid": setup.gid.as_ref().map(crate::devices::gid_json),
            "mtu": setup.mtu.bytes(),
            "inline": setup.inline,
            "outstanding_reads": setup.reads,
            "relaxed_ordering": self.settings.relaxed_ordering(),
            "peer": {
                "address": setup.peer,
                "program": setup.peer_program,
                "device": setup.peer_device,
            },
            "settings": self.settings,
        });
    }

    fn measured(&mut self, row: &Row) {
        self.rows.push(row.clone());
        if let Length::Endless { .. } = self.settings.length {
            self.finish();
        }
    }

    fn finish(&mut self) {
        self.document["results"] = json!(std::mem::take(&mut self.rows));
        print(&format!("{}\n", self.document));
    }
}
