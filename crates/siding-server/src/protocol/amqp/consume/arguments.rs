//! The arguments of basic.consume.

use std::time::Duration;

use siding::{Header, Headers};

use crate::{
    protocol::amqp::error::Result,
    service::topology::{
        arguments::{ArgumentTable, check_supported_arguments},
        declaration::MAX_TTL_MILLIS,
    },
};

pub struct ConsumeArguments {
    pub priority: i64,
    pub ack_timeout: Option<Duration>,
}

impl ConsumeArguments {
    pub fn from_table(table: &Headers) -> Result<Self> {
        check_supported_arguments(table)?;
        let arguments = ArgumentTable(table);
        Ok(Self {
            priority: arguments.parse_argument("x-priority", "an integer", Header::as_int)?.unwrap_or(0),
            ack_timeout: arguments.parse_integer("x-consumer-timeout", 1, MAX_TTL_MILLIS)?.map(Duration::from_millis),
        })
    }
}
