//! `pinwise rds info` and `pinwise rds reset`, which ask running processes.
//!
//! They open no device. What another process answers is made printable before it is shown.

use std::{
    fmt::Write,
    net::{IpAddr, Ipv6Addr},
    process::ExitCode,
};

use pinwise::{Error, ErrorKind, Gid, Result};
use pinwise_base::text::printable;
use pinwise_rds::{ConnectionState, MessageInfo, NodeInfo, monitor};
use serde_json::json;

use crate::{
    output::{print, print_json, remark},
    rds::common,
    service::Common,
};

#[derive(Debug, clap::Args)]
#[command(after_help = "With none of -c, -k, -n, -r, -s, -t, -I and -T, all of them are shown.")]
pub(super) struct Args {
    /// The process [default: all that own an RDS address]
    pid: Option<u32>,
    /// Show the counters
    #[arg(short = 'c', long)]
    counters: bool,
    /// Show the sockets
    #[arg(short = 'k', long)]
    sockets: bool,
    /// Show the connections, with their sequence numbers
    #[arg(short = 'n', long)]
    connections: bool,
    /// Show the messages that are unread
    #[arg(short = 'r', long)]
    receive_queue: bool,
    /// Show the messages that wait to be sent
    #[arg(short = 's', long)]
    send_queue: bool,
    /// Show the messages that wait for their acknowledgement
    #[arg(short = 't', long)]
    retransmit_queue: bool,
    /// Show the connections, with their service levels and GIDs
    #[arg(short = 'I', long)]
    ib: bool,
    /// Show the connections of RDS over TCP, of which pinwise has none
    #[arg(short = 'T', long)]
    tcp: bool,
    /// Add queue sizes, credits and the last error to -I
    #[arg(short, long)]
    verbose: bool,
    #[command(flatten)]
    common: Common,
}

#[derive(Debug, clap::Args)]
pub(super) struct ResetArgs {
    /// The peer [default: all]
    host: Option<String>,
    /// The process [default: all that own an RDS address]
    #[arg(long)]
    pid: Option<u32>,
    /// Print JSON in place of text
    #[arg(long)]
    json: bool,
}

/// Asks one process, or every owner. It fails only if none answers.
fn ask<T>(pid: Option<u32>, question: impl Fn(u32) -> Result<T>) -> Result<Vec<T>> {
    let pids = pid.map_or_else(monitor::owners, |pid| Ok(vec![pid]))?;
    let mut answers = Vec::new();
    let mut failure = None;
    for pid in pids {
        match question(pid) {
            Ok(answer) => answers.push(answer),
            Err(error) => {
                // The last failure is kept, to be the error if no process answers.
                if let Some(earlier) = failure.replace(error) {
                    remark("warning", earlier);
                }
            }
        }
    }
    if answers.is_empty() {
        return Err(failure.unwrap_or_else(|| {
            Error::new(ErrorKind::NotFound, "no pinwise process owns an RDS address here")
                .with_help("the kernel's own RDS is shown by rds-tools")
        }));
    }
    if let Some(error) = failure {
        remark("warning", error);
    }
    Ok(answers)
}

/// A table in rds-info's layout: a title, and columns that are aligned to the right.
fn table<const N: usize>(
    title: &str,
    columns: [(&str, usize); N],
    rows: impl Iterator<Item = [String; N]>,
) -> String {
    let mut text = format!("\n{title}:\n");
    for row in [columns.map(|(head, _)| head.to_owned())].into_iter().chain(rows) {
        let cells = row.iter().zip(columns).map(|(cell, (_, width))| format!("{cell:>width$}"));
        let _ = writeln!(text, "{}", Vec::from_iter(cells).join(" ").trim_end());
    }
    text
}

macro_rules! cells {
    ($($value:expr),* $(,)?) => { [$($value.to_string()),*] };
}

struct Tables<'a> {
    nodes: &'a [NodeInfo],
    /// The width of a column of addresses.
    wide: usize,
}

impl Tables<'_> {
    fn counters(&self) -> String {
        let mut sums = Vec::from_iter(pinwise_rds::Counters::default().iter());
        for node in self.nodes {
            for (sum, (_, value)) in sums.iter_mut().zip(node.counters.iter()) {
                sum.1 = sum.1.saturating_add(value);
            }
        }
        let rows = sums.into_iter().map(|(name, value)| cells![name, value]);
        table("Counters", [("CounterName", 25), ("Value", 16)], rows)
    }

    /// A socket has no default destination and no inode, so those columns are zero.
    fn sockets(&self) -> String {
        let rows = self.nodes.iter().flat_map(|node| &node.sockets).map(|it| {
            let none = if it.local.is_ipv4() { "0.0.0.0" } else { "::" };
            cells![it.local.ip(), it.local.port(), none, 0, it.send_buffer, it.receive_buffer, 0]
        });
        let wide = self.wide;
        let columns = [
            ("BoundAddr", wide),
            ("BPort", 5),
            ("ConnAddr", wide),
            ("CPort", 5),
            ("SndBuf", 10),
            ("RcvBuf", 10),
            ("Inode", 8),
        ];
        table("RDS Sockets", columns, rows)
    }

    fn connections(&self) -> String {
        let rows = self.nodes.iter().flat_map(|node| &node.connections).map(|it| {
            let flags = [
                (it.sending, 's'),
                (it.state == ConnectionState::Connecting, 'c'),
                (it.state == ConnectionState::Up, 'C'),
                (it.state == ConnectionState::Down && it.last_error.is_some(), 'E'),
            ];
            let flags = String::from_iter(flags.map(|(on, letter)| if on { letter } else { '-' }));
            cells![it.local, it.remote, it.tos, it.next_tx, it.next_rx, flags]
        });
        let wide = self.wide;
        let columns = [
            ("LocalAddr", wide),
            ("RemoteAddr", wide),
            ("Tos", 4),
            ("NextTX", 19),
            ("NextRX", 19),
            ("Flgs", 4),
        ];
        table("RDS Connections", columns, rows)
    }

    fn queue(&self, name: &str, of: fn(&NodeInfo) -> &Vec<MessageInfo>) -> String {
        let rows = self.nodes.iter().flat_map(of).map(|it| {
            let local = it.local;
            let remote = it.remote;
            cells![
                local.ip(),
                local.port(),
                remote.ip(),
                remote.port(),
                it.tos,
                it.sequence,
                it.bytes
            ]
        });
        let wide = self.wide;
        let columns = [
            ("LocalAddr", wide),
            ("LPort", 5),
            ("RemoteAddr", wide),
            ("RPort", 5),
            ("Tos", 4),
            ("Seq", 19),
            ("Bytes", 10),
        ];
        table(&format!("{name} Message Queue"), columns, rows)
    }

    fn ib(&self, verbose: bool) -> String {
        let all =
            self.nodes.iter().flat_map(|node| node.connections.iter().map(move |it| (node, it)));
        let rows = all.map(|(node, it)| {
            let gid = |address: IpAddr| match it.state {
                ConnectionState::Up => Ipv6Addr::from(Gid::from(address).0),
                _ => Ipv6Addr::UNSPECIFIED,
            };
            let mut more = String::new();
            if verbose {
                let sends = it.send_depth.max(node.send_depth);
                let receives = node.receives_posted;
                more = format!(
                    " send_wr={sends}, recv_wr={receives}, send_sge=2, connects={}",
                    it.connects
                );
                if let Some(credits) = it.credits {
                    more += &format!(", credits={credits}");
                }
                if let Some(why) = &it.last_error {
                    more += &format!(", last_error={}", printable(why));
                }
            }
            cells![
                it.local,
                it.remote,
                it.tos,
                it.service_level,
                gid(it.local),
                gid(it.remote),
                more
            ]
        });
        let wide = self.wide;
        let columns = [
            ("LocalAddr", wide),
            ("RemoteAddr", wide),
            ("Tos", 4),
            ("SL", 3),
            ("LocalDev", 32),
            ("RemoteDev", 32),
            ("", 0),
        ];
        table("RDS IB Connections", columns, rows)
    }

    fn tcp(&self) -> String {
        let heads = [
            "LocalAddr",
            "LPort",
            "RemoteAddr",
            "RPort",
            "HdrRemain",
            "DataRemain",
            "SentNxt",
            "ExpectUna",
            "SeenUna",
        ];
        table("TCP Connections", heads.map(|head| (head, 10)), std::iter::empty())
    }
}

pub(super) fn run(args: &Args) -> Result<ExitCode> {
    let mut nodes = ask(args.pid, monitor::info)?.concat();
    if let Some(device) = args.common.device().as_deref().map(str::trim) {
        nodes.retain(|node| node.device == device);
        if nodes.is_empty() {
            return Err(Error::new(ErrorKind::NotFound, format!("no RDS node runs on {device:?}")));
        }
    }
    let Args {
        counters,
        sockets,
        connections,
        receive_queue,
        send_queue,
        retransmit_queue,
        ib,
        tcp,
        ..
    } = *args;
    let all =
        ![counters, sockets, connections, receive_queue, send_queue, retransmit_queue, ib, tcp]
            .contains(&true);
    if args.verbose && !(all || ib) {
        return Err(Error::invalid_input("-v adds columns to -I, and to no other table"));
    }
    if args.common.json {
        let unwanted = [
            ("counters", counters),
            ("sockets", sockets),
            ("connections", connections || ib),
            ("receive_queue", receive_queue),
            ("send_queue", send_queue),
            ("retransmit_queue", retransmit_queue),
        ];
        let unwanted = |key: &str| !all && unwanted.contains(&(key, false));
        let mut nodes = Vec::from_iter(nodes.iter().map(|node| json!(node)));
        for node in nodes.iter_mut().filter_map(|it| it.as_object_mut()) {
            node.retain(|key, _| !unwanted(key));
        }
        print_json(&json!({ "nodes": nodes }));
        return Ok(ExitCode::SUCCESS);
    }

    let has_ipv6 = nodes.iter().flat_map(|node| &node.addresses).any(IpAddr::is_ipv6);
    let tables = Tables { nodes: &nodes, wide: if has_ipv6 { 39 } else { 15 } };
    let sections: [(bool, &dyn Fn() -> String); 8] = [
        (ib, &|| tables.ib(args.verbose)),
        (tcp, &|| tables.tcp()),
        (counters, &|| tables.counters()),
        (sockets, &|| tables.sockets()),
        (connections, &|| tables.connections()),
        (receive_queue, &|| tables.queue("Receive", |node| &node.receive_queue)),
        (send_queue, &|| tables.queue("Send", |node| &node.send_queue)),
        (retransmit_queue, &|| tables.queue("Retransmit", |node| &node.retransmit_queue)),
    ];
    for node in &nodes {
        remark("showing", format_args!("process {} on {}", node.pid, printable(&node.device)));
        if node.messages_left_out > 0 {
            remark(
                "warning",
                format_args!("{} of its messages are not listed", node.messages_left_out),
            );
        }
    }
    for (wanted, section) in sections {
        if all || wanted {
            print(&section());
        }
    }
    Ok(ExitCode::SUCCESS)
}

pub(super) fn reset(args: &ResetArgs) -> Result<ExitCode> {
    let peer = args.host.as_deref().map(common::host).transpose()?.map(|host| host.ip());
    let count =
        ask(args.pid, |pid| monitor::reset(pid, peer))?.into_iter().fold(0, usize::saturating_add);
    print(&if args.json {
        format!("{}\n", json!({ "connections_reset": count }))
    } else {
        format!("connections reset: {count}\n")
    });
    Ok(ExitCode::SUCCESS)
}
