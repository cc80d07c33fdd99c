//! `pinwise nfs`: its subcommands, and which module runs each.

mod copy;
mod describe;
mod gateway;
mod remote;
mod tree;
mod url;

use std::{ffi::OsString, path::PathBuf, process::ExitCode};

use pinwise::Result;
use pinwise_files::rules::umask;
use serde_json::json;

use self::remote::{Server, Url};
use crate::{copying::Once, service::Common};

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    common: Common,
}

#[derive(Debug, clap::Subcommand)]
#[command(defer = true)]
enum Command {
    /// List a directory
    Ls {
        #[command(flatten)]
        url: Url,
        /// Show each entry's permissions, owner, size and time
        #[arg(short, long)]
        long: bool,
    },
    /// Show a file's attributes
    Stat(Url),
    /// Write a file to standard output
    Cat(Url),
    /// Copy files or folders from the server
    ///
    /// A failure leaves each file whole, or as it was. With -r or several sources, times are kept, and the
    /// same command again copies only what is missing or has changed.
    Get {
        /// What to copy, as nfs://HOST[:PORT]/PATH or HOST:/PATH; the port is 20049 by default
        #[arg(value_name = "URL", required = true)]
        urls: Vec<OsString>,
        /// The local file, a directory for it, or `-` for standard output
        file: PathBuf,
        #[command(flatten)]
        server: Server,
        /// Copy folders with all that they hold, and links as links
        #[arg(short, long, short_alias = 'R')]
        recursive: bool,
    },
    /// Copy files or folders to the server
    ///
    /// A file replaces the old one only once the server has committed all of it. URL may be a directory. With
    /// -r or several sources, times are kept, and the same command again copies only what is missing or has
    /// changed.
    Put {
        /// What to copy, or `-` for standard input
        #[arg(value_name = "FILE", required = true)]
        files: Vec<PathBuf>,
        #[command(flatten)]
        url: Url,
        /// Copy folders with all that they hold, and links as links
        #[arg(short, long, short_alias = 'R')]
        recursive: bool,
        #[command(flatten)]
        once: Once,
    },
    /// Make a directory
    Mkdir {
        #[command(flatten)]
        url: Url,
        /// Make missing parents too, and accept a directory that exists
        #[arg(short, long)]
        parents: bool,
    },
    /// Remove a file, a link or an empty directory
    Rm {
        #[command(flatten)]
        url: Url,
        /// Remove a directory with all that it holds
        #[arg(short, long, short_alias = 'R')]
        recursive: bool,
    },
    #[command(about = gateway::ABOUT)]
    Gateway(gateway::Args),
}

pub(crate) fn run(args: &Args) -> Result<ExitCode> {
    let common = &args.common;
    match &args.command {
        Command::Ls { url, long } => url.with(common, |remote| describe::list(remote, *long)),
        Command::Stat(url) => url.with(common, describe::stat),
        Command::Cat(Url { url, server }) => return copy::get(server, url, common, "-".as_ref()),
        Command::Get { urls, file, server, recursive } => {
            return match &urls[..] {
                [url] if !recursive => copy::get(server, url, common, file),
                _ => tree::get(server, urls, common, file, *recursive),
            };
        }
        Command::Put { files, url, recursive, once } => {
            return match &files[..] {
                [file] if !recursive => copy::put(url, common, file, *once),
                _ => tree::put(url, common, files, *recursive, *once),
            };
        }
        Command::Mkdir { url, parents } => url.with(common, |remote| {
            let client = &remote.client;
            let mode = 0o777 & !umask();
            if *parents {
                client.create_dir_all(&remote.path, mode)?
            } else {
                client.create_dir(&remote.path, mode)?
            }
            remote.report(String::new(), json!({}));
            Ok(())
        }),
        Command::Rm { url, recursive } => url.with(common, |remote| {
            if *recursive {
                remote.client.remove_all(&remote.path)?
            } else {
                remote.client.remove(&remote.path)?
            }
            remote.report(String::new(), json!({}));
            Ok(())
        }),
        Command::Gateway(gateway) => return gateway::run(gateway, common),
    }?;
    Ok(ExitCode::SUCCESS)
}
