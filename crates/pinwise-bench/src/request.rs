//! What a client asks of a server that stays up: a test, and the options that both ends need.
//!
//! It does no I/O. A request is a peer's, and is not trusted. It has no field for a file, a core, a
//! counter or an address, so a client cannot name one of the server's.

use pinwise::{Error, LinkLayer, Result, ServiceType};
use pinwise_base::text::printable;
use serde::{Deserialize, Serialize};

use crate::{Options, RateUnit, Settings};

/// The longest request, after its length.
pub(crate) const MAX_REQUEST: usize = 4096;
/// A request is JSON, after its length as a big-endian number of this many bytes.
const LENGTH_BYTES: usize = 2;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
enum Service {
    Uc,
    Ud,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Declares the fields of [`Options`] that travel. One that is not listed here stays at its end.
macro_rules! shared_options {
    ($($field:ident: $type:ty,)*) => {
        #[derive(Debug, Default, Serialize, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        struct Shared {
            $(#[serde(skip_serializing_if = "is_default")] $field: $type,)*
        }

        impl Shared {
            fn of(options: &Options) -> Self {
                Self { $($field: Clone::clone(&options.$field),)* }
            }

            fn options(&self) -> Options {
                Options { $($field: Clone::clone(&self.$field),)* ..Options::default() }
            }
        }
    };
}

shared_options! {
    like_perftest: bool,
    device_port: Option<u64>,
    dual_port: bool,
    per_port: bool,
    size: Option<u64>,
    all_sizes: bool,
    iterations: Option<u64>,
    seconds: Option<u64>,
    margin: Option<u64>,
    endless: bool,
    queue_pairs: Option<u64>,
    threads: Option<u64>,
    tx_depth: Option<u64>,
    rx_depth: Option<u64>,
    signal_every: Option<u64>,
    post_list: Option<u64>,
    receive_list: Option<u64>,
    inline: Option<u64>,
    reads: Option<u64>,
    mtu: Option<u64>,
    gid_index: Option<u64>,
    prefer_ipv6: bool,
    connection_manager: bool,
    managed_control: bool,
    service_level: Option<u64>,
    tos: Option<u64>,
    traffic_class: Option<u64>,
    ack_timeout: Option<u64>,
    retries: Option<u64>,
    pkey_index: Option<u64>,
    flow_labels: Vec<u64>,
    crc: bool,
    validate: bool,
    bidirectional: bool,
    reversed: bool,
    warm_up: bool,
    compare_swap: bool,
    write_immediate: bool,
    send_immediate: bool,
    shared_receives: bool,
    events: bool,
    poll_batch: Option<u64>,
    fixed_polling: bool,
    no_peak: bool,
    rate_limit: Option<f64>,
    rate_unit: RateUnit,
    burst: Option<u64>,
    latency_gap: Option<u64>,
    region_per_queue_pair: bool,
    on_demand: bool,
    strict_ordering: bool,
    huge_pages: bool,
    cuda: Option<u64>,
    cuda_dma_buf: bool,
    rocm: Option<u64>,
    rocm_dma_buf: bool,
}

/// A client's request.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Request {
    test: String,
    /// The name of the client's device.
    pub device: String,
    /// Whether the control connection leaves the client by that device.
    pub is_routed: bool,
    /// None is RC.
    service: Option<Service>,
    forces_ethernet: bool,
    options: Shared,
}

impl Request {
    /// `gpu` is the number of the client's GPU, which may have been named by its PCI address.
    pub(crate) fn new(
        settings: &Settings,
        device: &str,
        is_routed: bool,
        gpu: Option<u32>,
    ) -> Self {
        let mut options = Shared::of(&settings.options);
        if settings.options.cuda_bus_id.is_some() {
            options.cuda = gpu.map(u64::from);
        }
        let service = match settings.service {
            ServiceType::Reliable => None,
            ServiceType::Datagram => Some(Service::Ud),
            _ => Some(Service::Uc),
        };
        Self {
            test: settings.test.name().to_owned(),
            device: device.to_owned(),
            is_routed,
            service,
            forces_ethernet: settings.link == Some(LinkLayer::Ethernet),
            options,
        }
    }

    pub(crate) fn emit(&self) -> Result<Vec<u8>> {
        let json = serde_json::to_vec(self).expect("its keys are strings");
        if json.len() > MAX_REQUEST {
            let message =
                format!("the options take more than the {MAX_REQUEST} bytes of a request");
            return Err(Error::invalid_input(message).with_help("shorten --flow_label"));
        }
        Ok([&(json.len() as u16).to_be_bytes()[..], &json].concat())
    }

    /// How many more bytes must follow this start of a request. None do if it is too long.
    pub(crate) fn bytes_missing(start: &[u8]) -> usize {
        let Some((length, json)) = start.split_first_chunk() else {
            return LENGTH_BYTES - start.len();
        };
        match usize::from(u16::from_be_bytes(*length)) {
            length @ ..=MAX_REQUEST => length.saturating_sub(json.len()),
            _ => 0,
        }
    }

    pub(crate) fn parse(bytes: &[u8]) -> Result<Self> {
        let json = bytes.get(LENGTH_BYTES..).filter(|json| !json.is_empty());
        let json = json.ok_or_else(|| {
            Error::protocol(format!("a request must have from 1 to {MAX_REQUEST} bytes"))
        })?;
        serde_json::from_slice(json).map_err(|cause| {
            // What follows the comma is a list of every field.
            let cause = cause.to_string();
            let cause = cause.split(", expected one of").next().unwrap_or_default();
            Error::protocol(format!("the request is not understood: {}", printable(cause)))
                .with_help("run one version of pinwise at both ends")
        })
    }

    /// The server's settings, which pass the same checks as those of a command line.
    pub(crate) fn settings(&self) -> Result<Settings> {
        let mut options = self.options.options();
        options.service = self.service.map(|service| match service {
            Service::Uc => ServiceType::Unreliable,
            Service::Ud => ServiceType::Datagram,
        });
        options.link = self.forces_ethernet.then_some(LinkLayer::Ethernet);
        Settings::new(self.test.parse()?, &options)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn carried(options: &Options) -> Settings {
        let settings = Settings::new("send-bw".parse().unwrap(), options).unwrap();
        let bytes = Request::new(&settings, "card", false, None).emit().unwrap();
        for len in 0..=bytes.len() {
            assert_eq!(Request::bytes_missing(&bytes[..len]) == 0, len == bytes.len());
        }
        Request::parse(&bytes).unwrap().settings().unwrap()
    }

    #[test]
    fn the_test_travels_and_what_belongs_to_one_host_does_not() {
        let shared = Options {
            size: Some(100),
            queue_pairs: Some(3),
            service: Some(ServiceType::Datagram),
            rate_limit: Some(2.5),
            flow_labels: vec![1, 2],
            ..Options::default()
        };
        let whole = Options {
            map_file: Some("buffers".into()),
            payload_file: Some("words".into()),
            counters: vec!["counters/port_xmit_data".into()],
            cores: vec![0],
            source: Some([127, 0, 0, 2].into()),
            peer_lid: Some(7),
            wait_destroy: Some(1000),
            ..shared.clone()
        };
        assert_eq!(carried(&whole).options, shared);
    }

    #[test]
    fn a_request_for_anything_else_is_refused() {
        let refusal = |options: &str| {
            let json = format!(
                r#"..{{"test":"write-bw","device":"","is_routed":true,"forces_ethernet":false,
                "options":{{{options}}}}}"#
            );
            let settings = Request::parse(json.as_bytes()).and_then(|request| request.settings());
            settings.unwrap_err().to_string()
        };
        assert!(refusal(r#""map_file":"buffers""#).ends_with("unknown field `map_file`"));
        assert!(refusal(r#""\u001b[2J":1"#).contains(r"\u{1b}"));
        assert!(refusal(r#""queue_pairs":99999"#).contains("from 1 to 16384"));
        assert_eq!(Request::bytes_missing(&[0xff, 0xff]), 0);
        assert!(Request::parse(&[0xff, 0xff]).is_err());
    }
}
