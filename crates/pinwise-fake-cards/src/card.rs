//! The kinds of card, and how one in a machine is named and addressed.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use clap::ValueEnum;

use crate::Release;

/// A kind of fake card: a vendor's library, and the link that its ports are on.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Card {
    /// NVIDIA's ConnectX on RoCE. It has a data path.
    Mlx5,
    /// NVIDIA's ConnectX on InfiniBand. It has a data path.
    Mlx5Ib,
    /// Broadcom's Thor.
    BnxtRe,
    /// Intel's E810 on RoCE.
    Irdma,
    /// Intel's E810 on iWARP.
    IrdmaIwarp,
    /// Alibaba's elastic RDMA, on iWARP.
    Erdma,
    /// Azure's MANA.
    Mana,
    /// Amazon's EFA.
    Efa,
}

/// What a port's packets are.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Link {
    InfiniBand,
    Roce,
    Iwarp,
    Efa,
}

impl Card {
    /// Every kind.
    pub const ALL: [Self; 8] = [
        Self::Mlx5,
        Self::Mlx5Ib,
        Self::BnxtRe,
        Self::Irdma,
        Self::IrdmaIwarp,
        Self::Erdma,
        Self::Mana,
        Self::Efa,
    ];

    /// The releases of rdma-core that can drive it.
    pub fn releases(self) -> &'static [Release] {
        match self {
            Self::Mlx5 | Self::Mlx5Ib | Self::BnxtRe | Self::Efa => &Release::ALL,
            Self::Irdma | Self::IrdmaIwarp | Self::Erdma => &[Release::System, Release::Newest],
            // Before release 52 its library has only raw Ethernet queues.
            Self::Mana => &[Release::Newest],
        }
    }

    /// Whether the fake carries out its work requests. On other cards they stay in their rings.
    pub fn has_data_path(self) -> bool {
        matches!(self, Self::Mlx5 | Self::Mlx5Ib)
    }

    pub(crate) fn link(self) -> Link {
        match self {
            Self::Mlx5Ib => Link::InfiniBand,
            Self::Mlx5 | Self::BnxtRe | Self::Irdma | Self::Mana => Link::Roce,
            Self::IrdmaIwarp | Self::Erdma => Link::Iwarp,
            Self::Efa => Link::Efa,
        }
    }
}

impl fmt::Display for Card {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

/// One card of a machine.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Adapter {
    /// Its kind.
    pub card: Card,
    /// Its place among the machine's cards, from 0.
    pub index: usize,
    /// The device's name, such as `fake_mlx5_0`.
    pub name: String,
    /// The addresses of its first port's network interface.
    pub addresses: Vec<IpAddr>,
    /// Its ports. Each reaches only the ports of the same number, and the connection manager uses the first.
    pub ports: u8,
    /// Whether its port runs at XDR. Only sysfs says so: the older query has no such speed.
    pub xdr: bool,
}

/// An entry of a port's GID table.
#[derive(Clone, Copy, Debug)]
pub(crate) struct GidEntry {
    pub(crate) gid: [u8; 16],
    pub(crate) is_roce_v2: bool,
}

/// The entries of a GID table, with the empty ones.
pub(crate) const GID_TABLE_LEN: usize = 16;

impl Adapter {
    /// The first card has 127.0.0.1 and ::1, the second 127.0.0.2, and so on.
    pub(crate) fn new(card: Card, index: usize) -> Self {
        let mut addresses = vec![Ipv4Addr::new(127, 0, 0, index as u8 + 1).into()];
        if index == 0 {
            addresses.push(Ipv6Addr::LOCALHOST.into());
        }
        Self { card, index, name: format!("fake_{card}_{index}"), addresses, ports: 1, xdr: false }
    }

    /// The local identifier of a port on InfiniBand, and else 0.
    pub fn lid(&self, port: u8) -> u16 {
        let lid = u16::from_be_bytes([port - 1, 0x11 + self.index as u8]);
        if self.card.link() == Link::InfiniBand { lid } else { 0 }
    }

    pub(crate) fn has_port(&self, port: u8) -> bool {
        (1..=self.ports).contains(&port)
    }

    /// A locally administered one, which belongs to no vendor.
    pub(crate) fn guid(&self) -> [u8; 8] {
        [0x02, 0xfa, 0xce, 0xff, 0xfe, 0, 0, self.index as u8 + 1]
    }

    pub(crate) fn mac(&self) -> [u8; 6] {
        [0x02, 0xfa, 0xce, 0, 0, self.index as u8 + 1]
    }

    /// On RoCE, as Linux orders them: the link-local GID and then each address, in both versions. The
    /// first card's second port has 127.0.1.1.
    pub(crate) fn gids(&self, port: u8) -> Vec<GidEntry> {
        let mut gid = [0; 16];
        if self.card.link() == Link::Iwarp {
            gid[..6].copy_from_slice(&self.mac());
        } else {
            gid[..2].copy_from_slice(&[0xfe, 0x80]);
            gid[8..].copy_from_slice(&self.guid());
            gid[14] = port - 1;
        }
        if self.card.link() != Link::Roce {
            return vec![GidEntry { gid, is_roce_v2: false }];
        }
        let versions: &[bool] =
            if matches!(self.card, Card::Mlx5 | Card::BnxtRe) { &[false, true] } else { &[true] };
        let addresses = match port {
            1 => &self.addresses[..],
            _ => &[Ipv4Addr::new(127, 0, port - 1, self.index as u8 + 1).into()],
        };
        let gids = [gid].into_iter().chain(addresses.iter().copied().map(gid_of));
        gids.flat_map(|gid| versions.iter().map(move |&is_roce_v2| GidEntry { gid, is_roce_v2 }))
            .collect()
    }
}

/// The GID that stands for an address on RoCE.
pub(crate) fn gid_of(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(v4) => v4.to_ipv6_mapped().octets(),
        IpAddr::V6(v6) => v6.octets(),
    }
}
