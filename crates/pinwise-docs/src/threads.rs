//! The manual promises which types and futures cross threads. A private field can take that away
//! unnoticed, so this module compiles only while it holds.

use std::{io::Cursor, net::SocketAddr};

use pinwise::*;
use pinwise_nfs as nfs;
use pinwise_rds as rds;
use pinwise_rnbd as rnbd;
use pinwise_rpc as rpc;
use pinwise_rtrs as rtrs;
use pinwise_runtime as runtime;
use pinwise_stream as stream;
use pinwise_transfer as transfer;

const fn sent<T: Send + 'static>() {}
const fn shared<T: Send + Sync + 'static>() {}

const _: () = {
    sent::<(Worker, Acceptor)>();
    shared::<(Cards, Incoming)>();
    shared::<(Device, Domain, Budget, Owner, Charge, Error, Refused<Buffer>)>();
    shared::<(Arena, Pool, RegionCache, Buffer, Frozen, Exposed, Assembly, Window)>();
    shared::<(ConnectionConfig, Connection, Listener, SharedReceives, Loan, Event)>();
    shared::<(runtime::Runtime, runtime::Stopper, runtime::Receives, runtime::Kept)>();
    shared::<(runtime::Endpoint, runtime::Workers<()>, runtime::Affinity)>();
    shared::<(runtime::Handle<()>, runtime::Reply<()>, runtime::Answer<()>)>();
    shared::<(rpc::Client, rpc::Request, rpc::Pending, rpc::Response)>();
    shared::<(rpc::Server, rpc::Call, rpc::Peer, rpc::Encoder)>();
    shared::<(nfs::Client, nfs::Reader, nfs::GatewayConfig)>();
    shared::<(rtrs::Client, rtrs::Server, rtrs::Request, rnbd::Disk, rnbd::Exports)>();
    shared::<(rds::Node, rds::Socket, rds::Datagram, rds::Region, rds::Transfer)>();
    shared::<(stream::Listener, stream::Connector, stream::Stream)>();
    shared::<(transfer::Engine, transfer::Region, transfer::Lease, transfer::Transfer)>();
};

/// Stands for an argument, in code that is never run.
fn any<T>() -> T {
    unreachable!()
}

const _: fn() = || {
    fn sent(_: impl Future + Send) {}

    sent(any::<&Pool>().take_async(any()));
    sent(any::<&runtime::Handle<runtime::Reply<()>>>().call_async(|reply| reply));

    sent(stream::Listener::bind(any::<&pinwise::Device>(), "", any()));
    sent(any::<&stream::Listener>().accept());
    sent(stream::Stream::connect(any::<&pinwise::Device>(), "", any()));

    sent(any::<&transfer::Engine>().write_async(any(), any(), 0..1));
    sent(any::<&transfer::Lease>().completed_async());
    sent(any::<&transfer::Lease>().revoke_async());

    let client = any::<&rpc::Client>();
    sent(rpc::Client::connect_async(any::<&pinwise::Device>(), any(), any()));
    sent(client.call_async(any()));
    sent(client.spawn_async(async { Ok(()) }));

    let client = any::<&nfs::Client>();
    sent(nfs::Client::connect_async(any::<&pinwise::Device>(), any(), any()));
    sent(client.stat_async(""));
    sent(client.read_link_async(""));
    sent(client.list_async(""));
    sent(client.open_async(""));
    sent(client.put_async("", Cursor::new(""), any()));
    sent(client.put_from_async("", any()));
    sent(client.get_async("", ""));
    sent(client.create_dir_all_async("", any()));
    sent(client.remove_all_async(""));
    sent(client.get_tree_async(any::<&[&str]>(), "", any()));
    sent(client.put_tree_async(any::<&[&str]>(), "", any()));
    sent(any::<nfs::Client>().close_async());
    sent(any::<&mut nfs::Reader>().read_async());

    let client = any::<&rtrs::Client>();
    sent(rtrs::Client::connect_async(any::<&Device>(), any::<SocketAddr>(), any()));
    sent(client.read_async(any(), any()));
    sent(client.write_async(any(), any()));
    sent(client.add_path_async(any::<SocketAddr>()));

    let disk = any::<&rnbd::Disk>();
    sent(rnbd::Disk::open_async(any(), any(), any()));
    sent(disk.read_at_async(any(), any()));
    sent(disk.write_at_async(any(), any()));
    sent(disk.write_durably_async(any(), any()));
    sent(disk.discard_async(any(), any()));
    sent(disk.get_async(""));
    sent(disk.put_async(""));
    sent(disk.close_async());

    let socket = any::<&rds::Socket>();
    sent(socket.recv_from_async(any()));
    sent(socket.send_to_async(any(), any()));
    sent(socket.send_rdma_async(any(), any(), any()));
    sent(socket.flush_async());
};
