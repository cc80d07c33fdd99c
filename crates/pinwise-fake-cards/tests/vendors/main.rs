//! pinwise on each vendor's real library, with each release of rdma-core.

mod connections;
mod features;
mod footprint;
mod queues;
mod regions;
mod requests;
mod rig;
