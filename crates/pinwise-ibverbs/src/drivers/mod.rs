//! What is known of each driver that neither its attributes nor a trial show. This is the one place
//! that tells vendors apart. Other code asks a [`Driver`] for a fact, or a device for a feature.

mod rings;

use std::{fs, path::Path};

use pinwise_verbs::{DeviceInfo, Features, Transport};

pub(crate) use self::rings::{QueueMemory, Rings};

/// The vendor id of the kernel's software iWARP driver.
pub(crate) const SIW_VENDOR_ID: u32 = 0x62_6d74;
/// The vendor id of its software RoCE driver.
pub(crate) const RXE_VENDOR_ID: u32 = 0xff_ffff;

/// A row of the table.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Driver {
    /// How the names of the kernel modules that drive its PCI function begin.
    modules: &'static [&'static str],
    /// What it reports as `vendor_id`, which tells it where sysfs shows no module.
    vendor_id: Option<u32>,
    /// Features that it has, though nothing states them.
    pub(crate) has: Features,
    /// More of those, on iWARP.
    pub(crate) has_on_iwarp: Features,
    /// Features that it lacks, whatever else suggests them.
    pub(crate) lacks: Features,
    /// The segments of a Send or a write, if `max_sge` is only the limit of its receives.
    pub(crate) send_segments: Option<u32>,
    /// The reads of one segment that a send queue has room for, if fewer than its depth.
    pub(crate) most_reads: Option<u32>,
    /// Its library may read the first segment of a send whose list is empty.
    pub(crate) reads_empty_lists: bool,
    /// A receive with no segment must be given one of no bytes. siw refuses it, and up to release
    /// 48 irdma gives it the memory of an earlier one.
    pub(crate) needs_receive_segment: bool,
    /// It grants any inline size, and then treats inline requests as any others.
    pub(crate) ignores_inline: bool,
    /// It reports a CQ's spare entries as usable.
    pub(crate) overstates_cqs: bool,
    /// A CQ can be armed for solicited completions alone.
    pub(crate) arms_for_solicited: bool,
    /// On iWARP a rejection is `ECONNRESET` and a closed port `ECONNREFUSED`, not the reverse.
    pub(crate) rejects_by_reset: bool,
    /// The shortest default of a QP's `timeout`.
    pub(crate) least_ack_timeout: u8,
    /// The largest `retry_cnt` that is a limit.
    pub(crate) most_retries: u8,
    pub(crate) rings: Rings,
}

/// What is assumed of a driver that is not in the table.
pub(crate) const UNKNOWN: Driver = Driver {
    modules: &[],
    vendor_id: None,
    has: Features::empty(),
    has_on_iwarp: Features::READS_NEED_REMOTE_WRITE,
    lacks: Features::empty(),
    send_segments: None,
    most_reads: None,
    reads_empty_lists: true,
    needs_receive_segment: false,
    ignores_inline: false,
    overstates_cqs: false,
    arms_for_solicited: true,
    rejects_by_reset: false,
    // About 67 ms.
    least_ack_timeout: 14,
    most_retries: 7,
    rings: Rings::Unknown,
};

const DRIVERS: &[Driver] = &[
    // NVIDIA's ConnectX-4 and later. A subfunction's module is `mlx5_core.sf`.
    Driver {
        modules: &["mlx5_core"],
        vendor_id: Some(0x02c9),
        has: Features::COPIES_SHORT_RECEIVES.union(Features::WR_API),
        reads_empty_lists: false,
        rings: Rings::Mlx5,
        ..UNKNOWN
    },
    // ConnectX-3, which has the same vendor id.
    Driver { modules: &["mlx4_core"], ..UNKNOWN },
    // Broadcom's bnxt_re. The kernel states invalidation, for which the library has no opcode.
    Driver {
        modules: &["bnxt_en"],
        vendor_id: Some(0x14e4),
        has: Features::LOSES_SHARED_RECEIVES,
        lacks: Features::SEND_INVALIDATE,
        reads_empty_lists: false,
        overstates_cqs: true,
        rings: Rings::BnxtRe { is_cq_doubled: false, is_any_depth: false },
        ..UNKNOWN
    },
    // Intel's irdma on the X722, its first generation.
    Driver {
        modules: &["i40e"],
        vendor_id: Some(0x8086),
        has: Features::SEND_INVALIDATE,
        needs_receive_segment: true,
        rings: Rings::Irdma,
        ..UNKNOWN
    },
    // irdma on the E810 and later.
    Driver {
        modules: &["ice", "iavf", "idpf"],
        has: Features::SEND_INVALIDATE,
        has_on_iwarp: UNKNOWN.has_on_iwarp.union(Features::IMMEDIATE_WRITES_ONLY),
        needs_receive_segment: true,
        rings: Rings::Irdma,
        ..UNKNOWN
    },
    // Alibaba's erdma. Its library invalidates only from release 60, which nothing shows.
    Driver {
        modules: &["erdma"],
        vendor_id: Some(0x1ded),
        has: Features::IMMEDIATE,
        send_segments: Some(6),
        rejects_by_reset: true,
        rings: Rings::Erdma,
        ..UNKNOWN
    },
    // Azure's MANA. Linux 6.12 gives it no vendor id. The targets of a QP's reads share one page.
    Driver {
        modules: &["mana"],
        vendor_id: Some(0x1414),
        most_reads: Some(128),
        ignores_inline: true,
        arms_for_solicited: false,
        rings: Rings::Mana,
        ..UNKNOWN
    },
    // rxe acknowledges only when its host has a processor to spare, and a busy host must not pass
    // for a dead one, so it waits about 0.5 s. It takes 7 retries to mean no limit.
    Driver {
        vendor_id: Some(RXE_VENDOR_ID),
        has: Features::LOSES_SHARED_RECEIVES.union(Features::UNBOUNDED_WINDOWS),
        reads_empty_lists: false,
        least_ack_timeout: 17,
        most_retries: 6,
        ..UNKNOWN
    },
    // siw takes a chosen address and then goes by the mapping's, and takes no receive for a
    // solicited one. It does not check the rights of a read's target.
    Driver {
        vendor_id: Some(SIW_VENDOR_ID),
        has: Features::SEND_INVALIDATE,
        has_on_iwarp: Features::empty(),
        lacks: Features::CHOSEN_ADDRESS,
        needs_receive_segment: true,
        arms_for_solicited: false,
        rejects_by_reset: true,
        ..UNKNOWN
    },
];

impl Driver {
    /// The driver of the device whose sysfs folder that is.
    pub(crate) fn of(info: &DeviceInfo, sysfs: &Path) -> Self {
        let link = fs::read_link(sysfs.join("device/driver")).unwrap_or_default();
        Self::find(info.vendor_id, &link.file_name().unwrap_or_default().to_string_lossy())
    }

    fn find(vendor_id: u32, module: &str) -> Self {
        let by_vendor = DRIVERS.iter().find(|it| it.vendor_id == Some(vendor_id));
        let by_module =
            DRIVERS.iter().find(|it| it.modules.iter().any(|name| module.starts_with(name)));
        // A software device may show the module of the network card that it runs over.
        let is_software = matches!(vendor_id, RXE_VENDOR_ID | SIW_VENDOR_ID);
        *by_module.filter(|_| !is_software).or(by_vendor).unwrap_or(&UNKNOWN)
    }

    /// Corrects the features that attributes and trials have given.
    pub(crate) fn correct(&self, found: Features, transport: Transport) -> Features {
        let mut features = (found | self.has) - self.lacks;
        if transport == Transport::Iwarp {
            features |= self.has_on_iwarp;
        }
        if std::env::var_os("MLX5_SCATTER_TO_CQE").is_some_and(|value| value == "0") {
            features.set(Features::COPIES_SHORT_RECEIVES, false);
        }
        // An extended QP is made for every operation of RC.
        if !features.contains(Features::ATOMICS) {
            features.set(Features::WR_API, false);
        }
        features
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_driver_is_told_by_its_module_and_else_by_its_vendor() {
        let rings = |vendor_id, module| Driver::find(vendor_id, module).rings;
        assert_eq!(rings(0x02c9, "mlx5_core.sf"), Rings::Mlx5);
        assert_eq!(rings(0x02c9, ""), Rings::Mlx5);
        assert_eq!(rings(0x02c9, "mlx4_core"), Rings::Unknown);
        assert_eq!(rings(0, "mana"), Rings::Mana);
        assert_eq!(rings(0, ""), Rings::Unknown);
        assert_eq!(rings(RXE_VENDOR_ID, "mlx5_core"), Rings::Unknown);
    }

    #[test]
    fn only_irdma_s_later_generations_have_immediate_data_on_iwarp() {
        let on_iwarp = |module| Driver::find(0x8086, module).has_on_iwarp.has_immediate_writes();
        assert_eq!(["ice", "i40e", ""].map(on_iwarp), [true, false, false]);
    }
}
