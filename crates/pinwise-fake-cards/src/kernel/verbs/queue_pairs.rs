//! QPs, their changes of state, and address handles.

use rustix::io::Errno;

use super::{Call, Context, Owned, owned, queues::Events};
use crate::{
    card::Link,
    kernel::{
        Kernel, Result,
        abi::verbs::{
            AhAttributes, CreateAh, CreateQp, CreateQpResponse, Destination, ModifyQp,
            QueryQpResponse, kind, mask::*, qp_state::*,
        },
        drivers::{self, QpLayout},
        nic::QpProgress,
        pipe::FileId,
    },
    state::{Attributes, Route, Sizes},
};

/// PSNs and QP numbers have 24 bits.
const LOW_24: u32 = 0xff_ffff;

pub(crate) struct Qp {
    pub(crate) context: FileId,
    pub(crate) card: usize,
    pub(crate) pd: u32,
    pub(crate) kind: u8,
    pub(crate) send_cq: u32,
    pub(crate) receive_cq: u32,
    pub(crate) srq: Option<u32>,
    pub(crate) signals_all: bool,
    pub(crate) asked: Sizes,
    pub(crate) attributes: Attributes,
    pub(crate) layout: QpLayout,
    pub(crate) progress: QpProgress,
    pub(crate) async_events: Events,
}

pub(crate) struct AddressHandle {
    pub(crate) context: FileId,
    pub(crate) pd: u32,
}

impl Owned for Qp {
    fn context(&self) -> FileId {
        self.context
    }
}

impl Owned for AddressHandle {
    fn context(&self) -> FileId {
        self.context
    }
}

/// The attributes that a change of state requires, and those that it allows, unless it is no valid
/// change. These are InfiniBand's rules, without alternate paths and the drained state.
fn transition(qp_kind: u8, from: u8, to: u8) -> Option<(u32, u32)> {
    let by_kind = |rc, uc, datagram| match qp_kind {
        kind::RC => rc,
        kind::UC => uc,
        _ => datagram,
    };
    let rights = by_kind(ACCESS_FLAGS, ACCESS_FLAGS, QKEY);
    let path = AV | PATH_MTU | DEST_QPN | RQ_PSN;
    let responder = MAX_DEST_RD_ATOMIC | MIN_RNR_TIMER;
    let requester = TIMEOUT | RETRY_CNT | RNR_RETRY | MAX_QP_RD_ATOMIC;
    let while_sending = CUR_STATE | rights | by_kind(MIN_RNR_TIMER, 0, 0);
    Some(match (from, to) {
        (_, RESET) | (INIT.., ERR) => (0, 0),
        (RESET, INIT) => (PKEY_INDEX | PORT | rights, 0),
        (INIT, INIT) => (0, PKEY_INDEX | PORT | rights),
        (INIT, RTR) => (by_kind(path | responder, path, 0), PKEY_INDEX | rights),
        (RTR, RTS) => (SQ_PSN | by_kind(requester, 0, 0), while_sending),
        (RTS | SQE, RTS) => (0, while_sending),
        _ => return None,
    })
}

impl From<Destination> for Route {
    fn from(to: Destination) -> Self {
        let Destination {
            dgid, sgid_index, flow_label, hop_limit, traffic_class, dlid, sl, ..
        } = to;
        let is_global = to.is_global != 0;
        Self { is_global, dgid, sgid_index, flow_label, hop_limit, traffic_class, dlid, sl }
    }
}

impl From<Route> for Destination {
    fn from(route: Route) -> Self {
        Self {
            dgid: route.dgid,
            flow_label: route.flow_label,
            dlid: route.dlid,
            sgid_index: route.sgid_index,
            hop_limit: route.hop_limit,
            traffic_class: route.traffic_class,
            sl: route.sl,
            is_global: route.is_global.into(),
            ..Self::default()
        }
    }
}

/// Checks an address as Linux does before it looks for the neighbour.
fn check_address(context: &Context, port: u8, is_global: bool, sgid_index: u8) -> Result<()> {
    let adapter = &context.adapter;
    if !adapter.has_port(port) || !is_global && adapter.card.link() == Link::Roce {
        return Err(Errno::INVAL);
    }
    if is_global && usize::from(sgid_index) >= adapter.gids(port).len() {
        return Err(Errno::NODATA);
    }
    Ok(())
}

fn check_attributes(context: &Context, qp: &Qp, request: &ModifyQp) -> Result<()> {
    let has = |attribute| request.attr_mask & attribute != 0;
    let limits = &context.limits;
    let mtus = 1..=drivers::active_mtu(context.adapter.card);
    if has(PORT) && !context.adapter.has_port(request.port_num)
        || has(AV) && request.dest.port_num != qp.attributes.port_num
        || has(PKEY_INDEX) && request.pkey_index >= limits.max_pkeys
        || has(PATH_MTU) && !mtus.contains(&request.path_mtu)
        || has(MAX_QP_RD_ATOMIC) && u32::from(request.max_rd_atomic) > limits.max_qp_init_rd_atom
        || has(MAX_DEST_RD_ATOMIC) && u32::from(request.max_dest_rd_atomic) > limits.max_qp_rd_atom
    {
        return Err(Errno::INVAL);
    }
    if has(AV) {
        let to = &request.dest;
        check_address(context, to.port_num, to.is_global != 0, to.sgid_index)?;
    }
    Ok(())
}

/// Stores the attributes that a request names, each in the bits that the wire has for it.
fn apply(request: &ModifyQp, attributes: &mut Attributes) {
    macro_rules! copy {
        ($($bit:ident: $field:ident = $value:expr;)*) => {$(
            if request.attr_mask & $bit != 0 {
                attributes.$field = $value;
            }
        )*};
    }
    copy! {
        ACCESS_FLAGS: access = request.qp_access_flags;
        PORT: port_num = request.port_num;
        PKEY_INDEX: pkey_index = request.pkey_index;
        QKEY: qkey = request.qkey;
        AV: route = request.dest.into();
        PATH_MTU: path_mtu = request.path_mtu;
        DEST_QPN: dest_qp_num = request.dest_qp_num & LOW_24;
        RQ_PSN: rq_psn = request.rq_psn & LOW_24;
        SQ_PSN: sq_psn = request.sq_psn & LOW_24;
        MAX_QP_RD_ATOMIC: max_rd_atomic = request.max_rd_atomic;
        MAX_DEST_RD_ATOMIC: max_dest_rd_atomic = request.max_dest_rd_atomic;
        MIN_RNR_TIMER: min_rnr_timer = request.min_rnr_timer & 31;
        TIMEOUT: timeout = request.timeout & 31;
        RETRY_CNT: retry_cnt = request.retry_cnt & 7;
        RNR_RETRY: rnr_retry = request.rnr_retry & 7;
    }
}

impl Kernel {
    pub(super) fn create_qp(&mut self, id: FileId, call: &mut Call<'_>) -> Result<()> {
        let request: CreateQp = call.request();
        let srq = (request.is_srq != 0).then_some(request.srq_handle);
        owned(self.domains.get(request.pd_handle), id)?;
        owned(self.cqs.get(request.send_cq_handle), id)?;
        owned(self.cqs.get(request.recv_cq_handle), id)?;
        if let Some(srq) = srq {
            owned(self.srqs.get(srq), id)?;
        }
        let card = self.contexts[&id].adapter.index;
        if std::mem::take(&mut self.conditions[card].refuses_qp) {
            return Err(Errno::OPNOTSUPP);
        }
        let driver = self.contexts[&id].driver;
        // MANA's library takes the two low bits of a queue's number for its type.
        let number = self.qps.vacant_multiple_of(4)?;
        let layout = driver.create_qp(&request, self.creation(id, number, call))?;

        let CreateQp {
            max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data, ..
        } = request;
        let asked = Sizes { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data };
        call.respond(CreateQpResponse {
            qp_handle: number,
            qpn: number,
            max_send_wr,
            max_recv_wr,
            max_send_sge,
            max_recv_sge,
            max_inline_data,
            ..Default::default()
        });
        self.log(format_args!("QP {number:#x}: {asked:?}, {} bytes", layout.footprint.bytes));
        let qp = Qp {
            context: id,
            card,
            progress: QpProgress::default(),
            pd: request.pd_handle,
            kind: request.qp_type,
            send_cq: request.send_cq_handle,
            receive_cq: request.recv_cq_handle,
            srq,
            signals_all: request.sq_sig_all != 0,
            asked,
            attributes: Attributes::default(),
            layout,
            async_events: Events::new(request.user_handle),
        };
        self.qps.insert(number, qp);
        Ok(())
    }

    pub(super) fn modify_qp(&mut self, id: FileId, request: &ModifyQp) -> Result<()> {
        let number = request.qp_handle;
        let qp = owned(self.qps.get(number), id)?;
        let context = &self.contexts[&id];
        let from = qp.attributes.state;
        let to = if request.attr_mask & STATE != 0 { request.qp_state } else { from };
        // On iWARP the connection manager moves a QP, and its driver takes what it is told.
        if context.adapter.card.link() != Link::Iwarp {
            let (required, allowed) = transition(qp.kind, from, to).ok_or(Errno::INVAL)?;
            let given = request.attr_mask & !STATE;
            if given & required != required || given & !(required | allowed) != 0 {
                return Err(Errno::INVAL);
            }
            check_attributes(context, qp, request)?;
        }
        self.log(format_args!("QP {number:#x}: from state {from} to {to}"));
        let qp = &mut self.qps[number];
        apply(request, &mut qp.attributes);
        match to {
            ERR => self.stop(number),
            RESET => {
                qp.attributes = Attributes::default();
                qp.progress = QpProgress::default();
            }
            _ => qp.attributes.state = to,
        }
        Ok(())
    }

    pub(super) fn query_qp(&self, id: FileId, call: &mut Call<'_>) -> Result<()> {
        let qp = owned(self.qps.get(call.request()), id)?;
        if !self.contexts[&id].driver.can_query_qps() {
            return Err(Errno::OPNOTSUPP);
        }
        let set = &qp.attributes;
        call.respond(QueryQpResponse {
            dest: Destination { port_num: set.port_num, ..set.route.into() },
            max_send_wr: qp.asked.max_send_wr,
            max_recv_wr: qp.asked.max_recv_wr,
            max_send_sge: qp.asked.max_send_sge,
            max_recv_sge: qp.asked.max_recv_sge,
            max_inline_data: qp.asked.max_inline_data,
            qkey: set.qkey,
            rq_psn: set.rq_psn,
            sq_psn: set.sq_psn,
            dest_qp_num: set.dest_qp_num,
            qp_access_flags: set.access,
            pkey_index: set.pkey_index,
            qp_state: set.state,
            cur_qp_state: set.state,
            path_mtu: set.path_mtu,
            max_rd_atomic: set.max_rd_atomic,
            max_dest_rd_atomic: set.max_dest_rd_atomic,
            min_rnr_timer: set.min_rnr_timer,
            port_num: set.port_num,
            timeout: set.timeout,
            retry_cnt: set.retry_cnt,
            rnr_retry: set.rnr_retry,
            sq_sig_all: qp.signals_all.into(),
            ..Default::default()
        });
        Ok(())
    }

    pub(super) fn destroy_qp(&mut self, id: FileId, call: &mut Call<'_>) -> Result<()> {
        let number = call.request();
        let qp = owned(self.qps.get(number), id)?;
        call.respond(self.async_events_reported(id, &qp.async_events));
        self.qps.remove(number);
        Ok(())
    }

    pub(super) fn create_ah(&mut self, id: FileId, call: &mut Call<'_>) -> Result<()> {
        let request: CreateAh = call.request();
        let AhAttributes { grh, is_global, port_num, .. } = request.attr;
        owned(self.domains.get(request.pd_handle), id)?;
        let context = &self.contexts[&id];
        if context.adapter.card.link() == Link::Iwarp {
            return Err(Errno::OPNOTSUPP);
        }
        check_address(context, port_num, is_global != 0, grh.sgid_index)?;
        let handle = self.address_handles.vacant()?;
        context.driver.create_ah(handle, call);
        self.address_handles.insert(handle, AddressHandle { context: id, pd: request.pd_handle });
        call.respond(handle);
        Ok(())
    }

    pub(super) fn destroy_ah(&mut self, id: FileId, handle: u32) -> Result<()> {
        owned(self.address_handles.get(handle), id)?;
        self.address_handles.remove(handle);
        Ok(())
    }
}
