//! Protocol adapters. Each only translates between its protocol and the services, and none imports another.

pub mod amqp;
pub mod aws;
pub mod native;
pub mod simple;
