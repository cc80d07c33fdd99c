//! The defaults, limits and refusals of the options.

use super::*;

fn settings(test: &str, change: fn(&mut Options)) -> Result<Settings> {
    let mut options = Options::default();
    change(&mut options);
    Settings::new(test.parse().unwrap(), &options)
}

fn shape(test: &str, change: fn(&mut Options)) -> (u32, u32, u32, u32) {
    let s = settings(test, change).unwrap();
    (s.largest(), s.tx_depth, s.rx_depth, s.signal_every)
}

#[test]
fn defaults_are_perftests() {
    assert_eq!(shape("write-bw", |_| ()), (65536, 128, 0, 1));
    assert_eq!(shape("send-bw", |o| o.size = Some(8192)), (8192, 128, 512, 100));
    assert_eq!(shape("read-bw", |o| o.all_sizes = true), (8 << 20, 128, 0, 100));
    assert_eq!(shape("atomic-bw", |o| o.post_list = Some(20)), (8, 128, 0, 20));
    assert_eq!(shape("send-lat", |_| ()), (2, 1, 512, 1));
    let length = |test, change| settings(test, change).unwrap().length;
    assert_eq!(length("write-bw", |_| ()), Length::Count { iterations: 5000 });
    assert_eq!(length("read-bw", |_| ()), Length::Count { iterations: 1000 });
    assert_eq!(
        length("read-lat", |o| o.seconds = Some(10)),
        Length::Timed { seconds: 10, margin_seconds: 2 }
    );
    assert_eq!(length("send-bw", |o| o.endless = true), Length::Endless { period_seconds: 5 });
}

#[test]
fn depths_are_capped_by_the_count_and_by_validation() {
    assert_eq!(
        shape("send-bw", |o| {
            o.size = Some(1);
            o.iterations = Some(7);
        }),
        (1, 7, 7, 7)
    );
    let validated = shape("send-bw", |o| {
        o.size = Some(8 << 20);
        o.validate = true;
    });
    assert_eq!(validated, (8 << 20, 8, 8, 1));
    assert_eq!(shape("write-bw", |o| o.iterations = Some(1 << 32)).1, 128);
}

#[test]
fn bad_options_are_named() {
    let refused = |test, change, words: &str| {
        let error = settings(test, change).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    };
    refused("write-bw", |o| o.size = Some(0), "-s (--size) is 0, but must be from 1 to");
    refused("write-bw", |o| o.device_port = Some(257), "-i (--ib-port) is 257");
    refused("write-bw", |o| o.mtu = Some(1500), "-m (--mtu) is 1500");
    refused("write-bw", |o| o.post_list = Some(3), "not a multiple of -l 3");
    refused("write-bw", |o| o.post_list = Some(200), "holds only 128");
    refused(
        "write-bw",
        |o| {
            o.post_list = Some(10);
            o.signal_every = Some(4);
        },
        "of -Q 4",
    );
    refused(
        "write-bw",
        |o| {
            o.all_sizes = true;
            o.seconds = Some(1);
        },
        "-a cannot",
    );
    refused("send-lat", |o| o.queue_pairs = Some(2), "does not take -q");
    refused("write-bw", |o| o.tos = Some(8), "-T needs -R");
    refused("write-bw", |o| o.service = Some(ServiceType::Datagram), "does not take -c UD");
    refused(
        "write-bw",
        |o| {
            o.seconds = Some(4);
            o.margin = Some(2);
        },
        "twice -f 2",
    );
    refused("write-bw", |o| o.threads = Some(2), "more than the 1 queue pairs");
    refused("write-bw", |o| o.rate_limit = Some(f64::NAN), "--rate_limit is NaN");
    refused("write-bw", |o| o.rate_limit = Some(1e-9), "over an hour");
    refused("send-bw", |o| o.receive_list = Some(600), "holds only 512");
    refused(
        "send-lat",
        |o| {
            o.keep_samples = true;
            o.iterations = Some(1 << 30);
        },
        "-H and -U",
    );
    refused("send-bw", |o| o.counters = vec!["../x".into()], "-W");
    refused("read-bw", |o| o.inline = Some(8), "does not take -I");
    refused("atomic-lat", |o| o.inline = Some(8), "does not take -I");
    let one_list = |o: &mut Options| {
        o.warm_up = true;
        o.iterations = Some(8);
        o.post_list = Some(8);
    };
    refused("send-bw", one_list, "only one list");
    refused("atomic-lat", |o| o.size = Some(16), "always 8 bytes");
}

#[test]
fn the_peer_timeout_grows_with_the_work_in_flight() {
    let peer_timeout = |test| settings(test, |_| ()).unwrap().peer_timeout().as_millis();
    assert_eq!((peer_timeout("send-lat"), peer_timeout("write-bw")), (10_010, 12_010));
}

#[test]
fn what_perftest_overlooks_changes_nothing() {
    let same = |test, with: fn(&mut Options), without: fn(&mut Options)| {
        let plain =
            |change| Settings { options: Options::default(), ..settings(test, change).unwrap() };
        assert_eq!(plain(with), plain(without));
    };
    same("write-bw", |o| o.rx_depth = Some(9), |_| ());
    same("write-bw", |o| o.margin = Some(9), |_| ());
    same(
        "write-bw",
        |o| {
            o.size = Some(9);
            o.all_sizes = true;
        },
        |o| o.all_sizes = true,
    );
    same(
        "send-bw",
        |o| {
            o.iterations = Some(9);
            o.seconds = Some(4);
        },
        |o| o.seconds = Some(4),
    );
    same("read-lat", |o| o.signal_every = Some(9), |_| ());
}

#[test]
fn datagrams_stop_at_the_mtu() {
    let fitted = |change: fn(&mut Options)| {
        let mut options = Options { service: Some(ServiceType::Datagram), ..Options::default() };
        change(&mut options);
        let mut settings = Settings::new("send-bw".parse().unwrap(), &options)?;
        settings.fit_datagrams(Mtu::default())?;
        Ok::<_, Error>((settings.sizes.len(), settings.largest(), settings.rx_depth))
    };
    assert_eq!(fitted(|_| ()).unwrap(), (1, 1024, 1000));
    assert_eq!(fitted(|o| o.all_sizes = true).unwrap(), (10, 1024, 1000));
    let error = fitted(|o| o.size = Some(1025)).unwrap_err().to_string();
    assert!(error.contains("1025") && error.contains("1024"), "{error}");
}
