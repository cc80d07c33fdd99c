//! Reads a rank's place in its job from the variables that its launcher sets. Only `ask_launcher` does
//! I/O.

use std::{net::IpAddr, str::FromStr};

use pinwise::{Error, Result};

use super::pmix;
use crate::hosts::{self, MAX_HOSTS};

/// The variable that holds a job's secret.
pub const TOKEN_VARIABLE: &str = "PINWISE_FABRIC_TOKEN";

/// Ports for launchers that name none. They lie below Linux's ephemeral ports, and Kubernetes' node ports.
const DERIVED_PORTS: std::ops::Range<u16> = 21_000..29_000;
/// Rank 0 takes the first of this many ports in a row that is free.
const PORT_CHOICES: u16 = 4;
/// The most hosts on which ranks look for a rank 0 that may be anywhere.
const MOST_SEARCHED: usize = 16;

/// One process's place in a launcher's job.
#[derive(Clone, PartialEq)]
pub struct Job {
    /// This process's rank. Rank 0 leads.
    pub rank: u32,
    /// The number of ranks.
    pub size: u32,
    /// This host's name for people, in place of the kernel's.
    pub name: Option<String>,
    /// Where rank 0 may be, the likeliest first. It is empty if the launcher does not tell.
    pub(crate) leaders: Vec<Place>,
    pub(crate) ports: Vec<u16>,
    /// What tells it from other jobs. It is no secret.
    pub(crate) identity: String,
    pub(crate) secret: Option<String>,
    /// The nodes of a Slurm step.
    pub(crate) nodes: Vec<String>,
    /// The one of them that this rank is on.
    pub(crate) node: Option<String>,
    /// Whether ranks are dealt to the nodes in the order of that list.
    is_in_order: bool,
    needs_pmix: bool,
}

impl std::fmt::Debug for Job {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "rank {} of {}", self.rank, self.identity)
    }
}

/// A host, as a launcher names it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Place {
    /// A name or an address.
    Host(String),
    /// Slurm's name of a node, which the resolver need not know.
    SlurmNode(String),
}

impl Place {
    fn loopback() -> Self {
        Self::Host("127.0.0.1".to_owned())
    }

    pub(crate) fn name(&self) -> &str {
        let (Self::Host(name) | Self::SlurmNode(name)) = self;
        name
    }

    /// Its address, if it is sure to be one of loopback.
    pub(crate) fn as_loopback(&self) -> Option<IpAddr> {
        let name = if self.name() == "localhost" { "127.0.0.1" } else { self.name() };
        name.trim_matches(['[', ']']).parse().ok().filter(IpAddr::is_loopback)
    }
}

struct Variables<'a>(&'a dyn Fn(&str) -> Option<String>);

impl Variables<'_> {
    fn get(&self, name: &str) -> Option<String> {
        let value = (self.0)(name)?.trim().to_owned();
        (!value.is_empty()).then_some(value)
    }

    fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    fn number<T: FromStr>(&self, name: &str) -> Result<T> {
        let value =
            self.get(name).ok_or_else(|| Error::invalid_input(format!("{name} is not set")))?;
        value.parse().map_err(|_| {
            Error::invalid_input(format!("{name} is {value:?}, which is no number in its range"))
        })
    }

    fn joined(&self, names: &[&str]) -> String {
        let values: Vec<_> = names.iter().filter_map(|name| self.get(name)).collect();
        values.join(" ")
    }

    /// A job of which only the rank and the size are known yet.
    fn ranked(&self, rank_name: &str, size_name: &str) -> Result<Job> {
        let rank = self.number(rank_name)?;
        let size = self.number(size_name)?;
        if size as usize > MAX_HOSTS {
            let message =
                format!("{size_name} is {size}, and a test has at most {MAX_HOSTS} ranks");
            return Err(Error::invalid_input(message));
        }
        if rank >= size {
            let message = format!("{rank_name} is {rank}, and {size_name} only {size}");
            return Err(Error::invalid_input(message).with_help("ranks count from 0"));
        }
        Ok(Job {
            rank,
            size,
            name: None,
            leaders: Vec::new(),
            ports: Vec::new(),
            identity: String::new(),
            secret: None,
            nodes: Vec::new(),
            node: None,
            is_in_order: false,
            needs_pmix: false,
        })
    }
}

impl Job {
    /// The job that started this process, if a launcher did.
    pub fn from_env() -> Result<Option<Self>> {
        Self::from_variables(&|name| std::env::var(name).ok())
    }

    /// Launchers nest, and each leaves its variables, so the innermost is asked first: torchrun or
    /// mpirun under Slurm, and any of them in a pod.
    pub(crate) fn from_variables(get: &dyn Fn(&str) -> Option<String>) -> Result<Option<Self>> {
        let variables = Variables(get);
        let mut job = if variables.has("RANK") && variables.has("WORLD_SIZE") {
            by_master(&variables, "RANK")?
        } else if variables.has("OMPI_COMM_WORLD_RANK") {
            by_open_mpi(&variables)?
        } else if variables.has("SLURM_STEP_NODELIST") {
            by_slurm(&variables)?
        } else if variables.has("JOB_COMPLETION_INDEX") {
            by_master(&variables, "JOB_COMPLETION_INDEX")?
        } else if variables.has("RANK") {
            by_master(&variables, "RANK")?
        } else {
            return Ok(None);
        };
        job.identity = format!("{} of {}", job.identity, job.size);
        job.secret = variables.get(TOKEN_VARIABLE).or(job.secret);
        if job.ports.is_empty() {
            let [high, low, ..] = hmac_sha256::Hash::hash(job.identity.as_bytes());
            let offset = u16::from_be_bytes([high, low]) % DERIVED_PORTS.len() as u16;
            job.ports = ports_from(DERIVED_PORTS.start + offset);
        }
        Ok(Some(job))
    }

    /// Asks the launcher where rank 0 is, if its variables leave that open. Every rank must do the same.
    pub fn ask_launcher(&mut self) {
        if self.needs_pmix {
            let folder = std::env::var("OMPI_LIBDIR_LOC").ok();
            let host = pmix::host_of_rank_0(folder.as_deref());
            self.leaders.splice(0..0, host.map(Place::Host));
        }
    }

    /// Looks for rank 0 on this host alone.
    pub fn set_leader(&mut self, host: &str) {
        self.leaders = vec![Place::Host(host.trim().to_owned())];
    }

    /// Has rank 0 listen on this port, and no other.
    pub fn set_port(&mut self, port: u16) {
        self.ports = vec![port];
    }

    /// The name of a rank's host, where the launcher gives each rank a host of its own.
    pub(crate) fn name_of(&self, rank: usize) -> Option<&str> {
        (self.is_in_order && self.nodes.len() == self.size as usize)
            .then(|| self.nodes[rank].as_str())
    }
}

fn ports_from(first: u16) -> Vec<u16> {
    (0..PORT_CHOICES).filter_map(|step| first.checked_add(step)).collect()
}

/// PyTorch's convention.
fn by_master(variables: &Variables<'_>, rank_name: &str) -> Result<Job> {
    let mut job = variables.ranked(rank_name, "WORLD_SIZE")?;
    job.leaders.extend(variables.get("MASTER_ADDR").map(Place::Host));
    if variables.has("MASTER_PORT") {
        let port: std::num::NonZeroU16 = variables.number("MASTER_PORT")?;
        job.ports = ports_from(port.get());
        // torchrun's own store listens there, and logs each connection that is not its own.
        if variables.get("TORCHELASTIC_USE_AGENT_STORE").is_some_and(|flag| flag == "True") {
            job.ports = ports_from(port.get().saturating_add(1));
        }
    }
    // MASTER_ADDR is left out, as two ranks may know one host by different names.
    let marks = ["MASTER_PORT", "TORCHELASTIC_RUN_ID"];
    job.identity = format!("job {}", variables.joined(&marks));
    Ok(job)
}

fn by_slurm(variables: &Variables<'_>) -> Result<Job> {
    let mut job = variables.ranked("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")?;
    let list = variables.get("SLURM_STEP_NODELIST").unwrap_or_default();
    job.nodes = hosts::expand(&list).map_err(|error| error.context("SLURM_STEP_NODELIST"))?;
    job.node = variables.get("SLURMD_NODENAME");
    job.name = job.node.clone();
    job.is_in_order = !variables.joined(&["SLURM_DISTRIBUTION"]).starts_with("arbitrary");
    if job.nodes.len() == 1 {
        job.leaders.push(Place::loopback());
    } else if !job.is_in_order {
        // The list is sorted, and rank 0 may be on any of it. Only a few can be searched.
        if job.nodes.len() <= MOST_SEARCHED {
            job.leaders.extend(job.nodes.iter().cloned().map(Place::SlurmNode));
        }
    } else {
        job.leaders.extend(job.nodes.first().cloned().map(Place::SlurmNode));
        // Where srun runs, which in a batch job is the first node.
        job.leaders.extend(variables.get("SLURM_LAUNCH_NODE_IPADDR").map(Place::Host));
    }
    let marks = ["SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_SRUN_COMM_PORT"];
    job.identity = format!("Slurm step {}", variables.joined(&marks));
    Ok(job)
}

/// Open MPI's variables say where mpirun is, and not where rank 0 is. Its daemons are numbered, with
/// mpirun as 0. By default rank 0 is under mpirun if that host takes part, and otherwise under daemon 1.
fn by_open_mpi(variables: &Variables<'_>) -> Result<Job> {
    let mut job = variables.ranked("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")?;
    job.identity = format!("mpirun {}", variables.joined(&["PMIX_NAMESPACE"]));
    // 128 random bits, which Open MPI 4 draws for each job.
    job.secret = variables.get("OMPI_MCA_orte_precondition_transports");
    if variables.number("OMPI_COMM_WORLD_LOCAL_SIZE").is_ok_and(|here: u32| here == job.size) {
        job.leaders.push(Place::loopback());
        return Ok(job);
    }
    // Open MPI 4 often has its PMIx built in, where no other program can load it.
    job.needs_pmix = !variables.has("OMPI_MCA_orte_hnp_uri");
    let mut at_mpirun = variables.get("OMPI_MCA_orte_hnp_uri").map_or(Vec::new(), addresses_in);
    at_mpirun.extend(variables.get("PMIX_NAMESPACE").and_then(|space| host_in(&space)));
    let mut at_first = Vec::new();
    let listed = variables.get("OMPI_MCA_orte_node_regex").and_then(|list| second_node(&list));
    at_first.extend(listed.map(Place::Host));
    let allocated = variables.get("SLURM_JOB_NODELIST").and_then(|list| hosts::expand(&list).ok());
    at_first.extend(allocated.and_then(|nodes| nodes.into_iter().next()).map(Place::SlurmNode));

    let uri = variables.get("PMIX_SERVER_URI2").unwrap_or_default();
    let daemon = uri.split_once(';').and_then(|(name, _)| name.rsplit_once('.'));
    let is_hidden = match daemon {
        None | Some((_, "0")) => false,
        Some((_, "1")) => at_first.is_empty(),
        Some(_) => true,
    };
    // Only rank 0 can tell that nobody will find it. Its failure makes mpirun end the others.
    if job.rank != 0 || !is_hidden {
        job.leaders = at_mpirun.into_iter().map(Place::Host).chain(at_first).collect();
    }
    Ok(job)
}

/// The addresses of `JOB.0;tcp://192.0.2.1,192.0.2.9:PORT;tcp6://[fd00::1]:PORT`.
fn addresses_in(uri: String) -> Vec<String> {
    let lists =
        uri.split(';').filter_map(|part| Some(part.split_once("://")?.1.rsplit_once(':')?.0));
    let addresses = lists.flat_map(|list| list.split(','));
    addresses.map(|address| address.trim_matches(['[', ']']).to_owned()).collect()
}

/// The host of Open MPI 5's `prterun-HOST-PID@JOB`.
fn host_in(namespace: &str) -> Option<String> {
    Some(namespace.split_once('-')?.1.rsplit_once('-')?.0.to_owned())
}

/// Daemon 1's host in Open MPI 4's list, such as `login,gpu[3:1-64]@0(65)`, where 3 is a count of digits.
fn second_node(regex: &str) -> Option<String> {
    let mut rest = regex.split_once('@')?.0;
    let mut list = String::new();
    while let Some((before, opened)) = rest.split_once('[') {
        let (inside, after) = opened.split_once(']')?;
        let (width, ranges) = inside.split_once(':')?;
        let width = usize::from(width.parse::<u8>().ok()?);
        let pad = |range: &str| {
            let (low, high) = range.split_once('-').unwrap_or((range, range));
            format!("{low:0>width$}-{high}")
        };
        let ranges: Vec<_> = ranges.split(',').map(pad).collect();
        list += &format!("{before}[{}]", ranges.join(","));
        rest = after;
    }
    hosts::expand(&(list + rest)).ok()?.into_iter().nth(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(line: &str) -> Result<Option<Job>> {
        // A later value takes the place of an earlier one.
        Job::from_variables(&|name| {
            let mut pairs = line.split_whitespace().filter_map(|pair| pair.split_once('='));
            pairs.rfind(|(key, _)| *key == name).map(|(_, value)| value.to_owned())
        })
    }

    fn job(line: &str) -> Job {
        read(line).unwrap().unwrap()
    }

    fn leaders(line: &str) -> String {
        job(line).leaders.iter().map(Place::name).collect::<Vec<_>>().join(" ")
    }

    const TORCH: &str = "RANK=1 WORLD_SIZE=2 MASTER_ADDR=head MASTER_PORT=29500";
    const SLURM: &str = "SLURM_PROCID=2 SLURM_STEP_NUM_TASKS=3 SLURM_STEP_NODELIST=n[08-10] \
        SLURM_JOB_NODELIST=n[01-10] SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURMD_NODENAME=n10";
    const MPI: &str = "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=1";

    #[test]
    fn torchrun_keeps_its_own_port() {
        assert_eq!(job(TORCH).ports[0], 29500);
        assert_eq!(job(&format!("{TORCH} TORCHELASTIC_USE_AGENT_STORE=True")).ports[0], 29501);
        assert_eq!(job("JOB_COMPLETION_INDEX=3 WORLD_SIZE=4 MASTER_ADDR=head").rank, 3);
    }

    #[test]
    fn a_slurm_step_is_led_by_its_own_first_node() {
        let step = job(SLURM);
        assert_eq!((step.rank, step.size, step.name_of(1)), (2, 3, Some("n09")));
        assert_eq!(leaders(SLURM), "n08");
        assert_ne!(step.identity, job(&format!("{SLURM} SLURM_STEP_ID=1")).identity);
        let arbitrary = format!("{SLURM} SLURM_DISTRIBUTION=arbitrary");
        assert_eq!(
            (leaders(&arbitrary).as_str(), job(&arbitrary).name_of(1)),
            ("n08 n09 n10", None)
        );
        // A batch script itself is no step.
        assert_eq!(read("SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_JOB_NODELIST=n[1-4]").unwrap(), None);
    }

    #[test]
    fn the_innermost_launcher_counts() {
        assert_eq!(job(&format!("{SLURM} {TORCH}")).rank, 1);
        assert_eq!(job(&format!("{SLURM} {MPI}")).size, 4);
        assert_eq!(job(&format!("{SLURM} WORLD_SIZE=9 JOB_COMPLETION_INDEX=0")).size, 3);
    }

    #[test]
    fn open_mpi_s_rank_0_is_sought_where_it_can_be() {
        let four = format!(
            "{MPI} OMPI_MCA_orte_hnp_uri=39.0;tcp://192.0.2.1,192.0.2.9:525;tcp6://[fd00::1]:9 \
             OMPI_MCA_orte_node_regex=login,gpu[3:7-9,12]@0(5) PMIX_SERVER_URI2=39.1;tcp4://x"
        );
        assert_eq!(leaders(&four), "192.0.2.1 192.0.2.9 fd00::1 gpu007");
        let five = format!("{MPI} PMIX_NAMESPACE=prterun-head-a-21@1");
        assert_eq!(leaders(&format!("{five} PMIX_SERVER_URI2=prterun-head-a-21@0.0;x")), "head-a");
        let elsewhere = format!("{five} PMIX_SERVER_URI2=prterun-head-a-21@0.1;x");
        assert_eq!(leaders(&elsewhere), "");
        assert_eq!(leaders(&format!("{elsewhere} SLURM_JOB_NODELIST=n[1-4]")), "head-a n1");
        assert_eq!(leaders(&format!("{elsewhere} OMPI_COMM_WORLD_LOCAL_SIZE=4")), "127.0.0.1");
    }

    #[test]
    fn a_bad_variable_is_named() {
        for (change, cause) in [
            ("RANK=2", "RANK is 2, and WORLD_SIZE only 2"),
            ("RANK=-1", "RANK is \"-1\""),
            ("WORLD_SIZE=", "WORLD_SIZE is not set"),
            ("WORLD_SIZE=99999", "at most 16384 ranks"),
            ("MASTER_PORT=0", "MASTER_PORT is \"0\""),
        ] {
            let error = read(&format!("{TORCH} {change}")).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
