fn borrow(exposed: &pinwise::Exposed) -> &[u8] {
    exposed
}

fn main() {}
