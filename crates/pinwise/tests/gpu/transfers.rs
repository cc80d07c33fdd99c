//! Every kind of request, with a GPU's memory at either end.

use pinwise::{Access, ConnectionConfig, Exposed, Features, Request, gpu::Gpu};

use crate::{
    gpus,
    pair::{Pair, contents, device, lacks, pattern},
};

/// Around the sizes at which `soft` changes its way: a small frame, a copied payload, a frame, half
/// a lane and a batch. The last fills the socket, so frames are cut and made again.
const SIZES: [usize; 9] = [1, 8, 100, 1025, 2049, 65_536, 262_145, 1_100_000, 9_000_001];

/// A connected pair without CRCs, and one with where the device has them.
fn pairs() -> Vec<Pair> {
    let config = ConnectionConfig::new().send_segments(4).receive_segments(4);
    let mut pairs = vec![Pair::with(&config)];
    if device().supports(Features::OPTIONAL_CRC) {
        pairs.push(Pair::with(&config.crc(true)));
    }
    pairs
}

fn memory(pair: &Pair, gpu: Option<Gpu>, bytes: &[u8]) -> Exposed {
    let access = Access::READ | Access::WRITE;
    match gpu {
        Some(gpu) => pair.on_gpu(gpu, bytes, access),
        None => pinwise::Buffer::from(bytes.to_vec()).expose(pair.device.domain(), access).unwrap(),
    }
}

/// Moves each size between the host and a GPU, both ways, and between GPUs. The target has a guard
/// byte at each end.
fn each_way(transfer: impl Fn(&mut Pair, &Exposed, &Exposed)) {
    for gpu in gpus() {
        for mut pair in pairs() {
            for (from, to) in [(Some(gpu), None), (None, Some(gpu)), (Some(gpu), Some(gpu))] {
                for len in SIZES {
                    let bytes = pattern(len, len);
                    let source = memory(&pair, from, &bytes);
                    let target = memory(&pair, to, &vec![7; len + 2]);
                    transfer(&mut pair, &source, &target.slice(1..=len).unwrap());
                    let expected = [&[7], &bytes[..], &[7]].concat();
                    assert!(contents(&target) == expected, "{len} bytes, {from:?} to {to:?}");
                }
            }
        }
    }
}

#[test]
fn a_send_has_landed_when_its_receive_completes() {
    each_way(|pair, source, target| {
        pair.b.worker.receive(&pair.to_a, target, 0).unwrap();
        pair.post(Request::send(source));
        pair.done_at_a();
        assert_eq!(pair.done_at_b().bytes(), source.len());
    });
}

#[test]
fn a_write_has_landed_when_a_later_send_arrives() {
    each_way(|pair, source, target| {
        pair.receive(1);
        pair.post(Request::write(source, target.remote()));
        pair.post(Request::send(pair.buffer(b"!")));
        pair.done_at_a();
        pair.done_at_a();
        pair.done_at_b();
    });
}

#[test]
fn a_read_has_landed_when_it_completes() {
    each_way(|pair, source, target| {
        pair.post(Request::read(target, source.remote()));
        pair.done_at_a();
    });
}

#[test]
fn one_message_gathers_and_scatters_over_the_host_and_every_gpu() {
    let gpus: Vec<_> = gpus().into_iter().flat_map(|it| Gpu::all(it.vendor()).unwrap()).collect();
    let Some(&last) = gpus.last() else { return };
    let places = [Some(gpus[0]), None, Some(last), Some(gpus[1 % gpus.len()])];
    for mut pair in pairs() {
        for unit in [3, 700, 100_003] {
            let bytes = pattern(unit, 10 * unit);
            let part = |from: usize, to: usize| &bytes[from * unit..to * unit];
            let parts = [part(0, 1), part(1, 3), part(3, 6), part(6, 10)];
            let [a, b, c, d] = [0, 1, 2, 3].map(|n| memory(&pair, places[n], parts[n]));
            let targets = [0, 1, 2, 3].map(|n| memory(&pair, places[n], &vec![0; (4 - n) * unit]));
            let [w, x, y, z] = &targets;
            pair.b.worker.receive(&pair.to_a, (w, x, y, z), 0).unwrap();
            pair.post(Request::send((&a, &b, &c, &d)));
            pair.done_at_a();
            pair.done_at_b();
            assert!(targets.map(|target| contents(&target)).concat() == bytes, "{unit}");
        }
    }
}

#[test]
fn an_atomic_follows_the_write_before_it() {
    if lacks(Features::ATOMICS) {
        return;
    }
    for gpu in gpus() {
        let mut pair = Pair::new();
        let word = pair.on_gpu(gpu, &[0; 8], Access::all());
        let result = pair.on_gpu(gpu, &[0; 8], Access::empty());
        pair.post(Request::write(pair.buffer(&40u64.to_ne_bytes()), word.remote()));
        pair.post(Request::fetch_add(&result, word.remote(), 2));
        pair.done_at_a();
        pair.done_at_a();
        assert_eq!(result.load_u64(0).unwrap(), 40);
        assert_eq!(word.load_u64(0).unwrap(), 42);
    }
}
