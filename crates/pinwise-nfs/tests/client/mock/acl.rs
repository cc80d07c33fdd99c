//! A file's mode and named users as an ACL of either version. A named user has the group's rights.

use pinwise_rpc::{Decoder, Encode};

use super::{Results, State, index, tree::File};

pub(super) const NFSACL: u32 = 100_227;
/// Version 4's mask for each bit of a mode.
const RIGHTS: [(u32, u32); 3] = [(4, 0x1), (2, 0x2), (1, 0x20)];

pub(super) fn number(text: &[u8]) -> u32 {
    str::from_utf8(text).unwrap().parse().unwrap()
}

pub(super) fn serve(state: &mut State, procedure: u32, args: &mut Decoder<'_>) -> Results {
    let index = index(args);
    let mask = args.u32().unwrap();
    let mut results = Results::default();
    let outcome = state.begin(if procedure == 1 { "GETACL" } else { "SETACL" });
    results.head.u32(outcome.err().unwrap_or(0)).bool(false);
    match outcome {
        Ok(()) if procedure == 1 => emit_3(&state.tree.0[index], results.head.u32(mask)),
        Ok(()) => set_3(&mut state.tree.0[index], args),
        Err(_) => {}
    }
    results
}

fn emit_3(file: &File, out: &mut Vec<u8>) {
    let count = 4 + file.named.len() as u32;
    let group = file.mode >> 3 & 7;
    out.u32(count).u32(count).u32(0x01).u32(0).u32(file.mode >> 6 & 7);
    for &user in &file.named {
        out.u32(0x02).u32(user).u32(group);
    }
    out.u32(0x04).u32(file.group).u32(group).u32(0x10).u32(0).u32(group);
    out.u32(0x20).u32(0).u32(file.mode & 7).u32(0).u32(0);
}

fn set_3(file: &mut File, args: &mut Decoder<'_>) {
    let count = args.u32().unwrap();
    assert_eq!(args.u32().unwrap(), count);
    file.mode = 0;
    file.named.clear();
    for _ in 0..count {
        match [(); 3].map(|()| args.u32().unwrap()) {
            [0x01, _, bits] => file.mode |= bits << 6,
            [0x02, user, _] => file.named.push(user),
            [0x10, _, bits] => file.mode |= bits << 3,
            [0x20, _, bits] => file.mode |= bits,
            _ => {}
        }
    }
    assert_eq!(args.rest(), [0; 8], "a file has no default ACL");
}

pub(super) fn emit_4(file: &File) -> Vec<u8> {
    let named = file.named.iter().map(|user| (user.to_string(), 3));
    let classes = [("OWNER@", 6), ("GROUP@", 3), ("EVERYONE@", 0)];
    let mut out = Vec::new();
    out.u32(3 + file.named.len() as u32);
    for (who, shift) in named.chain(classes.map(|(who, shift)| (who.into(), shift))) {
        let rights = RIGHTS.iter().filter(|(bit, _)| file.mode >> shift & bit != 0);
        out.u32(0).u32(0).u32(rights.map(|(_, right)| right).sum()).opaque(who.as_bytes());
    }
    out
}

pub(super) fn set_4(file: &mut File, value: &mut Decoder<'_>) {
    file.mode = 0;
    file.named.clear();
    for _ in 0..value.u32().unwrap() {
        let _kind = value.u32().unwrap();
        let _flags = value.u32().unwrap();
        let mask = value.u32().unwrap();
        let rights = RIGHTS.iter().filter(|(_, right)| mask & right != 0);
        let bits: u32 = rights.map(|(bit, _)| bit).sum();
        match value.opaque(1024).unwrap() {
            b"OWNER@" => file.mode |= bits << 6,
            b"GROUP@" => file.mode |= bits << 3,
            b"EVERYONE@" => file.mode |= bits,
            user => file.named.push(number(user)),
        }
    }
}
