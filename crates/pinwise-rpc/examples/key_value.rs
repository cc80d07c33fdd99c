//! A key-value service and its client, both under tokio.

use std::{collections::HashMap, sync::Arc, time::Duration};

use pinwise::{Device, Frozen, Result};
use pinwise_rpc::{Call, Client, ClientConfig, Encode, Refusal, Server, ServerConfig};
use tokio::sync::RwLock;

const PROGRAM: u32 = 0x2000_0001;
const PUT: u32 = 1;
const GET: u32 = 2;
const LONGEST_KEY: usize = 256;
const LONGEST_VALUE: usize = 1 << 20;

/// Values stay in registered memory, so the budget bounds them and a `GET` copies nothing.
type Store = RwLock<HashMap<Vec<u8>, Frozen>>;

/// Each call is a task. An error drops its call, which tells the client that it failed.
async fn serve(store: &Store, call: Call) -> Result<()> {
    let mut args = call.args();
    let mut results = call.results();
    match (call.header().program, call.header().procedure) {
        (PROGRAM, PUT) => {
            let key = args.opaque(LONGEST_KEY)?;
            let value = args.opaque(LONGEST_VALUE)?;
            let mut copy = call.peer().pool().take(value.len())?;
            copy.copy_from(value)?;
            store.write().await.insert(key.to_vec(), copy.freeze());
        }
        (PROGRAM, GET) => {
            let value = store.read().await.get(args.opaque(LONGEST_KEY)?).cloned();
            results.bool(value.is_some());
            if let Some(value) = value {
                results.bulk(value);
            }
        }
        (program, _) => {
            call.refuse(if program == PROGRAM { Refusal::Procedure } else { Refusal::Program });
            return Ok(());
        }
    }
    call.reply(results)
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
    let store = Arc::new(Store::default());
    let service = async move |call: Call| serve(&store, call).await;
    let server = Server::start(&device, "127.0.0.1:0", ServerConfig::new(), service)?;

    let client = Client::connect_async(&device, server.local_addr(), ClientConfig::new()).await?;
    let large = vec![7; 300_001];
    tokio::try_join!(put(&client, "small", b"hello"), put(&client, "large", &large))?;
    assert_eq!(get(&client, "small").await?.as_deref(), Some(&b"hello"[..]));
    assert_eq!(get(&client, "large").await?, Some(large));
    assert_eq!(get(&client, "absent").await?, None);
    println!("stored and fetched two values through {}", server.local_addr());
    server.shutdown_async(Duration::from_secs(1)).await
}
