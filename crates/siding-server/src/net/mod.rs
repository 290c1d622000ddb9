//! TCP and TLS listeners for both ports, and client information from connections and requests.

pub mod certificate;
pub mod listen;
pub mod peer;
pub mod request;
