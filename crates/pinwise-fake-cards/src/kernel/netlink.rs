//! Answers the three questions that rdma-core asks over netlink (`<rdma/rdma_netlink.h>`).

use super::drivers;
use crate::Setup;

const NLDEV: u16 = 5 << 10;
const CMD_GET: u16 = NLDEV | 1;
const CMD_SYS_GET: u16 = NLDEV | 6;
const CMD_GET_CHARDEV: u16 = NLDEV | 15;

const DEV_INDEX: u16 = 1;
const DEV_NAME: u16 = 2;
const PORT_INDEX: u16 = 3;
const NODE_GUID: u16 = 6;
const DEV_NODE_TYPE: u16 = 14;
const CHARDEV_NAME: u16 = 70;
const CHARDEV_ABI: u16 = 71;
const CHARDEV: u16 = 72;
const UVERBS_DRIVER_ID: u16 = 73;
const COPY_ON_FORK: u16 = 93;

const HEADER_BYTES: usize = 16;
const CM_ABI_VERSION: u32 = 4;

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let len = 4 + value.len() as u16;
    let mut bytes = [&len.to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

fn text(kind: u16, value: &str) -> Vec<u8> {
    attribute(kind, format!("{value}\0").as_bytes())
}

/// The value of a question's attribute of four bytes.
fn find(mut attributes: &[u8], wanted: u16) -> Option<u32> {
    while let [len_0, len_1, kind_0, kind_1, value @ ..] = attributes {
        if u16::from_ne_bytes([*kind_0, *kind_1]) == wanted {
            return Some(u32::from_ne_bytes(*value.first_chunk()?));
        }
        let len = usize::from(u16::from_ne_bytes([*len_0, *len_1]));
        attributes = attributes.get(len.max(4).next_multiple_of(4)..)?;
    }
    None
}

pub(super) fn answer(setup: &Setup, question: &[u8]) -> Option<Vec<u8>> {
    let (header, attributes) = question.split_at_checked(HEADER_BYTES)?;
    let command = u16::from_ne_bytes([header[4], header[5]]);
    let message = |kind: u16, flags: u16, parts: &[Vec<u8>]| {
        let body = parts.concat();
        let len = (HEADER_BYTES + body.len()) as u32;
        // The sequence number and the port are the question's.
        [&len.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &header[8..], &body]
            .concat()
    };
    let node = |name: &str, abi_version: u32| {
        let abi_version = attribute(CHARDEV_ABI, &u64::from(abi_version).to_ne_bytes());
        [text(CHARDEV_NAME, name), abi_version, attribute(CHARDEV, &[0; 8])].concat()
    };

    match (command, find(attributes, DEV_INDEX)) {
        (CMD_GET, _) => {
            let multiple = libc::NLM_F_MULTI as u16;
            let mut dump = Vec::new();
            for adapter in &setup.adapters {
                let device = [
                    attribute(DEV_INDEX, &(adapter.index as u32).to_ne_bytes()),
                    text(DEV_NAME, &adapter.name),
                    attribute(PORT_INDEX, &u32::from(adapter.ports).to_ne_bytes()),
                    attribute(NODE_GUID, &u64::from_be_bytes(adapter.guid()).to_ne_bytes()),
                    attribute(DEV_NODE_TYPE, &[drivers::node_type(adapter.card).0]),
                ];
                dump.extend(message(command, multiple, &device));
            }
            dump.extend(message(libc::NLMSG_DONE as u16, multiple, &[vec![0; 4]]));
            Some(dump)
        }
        (CMD_GET_CHARDEV, Some(index)) => {
            let identity = drivers::of(setup.adapters.get(index as usize)?.card).identity();
            let node = node(&format!("uverbs{index}"), identity.abi_version);
            let driver = attribute(UVERBS_DRIVER_ID, &identity.driver_id.to_ne_bytes());
            Some(message(command, 0, &[node, driver]))
        }
        (CMD_GET_CHARDEV, None) => Some(message(command, 0, &[node("rdma_cm", CM_ABI_VERSION)])),
        (CMD_SYS_GET, _) => {
            Some(message(command, 0, &[attribute(COPY_ON_FORK, &[setup.copy_on_fork.into()])]))
        }
        _ => None,
    }
}
