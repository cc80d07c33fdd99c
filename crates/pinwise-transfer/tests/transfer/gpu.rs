//! GPU memory at both ends, on the stand-in for CUDA, whose copies happen only when they are waited for.

use pinwise::gpu::{Gpu, Vendor};
use pinwise_gpu_stand_in::{CUDA, StandIn};
use pinwise_testing::{PATIENCE, pattern, soft};
use pinwise_transfer::{Memory, Ranges};

use crate::pair::{PAGE, Pair, config, contents, start_on};

#[test]
fn a_notice_follows_the_last_byte_onto_the_gpu() {
    const BYTES: usize = 600 * PAGE as usize;
    let _stand_in = StandIn::load(CUDA);
    let gpu = Gpu::open(Vendor::Cuda, 0).unwrap();
    let config = config().listen(["127.0.0.1:0".parse().unwrap()]);
    let owner = start_on(&soft(), config.clone());
    let initiator = start_on(&soft(), config);
    let tensor = gpu.allocate(BYTES).unwrap();
    // SAFETY: the clone keeps it allocated.
    let by_pointer = unsafe { Memory::from_raw(tensor.address(), BYTES, tensor.clone()) };
    let cache = owner.register(by_pointer.unwrap()).unwrap();
    let source = initiator.register(gpu.allocate(BYTES).unwrap()).unwrap();
    let pair = Pair { cache, source, owner, initiator };
    pair.source.write_at(0, &pattern(1, BYTES)).unwrap();

    let backwards = Ranges::pages(Vec::from_iter((0..600).rev()), PAGE);
    let lease = pair.lease(&backwards);
    let transfer = pair.initiator.submit(pair.write(&lease, &backwards)).unwrap();
    lease.completed(PATIENCE).unwrap();
    assert!(contents(&pair.cache) == pattern(1, BYTES));
    transfer.wait().unwrap();

    tensor.write_at(0, &pattern(2, BYTES)).unwrap();
    pair.run(pair.read(&lease, &backwards)).unwrap();
    assert!(contents(&pair.source) == pattern(2, BYTES));
}
