//! A key-value service and its client, both under tokio.

use std::{collections::HashMap, time::Duration};

use pinwise::{Device, Frozen, Result};
use pinwise_rpc::{
    Call, Client, ClientConfig, Context, Encode, Refusal, Server, ServerConfig, Service,
};
use tokio::sync::mpsc;

const PROGRAM: u32 = 0x2000_0001;
const PUT: u32 = 1;
const GET: u32 = 2;
const LONGEST_KEY: usize = 256;
const LONGEST_VALUE: usize = 1 << 20;

/// Hands calls to a task. The clients' credits bound the channel.
struct ToTask(mpsc::UnboundedSender<Call>);

impl Service for ToTask {
    fn call(&mut self, _: &mut Context<'_>, call: Call) {
        // If the task has ended, the call is dropped, and its client gets an error.
        let _ = self.0.send(call);
    }
}

/// Values stay in registered memory, so the budget bounds them and a `GET` copies nothing.
async fn store(mut calls: mpsc::UnboundedReceiver<Call>) {
    let mut values: HashMap<Vec<u8>, Frozen> = HashMap::new();
    while let Some(call) = calls.recv().await {
        let mut run = || {
            let header = call.header();
            let mut args = call.args();
            let mut results = call.results();
            let mut field = |longest| args.opaque(longest).or(Err(Refusal::Arguments));
            match (header.program, header.procedure) {
                (PROGRAM, PUT) => {
                    let key = field(LONGEST_KEY)?;
                    let value = field(LONGEST_VALUE)?;
                    let mut copy = call.peer().pool().take(value.len()).or(Err(Refusal::System))?;
                    copy.copy_from(value).or(Err(Refusal::System))?;
                    values.insert(key.to_vec(), copy.freeze());
                }
                (PROGRAM, GET) => match values.get(field(LONGEST_KEY)?) {
                    Some(value) => {
                        results.bool(true).bulk(value.clone());
                    }
                    None => {
                        results.bool(false);
                    }
                },
                (PROGRAM, _) => return Err(Refusal::Procedure),
                _ => return Err(Refusal::Program),
            }
            Ok(results)
        };
        match run() {
            Ok(results) => call.reply(results).unwrap_or_else(|error| eprintln!("{error}")),
            Err(refusal) => call.refuse(refusal),
        }
    }
}

async fn put(client: &Client, key: &str, value: &[u8]) -> Result<()> {
    let mut request = client.request(PROGRAM, 1, PUT);
    request.args().opaque(key.as_bytes()).opaque(value);
    client.call_async(request).await.map(drop)
}

async fn get(client: &Client, key: &str) -> Result<Option<Vec<u8>>> {
    let mut request = client.request(PROGRAM, 1, GET);
    request.expect_bulk(LONGEST_VALUE).args().opaque(key.as_bytes());
    let response = client.call_async(request).await?;
    let mut results = response.results();
    results.bool()?.then(|| Ok(results.bulk(LONGEST_VALUE)?.to_vec())).transpose()
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let device = Device::open("soft")?;
    let (sender, calls) = mpsc::unbounded_channel();
    tokio::spawn(store(calls));
    let server = Server::start(&device, "127.0.0.1:0", ServerConfig::new(), ToTask(sender))?;

    let client = Client::connect_async(&device, server.local_addr(), ClientConfig::new()).await?;
    let large = vec![7; 300_001];
    tokio::try_join!(put(&client, "small", b"hello"), put(&client, "large", &large))?;
    assert_eq!(get(&client, "small").await?.as_deref(), Some(&b"hello"[..]));
    assert_eq!(get(&client, "large").await?, Some(large));
    assert_eq!(get(&client, "absent").await?, None);
    println!("stored and fetched two values through {}", server.local_addr());
    server.shutdown(Duration::from_secs(1))
}
