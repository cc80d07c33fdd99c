//! From options to settings: ranges, and perftest's defaults.

use std::path::{Component, Path};

use pinwise::{Error, Mtu, Result, ServiceType};

use super::{
    Length, Options, Pace, Settings, Sizing,
    refuse::{refuse_if, within},
};
use crate::{Kind, Test, Verb};

/// The largest message of `-a` is 2 to this power.
const LARGEST_POWER: u32 = 23;
/// Above this size every request is signalled, unless `-Q` or `-a` is given.
const MODERATED_BYTES: u32 = 8192;
/// With validation each outstanding message has a buffer of its own. The queues are made shallower
/// where those of one direction would take more than this.
const VALIDATED_BYTES: u64 = 64 << 20;
/// The most samples that are kept one by one, in 800 MB. It is the most that perftest 6.06 takes.
const KEPT_SAMPLES: u64 = 100_000_000;
/// UC and UD drop a message that finds no receive, so a counted run posts up to this many.
const UNRELIABLE_RECEIVES: u64 = 16000;

/// How the queues are used.
struct Queues {
    tx_depth: u32,
    rx_depth: u32,
    post_list: u32,
    receive_list: u32,
    signal_every: u32,
}

impl Options {
    fn sizes(&self, test: Test) -> Result<(Vec<u32>, Sizing)> {
        let default = match (test.verb, test.kind) {
            (Verb::Atomic, _) => 8,
            (_, Kind::Bandwidth) => 65536,
            (_, Kind::Latency) => 2,
        };
        Ok(match within("-s (--size)", self.size, 1..=i32::MAX as u32)? {
            _ if self.all_sizes => ((1..=LARGEST_POWER).map(|n| 1 << n).collect(), Sizing::All),
            Some(size) => (vec![size], Sizing::Given),
            None => (vec![default], Sizing::Default),
        })
    }

    fn length(&self, iterations: u64) -> Result<Length> {
        let margin = within("-f (--margin)", self.margin, 0..=i32::MAX as u32)?;
        Ok(match within("-D (--duration)", self.seconds, 1..=i32::MAX as u32)? {
            period if self.endless => Length::Endless { period_seconds: period.unwrap_or(5) },
            Some(seconds) => {
                let margin = margin.unwrap_or(seconds / 4);
                let why = format_args!("-D is {seconds}, but must be more than twice -f {margin}");
                refuse_if(seconds <= 2 * margin, why)?;
                Length::Timed { seconds, margin_seconds: margin }
            }
            None => Length::Count { iterations },
        })
    }

    fn queues(&self, test: Test, largest: u32, pairs: u32, length: Length) -> Result<Queues> {
        let service = self.service.unwrap_or(ServiceType::Reliable);
        let receives = test.verb == Verb::Send || self.write_immediate;
        let post_list = within("-l (--post_list)", self.post_list, 1..=15000u32)?.unwrap_or(1);
        let receive_list = within("--recv_post_list", self.receive_list, 1..=16384u32)?;
        let receive_list = receive_list.filter(|_| receives).unwrap_or(1);

        // No queue is deeper than the run is long, or than validation has buffers for.
        let mut deepest = u64::from(u32::MAX);
        let mut usual_receives = 512;
        if self.validate {
            let fits = VALIDATED_BYTES / u64::from(largest.max(64)) / u64::from(pairs);
            deepest = fits.max(post_list.into());
        }
        if let Length::Count { iterations } = length {
            refuse_if(
                iterations % u64::from(post_list) != 0,
                format_args!("-n is {iterations}, which is not a multiple of -l {post_list}"),
            )?;
            deepest = deepest.min(iterations);
            if service != ServiceType::Reliable {
                usual_receives = UNRELIABLE_RECEIVES as u32;
            }
        }
        let tx_depth = within("-t (--tx-depth)", self.tx_depth, 1..=15000)?
            .unwrap_or(if test.kind == Kind::Bandwidth { 128 } else { 1 })
            .min(deepest as u32);
        let rx_depth = within("-r (--rx-depth)", self.rx_depth, 1..=16384)?;
        let rx_depth = rx_depth.unwrap_or(usual_receives).min(deepest as u32);
        refuse_if(
            post_list > tx_depth,
            format_args!("-l is {post_list}, but the send queue (-t) holds only {tx_depth}"),
        )?;
        let each = if self.shared_receives { rx_depth / pairs } else { rx_depth };
        refuse_if(
            each == 0,
            format_args!(
                "--use-srq cannot share {rx_depth} receives (-r) among {pairs} queue pairs"
            ),
        )?;
        refuse_if(
            receive_list > each,
            format_args!(
                "--recv_post_list is {receive_list}, but a receive queue (-r) holds only {each}"
            ),
        )?;

        let moderated = self.all_sizes || self.events || service == ServiceType::Datagram;
        let signal_every = match within("-Q (--cq-mod)", self.signal_every, 1..=1024)? {
            _ if test.kind == Kind::Latency && test.verb.fetches() => 1,
            Some(given) => given.min(tx_depth),
            None if post_list > 1 => post_list,
            None if largest > MODERATED_BYTES && !moderated => 1,
            None => tx_depth.min(100),
        };
        refuse_if(
            post_list > 1 && post_list % signal_every != 0,
            format_args!("-l is {post_list}, which is not a multiple of -Q {signal_every}"),
        )?;
        let rx_depth = if receives { rx_depth } else { 0 };
        Ok(Queues { tx_depth, rx_depth, post_list, receive_list, signal_every })
    }

    fn pace(&self, queues: &Queues, largest: u32) -> Result<Option<Pace>> {
        let burst = within("--burst_size", self.burst, 1..=1u32 << 20)?.unwrap_or(queues.tx_depth);
        let Some(limit) = self.rate_limit else { return Ok(None) };
        let positive = limit.is_finite() && limit > 0.0;
        refuse_if(!positive, format_args!("--rate_limit is {limit}, but must be above 0"))?;
        let burst = burst.next_multiple_of(queues.post_list);
        let pace = Pace { limit, unit: self.rate_unit, burst };
        refuse_if(
            pace.seconds(largest) > 3600.0,
            format_args!("at --rate_limit {limit}, a --burst_size of {burst} takes over an hour"),
        )?;
        Ok(Some(pace))
    }

    fn mtu(&self) -> Result<Option<Mtu>> {
        let checked = self.mtu.map(|bytes| {
            u32::try_from(bytes).ok().and_then(Mtu::new).ok_or_else(|| {
                Error::invalid_input(format!(
                    "-m (--mtu) is {bytes}, but must be 256, 512, 1024, 2048 or 4096"
                ))
            })
        });
        checked.transpose()
    }
}

fn each_within<T>(flag: &str, values: &[u64], most: T) -> Result<Vec<T>>
where
    T: Copy + Default + std::fmt::Display + PartialOrd + TryFrom<u64>,
{
    values.iter().filter_map(|&n| within(flag, Some(n), T::default()..=most).transpose()).collect()
}

impl Settings {
    /// Checks `options` and fills in the defaults of `test`.
    pub fn new(test: Test, options: &Options) -> Result<Self> {
        let mut options = options.clone();
        let notes = if options.like_perftest { options.overlook(test) } else { Vec::new() };
        let o = &options;
        o.check_applies(test)?;
        let write_bw = test == Test { verb: Verb::Write, kind: Kind::Bandwidth };
        let iterations = within("-n (--iters)", o.iterations, 5..=1u64 << 32)?
            .unwrap_or(if write_bw { 5000 } else { 1000 });
        let (sizes, sizing) = o.sizes(test)?;
        let length = o.length(iterations)?;
        let largest = sizes[sizes.len() - 1];
        let on_each_port = within("-q (--qp)", o.queue_pairs, 1..=16384u32)?.unwrap_or(1);
        let queue_pairs = on_each_port * (1 + u32::from(o.dual_port));
        let queues = o.queues(test, largest, queue_pairs, length)?;
        let threads = within("--threads", o.threads, 1..=1024u32)?.unwrap_or(1);
        refuse_if(
            threads > queue_pairs,
            format_args!("--threads is {threads}, more than the {queue_pairs} queue pairs (-q)"),
        )?;
        refuse_if(
            o.warm_up
                && queues.rx_depth > 0
                && length == Length::Count { iterations: queues.post_list.into() },
            "--perform_warm_up takes its messages from -n, which holds only one list (-l)",
        )?;
        let keep_samples = o.keep_samples && test.kind == Kind::Latency && o.seconds.is_none();
        refuse_if(
            keep_samples && iterations > KEPT_SAMPLES,
            format_args!("-n is {iterations}, but -H and -U keep at most {KEPT_SAMPLES} samples"),
        )?;
        for name in &o.counters {
            let inside = Path::new(name).components().all(|c| matches!(c, Component::Normal(_)));
            refuse_if(
                !inside,
                format_args!("-W names {name:?}, which is outside the port's folder"),
            )?;
        }
        let tos = within("-T (--tos)", o.tos, 0..=u8::MAX)?;
        let poll_batch = within("--cqe_poll", o.poll_batch, 1..=65535)?;
        let inline = within("-I (--inline_size)", o.inline, 0..=1024)?;
        Ok(Self {
            test,
            device_port: within("-i (--ib-port)", o.device_port, 1..=u8::MAX)?.unwrap_or(1),
            dual_port: o.dual_port,
            per_port: o.per_port,
            pace: o.pace(&queues, largest)?,
            sizes,
            sizing,
            length,
            stated_iterations: if o.seconds.is_some() { 0 } else { iterations },
            queue_pairs,
            threads,
            tx_depth: queues.tx_depth,
            rx_depth: queues.rx_depth,
            signal_every: queues.signal_every,
            post_list: queues.post_list,
            receive_list: queues.receive_list,
            inline,
            mtu: o.mtu()?,
            gid_index: within("-x (--gid-index)", o.gid_index, 0..=u16::MAX)?,
            connection_manager: o.connection_manager,
            managed_control: o.managed_control || o.connection_manager,
            huge_pages: o.huge_pages,
            region_per_queue_pair: o.region_per_queue_pair,
            crc: o.crc,
            validate: o.validate,
            validation_details: o.validation_details,
            bidirectional: o.bidirectional,
            reversed: o.reversed,
            warm_up: o.warm_up,
            wait_destroy_seconds: within("--wait_destroy", o.wait_destroy, 0..=u32::MAX)?
                .unwrap_or(0),
            service: o.service.unwrap_or(ServiceType::Reliable),
            reads: within("-o (--outs)", o.reads, 1..=u32::MAX)?,
            service_level: within("-S (--sl)", o.service_level, 0..=15)?,
            tos: tos.or(within("--tclass", o.traffic_class, 0..=u8::MAX)?),
            ack_timeout: within("-u (--qp-timeout)", o.ack_timeout, 0..=31)?,
            retries: within("--retry_count", o.retries, 0..=7)?,
            pkey_index: within("--pkey_index", o.pkey_index, 0..=u16::MAX)?,
            flow_labels: each_within("--flow_label", &o.flow_labels, (1 << 20) - 1)?,
            prefer_ipv6: o.prefer_ipv6,
            ipv6_control: o.ipv6_control,
            source: o.source,
            link: o.link,
            peer_lid: within("--dlid", o.peer_lid, 1..=u16::MAX)?,
            short_parameter_record: o.short_parameter_record,
            compare_swap: o.compare_swap,
            immediate: o.write_immediate || o.send_immediate,
            shared_receives: o.shared_receives,
            events: o.events,
            vector: within("-X (--vector)", o.vector, 0..=u32::MAX)?.unwrap_or(0),
            on_demand: o.on_demand,
            old_post_send: o.old_post_send,
            poll_batch: poll_batch.or(o.fixed_polling.then_some(16)),
            strict_ordering: o.strict_ordering,
            gigabits: o.gigabits,
            peak: !o.no_peak,
            cycles: o.cycles,
            keep_samples,
            counters: o.counters.clone(),
            latency_gap_us: within("--latency_gap", o.latency_gap, 0..=i32::MAX as u32)?
                .unwrap_or(0),
            cores: each_within("--pin_cores", &o.cores, rustix::thread::CpuSet::MAX_CPU - 1)?,
            numa_node: within("--numa_node", o.numa_node, 0..=u32::MAX)?,
            follow_device: !o.no_numa,
            gpu: o.gpu(test)?,
            map_file: o.map_file.clone(),
            map_offset: within("--mmap-offset", o.map_offset, 0..=usize::MAX / 2)?.unwrap_or(0),
            payload_file: o.payload_file.clone(),
            notes,
            options,
        })
    }
}
