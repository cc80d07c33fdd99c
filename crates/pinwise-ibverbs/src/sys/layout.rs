//! Has the C compiler check every declared size, offset and constant against rdma-core's headers.

use std::{
    env, fs, io,
    mem::offset_of,
    process::{Command, Output},
};

use pinwise_verbs::{Mtu, Segment, SendFlags};

use super::{
    cm,
    verbs::{self, Atomic, ExtendedContext, Rdma, SendWr, Ud},
};

fn compile(claims: &[String]) -> io::Result<Output> {
    let mut source = String::from("#include <stddef.h>\n#include <rdma/rdma_cma.h>\n");
    source.extend(claims.iter().map(|claim| format!("_Static_assert({claim}, \"{claim}\");\n")));
    let file = tempfile::Builder::new().suffix(".c").tempfile()?;
    fs::write(&file, source)?;
    // A run under an emulator names the compiler for its target.
    let compiler = env::var("CC").unwrap_or_else(|_| "cc".into());
    Command::new(compiler).arg("-fsyntax-only").arg(file.path()).output()
}

/// The unions, and the contract's types that are passed to rdma-core as they are.
fn other_claims() -> Vec<String> {
    let wr = offset_of!(SendWr, wr);
    let offsets = [
        ("ibv_send_wr, invalidate_rkey", offset_of!(SendWr, imm_data)),
        ("ibv_send_wr, wr.rdma.remote_addr", wr + offset_of!(Rdma, remote_addr)),
        ("ibv_send_wr, wr.rdma.rkey", wr + offset_of!(Rdma, rkey)),
        ("ibv_send_wr, wr.atomic.remote_addr", wr + offset_of!(Atomic, remote_addr)),
        ("ibv_send_wr, wr.atomic.compare_add", wr + offset_of!(Atomic, compare_add)),
        ("ibv_send_wr, wr.atomic.swap", wr + offset_of!(Atomic, swap)),
        ("ibv_send_wr, wr.atomic.rkey", wr + offset_of!(Atomic, rkey)),
        ("ibv_send_wr, wr.ud.ah", wr + offset_of!(Ud, ah)),
        ("ibv_send_wr, wr.ud.remote_qpn", wr + offset_of!(Ud, remote_qpn)),
        ("ibv_send_wr, wr.ud.remote_qkey", wr + offset_of!(Ud, remote_qkey)),
        ("ibv_wc, invalidated_rkey", offset_of!(verbs::Wc, imm_data)),
        ("ibv_sge, addr", offset_of!(Segment, address)),
        ("ibv_sge, length", offset_of!(Segment, len)),
        ("ibv_sge, lkey", offset_of!(Segment, key)),
    ];
    let from_end = [
        ("query_device_ex", offset_of!(ExtendedContext, query_device_ex)),
        ("create_qp_ex", offset_of!(ExtendedContext, create_qp_ex)),
        ("sz", offset_of!(ExtendedContext, sz)),
        ("context", offset_of!(ExtendedContext, context)),
    ];
    let values = [
        ("IBV_SEND_FENCE", SendFlags::FENCE.bits()),
        ("IBV_SEND_SIGNALED", SendFlags::SIGNALLED.bits()),
        ("IBV_SEND_SOLICITED", SendFlags::SOLICITED.bits()),
        ("IBV_SEND_INLINE", SendFlags::INLINE.bits()),
        ("IBV_MTU_1024", Mtu::default().code()),
        ("IBV_MTU_4096", Mtu::MAX.code()),
    ];
    let mut claims = vec![format!("sizeof(struct ibv_sge) == {}", size_of::<Segment>())];
    claims.extend(offsets.map(|(member, at)| format!("offsetof(struct {member}) == {at}")));
    claims.extend(from_end.map(|(member, at)| {
        let left = size_of::<ExtendedContext>() - at;
        format!("sizeof(struct verbs_context) - offsetof(struct verbs_context, {member}) == {left}")
    }));
    claims.extend(values.map(|(name, value)| format!("{name} == {value}")));
    claims
}

#[test]
fn declarations_match_the_c_headers() {
    if !compile(&[]).is_ok_and(|output| output.status.success()) {
        let lack = "this test needs cc and the headers of libibverbs-dev and librdmacm-dev";
        assert!(env::var("PINWISE_REQUIRE_TESTS").as_deref() != Ok("1"), "{lack}");
        // Written past the test harness, which hides what a passing test prints.
        io::Write::write_all(&mut io::stderr(), format!("skipped: {lack}\n").as_bytes()).unwrap();
        return;
    }
    let claims =
        [verbs::layouts(), verbs::values(), cm::layouts(), cm::values(), other_claims()].concat();
    let output = compile(&claims).unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));

    let wrong = compile(&["sizeof(struct ibv_sge) == 15".into()]).unwrap();
    assert!(!wrong.status.success(), "the compiler must refuse a false claim");
}
