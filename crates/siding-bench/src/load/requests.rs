//! HTTP load: connections that each push, reserve and delete in a loop.

use std::{
    cell::Cell,
    net::SocketAddr,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;

use super::{
    LoadSize, generate_text,
    http::Connection,
    http_protocol::{HttpProtocol, QueueCodec},
    run_single_threaded,
    sigv4::Signer,
};
use crate::{runner::Runner, server::Server, statistics::compute_rate, store::StoreKind};

#[derive(Clone)]
pub struct HttpLoad {
    pub protocol: HttpProtocol,
    pub size: LoadSize,
    /// The number of messages per request.
    pub batch_size: usize,
    pub signer: Option<Signer>,
}

/// One queue on one server, with its constant requests encoded in advance.
struct QueueEndpoint {
    codec: QueueCodec,
    push_request: Vec<u8>,
    reserve_request: Vec<u8>,
    /// Pushes minus deletes through this server. It is negative if the messages were pushed through another server.
    backlog: Cell<i64>,
}

impl HttpLoad {
    pub const DEFAULT_SIZE: LoadSize = LoadSize::from_client_count(64);

    pub fn new(protocol: HttpProtocol, batch_size: usize) -> Self {
        Self { protocol, size: Self::DEFAULT_SIZE, batch_size, signer: None }
    }

    /// Returns cycles per second on a new server.
    pub async fn measure_on_store(self, runner: &Runner, store_kind: StoreKind) -> Result<f64> {
        let server = Server::start_with_new_store(runner, store_kind).await?;
        self.measure_on_servers(&[server], runner.get_load_duration()).await
    }

    /// Returns cycles per second on Siding servers that share a store.
    pub async fn measure_on_servers(self, servers: &[Server], duration: Duration) -> Result<f64> {
        let addresses = servers.iter().map(|server| server.process.address).collect();
        let rate = self.measure_on_addresses(addresses, duration).await?;
        servers[0].check_message_count(0).await?;
        Ok(rate)
    }

    /// Returns cycles per second on any servers that implement the protocol. Connections are distributed evenly.
    pub async fn measure_on_addresses(self, addresses: Vec<SocketAddr>, duration: Duration) -> Result<f64> {
        run_single_threaded(async move || self.run_load(&addresses, duration).await).await
    }

    fn build_endpoints(&self, address: SocketAddr) -> Vec<QueueEndpoint> {
        let body = generate_text(self.size.body_bytes);
        let bodies = vec![body.as_str(); self.batch_size];
        let build_endpoint = |queue_index| {
            let codec = QueueCodec::new(self.protocol, address, &format!("work-{queue_index}"), self.signer.clone());
            let push_request = codec.encode_push(&bodies);
            let reserve_request = codec.encode_reserve(self.batch_size);
            QueueEndpoint { codec, push_request, reserve_request, backlog: Cell::new(0) }
        };
        (0..self.size.queue_count).map(build_endpoint).collect()
    }

    async fn run_load(&self, addresses: &[SocketAddr], duration: Duration) -> Result<f64> {
        let LoadSize { client_count, queue_count, .. } = self.size;
        let endpoints_by_server: Vec<_> = addresses.iter().map(|address| self.build_endpoints(*address)).collect();
        let mut connections = Vec::new();
        for address in addresses.iter().cycle().take(client_count) {
            connections.push(Connection::connect_to(*address).await?);
        }
        for endpoint in &endpoints_by_server[0] {
            connections[0].send_request(&endpoint.codec.encode_create_queue()).await?;
        }

        let started_at = Instant::now();
        let run_cycles = async |(client_index, connection): (usize, &mut Connection)| {
            let endpoints = &endpoints_by_server[client_index % addresses.len()];
            let mut deleted_count = 0;
            let mut cycle_number = client_index;
            while started_at.elapsed() < duration {
                let endpoint = &endpoints[cycle_number % queue_count];
                let response = connection.send_request(&endpoint.push_request).await?;
                endpoint.codec.check_item_results(response)?;
                endpoint.backlog.update(|backlog| backlog + self.batch_size as i64);
                deleted_count += self.reserve_and_delete(connection, endpoint).await?;
                cycle_number += client_count;
            }
            anyhow::Ok(deleted_count)
        };
        let deleted_counts = try_join_all(connections.iter_mut().enumerate().map(run_cycles)).await?;
        let rate = compute_rate(deleted_counts.into_iter().sum(), started_at);
        self.drain_queues(&mut connections[0], &endpoints_by_server).await?;
        Ok(rate)
    }

    /// Concurrent reserves can return partial batches. This checks that the remaining messages are still deliverable.
    async fn drain_queues(
        &self,
        connection: &mut Connection,
        endpoints_by_server: &[Vec<QueueEndpoint>],
    ) -> Result<()> {
        for (queue_index, endpoint) in endpoints_by_server[0].iter().enumerate() {
            let sum_backlog =
                || endpoints_by_server.iter().map(|endpoints| endpoints[queue_index].backlog.get()).sum::<i64>();
            while sum_backlog() > 0 {
                if self.reserve_and_delete(connection, endpoint).await? == 0 {
                    break;
                }
            }
            let backlog = sum_backlog();
            ensure!(backlog == 0, "pushes minus deliveries is {backlog} for queue work-{queue_index}, expected 0");
        }
        Ok(())
    }

    /// Returns the number of deleted messages.
    async fn reserve_and_delete(&self, connection: &mut Connection, endpoint: &QueueEndpoint) -> Result<u64> {
        let response = connection.send_request(&endpoint.reserve_request).await?;
        let receipts = endpoint.codec.extract_receipts(response)?;
        let message_count = receipts.len();
        let body_bytes = self.size.body_bytes;
        ensure!(
            response.len() >= message_count * body_bytes,
            "a response of {} bytes cannot contain {message_count} bodies of {body_bytes} bytes",
            response.len()
        );
        if message_count > 0 {
            let delete_request = endpoint.codec.encode_delete(&receipts);
            let response = connection.send_request(&delete_request).await?;
            endpoint.codec.check_item_results(response)?;
            endpoint.backlog.update(|backlog| backlog - message_count as i64);
        }
        Ok(message_count as u64)
    }
}
