//! Type-1 windows, and giving exposed pages back.

use pinwise::{
    Access, Buffer, ConnectionConfig, ErrorKind, Features, Operation, Remote, Request, Window,
    page_size,
};

use crate::pair::{Pair, connect, contents, lacks, pattern};

fn bind(pair: &mut Pair, window: &Window, access: Access) -> Remote {
    let remote = pair.b.worker.bind_window(&pair.to_a, window, access, Some(7)).unwrap();
    let done = pair.done_at_b();
    assert_eq!((done.operation(), done.tag()), (Operation::Bind, 7));
    remote
}

#[test]
fn a_key_works_across_the_domain_until_the_next_binding() {
    if lacks(Features::WINDOWS_TYPE_1) {
        return;
    }
    for next in [Access::READ, Access::empty()] {
        let mut pair = Pair::new();
        let bytes = pattern(1, 300);
        let memory = pair.exposed(&bytes, Access::empty());
        let window = Window::new(&memory.slice(100..200).unwrap(), pair.device.domain()).unwrap();
        let remote = bind(&mut pair, &window, Access::READ);
        let config = ConnectionConfig::new();
        let to_b = pair.a.worker.create(&config).unwrap();
        let to_a = pair.b.worker.create(&config).unwrap();
        connect(&mut pair.a, &to_b, &mut pair.b, &to_a);
        let read = |pair: &mut Pair| {
            let request = Request::read(pair.buffer(&[0; 100]), remote);
            pair.a.worker.post(&to_b, request).unwrap();
            pair.a.ended(&mut pair.b).into_buffer()
        };
        assert_eq!(read(&mut pair).unwrap()[..], bytes[100..200]);
        assert_eq!(bind(&mut pair, &window, next).is_empty(), next.is_empty());
        assert!(read(&mut pair).is_err());

        let memory = memory.revoke().unwrap_err().value;
        drop(window);
        assert_eq!(memory.revoke().unwrap()[..], bytes);
    }
}

#[test]
fn only_pages_that_no_card_has_pinned_are_discarded() {
    let pair = Pair::new();
    let page = page_size();
    let memory = pair.exposed(&vec![1; 4 * page], Access::WRITE);
    let discarded = memory.slice(1..3 * page + 1).unwrap().discard();
    let mut expected = vec![1; 4 * page];
    if pair.device.supports(Features::PINS_MEMORY) {
        assert_eq!(discarded.unwrap_err().kind(), ErrorKind::Unsupported)
    } else {
        discarded.map(|()| expected[page..3 * page].fill(0)).unwrap()
    }
    assert!(contents(&memory) == expected);
    let foreign = Buffer::from(expected).expose(pair.device.domain(), Access::WRITE).unwrap();
    assert_eq!(foreign.discard().unwrap_err().kind(), ErrorKind::Unsupported);
}
