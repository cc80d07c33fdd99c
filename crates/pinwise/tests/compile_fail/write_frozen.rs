fn change(mut frozen: pinwise::Frozen) {
    frozen[0] = 1;
}

fn main() {}
