//! `--help` under perftest's names. Scripts read it to learn what they may ask for, so it has perftest's
//! form: one line for an option, with `--name=<value>`, and only what this test and host can do.

use clap::{Arg, Command};
use pinwise::gpu::{Gpu, Vendor};
use pinwise_bench::{Test, Verb};

use super::links::program_name;

/// The values of `-c`. NVIDIA's scripts run every one that is listed.
fn connections(test: Test) -> &'static str {
    match test.verb {
        Verb::Send => "RC/UC/UD",
        Verb::Write => "RC/UC",
        Verb::Read | Verb::Atomic => "RC",
    }
}

/// The start of the options for GPUs that this host lacks. A script that sees one goes on to use it.
fn absent_gpus() -> Vec<&'static str> {
    let lacks = |vendor| Gpu::all(vendor).map_or(true, |gpus| gpus.is_empty());
    let vendors = [(Vendor::Cuda, "use_cuda"), (Vendor::Rocm, "use_rocm")];
    vendors.into_iter().filter_map(|(vendor, start)| lacks(vendor).then_some(start)).collect()
}

fn line(test: Test, arg: &Arg, long: &str) -> String {
    let short = arg.get_short().map_or("    ".to_owned(), |short| format!("-{short}, "));
    let mut about = arg.get_help().map(ToString::to_string).unwrap_or_default();
    let words = Vec::from_iter(arg.get_possible_values().iter().map(|it| it.get_name().to_owned()));
    let value = match arg.get_value_names() {
        _ if !arg.get_action().takes_values() => String::new(),
        _ if long == "connection" => {
            about = "The type of connection [default: RC]".into();
            format!("=<{}>", connections(test))
        }
        _ if !words.is_empty() => format!("=<{}>", words.join("/")),
        Some([name]) => format!("=<{}>", name.to_lowercase()),
        _ => "=<value>".into(),
    };
    format!("  {short}--{long}{value}  {about}\n")
}

pub(super) fn text(test: Test, mut command: Command) -> String {
    command.build();
    let name = program_name(test);
    let mut text = format!(
        "Usage:\n  {name}            start a server and wait for connection\n  \
         {name} <host>     connect to server at <host>\n\n\
         This is pinwise {}. It lists the options for a vendor's GPUs where it finds one.\n",
        env!("CARGO_PKG_VERSION")
    );
    let absent = absent_gpus();
    let mut options = Vec::from_iter(command.get_arguments().filter_map(|arg| {
        // perftest's name for it is our alias.
        let long = arg.get_long().map(|long| if long == "device" { "ib-dev" } else { long })?;
        absent.iter().all(|start| !long.starts_with(start)).then_some((arg, long))
    }));
    options.sort_by_key(|(arg, _)| arg.get_help_heading().is_some());
    let mut heading = None;
    for (arg, long) in options {
        let own = arg.get_help_heading().unwrap_or("Options");
        if heading.replace(own) != Some(own) {
            text += &format!("\n{own}:\n");
        }
        text += &line(test, arg, long);
    }
    text
}
