use pinwise::{Buffer, Frozen, Remote, Request};

fn into_a_lent_buffer(buffer: &mut Buffer, at: Remote) {
    let _ = Request::read(buffer, at);
}

fn into_frozen(frozen: &Frozen, at: Remote) {
    let _ = Request::read(frozen, at);
}

fn main() {}
