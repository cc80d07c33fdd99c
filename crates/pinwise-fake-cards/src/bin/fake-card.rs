//! Runs a command on a machine with fake cards.

use std::{
    ffi::OsString,
    net::IpAddr,
    os::unix::process::{CommandExt, ExitStatusExt},
    process::ExitCode,
};

use clap::{Parser, ValueEnum};
use pinwise_fake_cards::{Card, Machine, Meter, Release, Setup};

/// The status when the launcher fails, or the command succeeds but has caused a fault.
const FAILED: u8 = 125;

/// Runs a command on a vendor's real library, over a fake kernel. No hardware is involved.
///
/// The devices are named fake_CARD_N, from 0. The programs that the command starts share them.
#[derive(Debug, Parser)]
#[command(name = "fake-card")]
struct Arguments {
    /// The release of rdma-core.
    #[arg(short, long, default_value = "system")]
    release: Release,
    /// The ports of each card.
    #[arg(long, default_value = "1", value_parser = clap::value_parser!(u8).range(1..=2))]
    ports: u8,
    /// For callgrind: each process calls fake_card_mark at these two of its doorbells, and is held
    /// in a post until its send queue is empty.
    #[arg(long, num_args = 2, value_names = ["FIRST", "LAST"])]
    mark: Vec<u64>,
    /// For a ping-pong: also hold a process in a post until another has posted.
    #[arg(long, requires = "mark")]
    take_turns: bool,
    /// The cards, with commas between them: mlx5, mlx5_ib, bnxt_re, irdma, irdma_iwarp, erdma, mana
    /// or efa. CARD=ADDRESS gives one another address than 127.0.0.1, 127.0.0.2 and so on.
    #[arg(value_name = "CARDS", value_parser = parse_cards)]
    cards: Cards,
    /// The program and its arguments.
    #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
    command: Vec<OsString>,
}

#[derive(Clone, Debug)]
struct Cards(Vec<(Card, Option<IpAddr>)>);

fn parse_cards(text: &str) -> Result<Cards, String> {
    let parse = |entry: &str| {
        let (name, address) = entry.split_once('=').map_or((entry, None), |(n, a)| (n, Some(a)));
        let card = Card::from_str(&name.trim().replace('-', "_"), true)
            .map_err(|_| format!("there is no card {name:?}; --help lists them"))?;
        let address = address.map(str::parse).transpose();
        Ok((card, address.map_err(|error| format!("{entry}: {error}"))?))
    };
    text.split(',').map(parse).collect::<Result<_, _>>().map(Cards)
}

fn run(arguments: Arguments) -> Result<u8, String> {
    let cards: Vec<_> = arguments.cards.0.iter().map(|&(card, _)| card).collect();
    let mut setup = Setup::new(&cards, arguments.release);
    for (adapter, (_, address)) in setup.adapters.iter_mut().zip(arguments.cards.0) {
        adapter.ports = arguments.ports;
        if let Some(address) = address {
            adapter.addresses = vec![address];
        }
    }
    let takes_turns = arguments.take_turns;
    setup.meter = arguments.mark.first_chunk().map(|&marks| Meter { marks, takes_turns });
    let machine = Machine::start(setup).map_err(|error| error.to_string())?;

    let program = &arguments.command[0];
    let mut command = machine.command(program);
    // SAFETY: `prctl` is safe after a fork. It keeps the command from outliving its kernel.
    unsafe {
        command.pre_exec(|| {
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGTERM as libc::c_ulong);
            Ok(())
        });
    }
    let cannot_run = |error| format!("cannot run {}: {error}", program.display());
    let mut child = command.args(&arguments.command[1..]).spawn().map_err(cannot_run)?;
    // As a shell does: Ctrl-C is for the command, which needs its kernel while it shuts down.
    // SAFETY: ignoring a signal runs no code.
    unsafe { libc::signal(libc::SIGINT, libc::SIG_IGN) };
    let status = child.wait().map_err(cannot_run)?;

    let faults = machine.take_faults();
    if status.success() && !faults.is_empty() {
        return Err(format!("the command caused faults: {}", faults.join("; ")));
    }
    Ok(status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)) as u8)
}

fn main() -> ExitCode {
    ExitCode::from(run(Arguments::parse()).unwrap_or_else(|complaint| {
        eprintln!("fake-card: {complaint}");
        FAILED
    }))
}
