//! `pinwise completions` and `pinwise manual`, both made from the parser's definitions.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use clap::{Command, ValueHint};
use clap_complete::Shell;
use clap_mangen::Man;
use pinwise::{Error, Result};

use crate::{
    bench,
    output::{print, print_bytes},
};

#[derive(Debug, clap::Args)]
#[command(after_help = "\
For bash, save it as ~/.local/share/bash-completion/completions/pinwise; for zsh, as _pinwise in a \
folder of $fpath; for fish, as ~/.config/fish/completions/pinwise.fish.")]
pub(crate) struct CompletionsArgs {
    /// The shell that will read it
    #[arg(ignore_case = true)]
    shell: Shell,
}

#[derive(Debug, clap::Args)]
#[command(after_help = "With ~/.cargo/bin in PATH, `man` finds pages in ~/.cargo/share/man/man1.")]
pub(crate) struct PagesArgs {
    /// Where to put them; it is made if need be
    #[arg(value_hint = ValueHint::DirPath)]
    dir: PathBuf,
}

pub(crate) fn completions(&CompletionsArgs { shell }: &CompletionsArgs, program: Command) {
    let mut command = program.mut_subcommand("bench", bench::for_completion);
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "pinwise", &mut script);
    print_bytes(&script);
}

/// Writes the pages of `command` and of all below it, and returns how many they are.
fn write_pages(command: &Command, dir: &Path) -> io::Result<usize> {
    // What the help says after the options belongs in the description, not in a section "EXTRA".
    let about = command.get_long_about().or(command.get_about());
    let notes = command.get_after_long_help().or(command.get_after_help());
    let paragraphs = about.into_iter().chain(notes).map(ToString::to_string);
    let description = paragraphs.map(|text| format!("{}.\n\n", text.trim_end_matches('.')));
    // The generator's own synopsis lists every option, and none of their values.
    let usage = command.clone().render_usage().to_string().replace("Usage:", "");
    let page = command
        .clone()
        .override_usage(usage)
        .long_about(description.collect::<String>().trim_end().to_owned())
        .after_help(None::<&str>)
        .after_long_help(None::<&str>);
    Man::new(page).source(concat!("pinwise ", env!("CARGO_PKG_VERSION"))).generate_to(dir)?;
    let mut count = 1;
    for below in command.get_subcommands() {
        count += write_pages(below, dir)?;
    }
    Ok(count)
}

pub(crate) fn pages(PagesArgs { dir }: &PagesArgs, program: Command) -> Result<()> {
    let mut command = program.disable_help_subcommand(true);
    command.build();
    let count = fs::create_dir_all(dir)
        .and_then(|()| write_pages(&command, dir))
        .map_err(|cause| Error::os(format_args!("cannot write manual pages in {dir:?}"), cause))?;
    print(&format!("wrote {count} pages in {dir:?}\n"));
    Ok(())
}
