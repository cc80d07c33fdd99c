//! perftest's option names, so that its abbreviations mean the same here and the options that
//! pinwise lacks are refused by name.

use std::ffi::OsString;

use clap::Command;
use pinwise::{Error, ErrorKind, Result};

/// Every option of perftest 6.06 to 6.29, as `long` or `long/short`, under the reason that it is
/// refused.
const PERFTEST: [(Option<&str>, &str); 6] = [
    (
        None,
        "port/p ib-dev/d ib-port/i mtu/m size/s iters/n tx-depth/t qp-timeout/u sl/S gid-index/x \
         all/a CPU-freq/F connection/c qp/q events/e vector/X inline_size/I outs/o comm_rdma_cm/z \
         rdma_cm/R tos/T help/h rx-depth/r bidirectional/b cq-mod/Q noPeak/N version/V \
         report-cycles/C report-histogrm/H report-unsorted/U atomic_type/A post_list/l duration/D \
         margin/f limit_bw/w limit_msgrate/y report-counters/W force-link run_infinitely \
         report_gbits use-srq report-both reversed pkey_index burst_size rate_limit \
         rate_limit_type rate_units output cpu_util out_json out_json_file latency_gap flow_label \
         retry_count payload_file_path mmap mmap-offset ipv6 ipv6-addr odp use_hugepages \
         use_old_post_send mr_per_qp dlid tclass wait_destroy perform_warm_up recv_post_list \
         disable_pcie_relaxed bind_source_ip write_with_imm send_with_imm cqe_poll \
         disable_dynamic_polling data_validation data_validation_debug pin_cores numa_node \
         disable_numa use_cuda use_cuda_bus_id use_cuda_dmabuf use_rocm use_rocm_dmabuf \
         dualport/O report-per-port",
    ),
    (Some("it is for multicast, which pinwise does not test"), "mcg/g MGID/M connectionless"),
    (Some("the handshake cannot do without the versions"), "dont_xchg_versions"),
    (
        Some("it is for raw Ethernet, which pinwise does not test"),
        "hop_limit/L source_mac/B dest_mac/E dest_ip/J source_ip/j dest_port/K source_port/k \
         ethertype/Y server/Z client/P mac_fwd/v use_rss remote_mac local_mac remote_ip local_ip \
         remote_port local_port tcp typical_pkt_size raw_ipv6 promiscuous sniffer raw_mcast flows \
         flows_burst reply_every vlan_en vlan_pcp",
    ),
    (
        Some("of accelerators' memory, pinwise tests only CUDA's and ROCm's plain kind"),
        "use_cuda_pcie_mapping use_data_direct cuda_mem_type use_musa use_musa_bus_id \
         use_musa_dmabuf use_musa_pcie_mapping use_neuron use_neuron_dmabuf use_hl use_mlu \
         use_mlu_dmabuf use_opencl opencl_platform_id use_ib_dm_dmabuf gpu_touch",
    ),
    (
        Some("it needs an extension of one vendor's cards"),
        "no_lock use-null-mr aes_xts encrypt_on_tx sig_before aes_block_size kek_path \
         credentials_path data_enc_keys_number data_enc_key_app_path log_dci_streams \
         log_active_dci_streams use_ooo congest_type no_enhanced_reorder unsolicited_write tph_mem \
         cpu_id ph sig_offload inline_recv",
    ),
];

/// Those of [`PERFTEST`] that Debian's 6.06 lacks. A prefix that works there must not become ambiguous.
const NOT_IN_DEBIAN: &str = "payload_file_path ipv6-addr bind_source_ip write_with_imm send_with_imm \
    cqe_poll disable_dynamic_polling data_validation data_validation_debug pin_cores numa_node \
    disable_numa use_cuda use_cuda_bus_id use_cuda_dmabuf use_rocm use_rocm_dmabuf connectionless \
    use_cuda_pcie_mapping use_data_direct cuda_mem_type use_musa use_musa_bus_id use_musa_dmabuf \
    use_musa_pcie_mapping use_neuron use_neuron_dmabuf use_hl use_mlu use_mlu_dmabuf use_opencl \
    opencl_platform_id use_ib_dm_dmabuf gpu_touch no_lock use-null-mr congest_type \
    no_enhanced_reorder unsolicited_write tph_mem cpu_id ph sig_offload";

#[derive(Clone, Copy)]
struct Name {
    long: &'static str,
    short: Option<char>,
    reason: Option<&'static str>,
}

impl Name {
    fn all() -> impl Iterator<Item = Self> {
        PERFTEST.into_iter().flat_map(|(reason, names)| {
            names.split_whitespace().map(move |name| {
                let (long, short) = name.split_once('/').unwrap_or((name, ""));
                Self { long, short: short.chars().next(), reason }
            })
        })
    }

    fn check(self) -> Result<()> {
        let Self { long, short, reason: Some(reason) } = self else { return Ok(()) };
        let short = short.map(|short| format!("-{short}, ")).unwrap_or_default();
        let message = format!("perftest's {short}--{long} is refused: {reason}");
        Err(Error::new(ErrorKind::Unsupported, message).with_help(match long {
            "source_ip" => "to choose this end's address, give --bind_source_ip",
            _ => "--help lists the options",
        }))
    }
}

/// The long name of one of perftest's short options.
pub(super) fn long_name(short: char) -> Option<&'static str> {
    Name::all().find(|name| name.short == Some(short)).map(|name| name.long)
}

/// Fails if this is one of perftest's options that pinwise lacks.
fn check_long(long: &str) -> Result<()> {
    Name::all().filter(|name| name.long == long).try_for_each(Name::check)
}

/// The long names of `command`'s options, once it is built.
pub(super) fn long_names(command: &Command) -> Vec<&str> {
    command.get_arguments().filter_map(|arg| arg.get_long_and_visible_aliases()).flatten().collect()
}

/// The option that `typed` stands for: an exact name, else a prefix of one of Debian's perftest, else
/// of a later one's, else of one of ours.
pub(super) fn resolve<'a>(typed: &'a str, ours: &[&'a str]) -> Result<&'a str> {
    if ours.contains(&typed) {
        return Ok(typed);
    }
    let mut matches: Vec<&str> =
        Name::all().map(|name| name.long).filter(|long| long.starts_with(typed)).collect();
    let is_in_debian = |long: &&str| !NOT_IN_DEBIAN.split_whitespace().any(|later| later == *long);
    if matches.contains(&typed) {
        matches = vec![typed];
    } else if matches.iter().any(is_in_debian) {
        matches.retain(is_in_debian);
    } else if matches.is_empty() {
        matches.extend(ours.iter().filter(|long| long.starts_with(typed)));
    }
    match matches[..] {
        [] => Ok(typed),
        [long] => Ok(long),
        _ => Err(Error::invalid_input(format!("--{typed} is ambiguous"))
            .with_help(format!("it could be --{}", matches.join(", --")))),
    }
}

/// Checks a cluster of short options, as far as the first that takes a value.
fn check_shorts(cluster: &str, command: &Command) -> Result<()> {
    for short in cluster.chars() {
        match command.get_arguments().find(|arg| arg.get_short() == Some(short)) {
            Some(arg) if arg.get_action().takes_values() => break,
            Some(_) => {}
            None => {
                let name = Name::all().find(|name| name.short == Some(short));
                return name.map_or(Ok(()), Name::check);
            }
        }
    }
    Ok(())
}

/// Replaces each abbreviated option with its full name. What is no option of either program is left
/// for the parser to complain of.
pub(in crate::bench) fn spell_out(words: &mut [OsString], mut command: Command) -> Result<()> {
    command.build();
    let ours = long_names(&command);
    for word in words.iter_mut().take_while(|word| *word != "--") {
        let Some(text) = word.to_str() else { continue };
        if let Some(option) = text.strip_prefix("--") {
            let (typed, value) = option.split_at(option.find('=').unwrap_or(option.len()));
            let long = resolve(typed, &ours)?;
            check_long(long)?;
            *word = format!("--{long}{value}").into();
        } else if let Some(cluster) = text.strip_prefix('-') {
            check_shorts(cluster, &command)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::command;

    fn spelt(line: &str) -> Result<String, String> {
        let mut words: Vec<OsString> = line.split(' ').map(Into::into).collect();
        spell_out(&mut words, command()).map_err(|error| format!("{error:#}"))?;
        Ok(words.join(" ".as_ref()).into_string().unwrap())
    }

    #[test]
    fn prefixes_mean_what_they_do_in_perftest() {
        assert_eq!(
            spelt("--run --ru --use_huge --mr --siz=8k --qp 2 --ib-d x -Fdbnxt_re0").unwrap(),
            "--run_infinitely --run_infinitely --use_hugepages --mr_per_qp --size=8k --qp 2 \
             --ib-dev x -Fdbnxt_re0"
        );
        assert_eq!(spelt("--local --dev x --js -h").unwrap(), "--local --device x --json -h");
        assert_eq!(spelt("--use_h --bi --cq").unwrap(), "--use_hugepages --bidirectional --cq-mod");
        for ambiguous in ["--r", "--report", "--out", "--use_cu", "--loc"] {
            assert!(spelt(ambiguous).unwrap_err().contains("is ambiguous"), "{ambiguous}");
        }
    }

    #[test]
    fn missing_options_are_refused_by_name() {
        assert!(spelt("--use_musa=0").unwrap_err().contains("--use_musa is refused: of acc"));
        assert!(spelt("--promisc").unwrap_err().contains("--promiscuous is refused"));
        assert!(spelt("-FZ").unwrap_err().contains("-Z, --server is refused"));
    }

    #[test]
    fn our_options_are_exactly_those_not_refused() {
        let mut command = command();
        command.build();
        for name in Name::all() {
            let ours = command.get_arguments().find(|arg| {
                arg.get_long_and_visible_aliases().is_some_and(|all| all.contains(&name.long))
            });
            let expected = name.reason.is_none().then_some(name.short);
            assert_eq!(ours.map(|arg| arg.get_short()), expected, "{}", name.long);
        }
        for short in command.get_arguments().filter_map(|arg| arg.get_short()) {
            assert!(Name::all().any(|name| name.short == Some(short) && name.reason.is_none()));
        }
    }
}
