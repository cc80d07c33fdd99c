//! `--out_json`: perftest's file, which scripts read a line at a time.

use std::{fs::OpenOptions, io::Write, os::unix::fs::OpenOptionsExt, path::Path};

use pinwise::{Result, gpu::Vendor};
use pinwise_bench::{Row, Setup};
use serde_json::json;

use super::{rows::Columns, summary};
use crate::{bench::args::Reporting, output::cannot_write};

fn object(name: &str, members: impl Iterator<Item = (&'static str, String)>) -> String {
    let lines: Vec<_> = members.map(|(key, value)| format!("\"{key}\": {value}")).collect();
    format!("\"{name}\": {{\n{}\n}}", lines.join(",\n"))
}

/// Replaces the file with one of this row.
pub(super) fn write(path: &Path, setup: &Setup, reporting: &Reporting, row: &Row) -> Result<()> {
    let test = ("test", json!(summary::title(&setup.settings).join("_")));
    let entries = summary::entries(setup).into_iter().filter_map(|e| Some((e.key?, e.value)));
    let cuda = summary::ordinal(setup, Vendor::Cuda).map(|number| ("cuda_device", json!(number)));
    let rocm = if summary::ordinal(setup, Vendor::Rocm).is_some() { "ON" } else { "OFF" };
    let accelerators = [("Use_ROCm_memory", json!(rocm)), ("Use_MUSA_memory", json!("OFF"))];
    let info = [test].into_iter().chain(entries).chain(cuda).chain(accelerators);
    let cells = Columns::new(setup, reporting).cells(row).into_iter();
    let text = format!(
        "{{\n{},\n{}\n}}\n",
        object("test_info", info.map(|(key, value)| (key, value.to_string()))),
        object("results", cells.map(|cell| (cell.key, cell.text))),
    );
    let replace = || {
        let mut file =
            OpenOptions::new().write(true).create(true).truncate(false).mode(0o600).open(path)?;
        // Two ends on one host share the default name, and must not mix their texts.
        if file.metadata()?.is_file() {
            let _ = file.lock();
            file.set_len(0)?;
        }
        file.write_all(text.as_bytes())
    };
    replace().map_err(|cause| cannot_write(path, cause))
}
