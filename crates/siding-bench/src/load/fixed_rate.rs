//! Open-loop loads at a fixed offered rate.
//!
//! Latency is measured from each message's scheduled send time, which avoids coordinated omission: a stall adds to the
//! latency of every message that it delays. The timer's resolution of about a millisecond is included too.

use std::{
    future::ready,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use bytes::{Buf, Bytes};
use parking_lot::Mutex;
use siding::Queue;
use tokio::{sync::oneshot, task::JoinSet, time::sleep};

use super::{
    DEFAULT_BODY_BYTES, TIMER_RESOLUTION, generate_text,
    library::{SHUTDOWN_TIMEOUT, WORKER_CONCURRENCY},
};
use crate::statistics::to_millis;

/// The scheduled send time of each message. Message numbers start at 1.
#[derive(Clone, Copy)]
pub struct SendSchedule {
    started_at: Instant,
    messages_per_second: f64,
}

impl SendSchedule {
    /// The schedule starts now.
    pub fn new(messages_per_second: f64) -> Self {
        Self { started_at: Instant::now(), messages_per_second }
    }

    /// Returns the number of messages whose send time has passed.
    pub fn count_due_messages(self) -> u64 {
        (self.started_at.elapsed().as_secs_f64() * self.messages_per_second) as u64
    }

    /// Writes `message_number` to the first 8 bytes of `body`.
    pub fn write_message_number(body: &mut [u8], message_number: u64) {
        body[..8].copy_from_slice(&message_number.to_be_bytes());
    }

    /// Returns the time since the scheduled send time of the message whose number is at the start of `body`.
    pub fn compute_latency_millis(self, mut body: &[u8]) -> f64 {
        let send_offset = Duration::from_secs_f64(body.get_u64() as f64 / self.messages_per_second);
        to_millis(self.started_at.elapsed().saturating_sub(send_offset))
    }
}

/// Pushes to `producer` and consumes from `consumer` until `concurrent_task` completes. Returns the latency of each
/// message in milliseconds, in delivery order.
pub async fn measure_latencies(
    producer: &Queue,
    consumer: &Queue,
    messages_per_second: f64,
    concurrent_task: impl Future<Output = Result<()>>,
) -> Result<Vec<f64>> {
    let schedule = SendSchedule::new(messages_per_second);
    let latencies = Arc::new(Mutex::new(Vec::new()));
    let handler_latencies = latencies.clone();
    let handler = move |body: Bytes| {
        handler_latencies.lock().push(schedule.compute_latency_millis(&body));
        ready(())
    };
    let worker = consumer.worker(handler).concurrency(WORKER_CONCURRENCY).start();
    // Dropping `stop_sender` stops the producer, including on an early return.
    let (stop_sender, stop_receiver) = oneshot::channel::<()>();
    let producer_task = tokio::spawn(push_on_schedule(producer.clone(), schedule, stop_receiver));
    concurrent_task.await?;
    drop(stop_sender);
    let pushed_count = producer_task.await??;
    consumer.drain().await?;
    worker.shutdown(SHUTDOWN_TIMEOUT).await;

    let latencies = std::mem::take(&mut *latencies.lock());
    let handled_count = latencies.len() as u64;
    ensure!(
        pushed_count > 0 && handled_count == pushed_count,
        "message counts are zero or do not match: pushed={pushed_count}, handled={handled_count}"
    );
    Ok(latencies)
}

/// Spawns a task per push, so that a slow push does not delay later ones. Returns the number of pushed messages.
async fn push_on_schedule(
    queue: Queue,
    schedule: SendSchedule,
    mut stop_receiver: oneshot::Receiver<()>,
) -> Result<u64> {
    let body_template = generate_text(DEFAULT_BODY_BYTES).into_bytes();
    let mut push_tasks = JoinSet::new();
    let mut pushed_count = 0;
    loop {
        tokio::select! {
            _ = &mut stop_receiver => break,
            () = sleep(TIMER_RESOLUTION) => {}
        }
        for message_number in pushed_count + 1..=schedule.count_due_messages() {
            let queue = queue.clone();
            let mut body = body_template.clone();
            SendSchedule::write_message_number(&mut body, message_number);
            push_tasks.spawn(async move { queue.push(body).await });
            pushed_count = message_number;
        }
        while let Some(result) = push_tasks.try_join_next() {
            result??;
        }
    }
    for result in push_tasks.join_all().await {
        result?;
    }
    Ok(pushed_count)
}

/// A `concurrent_task` for [`measure_latencies`] that only determines the duration of the load.
pub async fn sleep_for(duration: Duration) -> Result<()> {
    sleep(duration).await;
    Ok(())
}
