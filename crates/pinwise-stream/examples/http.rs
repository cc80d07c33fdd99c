//! hyper's HTTP server and client, over a stream in place of TCP.

use std::error::Error;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::{Request, Response, body::Incoming, client, server, service::service_fn};
use hyper_util::rt::TokioIo;
use pinwise::Device;
use pinwise_stream::{Listener, Stream, StreamConfig};

async fn echo(request: Request<Incoming>) -> Result<Response<Incoming>, hyper::Error> {
    Ok(Response::new(request.into_body()))
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    // `Endpoint::new()?` in place of the device would use every card of the host.
    let device = Device::open("soft")?;
    let listener = Listener::bind(&device, "127.0.0.1:0", StreamConfig::new()).await?;
    let address = listener.local_addr();
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let http = server::conn::http1::Builder::new();
            tokio::spawn(http.serve_connection(TokioIo::new(stream), service_fn(echo)));
        }
    });

    let stream = Stream::connect(&device, address, StreamConfig::new()).await?;
    let (mut sender, connection) = client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    let body = Bytes::from(vec![7; 8 << 20]);
    let response = sender.send_request(Request::post("/").body(Full::new(body.clone()))?).await?;
    let status = response.status();
    assert!(response.collect().await?.to_bytes() == body);
    println!("{status}: {} bytes came back from {address} on {}", body.len(), device.name());
    Ok(())
}
