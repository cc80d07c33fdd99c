//! Bytes to checked values and back. Nothing here panics on what a peer sends.

mod auth;
pub(crate) mod header;
pub(crate) mod private_data;
pub(crate) mod probe;
pub(crate) mod rpc;
pub(crate) mod xdr;

pub use auth::{Auth, Credentials};
pub use rpc::{CallHeader, Refusal, accept_reply};
pub use xdr::{Decoder, Encode};
