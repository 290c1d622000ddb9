//! Integration tests of the client, run against a Siding server and against moto.
//!
//! `SIDING_BIN` is the path of the server; the default is `siding` in Cargo's profile directory. The moto tests are
//! ignored by default, and read moto's URL from `SIDING_TEST_MOTO`.

mod attributes;
mod error_responses;
mod messages;
mod plain_sdk;
mod push_all;
mod support;
mod workers;
