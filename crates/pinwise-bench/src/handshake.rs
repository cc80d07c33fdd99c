//! The first exchanges, by which the ends learn what the other is and agree on sizes.
//!
//! It blocks on the control connection. The peer's sizes are bounded here, before any memory is
//! laid out by them.

use pinwise::{Cards, Error, ErrorKind, Mtu, Result, page_size};

use crate::{
    Bench, Length, Role, Settings,
    control::Control,
    following::{self, Work},
    parameters,
    request::Request,
    wire::{self, PeerSettings, Version},
};

const CACHE_LINE: u32 = 64;
/// The largest base page of any Linux port. It bounds what a peer can make this end allocate.
const MAX_PAGE: u32 = 256 << 10;
const MAX_LINE: u32 = 1024;

/// What the handshake settled.
#[derive(Debug)]
pub(crate) struct Handshake {
    pub peer: Version,
    /// The larger of the two ends' page sizes.
    pub page: usize,
    /// The larger of their cache line sizes.
    pub line: usize,
    /// The smaller of the two ends'.
    pub mtu: Mtu,
    /// Empty for stock perftest.
    pub stated: PeerSettings,
}

/// Those of the [shared settings](shared_settings) that are part of the [`Work`].
const OF_THE_WORK: [&str; 5] = ["the length", "-s", "-A CMP_AND_SWAP", "--latency_gap", "-r"];

/// This end's work, with a datagram's sizes cut to the agreed MTU.
fn work(bench: &Bench, mtu: Mtu) -> Work {
    let mut settings = bench.settings.clone();
    // A size that does not fit is refused once the ends have settled.
    let _ = settings.fit_datagrams(mtu);
    Work::of(&settings, bench.credit_step().is_some())
}

/// The settings in which two ends cannot differ.
fn shared_settings(bench: &Bench) -> PeerSettings {
    let settings = &bench.settings;
    let length = match settings.length {
        Length::Count { iterations } => format!("-n {iterations}"),
        Length::Timed { seconds, .. } => format!("-D {seconds}"),
        Length::Endless { .. } => "--run_infinitely".to_owned(),
    };
    let sizes = match settings.sizes[..] {
        [size] => size.to_string(),
        _ => "all (-a)".to_owned(),
    };
    let on = |on| if on { "on" } else { "off" }.to_owned();
    let mut stated = vec![
        ("the test", settings.test.to_string()),
        ("the transport", bench.device.info().transport.to_string()),
        ("the length", length),
        ("-s", sizes),
        ("-q", settings.queue_pairs.to_string()),
        ("--data_validation", on(settings.validate)),
        ("-c", settings.service_name().to_owned()),
        ("-b", on(settings.bidirectional)),
        ("-R", on(settings.connection_manager)),
        ("--reversed", on(settings.reversed)),
        ("immediate data", on(settings.immediate)),
        ("-A CMP_AND_SWAP", on(settings.compare_swap)),
        ("--latency_gap", settings.latency_gap_us.to_string()),
    ];
    // Validation derives each message's slot from the depth, and credits count the peer's receives.
    if settings.validate {
        stated.push(("-t", settings.tx_depth.to_string()));
    }
    if bench.credit_step().is_some() {
        stated.push(("-r", settings.rx_depth.to_string()));
    }
    // It lengthens the report, which the ends of a two-sided run by the clock do not exchange.
    if !settings.is_two_sided() {
        stated.push(("--report-per-port", on(settings.per_port)));
    }
    PeerSettings(stated.into_iter().map(|(name, value)| (name.to_owned(), value)).collect())
}

pub(crate) fn host_name() -> String {
    wire::printable(rustix::system::uname().nodename().to_bytes())
}

/// Runs the exchanges. It fails only for a peer that does not speak the protocol.
pub(crate) fn exchange(bench: &Bench, control: &mut Control) -> Result<Handshake> {
    let peer = control.exchange_versions()?;
    if control.has_resident_server() {
        let is_routed = Cards::from(&bench.device).has_address(control.local.ip());
        let gpu = bench.gpu.map(|gpu| gpu.ordinal());
        control
            .send(&Request::new(&bench.settings, bench.device.name(), is_routed, gpu).emit()?)?;
    }
    agree(bench, control, peer)
}

/// The exchanges that follow the versions and any request.
pub(crate) fn agree(bench: &Bench, control: &mut Control, peer: Version) -> Result<Handshake> {
    let size = |control: &mut Control, what, ours: u32, most| {
        let parse = |bytes: &[u8]| wire::parse_size(what, bytes, most);
        Ok::<_, Error>(control.exchange(what, &ours.to_be_bytes(), parse)?.max(ours) as usize)
    };
    let page = size(control, "page size", page_size() as u32, MAX_PAGE)?;
    let line = size(control, "cache line size", CACHE_LINE, MAX_LINE)?;
    let mtu = control.exchange("MTU", &wire::emit_mtu(bench.mtu()), wire::parse_mtu)?;
    let mtu = mtu.min(bench.mtu());
    let mut stated = PeerSettings::default();
    if peer.pinwise {
        let mut ours = shared_settings(bench);
        ours.0.push((following::NAME.to_owned(), work(bench, mtu).emit()));
        ours.0.push(("device".to_owned(), bench.device.name().to_owned()));
        ours.0.push(("host".to_owned(), host_name()));
        stated =
            control.exchange("settings", &ours.emit(), |bytes| Ok(PeerSettings::parse(bytes)))?;
    }
    Ok(Handshake { peer, page, line, mtu, stated })
}

impl Handshake {
    /// Exchanges perftest 6.28's parameter record, and names the settings that differ.
    fn negotiate(
        &self,
        bench: &Bench,
        settings: &Settings,
        control: &mut Control,
    ) -> Result<Vec<String>> {
        let client = control.role == Role::Client;
        let short = client && settings.short_parameter_record;
        let len = if short { parameters::SHORT } else { parameters::LONG };
        let ours = parameters::emit(settings, bench.device.capabilities().max_responder_depth, len);
        let advice = if short {
            "leave out --short-parameter-record"
        } else {
            "for a perftest 6.28 built without mlx5dv, give --short-parameter-record"
        };
        let theirs = control
            .exchange_sized(parameters::SHORT, &ours)
            .map_err(|error| error.context("waiting for the parameter record").with_help(advice))?;
        if client && theirs.len() != len {
            let message =
                format!("the peer's parameter record has {} bytes, not {len}", theirs.len());
            return Err(Error::protocol(message).with_help(advice));
        }
        Ok(parameters::differences(settings, &theirs))
    }

    /// The work that both ends are to do, if one of them can follow the other.
    ///
    /// A peer cannot make an end map more than its own options do. As in perftest, a message must fit
    /// the follower's buffer, which is at least a page.
    fn common_work(&self, bench: &Bench, leads: bool) -> Result<Option<Work>> {
        // Validation lays the memory out by the depths, which the length caps.
        if !self.peer.adapts
            || bench.settings.validate
            || self.stated.get(following::NAME).is_none()
        {
            return Ok(None);
        }
        let ours = work(bench, self.mtu);
        let theirs = Work::parse(&self.stated)?;
        let (leader, follower) = if leads { (ours, theirs) } else { (theirs, ours) };
        Ok((leader.largest <= follower.largest.max(self.page as u32)).then_some(leader))
    }

    /// Checks that the test can run with this peer, and returns it as the ends have agreed it.
    pub(crate) fn settle(&self, bench: &Bench, control: &mut Control) -> Result<Bench> {
        let leads = (control.role == Role::Client) != bench.settings.reversed;
        let common = self.common_work(bench, leads)?;
        let differences = shared_settings(bench).0.into_iter().filter_map(|(name, ours)| {
            let theirs = self.stated.get(&name).filter(|theirs| *theirs != ours)?;
            let is_settled = common.is_some() && OF_THE_WORK.contains(&name.as_str());
            (!is_settled).then(|| format!("{name} is {ours} here and {theirs} there"))
        });
        let mut differences: Vec<String> = differences.collect();
        let mut agreed = match common {
            Some(common) if differences.is_empty() && common != work(bench, self.mtu) => {
                bench.with_settings(common.follow(&bench.settings)?)?
            }
            _ => bench.clone(),
        };
        agreed.settings.fit_datagrams(self.mtu)?;
        let settings = &agreed.settings;
        let peer = self.peer;
        // This one version sends its parameter record whatever version its peer states.
        if peer.hundredths == 628 {
            differences = self.negotiate(bench, settings, control)?;
        }
        let spread = settings.threads > 1 && settings.connection_manager;
        let (message, help) = if !differences.is_empty() {
            // A server that stays up has taken every option but the device.
            let help = if peer.is_resident || bench.confinement.is_some() {
                "give both ends devices of one kind with -d"
            } else {
                "give both the same options, or run `pinwise bench serve` as the server"
            };
            (format!("the ends differ: {}", differences.join("; ")), help)
        } else if peer.hundredths < 570 {
            let message = format!("the peer is {peer}, whose handshake pinwise does not speak");
            (message, "use a perftest whose -V prints 5.70 or more")
        } else if bench.settings.validate && !peer.pinwise {
            let message = format!("the peer is {peer}, whose bytes cannot be validated");
            (message, "run pinwise at both ends, or leave out --data_validation")
        } else if spread && control.role == Role::Server && !peer.pinwise {
            let message =
                format!("the peer is {peer}, which with -R cannot wait for each thread to listen");
            (message, "leave out --threads on the server, or -R")
        } else {
            return Ok(agreed);
        };
        Err(Error::new(ErrorKind::Unsupported, message).with_help(help))
    }
}
