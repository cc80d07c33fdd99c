//! Holds the README and the manual to the parser.

use std::fs;

use clap::{CommandFactory, error::ErrorKind};
use pinwise_docs::{Page, commands, files, root};

use super::Cli;
use crate::bench;

/// The words of this program's own command line, if the command is one of its names.
fn as_pinwise(mut words: Vec<String>) -> Option<Vec<String>> {
    let name = words.first()?.clone();
    if let Some(test) = name.strip_prefix("ib_").filter(|_| words.len() > 1) {
        words.splice(..1, ["pinwise".into(), "bench".into(), test.replace('_', "-")]);
    } else if name == "cargo" && words.get(1)? == "run" && !words.contains(&"--example".into()) {
        words.splice(..=words.iter().position(|word| word == "--")?, ["pinwise".into()]);
    } else {
        let start =
            words.iter().position(|word| word == "pinwise" || word.ends_with("/pinwise"))?;
        // After other programs the name is more likely a package's or a file's.
        let is_wrapped = ["lab/vm", "nsenter", "sudo"].contains(&name.as_str());
        if start > 0 && !is_wrapped {
            return None;
        }
        words.drain(..start);
    }
    Some(words)
}

/// What stands for the reader's own value in a sentence, such as `PID` or `ADDR:PORT`.
fn fill_in(word: String) -> String {
    let is_placeholder = word.starts_with(|it: char| it.is_ascii_uppercase())
        && !word.contains(|it: char| it.is_ascii_lowercase());
    match word.as_str() {
        "CIDR" | "NET" => "127.0.0.0/8".into(),
        "SIZE" => "64k".into(),
        _ if is_placeholder => "1".into(),
        _ => word,
    }
}

/// Why the parser refuses `words`. A sentence may name a command without all that it needs.
fn refusal(words: &[String], is_whole: bool) -> Option<String> {
    let usage = match Cli::read(words.iter().map(Into::into).collect()) {
        Ok(parsed) => parsed.err()?,
        Err(error) => return Some(error.to_string()),
    };
    match usage.kind() {
        ErrorKind::DisplayHelp | ErrorKind::DisplayVersion => None,
        ErrorKind::MissingRequiredArgument
        | ErrorKind::MissingSubcommand
        | ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand
            if !is_whole =>
        {
            None
        }
        _ => Some(usage.to_string()),
    }
}

#[test]
fn the_definitions_are_consistent() {
    Cli::command().debug_assert();
}

#[test]
fn v_is_the_verbosity_wherever_another_tool_has_not_taken_it() {
    let read = |line: &str| Cli::read(line.split(' ').map(Into::into).collect());
    for (line, verbosity, is_server) in [
        ("pinwise -v rpc -v serve -l ::1 -vv", 4, true),
        ("pinwise nfs gateway -l ::1 --server ::1 --verbose", 1, true),
        ("pinwise block serve -l ::1 a=b", 0, true),
        ("pinwise rds echo -l [::1]:0 -v", 1, true),
        ("pinwise rds info -I -v", 0, false),
        ("pinwise -v rds info", 1, false),
        ("pinwise rds stress -s ::1 -v", 0, false),
        ("pinwise rds stress --verbose", 1, false),
        ("pinwise -vv --log-format json bench write-bw --verbose --siz 8", 3, false),
    ] {
        let (_, invocation) = read(line).unwrap().unwrap();
        assert_eq!(
            (invocation.log.verbosity, invocation.is_server),
            (verbosity, is_server),
            "{line}"
        );
    }
    let refusal = read("pinwise -v bench write-bw -v").unwrap_err().to_string();
    assert!(refusal.contains("--mac_fwd is refused"), "{refusal}");
}

#[test]
fn every_command_line_in_the_docs_parses() {
    let mut checked = 0;
    let mut wrong = Vec::new();
    for page in Page::manual() {
        let lines = page.shell_lines().map(|line| (line.replace("$!", "4242"), true));
        let spans = page.spans.iter().map(|span| (span.replace(['[', ']'], ""), false));
        for (line, is_whole) in lines.chain(spans) {
            for words in commands(&line).into_iter().filter_map(as_pinwise) {
                let words = if is_whole { words } else { words.into_iter().map(fill_in).collect() };
                checked += 1;
                if let Some(why) = refusal(&words, is_whole) {
                    wrong.push(format!("{}: {line}\n{why}", page.name));
                }
            }
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
    assert!(checked > 50, "only {checked} command lines were found");
}

#[test]
fn the_command_line_of_every_systemd_unit_parses() {
    let units = files("packaging/systemd", ".service");
    assert_eq!(units.len(), 5);
    for unit in units {
        let text = fs::read_to_string(root().join(&unit)).unwrap().replace("\\\n", " ");
        let line = text.lines().find_map(|line| line.strip_prefix("ExecStart=")).expect(&unit);
        let words = as_pinwise(commands(line).remove(0)).expect(&unit);
        assert_eq!(refusal(&words, true), None, "{unit}");
    }
}

fn has_option(command: &clap::Command, long: &str) -> bool {
    let mut names = command.get_arguments().filter_map(|arg| arg.get_long_and_visible_aliases());
    names.any(|names| names.contains(&long))
        || command.get_subcommands().any(|command| has_option(command, long))
}

#[test]
fn every_option_that_the_docs_name_exists() {
    let mut command = Cli::command();
    command.build();
    let is_perftests = |option: &str| {
        let mut words = [option.into()];
        match bench::spell_out(&mut words) {
            Ok(()) => words[0] != option,
            Err(error) => error.kind() == pinwise::ErrorKind::Unsupported,
        }
    };
    let mut wrong = Vec::new();
    // The figures also name the options of the scripts that measure them.
    for page in Page::manual().filter(|page| page.name != "docs/figures.md") {
        let spans = page.spans.iter().filter(|span| span.starts_with('-'));
        for option in spans.flat_map(|span| span.split([' ', '='])) {
            let Some(long) = option.strip_prefix("--") else { continue };
            if !has_option(&command, long) && !is_perftests(option) {
                wrong.push(format!("{}: {option}", page.name));
            }
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

/// Those of `nfs` get their options late, and with them the doc comment of any group of options.
#[test]
fn no_group_of_options_replaces_a_commands_summary() {
    let summaries = |program: &clap::Command| -> Vec<_> {
        let commands = program.find_subcommand("nfs").unwrap().get_subcommands();
        let own = commands.filter(|command| command.get_name() != "help");
        own.map(|command| command.get_about().unwrap().to_string()).collect()
    };
    let mut program = Cli::command();
    let declared = summaries(&program);
    program.build();
    assert_eq!(summaries(&program), declared);
}
