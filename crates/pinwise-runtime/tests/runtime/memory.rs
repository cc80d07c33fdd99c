//! Handlers that wait for memory.

use std::{
    pin::pin,
    sync::mpsc::{self, Receiver, Sender},
    task::Waker,
    thread,
    time::Duration,
};

use pinwise::{Budget, Charge, Owner, Result};
use pinwise_runtime::{Context, Handle, Handler, Reply, Runtime, RuntimeConfig};

use crate::server::{PATIENCE, device, until};

/// It needs two charges together, so each refusal gives the first one back.
struct Needy {
    owner: Owner,
    attempts: u32,
    granted: Sender<[Charge; 2]>,
}

impl Handler for Needy {
    type Command = Reply<u32>;

    fn handle_wake(&mut self, cx: &mut Context<'_>, token: u64) -> Result<()> {
        assert_eq!(token, 7);
        self.attempts += 1;
        if self.attempts == 1 {
            // A service's own future, polled here, still waits and is not refused.
            let too_much = pin!(self.owner.budget().wait_async(|| self.owner.charge(1000)));
            assert!(too_much.poll(&mut std::task::Context::from_waker(Waker::noop())).is_pending());
        }
        match self.owner.charge(100).and_then(|first| Ok([first, self.owner.charge(500)?])) {
            Ok(both) => self.granted.send(both).unwrap(),
            Err(_) => cx.wait_for_memory(self.owner.budget(), token),
        }
        Ok(())
    }

    fn handle_command(&mut self, _: &mut Context<'_>, reply: Reply<u32>) -> Result<()> {
        reply.send(Ok(self.attempts));
        Ok(())
    }
}

fn start(runtime: &mut Runtime, owner: &Owner) -> (Handle<Reply<u32>>, Receiver<[Charge; 2]>) {
    let (granted, grants) = mpsc::channel();
    let handle = runtime.spawn(|cx| {
        cx.wait_for_memory(owner.budget(), 7);
        Ok(Needy { owner: owner.clone(), attempts: 0, granted })
    });
    (handle.unwrap(), grants)
}

#[test]
fn handlers_sleep_until_the_budget_wakes_them() {
    let owner = Budget::new(1000).owner("needy");
    let _always = owner.charge(1).unwrap();
    let hog = owner.charge(700).unwrap();
    let mut runtime = Runtime::new(device(), RuntimeConfig::new());
    let (first, first_grants) = start(&mut runtime, &owner);
    let (second, second_grants) = start(&mut runtime, &owner);
    let attempts = || [&first, &second].map(|it| it.call(PATIENCE, |reply| reply).unwrap());

    // Neither wakes itself or the other with what its refused attempts give back.
    until("both to have come to rest", || {
        let before = attempts();
        thread::sleep(Duration::from_millis(100));
        before.iter().all(|&count| count > 0) && attempts() == before
    });

    // There is room for one at a time. Each grant is dropped here, which wakes the other.
    drop(hog);
    let mut served = 0;
    until("both grants", || {
        served += first_grants.try_iter().chain(second_grants.try_iter()).count();
        served == 2
    });
    runtime.shutdown(PATIENCE).unwrap();
}
