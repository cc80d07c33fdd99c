//! Brings the hosts together: the leader dials servers, or ranks come to it.

use std::{collections::BTreeMap, net::SocketAddr, rc::Rc, thread, time::Duration};

use pinwise::{Error, ErrorKind, Result};
use pinwise_base::{address::resolve_all, system::explain_unreachable};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    task::{JoinHandle, JoinSet, spawn_local},
    time::{Instant, sleep, timeout},
};

use super::{
    Observer, Stage,
    member::{Lost, Member},
};
use crate::{
    Config, Job,
    job::{Door, take_part},
    net::{self, RETRY_PAUSE, within},
    rules::Loss,
    wire::{self, Description, GREETING, Order, Plan, Reply},
};

const FIRST_UNPRIVILEGED_PORT: u16 = 1024;

/// A rank, once it is known whether it takes part.
pub(super) struct Seat {
    /// In place of the name that its agent gives.
    pub name: Option<String>,
    pub joined: Result<(Member, Description), Lost>,
}

type Joining = JoinHandle<Result<(Member, Description), Lost>>;

fn absent(why: impl ToString) -> Lost {
    (Loss::Absent, why.to_string())
}

async fn begin(stream: TcpStream, plan: Plan) -> Result<(Member, Description), Lost> {
    let member = Member::start(stream, &plan).map_err(absent)?;
    let allowed = plan.setup_time();
    match member.ask(Order::Begin(plan), allowed).await {
        Some(Reply::Begun(description)) => {
            let checked = description.checked();
            Ok((member, checked.map_err(|error| (Loss::Failed, error.to_string()))?))
        }
        _ => Err(member
            .lost()
            .cloned()
            .unwrap_or((Loss::Failed, "it did not describe itself".into()))),
    }
}

async fn seat(name: Option<String>, joining: Joining) -> Seat {
    Seat { name, joined: joining.await.expect("a task that joins is never aborted") }
}

/// Dials the `pinwise bench serve` of each of `hosts`.
pub(super) async fn servers(
    hosts: &[String],
    port: u16,
    config: &Config,
    observer: &dyn Observer,
) -> Vec<Seat> {
    let shared = Rc::new(config.clone());
    let mut joinings = JoinSet::new();
    for (rank, host) in hosts.iter().enumerate() {
        let joining = join_server(host.clone(), port, shared.clone());
        joinings.spawn_local(async move { (rank, joining.await) });
    }
    let mut seats = BTreeMap::new();
    loop {
        observer.progress(Stage::Gathering { here: seats.len(), of: hosts.len() });
        let Some(ended) = joinings.join_next().await else { return seats.into_values().collect() };
        let (rank, joined) = ended.expect("a task that joins is never aborted");
        seats.insert(rank, Seat { name: Some(hosts[rank].clone()), joined });
    }
}

async fn join_server(
    host: String,
    port: u16,
    config: Rc<Config>,
) -> Result<(Member, Description), Lost> {
    let mut deadline = None;
    let mut stream = loop {
        let host = host.clone();
        let addresses = net::look_up(move || resolve_all(&host, port)).await;
        // The wait starts after the first lookup, which may have stood in line behind thousands.
        let deadline = *deadline.get_or_insert(Instant::now() + config.wait);
        let reached = async { reach(&addresses?, deadline).await };
        match reached.await {
            Ok(stream) => break stream,
            Err(_) if Instant::now() + 2 * RETRY_PAUSE < deadline => sleep(RETRY_PAUSE).await,
            Err(error) => return Err(absent(wire::explain(&error))),
        }
    };
    let greeted = within(config.plan.timeout, greet(&mut stream)).await;
    greeted.map_err(|error| match error.kind() {
        ErrorKind::TimedOut => (Loss::Hung, format!("it took the connection, but {error}")),
        _ => (Loss::Failed, wire::explain(&error)),
    })?;
    begin(stream, config.plan.clone()).await
}

/// The first of `addresses` that answers in its share of the time.
async fn reach(addresses: &[SocketAddr], deadline: Instant) -> Result<TcpStream> {
    let share = (deadline - Instant::now()) / addresses.len() as u32;
    // An error names it, so it is in whole milliseconds.
    let share = Duration::from_millis(share.as_micros().div_ceil(1000) as u64);
    let mut failure = None;
    for &address in addresses {
        let error = match within(share, net::dial(address)).await {
            Ok(stream) => return Ok(stream),
            Err(error) if error.raw_os_error().is_none() => error.context(address),
            Err(error) => error,
        };
        // MPICH's machine files have `HOST:SLOTS`.
        let if_refused = if address.port() < FIRST_UNPRIVILEGED_PORT {
            "a number after a host's colon is the port of its `pinwise bench serve`, not a count of slots"
        } else {
            "start `pinwise bench serve` there"
        };
        failure.get_or_insert(explain_unreachable(error, address, if_refused));
    }
    Err(failure.expect("a name has an address"))
}

/// Fails unless an agent answers. Its first beat is left in the stream.
async fn greet(stream: &mut TcpStream) -> Result<()> {
    const LONGEST_REFUSAL: u64 = 4096;
    let mut first = [1];
    // A server that refuses may close before it reads, and its reason is still there to be read.
    let _ = stream.write_all(&GREETING).await;
    // A message's length starts with a zero, and a refusal does not.
    if stream.peek(&mut first).await.is_ok() && first == [0] {
        return Ok(());
    }
    let mut answer = Vec::new();
    let _ = stream.take(LONGEST_REFUSAL).read_to_end(&mut answer).await;
    let stranger = || Error::protocol("what listens there is no `pinwise bench serve`");
    Err(pinwise_bench::parse_refusal(&answer).unwrap_or_else(stranger))
}

/// Lets in the ranks of `job`, until all are here or none has come for the length of the wait.
pub(super) async fn ranks(
    job: &Job,
    config: &Config,
    observer: &dyn Observer,
) -> Result<Vec<Seat>> {
    let (door, mut arrivals) = Door::open(job, config).await?;

    // Nobody waits for this thread, so the leader outlives a driver that hangs on its own host.
    let own_job = door.own_job();
    let own_config = config.clone();
    let agent = move || {
        if let Err(error) = take_part(&own_job, &own_config) {
            tracing::debug!(%error, "rank 0's own agent ended");
        }
    };
    let spawned = thread::Builder::new().name("fabric-agent".into()).spawn(agent);
    spawned.map_err(|cause| Error::os("cannot start a thread", cause))?;

    let size = job.size as usize;
    let mut joinings: Vec<_> = (0..size).map(|_| None).collect();
    for here in 0..size {
        observer.progress(Stage::Gathering { here, of: size });
        let Ok(Some(arrival)) = timeout(config.wait, arrivals.recv()).await else { break };
        let joining = spawn_local(begin(arrival.stream, config.plan.clone()));
        joinings[arrival.rank] = Some((arrival.name.as_deref().map(wire::clip), joining));
    }
    door.shut();

    let mut seats = Vec::new();
    for (rank, joining) in joinings.into_iter().enumerate() {
        seats.push(match joining {
            Some((name, joining)) => seat(name, joining).await,
            None => {
                let never =
                    || format!("it had not joined {:?} after the last rank that did", config.wait);
                let name = job.name_of(rank).map(str::to_owned);
                Seat { name, joined: Err(absent(door.refusal(rank).unwrap_or_else(never))) }
            }
        });
    }
    Ok(seats)
}
